"""From one replica's capacity to a fleet, its bill, and whether the planned one is enough."""

from dataclasses import dataclass

from loadtest.analysis import claim
from loadtest.analysis.cameras import sign_off_cameras
from loadtest.analysis.cost import monthly_bill, replicas_needed, unit_costs
from loadtest.analysis.figures import Pricing, Shortfall, StageFigures, Verdict
from loadtest.config.settings import Settings


@dataclass(frozen=True)
class _Demand:
    """A rate that the fleet must carry, and what one replica was shown to carry of that kind."""

    name: str
    rate: float
    shown_rps: float | None
    headroom: float = 0
    spares: int = 0

    def replicas(self) -> int | None:
        if not self.shown_rps:
            return None
        return replicas_needed(self.rate, self.shown_rps, self.headroom, self.spares)


def add_fleet(
    verdict: Verdict, stage: StageFigures, settings: Settings, pricing: Pricing | None
) -> None:
    """`verdict` has its capacity, from `stage`."""
    assert verdict.capacity_rps and verdict.sizing_rps
    verdict.replicas = verdict.planned_replicas = settings.replicas
    if settings.peak_rate:
        verdict.replicas = max(demand.replicas() or 0 for demand in _demands(verdict, settings))
    if stage.frames:
        verdict.cameras = sign_off_cameras(stage, settings, pricing)
    if not pricing:
        return
    ratio = pricing.output_cost_ratio
    verdict.cost_at_capacity = unit_costs(stage, pricing.hourly_cost, ratio, verdict.capacity_rps)
    if verdict.replicas:
        verdict.bill = monthly_bill(verdict.replicas, pricing)
        verdict.monthly_cost = verdict.bill.total
        if settings.replicas:
            verdict.planned_bill = monthly_bill(settings.replicas, pricing)
        paid_for = max(verdict.replicas, settings.replicas or 0)
        if settings.average_rate and settings.average_rate <= paid_for * verdict.capacity_rps:
            hourly = pricing.hourly_cost * paid_for
            verdict.cost_at_average = unit_costs(stage, hourly, ratio, settings.average_rate)


def shortfall(
    verdict: Verdict, settings: Settings, failed_rps: float | None, try_more: str
) -> Shortfall | None:
    """The planned fleet is too small only if a load that it would have to carry has failed.

    `failed_rps` is the lightest such load. `try_more` says how to test a higher one.
    """
    if not (planned := settings.replicas) or not (demands := _demands(verdict, settings)):
        return None
    demand = max(demands, key=lambda demand: demand.replicas() or 0)
    if planned <= demand.spares:
        return claim.FLEET_ALL_SPARES.unmet("fail", replicas=planned, spares=demand.spares)
    if (needed := demand.replicas()) and needed <= planned:
        return None
    each = demand.rate / (planned - demand.spares) / (1 - demand.headroom)
    fleet = f"For {demand.name} of {demand.rate:g}/s"
    fleet += " with its headroom and spares" if demand.headroom or demand.spares else ""
    fleet += f", --replicas {planned}"
    if failed_rps and round(each / failed_rps, 9) >= 1:
        cure = f"Plan {needed:,} replicas." if needed else "Plan more, and try lower loads."
        return claim.FLEET_FAILS.unmet("fail", fleet=fleet, each=each, failed=failed_rps, cure=cure)
    if not needed:
        return None
    return claim.FLEET_UNPROVED.unmet(fleet=fleet, each=each, needed=needed, try_more=try_more)


def _demands(verdict: Verdict, settings: Settings) -> list[_Demand]:
    """Both count, since a server that took a brief peak was not shown to take it all day."""
    demands = []
    if peak := settings.peak_rate:
        reserves = settings.headroom, settings.spares
        demands.append(_Demand("a peak", peak, verdict.sizing_rps, *reserves))
    if average := settings.average_rate:
        demands.append(_Demand("an average", average, verdict.capacity_rps))
    return demands
