"""A run with several targets: the replicas and the bill of each.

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
from loadtest.figures.schema import Group, StageFigures, Summary, TargetVerdict, Verdict
from loadtest.verdict import fleet
from loadtest.verdict.capacity import find_capacity, load_of
from loadtest.verdict.causes import hints, is_slower, limiting_target
from servers.errors import SetupError


def as_one_replica(settings: Settings, targets: Mapping[str, Settings]) -> Settings:
    """At the price of all that was tested, or at none if any target has none."""
    priced = [target for target in targets.values() if target.price_per_hour is not None]
    total = sum((target.price_per_hour or 0) * target.tested_replicas for target in priced)
    whole = total if len(priced) == len(targets) else None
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
    signed, limiting = verdict.signed_among(stages), None
    peers = [s for s in stages if s.valid and s.slo]
    peers = [s for s in peers if not signed or s.input_length == signed.input_length]
    if broke := find_capacity(peers, confirm=False).broke:
        limiting = limiting_target(broke, min(peers, key=load_of), measures)
        verdict.hints = list(hints(broke.targets[limiting])) if limiting else []
    for name, own in targets.items():
        target = verdict.targets[name] = TargetVerdict(
            tested_replicas=own.tested_replicas, limiting=name == limiting, pricing=pricing_of(own)
        )
        if not (signed and name in signed.targets):
            continue
        share = signed.targets[name].requests.ok / signed.requests.ok
        signed_rps = share * (signed.carried_rps or 0)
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
    if not (bill := verdict.bill):
        return
    for line in ("before_tax", "tax", "total"):
        setattr(bill, line, float(sum(to_cents(getattr(target.bill, line)) for target in targets)))
    bill.replicas, verdict.monthly_cost = verdict.replicas, bill.total
    if verdict.cost_at_average:
        hourly = bill.total / bill.hours
        verdict.cost_at_average = unit_costs(signed, hourly, None, settings.average_rate)


def _room(
    name: str, signed: StageFigures, signed_rps: float, stages: Sequence[StageFigures]
) -> float:
    """How many times its signed load a target took in any stage, and was no slower for it."""
    usual, room = signed.targets[name], 1.0
    for stage in stages:
        # A closed loop has no bursts, and a pattern's mean is not its peak.
        sound = stage.rate and not (stage.whole_pattern or stage.other_models)
        if sound and (group := stage.targets.get(name)) and _unstrained(group, usual):
            delivered = (group.requests_per_s or 0) / signed_rps
            room = max(room, min(load_of(stage) / load_of(signed), delivered))
    return room


def _unstrained(group: Group, usual: Group) -> bool:
    """It answered all its requests, as quickly and as fully as usual."""
    was, now = usual.output_tokens, group.output_tokens
    return not (
        group.requests.ok < max(group.requests.started, usual.requests.ok)
        or any(is_slower(group, usual, BUILT_IN[name]) for name in ("e2e", "ttft"))
        or (was and now and falls_short(now.mean, was.mean))
    )
