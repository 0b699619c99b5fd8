"""Each figure of one run against the baseline's.

A figure that is worse by more than the tolerance is never waved through. It is a `regression` if
the difference is beyond the noise, and otherwise it is `UNSETTLED`, which leaves the comparison
without a conclusion. The one exception is a difference smaller than a run can measure.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import msgspec

from loadtest.config.measures import BUILT_IN, MS_IN, Measure, own
from loadtest.figures.schema import Interval, LimitResult, Score, Spread, StageFigures, Summary
from loadtest.tools.comparison import noise
from loadtest.tools.comparison.images import ImageComparison

Finding = Literal[
    "regression", "within tolerance", "too small to measure", "within noise", "too few samples"
]
UNSETTLED = ("within noise", "too few samples")

_LATENCIES = [BUILT_IN[name] for name in ("ttft", "tpot", "e2e")]
# Slices hold those three, and the run's own. Any other is taken to wander as the one named.
_WANDERS_AS = {"itl": "tpot", "visit": "e2e"}
# Two runs on an idle loopback differ by this much at the median, through scheduling alone.
_LEAST_MEDIAN_MS = 0.5
# A tail also holds the generator's own lag, of which a valid stage may have up to 5 ms.
_LEAST_TAIL_MS, _MOST_LAG_MS = 1.0, 5.0
_RARE = 0.01  # one more failure is let go only while failures are rarer than this


class Check(msgspec.Struct, kw_only=True):
    figure: str  # as summary.json names it, or a limit of the SLO, or a share of answers
    stage: int | None  # the baseline's
    baseline: float
    value: float | None
    finding: Finding
    title: str  # the figure, for people
    unit: str  # "per_s", "share", or a measure's, such as "ms"


def speed_checks(baseline: Summary, run: Summary, tolerance: float) -> Iterator[Check]:
    """Capacity, and then throughput, failures and latency at each load that both ran."""
    yield from _capacity(baseline, run, tolerance)
    for before, after in shared_stages(baseline, run):
        yield from _Pair(before, after, tolerance, baseline).checks()


def quality_checks(
    baseline: Summary, run: Summary, images: ImageComparison | None, tolerance: float
) -> Iterator[Check]:
    """Answers hardly depend on the load, so two searches with no load in common are checked too."""

    def pooled(figure: str, read: Callable[[StageFigures], Score | None]) -> Iterator[Check]:
        counts = []
        for summary in (baseline, run):
            scores = [score for stage in stages_by_load(summary).values() if (score := read(stage))]
            counts.append(
                (sum(s.graded - s.correct for s in scores), sum(s.graded for s in scores))
            )
        return _share(figure, None, counts[0], counts[1], tolerance)

    if images and images.graded:
        yield from _by_image(images, tolerance)
    else:
        yield from pooled("wrong_answers", lambda stage: stage.accuracy)
    yield from pooled("invalid_answers", lambda stage: stage.valid_answers)


def stages_by_load(summary: Summary) -> dict[tuple[object, ...], StageFigures]:
    """The longest valid stage at each load."""
    stages = [
        stage for stage in summary.counted_stages if stage.valid and stage.role != "cost-split"
    ]
    return {
        (stage.concurrency, stage.rate, stage.input_length): stage
        for stage in sorted(stages, key=lambda stage: stage.seconds)
    }


def shared_stages(baseline: Summary, run: Summary) -> list[tuple[StageFigures, StageFigures]]:
    others = stages_by_load(run)
    pairs = [(s, others[load]) for load, s in stages_by_load(baseline).items() if load in others]
    return sorted(pairs, key=lambda pair: pair[0].index)


def _capacity(baseline: Summary, run: Summary, tolerance: float) -> Iterator[Check]:
    """Capacity is a range, so it has regressed only if the whole range lies too low."""
    if not (baseline.verdict and run.verdict and (before := baseline.verdict.capacity)):
        return
    if any(stage.concurrency for stage in (*baseline.stages, *run.stages) if stage.slo):
        return  # users come in whole steps, and their stages are compared one by one
    if baseline.verdict.unit != run.verdict.unit:
        return
    lower, upper = run.verdict.capacity, run.verdict.capacity_upper
    finding: Finding = "within noise"
    if (lower or 0) >= before * (1 - tolerance):
        finding = "within tolerance"
    elif upper is None:
        finding = "too few samples"
    elif upper < before * (1 - tolerance):
        finding = "regression"
    yield Check(
        figure="capacity_rps",
        stage=None,
        baseline=before,
        value=lower,
        finding=finding,
        title="Capacity",
        unit="per_s",
    )


def _by_image(images: ImageComparison, tolerance: float) -> Iterator[Check]:
    if images.baseline_share is not None and images.share is not None:
        was, now, title = 1 - images.baseline_share, 1 - images.share, "Wrong answers"
    else:  # a detector's answer is not simply right or wrong
        was, now = images.better / images.graded, images.worse / images.graded
        title = "Images with more box errors than in the other run"
    finding: Finding = "regression" if images.shown_worse else "within noise"
    yield Check(
        figure="wrong_answers",
        stage=None,
        baseline=was,
        value=now,
        finding="within tolerance" if now <= was * (1 + tolerance) else finding,
        title=title,
        unit="share",
    )


def _share(
    figure: str,
    stage: int | None,
    before: tuple[int, int],
    after: tuple[int, int],
    tolerance: float,
    title: str = "",
) -> Iterator[Check]:
    """`before` and `after` are each a count of what went wrong, and its total."""
    if not (before[1] and after[1]):
        return
    was, now = before[0] / before[1], after[0] / after[1]
    finding: Finding = "within noise"
    if now <= was * (1 + tolerance):
        finding = "within tolerance"
    elif now < _RARE and after[0] - was * after[1] <= 1:
        finding = "too small to measure"
    elif noise.share_rose(before, after):
        finding = "regression"
    yield Check(
        figure=figure,
        stage=stage,
        baseline=was,
        value=now,
        finding=finding,
        title=title or figure.replace("_", " ").capitalize(),
        unit="share",
    )


@dataclass(frozen=True)
class _Percentile:
    value: float
    interval: Interval

    @classmethod
    def of(cls, spread: Spread, name: str) -> "_Percentile":
        return cls(getattr(spread, name), spread.intervals.get(name, (None, None)))


@dataclass(frozen=True)
class _Pair:
    """The baseline's stage and the other run's, at one load."""

    before: StageFigures
    after: StageFigures
    tolerance: float
    baseline: Summary

    def checks(self) -> Iterator[Check]:
        before, after = self.before, self.after
        overloaded = bool(before.rate and before.backlog_growing)
        # A search fails stages on purpose, at loads where latency is a matter of luck.
        searched_past = before.role != "load" and before.slo and before.slo.result != "pass"
        if before.concurrency or overloaded:
            yield from self._throughput()
        failures = [(s.requests.failed, s.requests.failed + s.requests.ok) for s in (before, after)]
        yield from _share("failure_rate", before.index, failures[0], failures[1], self.tolerance)
        if overloaded or searched_past:
            return
        yield from self._latencies()
        yield from self._groups()
        yield from self._scores()
        if before.slo and after.slo and "scout" not in (before.role, after.role):
            limits = {limit.limit: limit for limit in after.slo.limits}
            for limit in before.slo.limits:
                if limit.limit in limits:
                    yield from self._limit(limit, limits[limit.limit])

    def _throughput(self) -> Iterator[Check]:
        before = self.before
        if not (was := before.requests_per_s):
            return
        now = self.after.requests_per_s or 0
        fell = self._queue_grew_faster() if before.rate else self._fewer_answers()
        finding: Finding = "within noise"
        if now >= was * (1 - self.tolerance):
            finding = "within tolerance"
        elif fell is None:
            finding = "too few samples"
        # Each user may have one request on either side of the window's edge.
        elif fell and (was - now) * before.seconds > (before.concurrency or 0):
            finding = "regression"
        yield Check(
            figure="requests_per_s",
            stage=before.index,
            baseline=was,
            value=now,
            finding=finding,
            title="Requests/s",
            unit="per_s",
        )

    def _queue_grew_faster(self) -> bool | None:
        """Slices count requests by their start, which in an open loop is not the server's doing.

        So an overload is read from its waits, which climb all through both stages.
        """
        return noise.rose(self.before, self.after, lambda part: part.e2e_p50_ms, shaped=True)

    def _fewer_answers(self) -> bool | None:
        return noise.rose(self.after, self.before, lambda part: part.ok, shaped=False)

    @property
    def _timed(self) -> list[Measure]:
        return _LATENCIES + [m for m in own(self.baseline.measures) if m.kind == "latency"]

    def _latencies(self) -> Iterator[Check]:
        brief = {self.before.role, self.after.role} & {"scout", "flat-out"}
        for measure in self._timed:
            old, new = self.before.spread_of(measure), self.after.spread_of(measure)
            for name in ("p50", "p95", "p99"):
                if not (old and new):
                    break
                was, now = _Percentile.of(old, name), _Percentile.of(new, name)
                # Few runs have the samples for a p99, and a search's brief stages lack them for a
                # p95, so those count only where their intervals are apart.
                if name == "p50" or (name == "p95" and not brief) or _apart(was, now):
                    figure, title = f"{_path(measure)}.{name}", f"{measure.title} {name}"
                    yield self._latency(figure, title, measure, name, was, now)

    def _scores(self) -> Iterator[Check]:
        """The mean of each other measure that is better one way, or that a limit shows to be."""
        limits = self.before.slo.limits if self.before.slo else []
        ways = {x.metric: "higher" if x.is_floor else "lower" for x in limits}
        for measure in (m for m in own(self.baseline.measures) if m.kind != "latency"):
            old, new = self.before.spread_of(measure), self.after.spread_of(measure)
            if not (old and new and (better := measure.better or ways.get(measure.name))):
                continue
            finding: Finding = "regression" if noise.means_differ(old, new) else "within noise"
            worse = new.mean - old.mean if better == "lower" else old.mean - new.mean
            yield Check(
                figure=f"{_path(measure)}.mean",
                stage=self.before.index,
                baseline=old.mean,
                value=new.mean,
                finding=finding if worse > self.tolerance * abs(old.mean) else "within tolerance",
                title=f"{measure.title}, mean",
                unit=measure.unit,
            )

    def _groups(self) -> Iterator[Check]:
        """A small group's slowdown does not move the stage's own percentiles."""
        for dimension, groups in self.before.by.items():
            others = self.after.by.get(dimension, {})
            for value in (value for value in groups if value in others):
                for measure in self._timed:
                    old, new = groups[value].spread_of(measure), others[value].spread_of(measure)
                    if not (old and new):
                        continue
                    was, now = _Percentile.of(old, "p50"), _Percentile.of(new, "p50")
                    if _apart(was, now):
                        figure = f"by.{dimension}.{value}.{_path(measure)}.p50"
                        named = f"{measure.title} p50 of {dimension} {value}"
                        yield self._latency(figure, named, measure, "p50", was, now)

    def _limit(self, old: LimitResult, new: LimitResult) -> Iterator[Check]:
        found: list[Check] = []
        if old.metric in ("accuracy", "valid") and old.result == new.result and not old.group:
            return  # `quality_checks` has these, from more answers
        if old.threshold_ms is None:
            counts = (old.misses, old.samples), (new.misses, new.samples)
            found += _share(old.limit, self.before.index, *counts, self.tolerance, old.limit)
        elif old.observed is not None and new.observed is not None:
            was = _Percentile(old.observed, old.interval)
            now = _Percentile(new.observed, new.interval)
            part = "p50" if old.allowed >= 0.5 else "p95"
            measure = self.baseline.measure(old.metric)
            found.append(self._latency(old.limit, old.limit, measure, part, was, now))
        for check in found:
            # A search proves the highest rate that it can, so its proof may fail by chance.
            if (old.result, new.result, self.before.role) == ("pass", "fail", "load"):
                check.finding, check.title = "regression", f"{check.title} (now fails)"
            yield check

    def _latency(
        self,
        figure: str,
        title: str,
        measure: Measure,
        part: str,
        was: _Percentile,
        now: _Percentile,
    ) -> Check:
        """`part` is "p50" for a median, and otherwise names a tail."""
        alike = BUILT_IN.get(_WANDERS_AS.get(measure.name, ""), measure)
        name, shaped = "p50" if part == "p50" else "p95", self.before.whole_pattern
        rose = noise.rose(self.before, self.after, lambda s: s.percentile(alike, name), shaped)
        finding: Finding = "within noise"
        if now.value <= was.value * (1 + self.tolerance):
            finding = "within tolerance"
        elif (now.value - was.value) * MS_IN[measure.unit] <= self._least_ms(measure.name, part):
            finding = "too small to measure"
        elif was.interval[1] is None or now.interval[0] is None or rose is None:
            finding = "too few samples"
        elif rose and _apart(was, now):
            finding = "regression"
        return Check(
            figure=figure,
            stage=self.before.index,
            baseline=was.value,
            value=now.value,
            finding=finding,
            title=title,
            unit=measure.unit,
        )

    def _least_ms(self, metric: str, part: str) -> float:
        """The smallest difference that is not the machine's own."""
        least_ms = _LEAST_MEDIAN_MS
        if part != "p50":
            lags = [stage.generator.loop_lag_p99_ms for stage in (self.before, self.after)]
            lag_ms = max(_MOST_LAG_MS if lag is None else lag for lag in lags)
            least_ms = min(max(lag_ms, _LEAST_TAIL_MS), _MOST_LAG_MS)
        if metric == "tpot" and (tokens := self.before.output_tokens):
            least_ms /= max(tokens.p50 - 1, 1)  # the error is spread over the answer's gaps
        return least_ms


def _apart(was: _Percentile, now: _Percentile) -> bool:
    highest, lowest = was.interval[1], now.interval[0]
    return highest is not None and lowest is not None and lowest > highest


def _path(measure: Measure) -> str:
    return measure.key if measure.built_in else f"measures.{measure.name}"
