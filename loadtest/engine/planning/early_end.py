"""Ending a stage of a search before its time: when it can no longer pass, or already has.

Looking again and again until the counts look good would pass too many loads. So a proof is looked
at only a few times, and each look must pass as a stage would on its own, at the full confidence.
A whole proof needs less than that, because a second one confirms it.
"""

from collections.abc import Sequence

import msgspec

from loadtest.engine.planning.timing import Timing
from loadtest.figures.binomial import decide
from loadtest.figures.misses import MissCount
from loadtest.runs.records import Health, Request, Run, Stage, StageBegan, StageEnded
from loadtest.verdict.stage import measure_stage
from loadtest.verdict.terms import limits_of

# Each look comes this much later than the last, so a proof of four minutes has six.
_LOOKS_APART = 1.25
# Arrivals are random. A part of the window that got fewer than this share of them was too easy.
_FULL_RATE = 0.995


class EarlyEnd:
    """Give it every record of the stage. It does nothing for a stage that is not a search's."""

    def __init__(self, stage: Stage, timing: Timing, run: Run) -> None:
        self._stage, self._settings, self._run = stage, timing.settings, run
        slo = limits_of(run, timing.settings) if stage.role in ("scout", "proof") else ()
        self._counts = [MissCount(limit, run.usual_groups) for limit in slo]
        self._visits = 0
        self._look_s = timing.shortest_proof_s
        self._records: list[Request] = []
        self._slowest_s = 0.0
        # Once set, the stage may end, with a window of this many seconds.
        self.proved_s: float | None = None

    def add(self, requests: Sequence[Request]) -> None:
        if not (self._counts and requests) or self.proved_s:
            return
        in_window = [r for r in requests if 0 <= self._into_window_s(r) < self._stage.seconds]
        self._visits += sum(request.step == 0 for request in in_window)
        for count in self._counts:
            count.add(in_window)
        if self._stage.role == "proof" and self._look_s * _LOOKS_APART < self._stage.seconds:
            self._look_if_due(requests)

    def hopeless(self) -> bool:
        """Would it fail even if every sample still to come were good?"""
        visits = (self._stage.rate or 0) * self._stage.seconds
        whole = max(visits / self._visits, 1) if self._visits else 0
        return not self.proved_s and any(self._fails(c, c.samples * whole) for c in self._counts)

    def _fails(self, count: MissCount, samples: float) -> bool:
        allowed, confidence = count.limit.allowed, self._settings.confidence
        over = 0 < allowed * samples < count.misses
        return over and decide(count.misses, samples, allowed, confidence) == "fail"

    def _into_window_s(self, request: Request) -> float:
        return request.start_s - self._stage.warmup_s

    def _look_if_due(self, requests: Sequence[Request]) -> None:
        self._records += requests
        self._slowest_s = max(self._slowest_s, *(request.e2e_ms / 1000 for request in requests))
        # Records come as requests end, so the slow ones are the last to be seen.
        if self._into_window_s(requests[-1]) < self._look_s + self._slowest_s:
            return
        if self._passes(self._look_s):
            self.proved_s = self._look_s
        self._look_s = round(self._look_s * _LOOKS_APART)

    def _passes(self, seconds: float) -> bool:
        arrived = sum(r.step == 0 and 0 <= self._into_window_s(r) < seconds for r in self._records)
        if arrived < _FULL_RATE * (self._stage.rate or 0) * seconds:
            return False
        alone = msgspec.structs.replace(self._stage, role="load", seconds=seconds)
        health = [Health(requests=len(self._records))]
        ended = StageEnded(alone.index, alone.warmup_s + seconds, seconds, health)
        figures = measure_stage(
            StageBegan(alone, 0, 1), ended, seconds, self._records, [], self._settings, self._run
        )
        return bool(figures.slo and figures.slo.result == "pass")
