"""Runs side by side. The first is the baseline."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Literal

import msgspec

from loadtest.analysis.figures import Summary
from loadtest.analysis.summary import summarise
from loadtest.comparison.regression import Check, capacity_check, checks, stages_by_load
from loadtest.config.options import OPTIONS, SIGN_OFF
from loadtest.config.settings import Flags, Settings, parse_settings
from loadtest.runs.folder import Reader

# fmt: off
_WORKLOAD_FLAGS = (
    "input-tokens", "output-tokens", "shared-prefix", "dataset", "turns", "think-time", "images",
    "images-per-request", "uplink", "endpoint", "arrivals", "burstiness", "trace", "speed-up",
    "spike-rate", "spike-time",
)
# fmt: on
_PATH_FLAGS = ("dataset", "images", "trace")
_LENGTH_TOLERANCE = 0.1


@dataclass(frozen=True)
class Entry:
    name: str
    summary: Summary
    settings: Settings
    answers: dict[str, str]  # each item's most frequent answer


class Standing(msgspec.Struct, kw_only=True):
    """One run against the baseline."""

    name: str
    simulated: bool
    checks: list[Check] = []
    agreement: float | None = None  # the share of items that got the baseline's answer
    items_in_common: int = 0
    scaling_efficiency: float | None = None


class Comparison(msgspec.Struct, kw_only=True):
    result: Literal["pass", "regression", "inconclusive"]
    reason: str
    tolerance: float
    runs: list[Standing]
    cheapest: str | None
    cheapest_reason: str
    scaling_basis: str | None
    warnings: list[str]


def read_entry(folder: Path, name: str) -> Entry:
    """Derived again from the records, as it was last judged and priced. Nothing is written."""
    summary = summarise(folder, _later_flags(folder))
    seen: dict[str, Counter[str]] = defaultdict(Counter)
    for request in Reader(folder).requests() if summary.kind == "vision" else ():
        for grade in request.grades:
            if grade.item is not None and grade.predicted is not None:
                seen[grade.item][grade.predicted] += 1
    answers = {item: counts.most_common(1)[0][0] for item, counts in seen.items()}
    return Entry(name, summary, parse_settings(summary.flags), answers)


def compare(entries: Sequence[Entry], tolerance: float, replicas: Sequence[int] = ()) -> Comparison:
    """`replicas` says how many each run was served by, and holds a 1."""
    baseline, *others = entries
    runs = [Standing(name=baseline.name, simulated=baseline.summary.server.simulated)]
    runs += [_standing(baseline, entry, tolerance) for entry in others]
    unsound = [reason for entry in entries for reason in _unsound(entry)]
    if not any(stage.requests.ok for stage in baseline.summary.stages):
        unsound.append(f"No request of the baseline, {baseline.name}, succeeded.")
    unlike = [reason for entry in others for reason in _unlike(baseline, entry)]
    cautions = [caution for entry in others for caution in _cautions(baseline, entry)]
    basis = _add_scaling(runs, entries, replicas, cautions) if replicas else None
    cheapest, cheapest_reason = _cheapest(entries)

    regressed = [run.name for run in runs if any(c.finding == "regression" for c in run.checks)]
    unproved = [reason for run in runs[1:] for reason in _unproved(run)]
    result: Literal["pass", "regression", "inconclusive"] = "inconclusive"
    if unsound:
        reason = " ".join(unsound)
    elif unlike:
        reason = "The runs did different work, so a change in their figures shows no regression."
    elif regressed:
        result = "regression"
        reason = f"Worse than {baseline.name}, beyond tolerance and noise: {', '.join(regressed)}."
    elif unproved:
        reason = " ".join(unproved)
    else:
        result = "pass"
        reason = f"No run is worse than {baseline.name} beyond both tolerance and noise."
    if unsound or unlike:
        for run in runs:
            run.checks = []
    return Comparison(
        result=result,
        reason=reason,
        tolerance=tolerance,
        runs=runs,
        cheapest=cheapest,
        cheapest_reason=cheapest_reason,
        scaling_basis=basis,
        warnings=unlike + cautions,
    )


def _later_flags(folder: Path) -> Flags:
    """`loadtest report` leaves run.json alone, and keeps its changes in summary.json."""

    class Written(msgspec.Struct):
        flags: dict[str, str]

    try:
        flags = msgspec.json.decode((folder / "summary.json").read_bytes(), type=Written).flags
    except (OSError, ValueError, RecursionError):
        return {}
    later = {option.name: flags[option.name] for option in SIGN_OFF if option.name in flags}
    if "exchange-rate" not in later and "exchange-rate" in Reader(folder).run().flags:
        later["exchange-rate"] = "1"  # it was dropped with its currency
    return later


def _standing(baseline: Entry, entry: Entry, tolerance: float) -> Standing:
    found = list(checks(baseline.summary, entry.summary, tolerance))
    if _same_slo(baseline, entry) and (
        capacity := capacity_check(baseline.summary, entry.summary, tolerance)
    ):
        found.insert(0, capacity)
    items = baseline.answers.keys() & entry.answers.keys()
    agreed = sum(baseline.answers[item] == entry.answers[item] for item in items)
    return Standing(
        name=entry.name,
        simulated=entry.summary.server.simulated,
        checks=found,
        agreement=agreed / len(items) if items else None,
        items_in_common=len(items),
    )


def _unsound(entry: Entry) -> Iterator[str]:
    summary = entry.summary
    if not summary.complete:
        yield f"{entry.name} is incomplete. {summary.problem}"
    elif entry.settings.find_capacity:
        # A search sets an invalid stage aside and goes on, so its verdict is what counts.
        if summary.verdict and summary.verdict.result == "inconclusive":
            yield f"The search in {entry.name} reached no verdict."
    elif invalid := [str(stage.index + 1) for stage in summary.stages if not stage.valid]:
        yield f"{entry.name} has invalid stages ({', '.join(invalid)}). Its report gives the cure."


def _unproved(run: Standing) -> Iterator[str]:
    speed = [c for c in run.checks if c.figure not in ("failure_rate", "wrong_answers")]
    # A short run cannot bound a p95, and that alone should not hold up every short gate.
    central = [check for check in speed if not check.figure.endswith("p95")]
    untold = {check.stage for check in central if check.finding == "too few samples"}
    if not speed:
        yield f"{run.name} has no load or capacity in common with the baseline."
    elif None in untold:
        yield f"{run.name} was shown neither to reach the baseline's capacity nor to fail below it."
    elif untold and untold == {check.stage for check in central}:
        yield f"{run.name} looks worse, but has too few requests to tell. Lengthen --stage-time."


def _unlike(baseline: Entry, entry: Entry) -> Iterator[str]:
    """Differences that make two runs' figures mean different things."""
    first, second = baseline.summary, entry.summary
    if first.server.simulated != second.server.simulated:
        simulated, real = (baseline, entry) if first.server.simulated else (entry, baseline)
        yield f"{simulated.name} is simulated and {real.name} is real."
    differences = []
    if (first.scenario, first.kind) != (second.scenario, second.kind):
        differences.append(f"the scenario is {second.scenario}, not {first.scenario}")
    for name in _WORKLOAD_FLAGS if not differences else ():
        option = OPTIONS[name]
        was, now = (getattr(each.settings, option.field) for each in (baseline, entry))
        if name in _PATH_FLAGS:  # the same file lies in another folder on another machine
            was, now = (path and PurePath(path).name for path in (was, now))
        if was != now:
            old, new = (s.flags.get(name, option.default or "unset") for s in (first, second))
            differences.append(f"--{name} is {new}, not {old}")
    if differences:
        how = "; ".join(differences)
        yield f"The workload of {entry.name} differs from that of {baseline.name}: {how}."


