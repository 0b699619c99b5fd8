"""One service's fleets, and what each way to pay for them costs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from loadtest.analysis.cost import HOURS_A_MONTH, replicas_needed, to_cents
from loadtest.budget.figures import Fleet, Serving, Way
from loadtest.budget.plan import Service
from loadtest.budget.replica import Replica
from servers.errors import SetupError

_SECONDS_A_MONTH = HOURS_A_MONTH * 3600
_MOST_REPLICAS = 10_000
# Beyond this, a JSON number cannot hold the cents of a sum of lines.
_LARGEST_AMOUNT = 1e12


@dataclass(frozen=True)
class _Offer:
    way: str
    fleet: str | None
    price: float  # of a replica's hour, or for an API of a request

    def month(self, fixed: float, scaling: float, rate: float) -> float:
        if not self.fleet:
            return rate * _SECONDS_A_MONTH * self.price
        return (fixed if self.fleet == "fixed" else scaling) * HOURS_A_MONTH * self.price


def cents(amount: float, key: str) -> Decimal:
    if amount > _LARGEST_AMOUNT:
        raise SetupError(f"{key} comes to {amount:.3g}, too much to add up. Check its units.")
    return to_cents(amount)


def cost_service(service: Service, replica: Replica, tax: float) -> Serving:
    capacity, average = replica.capacity_rps, service.average_rate

    def replicas(rate: float) -> int:
        return max(replicas_needed(rate, capacity, service.headroom, 0), 1) + service.spares

    fixed = replicas(service.peak_rate)
    if fixed - service.spares > _MOST_REPLICAS:
        raise SetupError(
            f"{service.key} needs {fixed:,} replicas, and the limit is {_MOST_REPLICAS:,}. "
            "Check that its rates are in requests a second."
        )
    scaling = round(sum(share * replicas(rate) for rate, share in _day(service)), 12)
    offers = list(_offers(service, replica))
    left_out = "fixed" if service.scaling else "scaling"
    compared = [o for o in offers if o.way not in ("on_demand", "spot") or o.fleet != left_out]
    ranges, up_to_rps = _cheapest(compared, service, capacity)

    ways = []
    tokens = replica.input_tokens + replica.output_tokens
    for offer in offers:
        before_tax = cents(offer.month(fixed, scaling, average), f"{service.key}.{offer.way}")
        total = float(before_tax + to_cents(float(before_tax) * tax))
        each = offer.month(fixed, scaling, average) * (1 + tax) / (average * _SECONDS_A_MONTH)
        ways.append(
            Way(
                way=offer.way,
                fleet=offer.fleet,
                chosen=offer.way == service.pay and offer in compared,
                before_tax=float(before_tax),
                monthly_cost=total,
                per_request=each,
                per_million_tokens=each / tokens * 1e6 if tokens else None,
                per_thousand_images=each / replica.images * 1000 if replica.images else None,
                cheapest_rps=ranges.get(offer),
            )
        )
    return Serving(
        run=str(service.run) if service.run else None,
        simulated=replica.simulated,
        capacity_rps=capacity,
        peak_rate=service.peak_rate,
        average_rate=average,
        fixed=Fleet(fixed, average / (fixed * capacity)),
        scaling=Fleet(scaling, average / (scaling * capacity)),
        ways=ways,
        compared_up_to_rps=up_to_rps,
    )


def _day(service: Service) -> list[tuple[float, float]]:
    """Each rate, with its share of the day."""
    if service.hourly_rates:
        return [(rate, 1 / 24) for rate in service.hourly_rates]
    # The simplest day that has both this peak and this average.
    busy = service.average_rate / service.peak_rate
    return [(service.peak_rate, busy), (0, 1 - busy)]


def _offers(service: Service, replica: Replica) -> Iterator[_Offer]:
    for way, terms in service.ways.items():
        if way == "api":
            yield _Offer(way, None, _api_price(f"{service.key}.api", terms, replica))
        elif way == "owned":
            monthly = terms["price"] / (terms["life_years"] * 12) + terms["hosting_per_month"]
            power = terms["power_watts"] / 1000 * terms["price_per_kwh"]
            yield _Offer(way, "fixed", monthly / HOURS_A_MONTH + power)
        else:
            price = terms["price_per_hour"] * (1 + terms.get("interruptions", 0))
            yield _Offer(way, "fixed", price)
            if way != "reserved":  # a reservation is paid for, used or not
                yield _Offer(way, "scaling", price)


def _api_price(key: str, terms: dict[str, float], replica: Replica) -> float:
    used = {
        "per_million_input_tokens": replica.input_tokens / 1e6,
        "per_million_output_tokens": replica.output_tokens / 1e6,
        "per_thousand_images": replica.images / 1000,
    }
    if not any(used.values()):
        raise SetupError(
            f"{key} needs the size of a request. Name a run, or give input_tokens and "
            "output_tokens."
        )
    for name, amount in used.items():
        if amount and name not in terms:
            raise SetupError(f"{key}.{name} is missing, and the requests need it. Add it.")
        if terms.get(name) and not amount:
            raise SetupError(f"{key}.{name} prices something that the requests have none of.")
    return sum(amount * terms.get(name, 0) for name, amount in used.items())


def _cheapest(
    offers: list[_Offer], service: Service, capacity_rps: float
) -> tuple[dict[_Offer, list[tuple[float, float]]], float]:
    """The average rates at which each offer wins, as the forecast grows and keeps its shape.

    Fleets grow in steps and an API's bill in a straight line, so the lead can change hands often.
    """
    usable = capacity_rps * (1 - service.headroom)
    needed = math.ceil(service.peak_rate / usable)
    most = max(min(10 * needed, 1000), 2 * needed, 20)
    # Each average rate at which a fleet grows, and what the fixed and the scaling fleet gain.
    steps = []
    for rate, *gains in [(service.peak_rate, 1, 0), *((r, 0, s) for r, s in _day(service))]:
        for full in range(1, math.floor(most * (rate / service.peak_rate)) + 1):
            steps.append((float(f"{full * usable * service.average_rate / rate:.12g}"), *gains))
    steps.sort()

    ranges: dict[_Offer, list[tuple[float, float]]] = {offer: [] for offer in offers}
    fleets = [offer for offer in offers if offer.fleet]
    api = next((offer for offer in offers if not offer.fleet), None)
    low = 0.0
    fixed = scaling = 1.0 + service.spares
    for high, here in itertools.groupby(steps, lambda step: step[0]):
        costs = {offer: round(offer.month(fixed, scaling, 0), 6) for offer in fleets}
        best = min(costs.values(), default=math.inf)
        even = low
        if api:
            even = min(max(best / api.month(0, 0, 1), low), high) if api.price else high
            _extend(ranges[api], low, even)
        for offer in fleets:
            if costs[offer] == best:
                _extend(ranges[offer], even, high)
        for _, more_fixed, more_scaling in here:
            fixed, scaling = fixed + more_fixed, scaling + more_scaling
        low = high
    return ranges, low


def _extend(ranges: list[tuple[float, float]], low: float, high: float) -> None:
    if math.isclose(low, high):
        return
    if ranges and math.isclose(ranges[-1][1], low):
        low = ranges.pop()[0]
    ranges.append((low, high))
