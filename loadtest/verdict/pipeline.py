"""A run with several targets: which one limits it, and the replicas and the bill of each.

The run signs for the pipeline as it was tested, and is priced as if that were one replica. Only the
target that gave way was loaded to its limit. For the others, the replicas are enough, and may be
more than enough.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from loadtest.config.lengths import falls_short
from loadtest.config.measures import BUILT_IN, Measure
from loadtest.config.settings import Settings
from loadtest.cost.prices import monthly_bill, pricing_of, to_cents, unit_costs
from loadtest.figures.schema import Bill, Group, StageFigures, Summary, TargetVerdict, Verdict
from loadtest.verdict import fleet
from loadtest.verdict.capacity import find_capacity, load_of
from loadtest.verdict.sign_off import hints
from servers.errors import SetupError


def as_one_replica(settings: Settings, targets: Mapping[str, Settings]) -> Settings:
    """At the price of all that was tested, or at none if any target has none."""
    prices = [
        t.price_per_hour * t.tested_replicas
        for t in targets.values()
        if t.price_per_hour is not None
    ]
    whole = sum(prices) if len(prices) == len(targets) else None
    return dataclasses.replace(settings, price_per_hour=whole, tested_replicas=1)


def one_server(summary: Summary, tool: str) -> Summary:
    """For the tools that reckon with one replica at one price."""
    if summary.targets:
        raise SetupError(
            f"{tool} is for one server, and {summary.name} has targets "
            f"({', '.join(summary.targets)}). Run the one that matters by itself."
        )
    return summary


def add_targets(
    verdict: Verdict,
    stages: Sequence[StageFigures],
    settings: Settings,
    targets: Mapping[str, Settings],
    measures: Sequence[Measure],
) -> None:
    """`verdict` is that of `as_one_replica`, whose `settings` these are."""
    signed = next((stage for stage in stages if stage.index == verdict.capacity_stage), None)
    peers = [s for s in stages if s.valid and (not signed or s.input_length == signed.input_length)]
    broke = find_capacity(peers, confirm=False).broke
    limiting = broke and _gave_way(broke, peers, verdict.limiting, measures)
    if broke and (group := broke.targets.get(limiting or "")):
        verdict.hints = list(hints(group.memory, group.telemetry))
    for name, own in targets.items():
        target = verdict.targets[name] = TargetVerdict(
            tested_replicas=own.tested_replicas, limiting=name == limiting, pricing=pricing_of(own)
        )
        if not (signed and name in signed.targets):
            continue
        signed_rps = (
            (signed.carried_rps or 0) * signed.targets[name].requests.ok / signed.requests.ok
        )
        # Unless another is known to be the cause, this one may be why no heavier load passed.
        spared = limiting and not target.limiting and signed_rps
        room = _room(name, signed, signed_rps, peers) if spared else 1
        times = room / own.tested_replicas
        target.carried_rps = signed_rps * times
        target.replicas = verdict.replicas and fleet.replicas_for(verdict, settings, times)
        if pricing := target.pricing:
            hourly = pricing.hourly_cost * own.tested_replicas
            cost = unit_costs(signed, hourly, None, signed.carried_rps)
            target.cost_per_thousand_visits = cost.per_thousand_visits
            target.bill = monthly_bill(target.replicas, pricing) if target.replicas else None
    if signed and verdict.replicas:
        _add_up(verdict, signed, settings)


def _add_up(verdict: Verdict, signed: StageFigures, settings: Settings) -> None:
    targets = verdict.targets.values()
    verdict.replicas = sum(target.replicas or 0 for target in targets)
    if not verdict.bill:
        return
    before_tax, tax, total = (
        float(sum(to_cents(getattr(target.bill, line)) for target in targets))
        for line in ("before_tax", "tax", "total")
    )
    hours = verdict.bill.hours
    verdict.bill = Bill(
        replicas=verdict.replicas, hours=hours, before_tax=before_tax, tax=tax, total=total
    )
    verdict.monthly_cost = total
    if verdict.cost_at_average:
        verdict.cost_at_average = unit_costs(signed, total / hours, None, settings.average_rate)


def _room(
    name: str, signed: StageFigures, signed_rps: float, stages: Sequence[StageFigures]
) -> float:
    """How many times its signed load a target took in any stage, and was no slower for it."""
    usual = signed.targets[name]

    def unstrained(group: Group) -> bool:
        if group.requests.ok < max(group.requests.started, usual.requests.ok):
            return False
        was_long, now_long = usual.output_tokens, group.output_tokens
        if was_long and now_long and falls_short(now_long.mean, was_long.mean):
            return False
        pairs = [(usual.e2e_ms, group.e2e_ms), (usual.ttft_ms, group.ttft_ms)]
        return all(
            now and now.p95 <= (was.intervals["p95"][1] or was.max) for was, now in pairs if was
        )

    # A closed loop has no bursts, and a pattern's mean is not its peak.
    steady = (s for s in stages if s.rate and s.slo and not s.whole_pattern and name in s.targets)
    shown = (
        min(
            load_of(stage) / load_of(signed), (stage.targets[name].requests_per_s or 0) / signed_rps
        )
        for stage in steady
        if unstrained(stage.targets[name]) and not stage.other_models
    )
    return max([1, *shown])


def _gave_way(
    broke: StageFigures,
    stages: Sequence[StageFigures],
    limiting: str | None,
    measures: Sequence[Measure],
) -> str | None:
    """The one that the broken limit names, or that failed most, or whose time grew most.

    The slowest need not be the one that limits, so without a lighter stage that is not known.
    """
    assert broke.slo
    limit = next((x for x in (*broke.slo.limits, *broke.slo.implied) if x.limit == limiting), None)
    for name in broke.targets:
        if limit and (limit.group or "").casefold() == f"host={name}".casefold():
            return name
    if limit and limit.metric == "errors":
        return max(broke.targets, key=lambda name: broke.targets[name].requests.failed)
    timed = {m.name: m for m in measures if m.kind == "latency" and m.of == "request"}
    measure = timed.get(limit.metric.replace("itl", "tpot") if limit else "", BUILT_IN["e2e"])
    if limit and limit.threshold_ms is None:
        return None
    calm = min((s for s in stages if s.slo), key=load_of)
    added = {
        name: (now.mean - was.mean) * now.count
        for name, group in broke.targets.items()
        if name in calm.targets
        and (was := calm.targets[name].spread_of(measure))
        and (now := group.spread_of(measure))
    }
    return max(added, key=added.__getitem__) if max(added.values(), default=0) > 0 else None
