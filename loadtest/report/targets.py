"""A pipeline in the reports: each target's load and latency, its replicas and its bill."""

from collections.abc import Iterator

from loadtest.config.measures import BUILT_IN
from loadtest.figures.schema import StageFigures, Summary, Verdict
from loadtest.report.details import deciding_stages
from loadtest.report.stages import memory_columns, percentiles, server_columns, stage_name
from loadtest.report.table import Column, Section, Table, measured
from loadtest.report.text import MISSING, given, money, number, rate

_ENOUGH = (
    "A target that did not limit was not loaded to its own limit, so its replicas are enough, and "
    "may be more than enough. To find its limit, run it by itself."
)


def section(summary: Summary) -> Section | None:
    if not summary.targets:
        return None
    tables = [_loads(title, stage, summary) for title, stage in deciding_stages(summary).items()]
    if (verdict := summary.verdict) and verdict.capacity:
        tables.insert(0, _fleet(verdict, summary))
    return Section("The targets", tables=tables)


def _fleet(verdict: Verdict, summary: Summary) -> Table:
    def columns() -> Iterator[Column]:
        yield Column("tested", [f"{t.tested_replicas:,}" for t in each], "Replicas")
        yield Column(
            "needed", [f"{t.replicas:,}" if t.replicas else MISSING for t in each], "Replicas"
        )
        yield Column("a replica", [rate(t.carried_rps) for t in each], "Requests/s shown")
        prices = [given(t.pricing.price_per_hour) if t.pricing else MISSING for t in each]
        yield Column("an hour", prices, "Price")
        yield Column(
            "1,000 visits", [money(t.cost_per_thousand_visits, currency) for t in each], "Cost per"
        )
        yield Column(
            "month",
            [money(t.bill.total if t.bill else None, currency, exact=True) for t in each],
            "Cost per",
        )

    each, currency = verdict.targets.values(), summary.resolved.get("currency", "").upper() or None
    names = [name + " (limits)" * target.limiting for name, target in verdict.targets.items()]
    return Table("Fleet", [Column("Target", names, words=True), *measured(columns())], _ENOUGH)


def _loads(title: str, stage: StageFigures, summary: Summary) -> Table:
    groups = list(stage.targets.values())
    columns = [
        Column("per s", [number(group.requests_per_s) for group in groups], "Requests"),
        Column("in flight", [number(group.in_flight) for group in groups], "Requests"),
        Column("failed", [f"{group.requests.failed:,}" for group in groups], "Requests"),
        *percentiles(BUILT_IN["ttft"], groups, ("p50", "p95")),
        *percentiles(BUILT_IN["e2e"], groups, ("p50", "p95")),
        Column("queue", [number(group.telemetry.peak_waiting) for group in groups], "Peak"),
        *memory_columns(groups),
        *server_columns(groups),
    ]
    names = Column("Target", list(stage.targets), words=True)
    return Table(f"{title}, stage {stage_name(stage, summary)}", [names, *measured(columns)])
