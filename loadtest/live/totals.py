"""Running totals of a run's requests: histograms, counts and misses of the SLO."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from loadtest.config.slo import Limit
from loadtest.live.histogram import Histogram
from loadtest.live.series import HISTOGRAMS, Series, series
from loadtest.runs.records import Request

_WORK = {
    "llm": ("input_tokens", "output_tokens"),
    "embeddings": ("input_tokens",),
    "vision": ("images",),
}


class Totals:
    """Whatever this kind of run can count starts at 0, so that `rate()` sees its first rise."""

    def __init__(self, kind: str, slo: Sequence[Limit]) -> None:
        names = HISTOGRAMS if kind == "llm" else ["e2e_seconds"]
        self.histograms = {name: Histogram() for name in names}
        self._outcomes = dict.fromkeys(("ok", "failed", "cancelled"), 0)
        self._work = dict.fromkeys(_WORK[kind], 0)
        self._samples, self._misses = dict.fromkeys(slo, 0), dict.fromkeys(slo, 0)
        self._gaps = 0
        self._estimated = False

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._outcomes[request.outcome] += 1
        ok = [request for request in requests if request.outcome == "ok"]
        for name in ("input_tokens", "output_tokens", "images"):
            if amount := sum(getattr(request, name) or 0 for request in ok):
                self._work[name] = self._work.get(name, 0) + amount
        self._estimated |= any(request.estimated for request in ok)

        count = sum(len(request.gaps_us) for request in ok)
        self._gaps += count
        gaps_us = itertools.chain.from_iterable(request.gaps_us for request in ok)
        times_s = {name: _times_s(ok, name) for name in ("ttft", "tpot", "e2e")}
        times_s["itl"] = np.fromiter(gaps_us, np.int64, count) / 1e6
        for name, histogram in self.histograms.items():
            histogram.add(times_s[name.removesuffix("_seconds")])
        for limit in self._samples:
            self._judge(limit, requests, times_s)

    def _judge(
        self, limit: Limit, requests: Sequence[Request], ok_s: dict[str, NDArray[np.float64]]
    ) -> None:
        """Counted as `analysis.slo` counts a stage."""
        failed = sum(request.outcome == "failed" for request in requests)
        if limit.threshold_ms is None:
            self._samples[limit] += len(requests)
            self._misses[limit] += failed
            return
        times_s = ok_s[limit.metric]
        if limit.metric == "itl":
            failed *= max(round(self._gaps / max(self._outcomes["ok"], 1)), 1)
        elif cancelled := [request for request in requests if request.outcome == "cancelled"]:
            times_s = np.append(times_s, _times_s(cancelled, limit.metric))
        self._samples[limit] += len(times_s) + failed
        self._misses[limit] += int((times_s > limit.threshold_ms / 1000).sum()) + failed

    def values(self) -> Iterator[tuple[Series, float]]:
        for outcome, count in self._outcomes.items():
            yield series("requests_total", outcome=outcome), count
        for name, amount in self._work.items():
            yield series(f"{name}_total"), amount
        if "input_tokens" in self._work:
            yield series("tokens_estimated"), self._estimated
        for limit, samples in self._samples.items():
            labels = {"limit": limit.text, "metric": limit.metric}
            yield series("slo_objective_ratio", **labels), 1 - limit.allowed
            yield series("slo_samples_total", **labels), samples
            yield series("slo_misses_total", **labels), self._misses[limit]
            if limit.threshold_ms:
                yield series("slo_limit_seconds", **labels), limit.threshold_ms / 1000


def _times_s(requests: Sequence[Request], metric: str) -> NDArray[np.float64]:
    """A request with no first token has waited for it all its life."""
    times_ms: Iterator[float | None]
    if metric == "ttft":
        times_ms = (
            r.e2e_ms if r.ttft_ms is None and r.outcome == "cancelled" else r.ttft_ms
            for r in requests
        )
    else:
        times_ms = (r.tpot_ms if metric == "tpot" else r.e2e_ms for r in requests)
    return np.array([time_ms / 1000 for time_ms in times_ms if time_ms is not None], float)
