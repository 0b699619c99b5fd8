"""A closer look at single stages: groups, recovery, drift and each limit."""

from collections.abc import Iterator, Sequence

from loadtest.config.measures import BUILT_IN, own
from loadtest.figures.schema import Group, LimitResult, StageFigures, Summary
from loadtest.report.stages import (
    NOT_A_QUOTE,
    percentiles,
    quotable,
    result_of,
    stage_money,
    stage_name,
)
from loadtest.report.table import Column, Table, measured
from loadtest.report.text import MISSING, in_unit, number, percent, rate, size
from loadtest.verdict.capacity import find_capacity, load_of
from loadtest.verdict.cautions import drifting
from loadtest.workload.patterns import PATTERNS

FAILED = "The lowest load that failed"


def is_search(summary: Summary) -> bool:
    return any(stage.role in ("scout", "proof") for stage in summary.stages)


def curve_stages(summary: Summary) -> list[StageFigures]:
    """Without those that only served to measure something else."""
    return [s for s in summary.counted_stages if s.role not in ("cost-split", "flat-out")]


def main_stage(summary: Summary) -> StageFigures | None:
    """The stage that is signed for, or a sweep's knee, or else the heaviest sound one."""
    knee = summary.sweep.knee_stage if summary.sweep else None
    return summary.signed_stage or max(
        curve_stages(summary),
        key=lambda s: (s.index == knee, s.valid, s.requests.ok > 0, load_of(s), _prompt_size(s)),
        default=None,
    )


def _prompt_size(stage: StageFigures) -> float:
    return stage.input_tokens.mean if stage.input_tokens else 0


def breakdowns(summary: Summary, *, every_stage: bool) -> Iterator[Table]:
    """Groups come from the main stage alone, unless `every_stage` of a fixed plan is wanted."""
    main = main_stage(summary)
    for stage in summary.counted_stages:
        where = f"stage {stage_name(stage, summary)}" + ("" if stage.valid else " (invalid)")
        if stage is main or (every_stage and stage.role == "load"):
            for dimension, groups in stage.by.items():
                if every_stage or not (summary.targets and dimension in ("host", "task", "model")):
                    yield _groups(f"By {dimension}, {where}", dimension, groups, stage, summary)
        if stage.recovery:
            yield _pairs(f"Recovery, {where}", list(_recovery(stage)))
        if stage.drift and (PATTERNS[summary.pattern].fits_drift or drifts(stage)):
            yield _drift(f"Drift, {where}", stage)


def drifts(stage: StageFigures) -> bool:
    return any(drift.significant and drift.per_hour > 0 for drift in stage.drift.values())


def deciding_stages(summary: Summary) -> dict[str, StageFigures]:
    """The stages that the verdict rests on, by what each is to it."""
    if not (main := main_stage(summary)):
        return {}
    signed = summary.signed_stage
    peers = [s for s in curve_stages(summary) if not signed or s.input_length == main.input_length]
    broke = find_capacity(peers, confirm=False).broke
    found = {"The load carried" if summary.predicted else "The load signed for": signed}
    found[FAILED] = broke
    shown = {title: stage for title, stage in found.items() if stage}
    return shown or {"The heaviest load": main}


def limit_tables(summary: Summary) -> Iterator[Table]:
    for title, stage in deciding_stages(summary).items():
        if not stage.slo:
            continue
        limits = stage.slo.limits
        columns = [
            Column("Limit", [limit.limit for limit in limits], words=True),
            Column("Result", [limit.result for limit in limits], words=True),
            Column("Measured", [_observed(limit) for limit in limits], words=True),
            Column("Interval", [_interval(limit) for limit in limits]),
            Column("Missed", [f"{x.misses:,} of {x.samples:,}" for x in limits]),
        ]
        # A stage can fall short with every limit met, which the rows alone would not explain.
        unexplained = stage.slo.result not in ("pass", *(limit.result for limit in limits))
        note = stage.slo.reason if unexplained else ""
        yield Table(f"{title}, stage {stage_name(stage, summary)}", columns, note)


