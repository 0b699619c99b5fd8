"""What one worker needs to send a run's requests, made ready before any load starts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from loadtest.config.credentials import read_credentials
from loadtest.config.settings import Settings, parse_settings
from loadtest.engine.briefing import Briefing
from loadtest.swarm.askings import Askings
from loadtest.swarm.prompting import OwnPrompts
from loadtest.tasks import route
from loadtest.tasks.task import Call, Job, Task
from loadtest.transport.client import Client
from loadtest.transport.clock import LoopClock


@dataclass(frozen=True)
class ClassSupplies:
    """One user class's share: it may have defaults of its own."""

    settings: Settings
    own_flags: Mapping[str, str]
    calls: Mapping[str, Callable[..., Call]]  # by task


class Supplies:
    def __init__(self, briefing: Briefing, tasks_by_class: Mapping[str, Sequence[Task]]) -> None:
        self.briefing = briefing
        self.settings = parse_settings(briefing.flags | briefing.withheld)
        self.credentials = read_credentials(self.settings)
        self.clock = LoopClock()
        url = briefing.launched_url or self.settings.host or ""
        self.client = Client(url, self.credentials.headers, self.settings, self.clock)
        self.client.keep_alive = briefing.keep_alive
        self.prompts, self.askings = OwnPrompts(briefing), Askings()
        self.deck = self.prompts.deck
        self.visits_poll = False  # whether any has been seen to
        self.renewing = np.random.default_rng()  # unseeded, as an earlier run's may be cached
        self._made: dict[tuple[str, str | None], Callable[..., Call]] = {}
        self.by_class = {name: self._of_class(name, own) for name, own in tasks_by_class.items()}

    def _of_class(self, name: str, tasks: Sequence[Task]) -> ClassSupplies:
        own = self.briefing.own_flags[name]
        # Any class may send to a route.
        calls = {task.name: self._calls(task, own.get("model")) for task in (*tasks, route.TASK)}
        return ClassSupplies(parse_settings({**self.settings.flags, **own}), own, calls)

    def _calls(self, task: Task, model: str | None) -> Callable[..., Call]:
        """Made once for all the classes that ask the same model, since it may hold many images."""
        if (task.name, model) not in self._made:
            briefing = self.briefing
            checked, inputs = briefing.checked, briefing.inputs
            if model and model != checked.model:
                checked = msgspec.structs.replace(checked, model=model, aliases=[])
            if task.name not in briefing.kind.split("+"):
                inputs = msgspec.structs.replace(inputs, images=[])
            job = Job(settings=self.settings, inputs=inputs, checked=checked)
            self._made[task.name, model] = task.calls(job)
        return self._made[task.name, model]
