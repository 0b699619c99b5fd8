"""A pipeline in the reports: each target's load and latency, its replicas and its bill."""

from collections.abc import Iterator

from loadtest.config.measures import BUILT_IN
from loadtest.figures.schema import Group, StageFigures, Summary, TargetVerdict
from loadtest.report.details import deciding_stages
from loadtest.report.stage_tables import memory_cells, server_cells
from loadtest.report.stages import percentiles, stage_name
from loadtest.report.table import Cell, Section, Table
from loadtest.report.text import MISSING, count, given, money, number, rate

_ENOUGH = (
    "A target that did not limit was not loaded to its own limit, so its replicas are enough, and "
    "may be more than enough. To find its limit, run it by itself."
)


def section(summary: Summary) -> Section | None:
    if not summary.targets:
        return None
    tables = []
    if (verdict := summary.verdict) and verdict.capacity:
        rows = (_fleet(name, target, summary) for name, target in verdict.targets.items())
        tables.append(Table.of("Fleet", rows, _ENOUGH))
    for title, stage in deciding_stages(summary).items():
        rows = (_load(n, stage.targets[n], stage) for n in summary.targets if n in stage.targets)
        tables.append(Table.of(f"{title}, stage {stage_name(stage, summary)}", rows))
    return Section("The targets", tables=[table for table in tables if table])


def _fleet(name: str, target: TargetVerdict, summary: Summary) -> Iterator[Cell]:
    currency = summary.resolved.get("currency", "").upper() or None
    pricing, bill = target.pricing, target.bill
    yield Cell("Target", name + " (limits)" * target.limiting)
    yield Cell("tested", count(target.tested_replicas), "Replicas")
    yield Cell("needed", count(target.replicas or None), "Replicas")
    yield Cell("a replica", rate(target.carried_rps), "Requests/s shown")
    yield Cell("an hour", given(pricing.price_per_hour) if pricing else MISSING, "Price")
    yield Cell("1,000 visits", money(target.cost_per_thousand_visits, currency), "Cost per")
    yield Cell("month", money(bill.total if bill else None, currency, exact=True), "Cost per")


def _load(name: str, group: Group, stage: StageFigures) -> Iterator[Cell]:
    yield Cell("Target", name)
    yield Cell("per s", number(group.requests_per_s), "Requests")
    yield Cell("in flight", number(group.in_flight), "Requests")
    yield Cell("failed", count(group.requests.failed), "Requests")
    yield from percentiles(BUILT_IN["ttft"], group, ("p50", "p95"))
    yield from percentiles(BUILT_IN["e2e"], group, ("p50", "p95"))
    yield Cell("queue", number(group.telemetry.peak_waiting), "Peak")
    yield from memory_cells(group)
    yield from server_cells(group, list(stage.targets.values()))
