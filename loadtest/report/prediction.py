"""What a report says of a prediction's fit, and of any sign-off's autoscaler."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import msgspec

from loadtest.cost.autoscaler import NOTICE_S
from loadtest.figures.schema import Summary
from loadtest.report import text
from loadtest.report.table import Column, Fact, Section, Table, measured
from loadtest.runs.fit import Fit, Range

T = TypeVar("T")
_LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "End to end"}


def section(summary: Summary) -> Section | None:
    if not summary.fit:
        return None
    fit = msgspec.convert(summary.fit, Fit, strict=False)
    tables = [_ranges_table(fit, summary), _fleet_table(fit, summary), _checks_table(fit)]
    paragraphs = [f"Outside what was measured: {way}" for way in fit.outside]
    if fit.settle:
        paragraphs.append(
            "Two commands end this section. The first confirms this prediction. The second is a "
            "shorter run that measures what the fit lacks: give it to 'loadtest predict' beside "
            "the other sources."
        )
    else:
        paragraphs.append("The command that ends this section confirms it on the real server.")
    return Section(
        "How far to trust this prediction",
        paragraphs,
        list(_facts(fit, summary)),
        [table for table in tables if table],
        commands=[fit.confirm, *([fit.settle] if fit.settle else [])],
    )


def _facts(fit: Fit, summary: Summary) -> Iterator[Fact]:
    evidence = "the server's own steps in" if fit.method == "steps" else "the figures of"
    stages = f"{fit.stages:,} stage{'s' * (fit.stages > 1)}"
    yield Fact("Fitted to", ", ".join(fit.sources), f"{evidence} {stages}")
    yield Fact("Median error", text.percent(fit.median_error), "on stages that the fit did not see")
    verdict = summary.verdict
    # `loadtest report` may since have judged the records by other limits.
    if (
        (span := fit.capacity_rps)
        and verdict
        and span.low <= (verdict.capacity_rps or -1) <= span.high
    ):
        between = f"{text.number(span.low)} to {text.number(span.high)} requests/s"
        yield Fact("Capacity's range", between, "for a replica; plan on the lower end")
    if fit.balancer:
        detail = "the load is the whole fleet's"
        if fit.even_split_rps and verdict and verdict.capacity_rps:
            detail = (
                f"each carries {verdict.capacity_rps / fit.even_split_rps:.0%} of the "
                f"{text.number(fit.even_split_rps)} requests/s that a replica carries alone"
            )
        yield Fact("Fleet", f"{summary.terms.tested_replicas} replicas, {fit.balancer}", detail)
    if kept := [name for name in fit.inherited if name in summary.flags]:
        yield Fact("Kept from the run", ", ".join(f"--{name}" for name in kept))


def _ranges_table(fit: Fit, summary: Summary) -> Table | None:
    stages = [stage for stage in summary.stages if stage.index in fit.ranges]
    if not stages:
        return None

    def cell(span: Range | None) -> str:
        return f"{text.number(span.low)}–{text.number(span.high)}" if span else text.MISSING

    names = [f"{stage.index + 1}: {text.load(stage, summary)}" for stage in stages]
    columns = _by_figure([fit.ranges[stage.index] for stage in stages], cell, ", ms")
    return Table("Predicted ranges", [Column("Stage", names, words=True), *columns])


def _fleet_table(fit: Fit, summary: Summary) -> Table | None:
    stage = next((stage for stage in summary.stages if stage.index == fit.fleet_stage), None)
    if not stage:
        return None
    columns = [
        Column("Balancer", [row.balancer for row in fit.fleet], words=True),
        *_by_figure([row.figures for row in fit.fleet], text.number, ", ms"),
        Column("Cached", [text.percent(row.cache_hit_rate) for row in fit.fleet]),
        Column("Failed", [text.percent(row.failure_rate) for row in fit.fleet]),
    ]
    note = (
        "Each is a short trial on the same arrivals. An even split is the simple figure: one "
        "replica with its share of the users, who always come back to it."
    )
    return Table(f"Balancers at {text.load(stage, summary)}, predicted", measured(columns), note)


def _checks_table(fit: Fit) -> Table:
    """The worst first, since a long table is cut short on a terminal."""
    checks = sorted(fit.checks, key=lambda check: -max(map(abs, check.errors.values()), default=0))

    def cell(error: float | None) -> str:
        return text.MISSING if error is None else f"{round(error * 100):+d}%"

    columns = _by_figure([check.errors for check in checks], cell)
    return Table(
        "The model's error on measured stages",
        [Column("Stage", [check.stage for check in checks], words=True), *columns],
        "Each was left out of the fit in turn. A minus sign means that the model was too quick.",
    )


def _by_figure(
    rows: Sequence[Mapping[str, T]], cell: Callable[[T | None], str], unit: str = ""
) -> list[Column]:
    return measured(
        Column(p, [cell(row.get(f"{name}_ms_{p}")) for row in rows], title + unit)
        for name, title in _LATENCIES.items()
        for p in ("p50", "p95")
    )


def autoscaler_section(summary: Summary) -> Section | None:
    if not (advice := summary.verdict and summary.verdict.autoscaler):
        return None
    facts = [
        Fact(
            "Scale at",
            f"{text.number(advice.target_in_flight)} requests in flight a replica",
            f"adds one at about {text.rate(advice.scales_at_rps)} requests/s each; "
            f"{text.number(advice.in_flight_at_capacity)} are in flight at capacity",
        ),
        Fact("Fewest replicas", f"{advice.min_replicas:,}"),
        Fact("Most replicas", f"{advice.max_replicas:,}")
        if advice.max_replicas
        else Fact("Most replicas", "unknown", "give --peak-rate"),
    ]
    if advice.cold_start_s is None:
        detail = "give --cold-start, the time until a new replica serves; the target has no reserve"
        return Section("Autoscaler", facts=[*facts, Fact("Reserve", "unknown", detail)])
    near_peak = f", {advice.reserve_replicas:,} near the peak" if advice.reserve_replicas else ""
    start = f"a cold start of {text.number(advice.cold_start_s)} s"
    if "cold-start" not in summary.flags:
        start += " (the process alone: --cold-start can add a new machine's)"
    detail = (
        f"already in the target; covers {start} and {NOTICE_S:g} s to notice, if traffic takes "
        f"{text.number(advice.doubling_s / 60)} min to double (--doubling-time)"
    )
    reserve = Fact(
        "Reserve", f"{text.percent(advice.reserve_share)} more replicas{near_peak}", detail
    )
    return Section("Autoscaler", facts=[*facts, reserve])