def _cautions(baseline: Entry, entry: Entry) -> Iterator[str]:
    both = f"{baseline.name} and {entry.name}"
    first, second = baseline.summary, entry.summary
    if not _same_slo(baseline, entry):
        yield f"The SLOs of {both} differ, so their capacities are not compared."
    elif (
        first.verdict and second.verdict and first.verdict.result == "pass" != second.verdict.result
    ):
        yield f"{baseline.name} passes, but {entry.name} does not. {second.verdict.reason}"
    searched = baseline.settings.find_capacity and entry.settings.find_capacity
    loads = [{(s.concurrency, s.rate) for s in each.stages} for each in (first, second)]
    if loads[0] != loads[1] and not searched:
        yield f"The loads of {both} differ. Only those in common are checked."
    if baseline.settings.extra_body != entry.settings.extra_body:
        yield f"The workloads of {both} may differ: --extra-body is not the same."
    for side in ("input", "output"):
        was, now = (_mean_tokens(each, side) for each in (first, second))
        if was and now and abs(now - was) > _LENGTH_TOLERANCE * was:
            yield f"Requests in {both} had {was:,.0f} and {now:,.0f} {side} tokens on average."
    if first.pricing and second.pricing:
        if first.pricing.currency != second.pricing.currency:
            yield f"{both} are priced in different currencies."
        elif first.pricing.tax != second.pricing.tax:
            yield f"The costs of {both} include different rates of tax."


