"""The charts that have a point a stage: against load, and against the prompt's length."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from loadtest.config.measures import BUILT_IN, Measure
from loadtest.figures.schema import Interval, LimitResult, Measured, StageFigures, Summary
from loadtest.figures.sweep import wait_of
from loadtest.report.details import curve_stages
from loadtest.report.plot import Chart, Point, Series
from loadtest.report.stages import measures_shown, result_of, unit_cost, work_done
from loadtest.report.text import counts_visits, given, load, scale_of
from loadtest.verdict.capacity import load_of
from loadtest.workload.patterns import PATTERNS

_MARKS = {"fail": "cross", "inconclusive": "hollow", "invalid": "hollow"}
_FEWEST_USERS = 4  # a shorter axis would be ticked in fractions of a user

Reading: TypeAlias = Callable[[StageFigures], tuple[float | None, Interval | None]]


@dataclass(frozen=True)
class _Across:
    """What runs along a chart's foot, and what tells its lines apart."""

    name: str
    label: str
    x_of: Callable[[StageFigures], float | None]
    line_of: Callable[[StageFigures], str]
    uprights: Sequence[tuple[float, str]] = ()
    at_least: float = 0

    def chart(
        self, what: str, unit: str, series: list[Series], limit: tuple[float, str] | None = None
    ) -> Chart:
        title = f"{what} against {self.name}" + (f", {unit}" if unit else "")
        return Chart(title, self.label, series, limit, self.uprights, True, self.at_least)


def load_charts(summary: Summary, *, measures_only: bool = False) -> list[Chart]:
    """Each measure and cost against length and against load, and throughput against latency."""
    stages = sorted(curve_stages(summary), key=lambda stage: (_load(stage), _length(stage) or 0))
    if not stages or (len(stages) == 1 and not PATTERNS[summary.pattern].steady):
        return []
    by_load, by_length = _by_load(summary, stages), _by_length(summary)
    lengths, loads = {s.input_length for s in stages}, {load_of(s) for s in stages}
    ways = [by_length] * (len(lengths) > 1) + [by_load] * (len(loads) > 1 or len(lengths) == 1)
    charts = [chart for across in ways for chart in _measures(summary, stages, across)]

    if measures_only:
        return [chart for chart in charts if chart.has_points]
    charts += [_of_targets(summary, stages, by_load)] if len(lengths) == 1 else []
    wait = BUILT_IN[wait_of(stages[-1])[0]]
    p95 = _percentile(wait, "p95")
    by_latency = _Across("latency", f"{wait.title} p95, ms", lambda s: p95(s)[0], ways[-1].line_of)
    throughput = _lines(stages, by_latency, "", lambda s: (work_done(s, summary)[1], None))
    charts.append(by_latency.chart(work_done(stages[0], summary)[0], "", throughput))
    if summary.pricing:
        costs = _lines(stages, ways[-1], "", lambda s: (unit_cost(s.cost, summary)[1], None))
        name = unit_cost(stages[0].cost, summary)[0]
        charts.append(ways[-1].chart(name, summary.pricing.currency or "", costs))
    return [chart for chart in charts if chart.has_points]


def _by_load(summary: Summary, stages: Sequence[StageFigures]) -> _Across:
    closed = all(stage.concurrency for stage in stages)
    label = "Visits a second" if counts_visits(summary) else "Requests a second"
    if closed:
        label = f"{PATTERNS[summary.pattern].who.capitalize()}s"
    knee = summary.sweep.knee_stage if summary.sweep else None
    uprights = [(_load(stage), "capacity") for stage in stages if stage is summary.signed_stage]
    uprights = uprights or [(_load(stage), "knee") for stage in stages if stage.index == knee]
    reach = _FEWEST_USERS if closed else 0
    return _Across("load", label, _load, lambda stage: f"{stage.input_length} in", uprights, reach)


def _by_length(summary: Summary) -> _Across:
    def line_of(stage: StageFigures) -> str:
        return load(stage, summary).removesuffix(f", {stage.input_length} in")

    return _Across("prompt length", "Mean input tokens", _length, line_of)


def _measures(summary: Summary, stages: Sequence[StageFigures], across: _Across) -> Iterator[Chart]:
    """A chart for each limit at its own percentile, and at p95 for any other measure but work."""
    limits = next((stage.slo.limits for stage in stages if stage.slo), [])
    for measure in measures_shown(summary):
        median = _lines(stages, across, "p50", _percentile(measure, "p50"), faint=True)
        median = median if len(median) == 1 else []  # more would crowd the chart
        own, scale = [x for x in limits if x.metric == measure.name], scale_of(measure)
        for limit in own:
            below = limit.allowed if limit.is_floor else 1 - limit.allowed
            share = f"p{given(round(below * 100, 8))}"
            series = _lines(stages, across, share, _at_limit(limit, scale))
            series += median if share != "p50" and not limit.group else []
            level = (limit.threshold or 0) * scale
            what = f"{measure.title} {share}" + (f" ({limit.group})" if limit.group else "")
            yield across.chart(
                what, measure.unit, series, (level, f"SLO {given(level)} {measure.unit}")
            )
        if not own and measure.name != "itl" and measure.kind != "work":
            series = _lines(stages, across, "p95", _percentile(measure, "p95"))
            yield across.chart(f"{measure.title} p95", measure.unit, series + median)


def _of_targets(summary: Summary, stages: Sequence[StageFigures], across: _Across) -> Chart:
    def p95_of(name: str) -> Reading:
        return lambda s: (
            _percentile(BUILT_IN["e2e"], "p95")(s.targets[name])
            if name in s.targets
            else (None, None)
        )

    lines = [
        line for name in summary.targets for line in _lines(stages, across, name, p95_of(name))
    ]
    return across.chart("Each target's end to end p95", "ms", lines)


def _length(stage: StageFigures) -> float | None:
    return stage.input_tokens.mean if stage.input_tokens else None


def _load(stage: StageFigures) -> float:
    return load_of(stage) or stage.achieved_rate


def _at_limit(wanted: LimitResult, scale: int) -> Reading:
    def read(stage: StageFigures) -> tuple[float | None, Interval | None]:
        limits = stage.slo.limits if stage.slo else []
        found = next((limit for limit in limits if limit.limit == wanted.limit), None)
        return _scaled(scale, found.observed, found.interval) if found else (None, None)

    return read


def _percentile(
    measure: Measure, name: str
) -> Callable[[Measured], tuple[float | None, Interval | None]]:
    def read(figures: Measured) -> tuple[float | None, Interval | None]:
        if not (spread := figures.spread_of(measure)):
            return None, None
        return _scaled(scale_of(measure), getattr(spread, name), spread.intervals[name])

    return read


def _scaled(scale: int, value: float | None, ends: Interval) -> tuple[float | None, Interval]:
    value, low, high = (each and each * scale for each in (value, *ends))
    return value, (low, high)


def _lines(
    stages: Sequence[StageFigures],
    across: _Across,
    name: str,
    read: Reading,
    *,
    faint: bool = False,
) -> list[Series]:
    lines: dict[str, list[Point]] = {}
    for stage in stages:
        x, (y, interval) = across.x_of(stage), read(stage)
        if x is not None and y is not None:
            mark = _MARKS.get(result_of(stage), "solid")
            point = Point(x, y) if faint else Point(x, y, mark, interval)
            lines.setdefault(across.line_of(stage), []).append(point)
    return [
        Series(line if len(lines) > 1 else name, points, faint) for line, points in lines.items()
    ]
