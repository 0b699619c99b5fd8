"""Running totals of a run's requests: histograms, counts and misses of the SLO."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from loadtest import tasks
from loadtest.config.slo import Limit, with_implied
from loadtest.figures.misses import MissCount, usual_groups
from loadtest.live.histogram import Histogram
from loadtest.live.series import Series, series
from loadtest.runs.records import Request, Run

_OUTCOMES = ("ok", "failed", "cancelled")
_WORK = ("input_tokens", "output_tokens", "reasoning_tokens", "images")


class Totals:
    """Whatever this task can count starts at 0, so that `rate()` sees its first rise."""

    def __init__(self, run: Run, slo: Sequence[Limit]) -> None:
        task, usual = tasks.find(run.kind), usual_groups(run)
        self._latencies = {metric: Histogram() for metric in task.latencies}
        # Any user class may also call a plain route, so more tasks can turn up later.
        self._by_task = {name: Histogram() for name in task.name.split("+")}
        self._first_task = usual["task"]
        self._counts: Counter[Series] = Counter()
        for outcome in _OUTCOMES:
            self._counts[series("requests_total", outcome=outcome)] = 0
            for name in self._by_task:
                self._counts[series("task_requests_total", task=name, outcome=outcome)] = 0
        countable = {*task.work, *["reasoning_tokens"] * ("output_tokens" in task.work)}
        for name in (*(work for work in _WORK if work in countable), "other_model_replies"):
            self._counts[series(f"{name}_total")] = 0
        self._misses = [MissCount(limit, usual=usual) for limit in with_implied(slo)]
        self._estimated = False

    def add(self, requests: Sequence[Request]) -> None:
        for outcome, count in Counter(request.outcome for request in requests).items():
            self._counts[series("requests_total", outcome=outcome)] += count
        ok = [request for request in requests if request.outcome == "ok"]
        self._add_answers(ok)
        for metric, histogram in self._latencies.items():
            (_add_gaps if metric == "itl" else _add_times)(histogram, ok, metric)
        for name in {request.task for request in requests if request.task} - self._by_task.keys():
            self._by_task[name] = Histogram()
        for name, histogram in self._by_task.items():
            own = [request for request in requests if (request.task or self._first_task) == name]
            for outcome, count in Counter(request.outcome for request in own).items():
                self._counts[series("task_requests_total", task=name, outcome=outcome)] += count
            _add_times(histogram, [request for request in own if request.outcome == "ok"], "e2e")
        for misses in self._misses:
            misses.add(requests)

    def _add_answers(self, ok: Sequence[Request]) -> None:
        amounts = {name: sum(getattr(request, name) or 0 for request in ok) for name in _WORK}
        amounts["other_model_replies"] = sum(bool(request.other_model) for request in ok)
        self._counts.update({series(f"{name}_total"): n for name, n in amounts.items() if n})
        if checked := [request.valid for request in ok if request.valid is not None]:
            self._counts[series("checked_answers_total")] += len(checked)
            self._counts[series("valid_answers_total")] += sum(checked)
        self._estimated |= any(request.estimated for request in ok)

    def histograms(self) -> Iterator[tuple[Series, Histogram]]:
        for metric, histogram in self._latencies.items():
            yield series(f"{metric}_seconds"), histogram
        for name, histogram in self._by_task.items():
            yield series("task_e2e_seconds", task=name), histogram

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


def _add_times(histogram: Histogram, ok: Sequence[Request], metric: str) -> None:
    times_ms = (getattr(request, f"{metric}_ms") for request in ok)
    histogram.add(np.array([ms for ms in times_ms if ms is not None], float) / 1000)


def _add_gaps(histogram: Histogram, ok: Sequence[Request], _: str) -> None:
    """Where only a sample of the streams keeps its gaps, each stands for several."""
    counts = [len(request.gaps_us) for request in ok]
    gaps_us = itertools.chain.from_iterable(request.gaps_us for request in ok)
    weights = np.repeat([request.gaps_weight for request in ok], counts)
    histogram.add(np.fromiter(gaps_us, np.int64, sum(counts)) / 1e6, weights)
