"""What a reader needs first: what was tested, what to beware of, the verdict and the bill."""

from collections.abc import Iterator

from loadtest.analysis.figures import Bill, Pricing, StageFigures, Summary
from loadtest.config.settings import parse_settings
from loadtest.report.details import main_stage
from loadtest.report.stages import cost_basis, cost_columns, stage_numbers
from loadtest.report.table import Column, Fact, Table
from loadtest.report.text import MISSING, given, load, money, number, percent, rate


def subject(summary: Summary) -> str:
    server = summary.server
    how = [text for text in (server.provider, server.precision) if text]
    return f"{server.model} on {server.adapter}" + (f" ({', '.join(how)})" if how else "")


def notices(summary: Summary) -> Iterator[tuple[str, str]]:
    """What every format says before any figure."""
    if summary.server.simulated:
        yield "Simulated", "These figures come from a simulator, not from a real server."
    if not summary.complete:
        yield "Incomplete", f"{summary.problem or ''} Do not sign off on this run.".strip()
    if invalid := [stage for stage in summary.stages if not stage.valid]:
        proves = "proves" if len(invalid) == 1 else "prove"
        yield "Invalid", f"{_stages(invalid)} {proves} nothing about the server; see the warnings."
    if any(stage.tokens_estimated for stage in summary.stages):
        yield "Estimated", "The server sent no usage, so figures per token are estimates."


def starts(summary: Summary) -> Iterator[Fact]:
    server = summary.server
    for name, seconds in (("Cold start", server.cold_start_s), ("Warm start", server.warm_start_s)):
        if seconds is not None:
            yield Fact(name, f"{number(seconds)} s")
    if server.first_request_ms is not None and summary.kind == "vision":
        yield Fact("First request", f"{number(server.first_request_ms)} ms")


def warnings(summary: Summary) -> list[str]:
    """A warning that several stages share is given once."""
    seen: dict[str, list[StageFigures]] = {}
    for stage in summary.stages:
        for warning in stage.warnings:
            seen.setdefault(warning, []).append(stage)
    return [*summary.warnings, *(f"{_stages(s)}: {warning}" for warning, s in seen.items())]


def outcome(summary: Summary) -> tuple[str, str]:
    """The verdict's word and its reason. A run with no SLO is measured, and never passes."""
    if summary.verdict:
        return summary.verdict.result, summary.verdict.reason
    if not summary.complete:
        return "inconclusive", "The run is incomplete."
    if not any(stage.requests.ok for stage in summary.stages):
        return "inconclusive", "No request succeeded, so nothing was measured."
    if not all(stage.valid for stage in summary.stages):
        return "inconclusive", "Not every stage is valid."
    return "measured", "No SLO was given, so there is no verdict. --slo adds one."


def headline(summary: Summary) -> list[Fact]:
    """Capacity, replicas, monthly cost and the limiting SLO."""
    if not (verdict := summary.verdict):
        return []
    settings = parse_settings(summary.flags)
    fails_at = verdict.capacity_upper_rps and f"fails at {rate(verdict.capacity_upper_rps)}/s"
    if verdict.capacity_rps is None:
        return [
            Fact("Capacity", MISSING, fails_at or "none was shown"),
            Fact("Replicas", MISSING),
            Fact("Monthly cost", MISSING),
            Fact("Limiting SLO", verdict.limiting or MISSING),
        ]
    fleet = "as planned; no --peak-rate checks it" if verdict.replicas else "needs --peak-rate"
    if settings.peak_rate:
        fleet = f"for a peak of {given(settings.peak_rate)}/s"
        fleet += f"; {verdict.planned_replicas:,} planned" if verdict.planned_replicas else ""
    pricing = summary.pricing
    cost = "needs --peak-rate" if pricing else "needs --price-per-hour"
    if pricing and verdict.bill:
        cost = f"with {percent(pricing.tax)} tax" if pricing.tax else "no tax added"
        cost += "" if pricing.currency else ", in the currency of the price"
    return [
        Fact(
            "Capacity",
            f"{rate(verdict.capacity_rps)}/s",
            f"requests, for one replica; {fails_at or 'no higher rate failed'}",
        ),
        Fact("Replicas", f"{verdict.replicas:,}" if verdict.replicas else MISSING, fleet),
        Fact(
            "Monthly cost",
            money(verdict.monthly_cost, pricing.currency if pricing else None, exact=True),
            cost,
        ),
        Fact(
            "Limiting SLO",
            verdict.limiting or MISSING,
            "the first to break" if verdict.limiting else "none was shown to break",
        ),
    ]


def hints(summary: Summary) -> str:
    found = summary.verdict.hints if summary.verdict else []
    return f"Where it first failed: {' '.join(found)}" if found else ""


