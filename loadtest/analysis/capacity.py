"""Which load the judged stages show that the server carries."""

from collections.abc import Sequence
from dataclasses import dataclass

from loadtest.analysis.figures import StageFigures


@dataclass(frozen=True)
class Capacity:
    carried: StageFigures | None  # the highest stage that passed, with none failing below it
    broke: StageFigures | None  # the lowest stage that failed


def load_of(stage: StageFigures) -> float:
    return stage.rate or stage.concurrency or 0


def requests_a_second(stage: StageFigures) -> float:
    """The load in the unit that traffic is forecast in."""
    if stage.rate is None:
        return stage.requests_per_s or 0
    return stage.rate if stage.requests_per_visit in (1, None) else stage.achieved_rate


def with_result(stages: Sequence[StageFigures], result: str) -> list[StageFigures]:
    return [stage for stage in stages if stage.slo and stage.slo.result == result]


def find_capacity(stages: Sequence[StageFigures], confirm: bool) -> Capacity:
    """With `confirm`, a pass counts only beside a second pass at the same load or a higher one."""
    broke = min(with_result(stages, "fail"), key=load_of, default=None)
    passed = [s for s in with_result(stages, "pass") if not broke or load_of(s) < load_of(broke)]
    passed.sort(key=load_of)
    signed = passed[:-1] if confirm else passed
    at_that_load = [stage for stage in passed if signed and load_of(stage) == load_of(signed[-1])]
    return Capacity(max(at_that_load, key=lambda stage: stage.seconds, default=None), broke)


def by_input_length(stages: Sequence[StageFigures]) -> dict[str | None, list[StageFigures]]:
    """The judged stages of each length in a sweep."""
    found: dict[str | None, list[StageFigures]] = {}
    for stage in stages:
        if stage.slo:
            found.setdefault(stage.input_length, []).append(stage)
    return found
