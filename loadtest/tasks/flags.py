"""Which flags apply to a task, and the refusal of those that it would silently ignore."""

import functools
from collections.abc import Collection, Iterator

from loadtest.config.effects import idle_flags
from loadtest.config.settings import Settings, run_problems, sign_off_problems
from loadtest.tasks.registry import built_in
from loadtest.tasks.task import LATENCIES, Task
from servers.errors import SetupError


def applies(flag: str, task: Task) -> bool:
    """A flag that any built-in task lists is only for the tasks that list it."""
    return flag in task.flags or flag not in _listed()


def check_sign_off(settings: Settings, task: Task) -> None:
    """Refuse judging and pricing flags that cannot give a true figure."""
    for problem in (*sign_off_problems(settings), *_slo_problems(settings, task)):
        raise SetupError(problem)


def check_run(settings: Settings, task: Task, pattern: str) -> None:
    """Refuse flags that contradict each other."""
    for problem in run_problems(settings, pattern):
        raise SetupError(problem)
    check_sign_off(settings, task)


def without_effect(
    settings: Settings, task: Task, pattern: str, members: Collection[str] | None = None
) -> dict[str, str]:
    """Each flag that this run would pass over, and the refusal of it."""
    needs = dict(idle_flags(settings, pattern, members))
    for flag in settings.flags:
        if not applies(flag, task):
            takers = " or ".join(t.name for t in built_in() if flag in t.flags)
            needs[flag] = f"a scenario of the kind {takers}, and this one is {task.name}"
    return {
        n: f"--{n} would have no effect: it needs {x}. Drop it, or mend that."
        for n, x in needs.items()
    }


@functools.cache
def _listed() -> frozenset[str]:
    return frozenset(flag for task in built_in() for flag in task.flags)


def _slo_problems(settings: Settings, task: Task) -> Iterator[str]:
    for limit in settings.slo:
        if limit.metric in LATENCIES and limit.metric not in task.latencies:
            yield (
                f"--slo: {task.name} replies have no {limit.metric}. Use e2e, as in "
                "'e2e_p95<200ms'."
            )
