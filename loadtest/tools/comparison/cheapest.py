"""The cheapest of several runs that pass."""

from collections.abc import Mapping, Sequence

from loadtest.report.notices import origin
from loadtest.tools.comparison.entry import Entry


def cheapest(entries: Sequence[Entry], left_out: Mapping[str, str]) -> tuple[str | None, str]:
    """Its name and the reason. `left_out` says why some runs, by name, may not be ranked."""
    if not any(entry.summary.verdict for entry in entries):
        return None, "No run has an SLO to pass."
    passed = [e for e in entries if e.summary.verdict and e.summary.verdict.result == "pass"]
    ranked = [entry for entry in passed if entry.name not in left_out]
    name, reason = None, "No other run passes." if passed else "No run passes."
    if ranked:
        name, reason = _ranked(ranked)
    notes = [f"{e.name} is left out: {left_out[e.name]}." for e in passed if e.name in left_out]
    return name, " ".join([reason, *notes] if ranked else [*notes, reason])


def _ranked(entries: Sequence[Entry]) -> tuple[str | None, str]:
    first = entries[0]
    if unpriced := [entry.name for entry in entries if not entry.summary.pricing]:
        return None, f"No price was given for {', '.join(unpriced)}."
    if len({(entry.settings.currency, entry.settings.tax) for entry in entries}) > 1:
        return None, "Their currencies or taxes differ. Price them alike with 'loadtest report'."
    if not all(entry.has_slo_of(first) for entry in entries):
        return None, "The runs that pass differ in SLO. Judge them alike with 'loadtest report'."

    verdicts = {e.name: e.summary.verdict for e in entries if e.summary.verdict}
    if len({verdict.unit for verdict in verdicts.values()}) > 1:
        return None, "They are signed in different units, such as users and requests a second."
    fleets = {(e.summary.terms.peak, e.settings.headroom, e.settings.spares) for e in entries}
    billed = first.settings.peak and all(v.monthly_cost is not None for v in verdicts.values())
    if billed and len(fleets) == 1:
        basis, costs = "monthly cost", {name: v.monthly_cost for name, v in verdicts.items()}
    else:
        in_visits = any(verdict.unit == "visits" for verdict in verdicts.values())
        basis = f"cost of a {'visit' if in_visits else 'request'} at capacity"
        field = "per_thousand_visits" if in_visits else "per_request"
        costs = {n: getattr(v.cost_at_capacity, field, None) for n, v in verdicts.items()}
    priced = {name: cost for name, cost in costs.items() if cost is not None}
    if not priced:
        return None, "No cost was measured."
    name, *level = (name for name, cost in priced.items() if cost == min(priced.values()))
    reason = f"By {basis}" + (f", level with {', '.join(level)}" if level else "")
    reason = "It is the only one" if len(entries) == 1 else reason
    return name, f"{reason}{origin(first.summary)}."