def best_figures(summary: Summary) -> list[Fact]:
    """What leads the page of a run with no SLO."""
    if not (stage := main_stage(summary)) or not stage.valid or not stage.requests.ok:
        return []
    where = "over the whole stage"
    if summary.pattern in ("steady", "soak"):
        where = f"at {load(stage, summary)}"
    facts = [Fact("Requests/s", number(stage.requests_per_s), where)]
    if stage.recovery and stage.recovery.normal_ms is not None:
        seconds = stage.recovery.recovery_s
        took = "not seen" if seconds is None else f"{number(seconds)} s"
        facts.append(Fact("Time to recover", took, "from the end of the burst"))
    elif stage.output_tokens_per_s:
        facts.append(Fact("Output tokens/s", number(stage.output_tokens_per_s), where))
    elif stage.accuracy:
        facts.append(Fact("Accuracy", percent(stage.accuracy.share), where))
    name, spread = ("TTFT", stage.ttft_ms) if stage.ttft_ms else ("End to end", stage.e2e_ms)
    if spread:
        facts.append(Fact(f"{name} p95", f"{number(spread.p95)} ms", where))
    if summary.pricing:
        name, amount = unit_cost(stage, summary)
        cost = money(amount, summary.pricing.currency)
        facts.append(Fact(name, cost, f"{where}, with no limit on latency"))
    return facts


def unit_cost(stage: StageFigures, summary: Summary) -> tuple[str, float | None]:
    if summary.kind == "vision":
        return "Cost per 1,000 images", stage.cost.per_thousand_images
    return "Cost per million tokens", stage.cost.per_million_tokens


def fleet_working(summary: Summary) -> str:
    verdict, settings = summary.verdict, parse_settings(summary.flags)
    if not (verdict and verdict.capacity_rps and verdict.replicas and settings.peak_rate):
        return ""
    return (
        f"The fleet is {given(settings.peak_rate)}/s at the peak ÷ ({rate(verdict.capacity_rps)}/s "
        f"less {percent(settings.headroom)} headroom), rounded up, plus {settings.spares:,} spare "
        f"= {verdict.replicas:,} replica{'' if verdict.replicas == 1 else 's'}."
    )


def money_tables(summary: Summary) -> Iterator[Table]:
    verdict, pricing = summary.verdict, summary.pricing
    if not (verdict and pricing):
        return
    if verdict.bill:
        yield _bill(verdict.bill, verdict.planned_bill, pricing)
    if not verdict.cost_at_capacity:
        return
    costs = {f"At capacity, {rate(verdict.capacity_rps)}/s": verdict.cost_at_capacity}
    note = cost_basis(summary)
    if average := parse_settings(summary.flags).average_rate:
        if verdict.cost_at_average:
            costs[f"At the average, {given(average)}/s"] = verdict.cost_at_average
            note += " The average pays for the whole fleet, idle or not."
        else:
            note += " The fleet cannot carry --average-rate, so that has no cost."
    columns = cost_columns(
        list(costs.values()), summary, lambda amount, _: money(amount, pricing.currency)
    )
    yield Table("Unit cost", [Column("Load", list(costs), words=True), *columns], note)


def _bill(needed: Bill, planned: Bill | None, pricing: Pricing) -> Table:
    price = given(pricing.price_per_hour)

    def lines(bill: Bill) -> dict[str, str]:
        amounts = [
            money(amount, pricing.currency, exact=True)
            for amount in (bill.before_tax, bill.tax, bill.total)
        ]
        if any("." in amount for amount in amounts):
            amounts = [amount if "." in amount else f"{amount}.00" for amount in amounts]
        found = {
            "Replicas": f"{bill.replicas:,}",
            "× hours a month": given(bill.hours),
            "× price an hour": price
            if len(price.partition(".")[2]) > 1
            else f"{pricing.price_per_hour:,.2f}",
        }
        if pricing.exchange_rate:
            found[f"× exchange rate to {pricing.currency}"] = given(pricing.exchange_rate)
        names = ("Before tax", f"Tax at {given(round(pricing.tax * 100, 8))}%", "Total a month")
        return found | dict(zip(names, amounts, strict=True))

    bills = {"": needed}
    if planned and planned.replicas != needed.replicas:
        bills = {"Needed": needed, "Planned": planned}
    names = list(lines(needed))
    columns = [Column(name, list(lines(bill).values())) for name, bill in bills.items()]
    return Table("Monthly bill", [Column("", names, words=True), *columns], "", len(names) - 1)


def _stages(stages: list[StageFigures]) -> str:
    return f"Stage{'' if len(stages) == 1 else 's'} {stage_numbers(stages)}"
