"""Running totals of a run's requests: histograms, counts and misses of the SLO."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from loadtest.config.measures import MS_IN, SHARES, Measure
from loadtest.config.slo import Limit
from loadtest.figures.misses import MissCount
from loadtest.live.histogram import Histogram
from loadtest.live.series import Series, series
from loadtest.runs.records import Request, Run, Visit

_OUTCOMES: tuple[Literal["ok", "failed", "cancelled"], ...] = ("ok", "failed", "cancelled")
_WORK = ("input_tokens", "output_tokens", "reasoning_tokens", "images")


class Totals:
    """Whatever this task can count starts at 0, so that `rate()` sees its first rise."""

    def __init__(self, run: Run, slo: Sequence[Limit]) -> None:
        self._measures, self._first_task = run.measures, run.usual_groups["task"]
        self.histograms: dict[Series, Histogram] = defaultdict(Histogram)
        self._counts: dict[Series, float] = defaultdict(int)
        self._misses = [MissCount(x, run.usual_groups) for x in slo if x.measure.of == "request"]
        self._estimated = False
        names = {measure.name for measure in run.measures}
        if "output_tokens" in names:
            names.add("reasoning_tokens")
        for name in (*(name for name in _WORK if name in names), "other_model_replies"):
            self._counts[series(f"{name}_total")] = 0
        # Any user class may also call a plain route, so more tasks can turn up later.
        for name in run.kind.split("+"):
            self._add_group("task_", [], task=name)
        for name in run.targets:
            self._add_group("host_", [], host=name)
        self.add([])
        self.add_visits([])

    def add(self, requests: Sequence[Request]) -> None:
        ok = self._add_group("", requests)
        self._add_answers(ok)
        for name in {request.task or self._first_task for request in requests}:
            own = [request for request in requests if (request.task or self._first_task) == name]
            self._add_group("task_", own, task=name)
        for name in {request.host for request in requests if request.host}:
            self._add_group("host_", [r for r in requests if r.host == name], host=name)
        for measure in self._measures:
            if measure.name == "itl":
                _add_gaps(self.histograms[series("itl_seconds")], ok)
            elif measure.of == "request" and measure.name not in ("e2e", *_WORK, *SHARES):
                self._add_values(measure, [request.value_of(measure) for request in ok])
        for misses in self._misses:
            misses.add(requests)

    def add_visits(self, visits: Sequence[Visit]) -> None:
        given = [visit.measures for visit in visits if visit.outcome == "ok"]
        for measure in (measure for measure in self._measures if measure.of == "visit"):
            self._add_values(measure, [n for each in given for n in each.get(measure.name, ())])

    def _add_group(self, prefix: str, requests: Sequence[Request], **labels: str) -> list[Request]:
        """Returns those that succeeded."""
        counts = Counter(request.outcome for request in requests)
        for outcome in _OUTCOMES:
            key = series(f"{prefix}requests_total", **labels, outcome=outcome)
            self._counts[key] += counts[outcome]
        ok = [request for request in requests if request.outcome == "ok"]
        times_s = np.array([request.e2e_ms for request in ok]) / 1000
        self.histograms[series(f"{prefix}e2e_seconds", **labels)].add(times_s)
        return ok

    def _add_values(self, measure: Measure, given: Sequence[float | None]) -> None:
        values, name = np.array([value for value in given if value is not None]), measure.name
        if measure.kind == "latency":
            own = series("measure_seconds", measure=name)
            key = series(f"{name}_seconds") if measure.built_in else own
            self.histograms[key].add(values * MS_IN[measure.unit] / 1000)
        else:
            labels = {"measure": name, "kind": measure.kind}
            self._counts[series("measure_sum", **labels)] += float(values.sum())
            self._counts[series("measure_samples_total", **labels)] += len(values)

    def _add_answers(self, ok: Sequence[Request]) -> None:
        amounts = {name: sum(getattr(request, name) or 0 for request in ok) for name in _WORK}
        amounts["other_model_replies"] = sum(bool(request.other_model) for request in ok)
        for name in filter(amounts.get, amounts):
            self._counts[series(f"{name}_total")] += amounts[name]
        if checked := [request.valid for request in ok if request.valid is not None]:
            self._counts[series("checked_answers_total")] += len(checked)
            self._counts[series("valid_answers_total")] += sum(checked)
        self._estimated |= any(request.estimated for request in ok)

    def values(self) -> Iterator[tuple[Series, float]]:
        yield from self._counts.items()
        if series("input_tokens_total") in self._counts:
            yield series("tokens_estimated"), self._estimated
        for count in self._misses:
            labels = {"limit": count.limit.text, "metric": count.limit.metric}
            yield series("slo_objective_ratio", **labels), 1 - count.limit.allowed
            yield series("slo_samples_total", **labels), count.samples
            yield series("slo_misses_total", **labels), count.misses
            if count.limit.threshold_ms:
                yield series("slo_limit_seconds", **labels), count.limit.threshold_ms / 1000


def _add_gaps(histogram: Histogram, ok: Sequence[Request]) -> None:
    """Where only a sample of the streams keeps its gaps, each stands for several."""
    counts = [len(request.gaps_us) for request in ok]
    gaps_us = itertools.chain.from_iterable(request.gaps_us for request in ok)
    weights = np.repeat([request.gaps_weight for request in ok], counts)
    histogram.add(np.fromiter(gaps_us, np.int64, sum(counts)) / 1e6, weights)
