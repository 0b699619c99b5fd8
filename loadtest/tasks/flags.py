"""Which flags apply to a task, and the refusal of those that it would silently ignore."""

import functools
from collections.abc import Iterator

from loadtest.config.settings import Settings, run_problems, sign_off_problems
from loadtest.tasks.registry import built_in
from loadtest.tasks.task import LATENCIES, Task
from servers.errors import SetupError

# Passing over these changes no figure, and one config file often serves several scenarios.
_HARMLESS = frozenset({"endpoint", "turns", "speed-up", "shared-prefix", "images-per-request"})


def applies(flag: str, task: Task) -> bool:
    """A flag that any built-in task lists is only for the tasks that list it."""
    return flag in task.flags or flag not in _listed()


def check_sign_off(settings: Settings, task: Task) -> None:
    """Refuse judging and pricing flags that cannot give a true figure."""
    for problem in (*sign_off_problems(settings), *_slo_problems(settings, task)):
        raise SetupError(problem)


def check_run(settings: Settings, task: Task, pattern: str) -> None:
    """Refuse flags that contradict each other, or that this scenario would silently ignore."""
    for flag in settings.flags:
        if not applies(flag, task) and flag not in _HARMLESS:
            takers = " and ".join(t.name for t in built_in() if flag in t.flags)
            raise SetupError(
                f"--{flag} applies to {takers} scenarios, and this one is {task.name}. Drop it."
            )
    for problem in run_problems(settings, pattern):
        raise SetupError(problem)
    check_sign_off(settings, task)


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
