"""`from_run = true`: a plan takes what it leaves out from the flags that its run was signed with.

The plan's text is filled in before it is read, so these values pass the same checks as any other.
"""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loadtest.cost.prices import hourly_cost
from loadtest.figures.schema import Pricing, Summary
from loadtest.tools.budget.keys import Keys, run_folder, switch
from loadtest.tools.budget.plan import RATE_KEYS, RUN_GROUPS
from loadtest.tools.budget.runs import Runs
from servers.errors import SetupError

_Table = dict[str, Any]


def fill_from_runs(written: _Table, folder: Path, runs: Runs) -> tuple[_Table, list[str], bool]:
    """The plan with its gaps filled, and a sentence on what each run gave.

    Last, whether a run's price was converted by a rate that the plan does not have. A bare price
    could then be in either currency.
    """
    filled, said, converted = copy.deepcopy(written), [], False
    for group, name, keys in _asking(written):
        if not (run := run_folder(keys, folder)):
            raise SetupError(f'{keys.name("from_run")} needs a run. Add run = "runs/NAME".')
        summary, table = runs.as_last_judged(run, keys.path), filled[group][name]
        own = _forecast(summary, keys) if group == "serving" else {}
        top: _Table = {}
        if pricing := summary.pricing:
            top = _money(summary, pricing, written, filled, keys)
            converted |= bool(pricing.exchange_rate)
            if "on_demand" not in keys:
                own["on_demand.price_per_hour"] = price = _price(pricing, written)
                table["on_demand"] = {"price_per_hour": price}
        table.update((key, value) for key, value in own.items() if "." not in key)
        filled.update(top)
        taken = ", ".join(f"{key} = {value}" for key, value in (own | top).items())
        said.append(f"{name}: Taken from its run: {taken or 'nothing, as it has no more to give'}.")
    return filled, said, converted and "exchange_rate" not in filled


def _asking(document: _Table) -> Iterator[tuple[str, str, Keys]]:
    for group in RUN_GROUPS:
        tables = Keys(document, "", None).table(group, None)
        for name in filter(tables.is_table, tables):
            if (keys := tables.table(name, None)).get("from_run", switch):
                yield group, name, keys


def _forecast(summary: Summary, keys: Keys) -> _Table:
    wanted = (
        ("headroom", "spares") if "hourly_rates" in keys else (*RATE_KEYS, "headroom", "spares")
    )
    signed = {flag.replace("-", "_"): text for flag, text in summary.flags.items()}
    return {key: signed[key] for key in wanted if key in signed and key not in keys}


def _money(
    summary: Summary, pricing: Pricing, written: _Table, filled: _Table, keys: Keys
) -> _Table:
    """An exchange rate comes only with its currency, or it would convert a plan's own rupees."""
    taken: _Table = {}
    if (
        not pricing.currency
        and "currency" in filled
        and not ("on_demand" in keys or "exchange_rate" in filled)
    ):
        raise SetupError(
            f"{keys.name('from_run')}: its run's price has no currency, and the budget is in "
            f"{filled['currency']}. Give exchange_rate, or its on_demand.price_per_hour."
        )
    if pricing.currency and "currency" not in filled:
        taken["currency"] = pricing.currency
        if pricing.exchange_rate and "exchange_rate" not in filled:
            taken["exchange_rate"] = summary.flags["exchange-rate"]
    elif pricing.currency and str(filled["currency"]).strip().upper() != pricing.currency:
        if "on_demand" not in keys:
            raise SetupError(
                f"{keys.name('from_run')}: its run is priced in {pricing.currency}, and the budget "
                f"is in {filled['currency']}. Give its on_demand.price_per_hour in the plan."
            )
        return taken
    if "tax" not in written:
        taken["tax"] = tax = f"{round(pricing.tax * 100, 8):g}%"
        if filled.get("tax", tax) != tax:
            raise SetupError(
                f"{keys.name('from_run')}: its run has a tax of {tax}, and another has "
                f"{filled['tax']}. Give tax at the top of the plan."
            )
    return taken


def _price(pricing: Pricing, written: _Table) -> str:
    """Left bare where it is for the plan's own exchange rate to convert."""
    if not pricing.currency or (pricing.exchange_rate and "exchange_rate" in written):
        return f"{pricing.price_per_hour:.15g}"
    converted = hourly_cost(pricing.price_per_hour, pricing.exchange_rate, tax=0)
    return f"{converted:.15g} {pricing.currency}"