def reasons_table(summary: Summary) -> Table | None:
    stages = [s for s in summary.counted_stages if s.valid and s.slo and s.slo.result != "pass"]
    if not stages:
        return None
    return Table(
        "Stages that did not pass",
        [
            Column("Stage", [stage_name(stage, summary) for stage in stages], words=True),
            Column("SLO", [result_of(stage) for stage in stages], words=True),
            Column("Why", [stage.slo.reason for stage in stages if stage.slo], words=True),
        ],
    )


def _observed(limit: LimitResult) -> str:
    """A failed request misses a limit on time, but has no time to move its percentile."""
    if limit.threshold is None:
        return percent(limit.observed_share)
    if limit.observed is None:
        return "all failed" if limit.failed else MISSING
    time = in_unit(limit.observed, limit.unit)
    if limit.failed and limit.result != "pass":
        return f"{time} without the {percent(limit.failed / limit.samples)} that failed"
    return time


def _interval(limit: LimitResult) -> str:
    low, high = (None if end is None else in_unit(end, limit.unit) for end in limit.interval)
    if high is None:
        return f"{low} or more" if low else MISSING
    return f"{low.removesuffix(f' {limit.unit}')} to {high}" if low else f"up to {high}"


def _groups(
    title: str, dimension: str, by_name: dict[str, Group], stage: StageFigures, summary: Summary
) -> Table:
    groups = list(by_name.values())
    columns = [
        Column("ok", [f"{group.requests.ok:,}" for group in groups], "Requests"),
        Column("failed", [f"{group.requests.failed:,}" for group in groups], "Requests"),
    ]
    for measure in (BUILT_IN["ttft"], BUILT_IN["e2e"], *own(summary.measures)):
        columns += percentiles(measure, groups, ("p50", "p95"))
    tokens = "Est. tokens" if stage.tokens_estimated else "Mean tokens"
    for name, field in (("in", "input_tokens"), ("out", "output_tokens")):
        spreads = [getattr(group, field) for group in groups]
        columns.append(Column(name, [number(s.mean if s else None) for s in spreads], tokens))
    costs = [stage_money(group.cost_per_request, stage, summary) for group in groups]
    columns.append(Column("request", costs, "Cost per"))
    names = Column(dimension.capitalize(), list(by_name), words=True)
    starred = not quotable(stage, summary) and any(cost != MISSING for cost in costs)
    return Table(title, [names, *measured(columns)], NOT_A_QUOTE if starred else "")


def _pairs(title: str, pairs: Sequence[tuple[str, str]]) -> Table:
    names, values = map(list, zip(*pairs, strict=True))
    return Table(title, [Column("", names, words=True), Column("", values, words=True)])


def _recovery(stage: StageFigures) -> Iterator[tuple[str, str]]:
    def took(seconds: float | None) -> str:
        return "not seen by the end of the stage" if seconds is None else f"{number(seconds)} s"

    if not (found := stage.recovery):
        return
    burst = found.burst
    yield "Burst", f"{rate(burst.rate)}/s for {rate(burst.seconds)} s, from {rate(burst.start_s)} s"
    if found.normal_ms is None:
        yield "Time to recover", "unknown: no request ended before the burst to show what is normal"
    else:
        metric = "TTFT" if stage.ttft_ms else "end to end"
        yield "Normal latency", f"{metric} under {number(found.normal_ms)} ms"
        yield "Time to recover from the burst", took(found.recovery_s)
    if found.restarted:
        yield "Outage, until the next answer", took(found.outage_s)
        yield "Outage, until normal latency", took(found.outage_recovery_s)


def _drift(title: str, stage: StageFigures) -> Table:
    def cells(field: str) -> list[str]:
        values = {name: getattr(drift, field) for name, drift in stage.drift.items()}
        return [size(v) if "bytes" in name else f"{number(v)} ms" for name, v in values.items()]

    trends = [
        ("rising" if drift.per_hour > 0 else "falling") if drift.significant else "within noise"
        for drift in stage.drift.values()
    ]
    return Table(
        title,
        [
            Column("Figure", [drifting(name)[0] for name in stage.drift], words=True),
            Column("Start", cells("start")),
            Column("End", cells("end")),
            Column("Per hour", cells("per_hour")),
            Column("Trend", trends, words=True),
        ],
        "Per hour extends the line fitted to a shorter window." if stage.seconds < 3600 else "",
    )