def _mean_tokens(summary: Summary, side: str) -> float | None:
    means = [
        s.mean for t in stages_by_load(summary).values() if (s := getattr(t, f"{side}_tokens"))
    ]
    return sum(means) / len(means) if means else None


def _same_slo(first: Entry, second: Entry) -> bool:
    old, new = (
        {(limit.metric, limit.allowed, limit.threshold_ms) for limit in entry.settings.slo}
        for entry in (first, second)
    )
    return old == new


def _cheapest(entries: Sequence[Entry]) -> tuple[str | None, str]:
    if not any(entry.summary.verdict for entry in entries):
        return None, "No run has an SLO to pass."
    passed = [(e, v) for e in entries if (v := e.summary.verdict) and v.result == "pass"]
    if not passed:
        return None, "No run passes."
    if unpriced := [entry.name for entry, _ in passed if not entry.summary.pricing]:
        return None, f"No price was given for {', '.join(unpriced)}."
    first = passed[0][0]
    if len({entry.summary.server.simulated for entry, _ in passed}) > 1:
        return None, "Simulated and real runs are not ranked together."
    if len({(entry.settings.currency, entry.settings.tax) for entry, _ in passed}) > 1:
        return None, "Their currencies or taxes differ. Price them alike with 'loadtest report'."
    if any(list(_unlike(first, entry)) or not _same_slo(first, entry) for entry, _ in passed):
        return None, "The runs that pass differ in workload or SLO."

    fleets = {(e.settings.peak_rate, e.settings.headroom, e.settings.spares) for e, _ in passed}
    if len(fleets) == 1 and first.settings.peak_rate:
        basis, costs = "monthly cost", [verdict.monthly_cost for _, verdict in passed]
    else:
        basis = "cost of a request at capacity"
        costs = [v.cost_at_capacity.per_request if v.cost_at_capacity else None for _, v in passed]
    priced = [
        (cost, e.name) for cost, (e, _) in zip(costs, passed, strict=True) if cost is not None
    ]
    if not priced:
        return None, "No cost was measured."
    lowest, name = min(priced, key=lambda pair: pair[0])
    level = [other for cost, other in priced if cost == lowest and other != name]
    reason = f"By {basis}" + (f", level with {', '.join(level)}" if level else "")
    reason = "It is the only one" if len(passed) == 1 else reason
    return name, reason + (" (simulated)." if first.summary.server.simulated else ".")


def _add_scaling(
    runs: list[Standing], entries: Sequence[Entry], replicas: Sequence[int], cautions: list[str]
) -> str:
    """N-replica throughput / (N × a single replica's)."""
    single = entries[replicas.index(1)]
    if all(entry.summary.verdict and _same_slo(single, entry) for entry in entries):
        basis = "capacity"
        rates = [e.summary.verdict.capacity_rps if e.summary.verdict else None for e in entries]
    else:
        basis = "highest throughput"
        rates = [
            max((s.requests_per_s or 0 for s in stages_by_load(e.summary).values()), default=None)
            for e in entries
        ]
    if not all(
        basis == "capacity" and entry.summary.verdict and entry.summary.verdict.limiting
        for entry in entries
    ):
        cautions.append("Scaling efficiency holds only if every run's load reached its limit.")
    one = None if list(_unsound(single)) else rates[replicas.index(1)]
    for run, entry, count, rate in zip(runs, entries, replicas, rates, strict=True):
        if one and rate and not [*_unsound(entry), *_unlike(single, entry)]:
            run.scaling_efficiency = rate / (count * one)
    return basis
