"""Which charts a run gets, and their points."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from loadtest.analysis.capacity import load_of
from loadtest.analysis.figures import Interval, LimitResult, StageFigures, Summary
from loadtest.report.plot import Chart, Point, Series
from loadtest.report.sign_off import unit_cost
from loadtest.report.stages import LATENCIES, result_of, stage_name
from loadtest.report.text import given
from loadtest.runs.sample import Sample

_MOST_POINTS = 300
_MARKS = {"fail": "cross", "inconclusive": "hollow", "invalid": "hollow"}

Reading: TypeAlias = Callable[[StageFigures], tuple[float | None, Interval | None]]


def load_charts(summary: Summary) -> list[Chart]:
    """Latency against load, throughput against latency, and cost against load."""
    stages = [stage for stage in summary.stages if stage.role != "cost-split"]
    if not stages or (len(stages) == 1 and summary.pattern != "steady"):
        return []
    closed = all(stage.concurrency for stage in stages)
    x_label = "Users" if closed else "Arrivals a second"
    signed = summary.verdict.capacity_stage if summary.verdict else None
    capacity = [(_load(stage), "capacity") for stage in stages if stage.index == signed]

    def against_load(
        title: str, series: list[Series], limit: tuple[float, str] | None = None
    ) -> Chart:
        # A shorter axis would be ticked in fractions of a user.
        reach = 4 if closed else 0
        return Chart(
            title, x_label, series, limit, capacity, may_be_logarithmic=True, x_at_least=reach
        )

    charts = []
    limits = next((stage.slo.limits for stage in stages if stage.slo), [])
    for metric, name in LATENCIES.items():
        own = [limit for limit in limits if limit.metric == metric]
        for limit in own:
            share = f"p{given(round(100 - limit.allowed * 100, 8))}"
            series = _lines(stages, share, _at_limit(limit))
            if len(series) == 1 and share != "p50":
                series += _lines(stages, "p50", _percentile(metric, "p50"), faint=True)
            level = (limit.threshold_ms or 0, f"SLO {given(limit.threshold_ms or 0)} ms")
            charts.append(against_load(f"{name} {share} against load, ms", series, level))
        if not own and metric != "itl":
            series = _lines(stages, "p95", _percentile(metric, "p95"))
            if len(series) == 1:
                series += _lines(stages, "p50", _percentile(metric, "p50"), faint=True)
            charts.append(against_load(f"{name} p95 against load, ms", series))

    unit, field = {
        "llm": ("Output tokens/s", "output_tokens_per_s"),
        "vision": ("Images/s", "images_per_s"),
    }.get(summary.kind, ("Requests/s", "requests_per_s"))
    throughput = _lines(
        stages,
        "",
        lambda s: (getattr(s, field), None),
        lambda s: s.e2e_ms.p95 if s.e2e_ms else None,
    )
    charts.append(
        Chart(f"{unit} against latency", "End to end p95, ms", throughput, may_be_logarithmic=True)
    )
    if summary.pricing:
        name = unit_cost(stages[0], summary)[0]
        currency = f", {summary.pricing.currency}" if summary.pricing.currency else ""
        costs = _lines(stages, "", lambda stage: (unit_cost(stage, summary)[1], None))
        charts.append(against_load(f"{name} against load{currency}", costs))
    return _drawable(charts)


def time_charts(summary: Summary, samples: Sequence[Sample]) -> list[Chart]:
    """Latency over a spike, soak or replay, and memory over the whole run."""
    charts: list[Chart] = []
    if summary.pattern != "steady":
        for stage in summary.stages:
            charts += _latency_over_time(stage, summary)
    unit_s, unit = _time_unit(max((sample.at_s for sample in samples), default=0))

    def readings(name: str, field: str, scale: float) -> Series:
        found = [s for s in samples if field in s.values]
        points = [Point(s.at_s / unit_s, s.values[field] * scale) for s in found]
        return Series(name, _peaks(points))

    fields = {"RAM": "rss_bytes", "GPU": "gpu_memory_bytes"}
    largest = max((s.values.get(f, 0) for s in samples for f in fields.values()), default=0)
    scale, size = (2**-30, "GiB") if largest >= 2**30 else (2**-20, "MiB")
    memory = [readings(name, field, scale) for name, field in fields.items()]
    cache = [readings("", "kv_cache_fraction", 100)]
    charts.append(Chart(f"Server memory over time, {size}", f"{unit} into the run", memory))
    charts.append(Chart("KV cache in use over time, %", f"{unit} into the run", cache))
    return _drawable(charts)


def _latency_over_time(stage: StageFigures, summary: Summary) -> Iterator[Chart]:
    unit_s, unit = _time_unit(stage.seconds)
    half_s = stage.seconds / max(len(stage.timeline), 1) / 2
    uprights = []
    if stage.recovery:
        burst = stage.recovery.burst
        uprights = [
            (burst.start_s / unit_s, "burst"),
            ((burst.start_s + burst.seconds) / unit_s, ""),
        ]

    def line(name: str, field: str, *, faint: bool = False) -> Series:
        values = [(part.start_s + half_s, getattr(part, field)) for part in stage.timeline]
        mark = "solid" if len(values) == 1 else ""
        return Series(name, [Point(x / unit_s, y, mark) for x, y in values if y is not None], faint)

    which = f", stage {stage_name(stage, summary)}" if len(summary.stages) > 1 else ""
    x_label = f"{unit} into the window{which}"
    for metric in ("ttft", "e2e"):
        series = [line("p95", f"{metric}_p95_ms"), line("p50", f"{metric}_p50_ms", faint=True)]
        limits = stage.slo.limits if stage.slo else []
        level = next(
            (
                (limit.threshold_ms, f"SLO {limit.limit}")
                for limit in limits
                if limit.metric == metric and limit.threshold_ms
            ),
            None,
        )
        yield Chart(f"{LATENCIES[metric]} over time, ms", x_label, series, level, uprights)
    if stage.requests.failed:
        yield Chart("Failed requests over time", x_label, [line("", "failed")], None, uprights)


def _load(stage: StageFigures) -> float:
    return load_of(stage) or stage.achieved_rate


def _at_limit(wanted: LimitResult) -> Reading:
    def read(stage: StageFigures) -> tuple[float | None, Interval | None]:
        limits = stage.slo.limits if stage.slo else []
        found = next((limit for limit in limits if limit.limit == wanted.limit), None)
        return (found.observed_ms, found.interval_ms) if found else (None, None)

    return read


def _percentile(metric: str, name: str) -> Reading:
    def read(stage: StageFigures) -> tuple[float | None, Interval | None]:
        spread = getattr(stage, f"{metric}_ms")
        return (getattr(spread, name), spread.intervals.get(name)) if spread else (None, None)

    return read


def _lines(
    stages: Sequence[StageFigures],
    name: str,
    read: Reading,
    x_of: Callable[[StageFigures], float | None] = _load,
    *,
    faint: bool = False,
) -> list[Series]:
    """A line for each input length, in rising order of load."""
    lines: dict[str | None, list[Point]] = {}
    for stage in sorted(stages, key=_load):
        x, (y, interval) = x_of(stage), read(stage)
        if x is not None and y is not None:
            mark = _MARKS.get(result_of(stage), "solid")
            point = Point(x, y) if faint else Point(x, y, mark, interval)
            lines.setdefault(stage.input_length, []).append(point)
    return [
        Series(f"{length} in" if len(lines) > 1 else name, points, faint)
        for length, points in lines.items()
    ]


def _peaks(points: list[Point]) -> list[Point]:
    """Thinned out by keeping the highest of each stretch, so that no peak is lost."""
    step = math.ceil(len(points) / _MOST_POINTS) or 1
    return [max(points[i : i + step], key=lambda p: p.y) for i in range(0, len(points), step)]


def _time_unit(seconds: float) -> tuple[int, str]:
    if seconds >= 3 * 3600:
        return 3600, "Hours"
    return (60, "Minutes") if seconds >= 300 else (1, "Seconds")


def _drawable(charts: list[Chart]) -> list[Chart]:
    return [chart for chart in charts if any(series.points for series in chart.series)]
