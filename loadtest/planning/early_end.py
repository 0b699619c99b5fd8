"""Noticing, while a stage of a search still runs, that it can no longer pass."""

import math
from collections.abc import Sequence

from loadtest.analysis.binomial import decide
from loadtest.config.slo import Limit
from loadtest.runs.records import Request, Stage


class Misses:
    """Counts misses in the window. ITL is left to the stage's end, as it is counted in gaps."""

    def __init__(self, stage: Stage, slo: Sequence[Limit], confidence: float) -> None:
        self._stage, self._confidence = stage, confidence
        self._counts = {limit: 0 for limit in slo if limit.metric != "itl"}
        self._requests = self._visits = 0

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if 0 <= request.start_s - self._stage.warmup_s < self._stage.seconds:
                self._requests += 1
                self._visits += request.step == 0
                for limit in self._counts:
                    self._counts[limit] += misses(request, limit)

    def hopeless(self) -> bool:
        """Would it fail even if every request still to come were good?"""
        visits = (self._stage.rate or 0) * self._stage.seconds
        planned = max(math.ceil(visits * self._requests / max(self._visits, 1)), self._requests)
        return any(
            count > limit.allowed * planned
            and decide(count, planned, limit.allowed, self._confidence) == "fail"
            for limit, count in self._counts.items()
        )


def misses(request: Request, limit: Limit) -> bool:
    """For any limit but ITL."""
    if request.outcome != "ok" or limit.threshold_ms is None:
        return request.outcome == "failed"
    value = {"ttft": request.ttft_ms, "e2e": request.e2e_ms}.get(limit.metric)
    if limit.metric == "tpot":
        value = request.tpot_ms
    return value is not None and value > limit.threshold_ms
