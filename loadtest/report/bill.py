"""The fleet's working, the monthly bill and the unit costs."""

from collections.abc import Iterator

from loadtest.figures.schema import Bill, Pricing, Summary
from loadtest.report.stages import cost_basis, cost_columns
from loadtest.report.table import Column, Table
from loadtest.report.text import amount, given, money, percent, rate, unit_name
from loadtest.verdict.fleet import shown_by


def fleet_working(summary: Summary) -> str:
    verdict, terms = summary.verdict, summary.terms
    if not (verdict and verdict.replicas and terms.peak):
        return ""
    peak, unit = terms.peak
    if verdict.targets:
        return (
            f"Each target's fleet is its part of {given(peak)} {unit_name(unit, verdict)} at the "
            "peak ÷ (what one of its replicas was shown to carry, less "
            f"{percent(terms.headroom)} headroom), rounded up, plus {terms.spares:,} spare."
        )
    each = f"{rate(shown_by(verdict)[unit])} a replica"
    if (stage := summary.signed_stage) and stage.whole_pattern and unit == "requests":
        each += " in the pattern's busiest stretch,"
    return (
        f"The fleet is {given(peak)} {unit_name(unit, verdict)} at the peak ÷ ({each} less "
        f"{percent(terms.headroom)} headroom), rounded up, plus {terms.spares:,} spare "
        f"= {verdict.replicas:,} replica{'' if verdict.replicas == 1 else 's'}."
    )


def money_tables(summary: Summary) -> Iterator[Table]:
    verdict, pricing = summary.verdict, summary.pricing
    if not (verdict and pricing):
        return
    if verdict.bill:
        yield _bill(verdict.bill, verdict.planned_bill, pricing, one_price=not verdict.targets)
    if not verdict.cost_at_capacity:
        return
    carried = "" if verdict.targets else f", {amount(verdict.capacity, verdict.unit)}"
    costs = {f"At capacity{carried}": verdict.cost_at_capacity}
    note = cost_basis(summary)
    if average := summary.terms.average_rate:
        if verdict.cost_at_average:
            costs[f"At the average, {given(average)} requests/s"] = verdict.cost_at_average
            paid_for = max(verdict.replicas or 0, verdict.planned_replicas or 0)
            note += f" The average pays for the whole fleet of {paid_for:,}, idle or not."
        else:
            note += " The fleet cannot carry --average-rate, so that has no cost."
    columns = cost_columns(
        list(costs.values()), summary, lambda price, _: money(price, pricing.currency)
    )
    yield Table("Unit cost", [Column("Load", list(costs), words=True), *columns], note)


def _bill(needed: Bill, planned: Bill | None, pricing: Pricing, one_price: bool) -> Table:
    price = given(pricing.price_per_hour)

    def lines(bill: Bill) -> dict[str, str]:
        amounts = [
            money(line, pricing.currency, exact=True)
            for line in (bill.before_tax, bill.tax, bill.total)
        ]
        if any("." in line for line in amounts):
            amounts = [line if "." in line else f"{line}.00" for line in amounts]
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
        return (found if one_price else {}) | dict(zip(names, amounts, strict=True))

    bills = {"": needed}
    if planned and planned.replicas != needed.replicas:
        bills = {"Needed": needed, "Planned": planned}
    names = list(lines(needed))
    columns = [Column(name, list(lines(bill).values())) for name, bill in bills.items()]
    return Table("Monthly bill", [Column("", names, words=True), *columns], "", len(names) - 1)
