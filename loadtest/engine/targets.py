"""A run's targets. Each is checked by the first in rank of the tasks that are sent to it.

The leading target is the first that gets the leading task. Only its check reads --dataset, --trace
and the lengths, since a prompt that suits a chat model may be too long for an embedder.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from loadtest.config.credentials import Credentials, read_credentials
from loadtest.config.settings import Settings
from loadtest.config.targets import OF_ONE_ADDRESS
from loadtest.config.withholding import public_flags, withheld_flags
from loadtest.engine.briefing import Briefing, Target
from loadtest.engine.refusals import without_effect
from loadtest.engine.scenario import Scenario
from loadtest.engine.setup import Setup, Workbench, set_up
from loadtest.runs.digests import digests
from loadtest.runs.records import Server
from loadtest.tasks import pictures, route
from loadtest.tasks.registry import rank
from loadtest.tasks.rows_sent import as_sent, refuse_changed_rows
from loadtest.tasks.task import Checked, Inputs, Task
from loadtest.workload.trace import read_trace
from servers.errors import SetupError

# Workers have no use for these, and they may hold keys.
_MASTER_ONLY = ("server-args", "server-metrics-url", "gpu-metrics-url")
_SHORT_PROMPT = {"input-tokens": "32"}  # any model takes this many
_OF_THE_LEAD = ("dataset", "trace", "measure-cost-split")


class Targets:
    def __init__(
        self, scenario: Scenario, settings: Settings, credentials: Credentials, bench: Workbench
    ) -> None:
        """The user's files are read first, since a server can take minutes to start."""
        self._scenario, self._settings, self._bench = scenario, settings, bench
        self._secrets, self._lead = credentials.secrets, ""
        self.setups: dict[str, Setup] = {}
        self._speaks: dict[str, Task] = {}
        # --images is for a task of another protocol, unless the leading one also takes pictures.
        members, tasks = scenario.code.members or (), scenario.tasks.values()
        apart = len({task.protocol for task in tasks} - {None}) > 1
        apart &= not any(name in members for name in ("images", "image_files"))
        own = settings.changed({}, without=pictures.FLAGS if apart else ())
        inputs = scenario.task.read_inputs(own, bench.say)
        self._inputs = as_sent(inputs, settings, scenario.code.members)
        refuse_changed_rows(self._inputs.row_counts, self._inputs.warnings, settings)
        self._trace = read_trace(settings.trace) if settings.trace else None

    @property
    def lead(self) -> Setup:
        return self.setups[self._lead]

    @property
    def several(self) -> bool:
        """Or a single one that is not the run's own address, and so has flags of its own."""
        return bool(self._settings.target or self.setups.keys() - {self._settings.own_name})

    @property
    def unmet(self) -> bool:
        """Whether another trial visit might yet reach a target that is known to be wanted."""
        return not self._lead or bool(self._settings.target.keys() - self.setups.keys())

    @property
    def server(self) -> Server:
        """One simulated target makes every figure of the whole simulated."""
        simulated = any(setup.server.simulated for setup in self.setups.values())
        return replace(self.lead.server, simulated=simulated)

    @property
    def servers(self) -> dict[str, Server]:
        return {name: setup.server for name, setup in self.setups.items() if self.several}

    @property
    def warnings(self) -> list[str]:
        of_files = map(self.lead.credentials.redact, self._inputs.warnings)
        each = ((name, text) for name, setup in self.setups.items() for text in setup.warnings)
        return [*of_files, *(f"{name}: {text}" if self.several else text for name, text in each)]

    def digests(self) -> dict[str, str]:
        replay = self.lead.job.checked.replay
        own = (setup.job.inputs for setup in self.setups.values() if setup is not self.lead)
        images = (image.path for inputs in (self._inputs, *own) for image in inputs.images)
        read = [*self._inputs.rows.blocks, *([replay.rows] if replay else [])]
        return digests(self._scenario.file, self._settings.flags, images, read)

    def add_homes(self) -> None:
        """Those of the calls that name no host."""
        homes = self._scenario.homes.values()
        wanted = [
            (own[task], task) for task in self._scenario.tasks for own in homes if task in own
        ]
        for name, task in wanted:
            self._claim(name, self._scenario.tasks[task])
        for name, task in wanted:
            self.add(name, task)

    def _claim(self, name: str, task: Task) -> None:
        if (
            task.protocol
            and (first := self._speaks.setdefault(name, task)).protocol != task.protocol
        ):
            raise SetupError(
                f"{first.name} and {task.name} requests need different kinds of server, so they "
                f"cannot both go to {name}. Give each class its own host."
            )

    def add(self, name: str, task_name: str, leads: bool = False) -> None:
        task, before = self._scenario.tasks.get(task_name, route.TASK), self.setups.get(name)
        self._claim(name, task)
        if before and rank(before.task.name) <= rank(task_name) and not leads:
            return
        leads |= not self._lead and task_name == next(iter(self._scenario.tasks))
        settings = self._settings.changed(self._scenario.flags_at(name, task_name))
        settings, inputs = settings.of_target(name), self._inputs
        if not leads:
            images = {"dataset": settings.images} if settings.images else {}
            settings, inputs = settings.changed(_SHORT_PROMPT, without=_OF_THE_LEAD), Inputs()
            if task.protocol != self._scenario.task.protocol and task is not route.TASK:
                inputs = task.read_inputs(settings.changed(images), self._bench.say)
        with self._naming(name):
            for flag, refusal in without_effect(settings, self._scenario.pattern, task).items():
                if flag in self._settings.target.get(name, ()) and flag in OF_ONE_ADDRESS:
                    raise SetupError(refusal)
            self.setups[name] = set_up(
                task,
                settings,
                read_credentials(settings).including(self._secrets),
                inputs,
                self._trace if leads else None,
                self._bench,
                first_of_its_task=all(
                    s.task is not task or s is before for s in self.setups.values()
                ),
                starts=before.starts if before else (),
            )
        self._lead = name if leads else self._lead

    def settle(self) -> None:
        """After the trial visits. Whatever was given must have been used."""
        own_flags = [name for name in OF_ONE_ADDRESS if name in self._scenario.given]
        if not self.setups:
            self.add_homes()
        if not self._lead:
            name = min(self.setups, key=lambda name: rank(self.setups[name].task.name))
            self.add(name, self.setups[name].task.name, leads=True)
        for name in self._settings.target.keys() - self.setups.keys():
            raise SetupError(
                f"--target {name} would have no effect: no trial visit sent to it. Name it as a "
                "class's host or a call's host=, or drop it."
            )
        if own_flags and self._settings.own_name not in self.setups:
            raise SetupError(
                f"--{own_flags[0]} would have no effect: it is for the run's own address, and "
                "every request names another. Give it inside that one's --target."
            )

    def briefing(self, seed: int) -> Briefing:
        scenario, inputs = self._scenario, self._inputs
        flags = {n: text for n, text in self._settings.flags.items() if n not in _MASTER_ONLY}
        return Briefing(
            flags=public_flags(flags),
            withheld=withheld_flags(flags),
            own_flags=scenario.own_flags,
            homes=scenario.homes,
            kind=scenario.task.name,
            measures=scenario.measures,
            pattern=scenario.pattern.name,
            seed=seed,
            nonce=self._bench.nonce,
            given=list(scenario.given),
            only_chats=scenario.only_chats,
            inputs=inputs,
            checked=self.lead.job.checked if self._lead else Checked(model=""),
            lead=self._lead,
            several=self.several,
            targets={
                name: self._briefed(setup, name == self._lead)
                for name, setup in self.setups.items()
            },
        )

    def _briefed(self, setup: Setup, leads: bool) -> Target:
        """The models that rows name are for the leading target alone."""
        checked, missing = setup.job.checked, list(self._inputs.row_models)
        return Target(
            task=setup.task.name,
            protocol=setup.task.protocol,
            launched_url=setup.url if setup.starts else None,
            keep_alive=setup.link.keep_alive,
            checked=None if leads else replace(checked, missing_models=missing),
            inputs=None if leads else setup.job.inputs,
        )

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            if name == self._settings.own_name:
                raise
            raise SetupError(
                f"Target {name}: {error} Its flags go in --target '{name} ...'."
            ) from None
