"""How many replicas a forecast needs: a fixed fleet for its peak, or one that follows its day."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from loadtest.cost.autoscaler import NOTICE_S, reserve_replicas
from loadtest.cost.prices import replicas_needed
from loadtest.tools.budget.figures import Sizing

_DAY_S = 86_400


class Stretch(NamedTuple):
    """Between these average rates, neither fleet changes its size."""

    low_rps: float
    high_rps: float
    fixed: float
    scaling: float


def replicas_at(sizing: Sizing, rate: float) -> int:
    return max(replicas_needed(rate, sizing.capacity_rps, sizing.headroom, 0), 1) + sizing.spares


def scaling_replicas(sizing: Sizing) -> float:
    """The mean over a day."""
    return round(sum(share * replicas_at(sizing, rate) for rate, share in _day(sizing)), 12)


def reserve_share(sizing: Sizing) -> float:
    """The traffic that can arrive while a replica starts, as a share of the present traffic."""
    if not sizing.cold_start_s:
        return 0
    return reserve_replicas(sizing.cold_start_s, 1 / sizing.doubling_s, usable_rps=1)


def growth(sizing: Sizing) -> Iterator[Stretch]:
    """Both fleets, from no traffic to well past the forecast, which keeps its shape as it grows."""
    usable = sizing.capacity_rps * (1 - sizing.headroom)
    needed = math.ceil(sizing.peak_rate / usable)
    # Ten times the forecast; but at least 20 replicas, and for a large fleet only twice its size.
    most = max(min(10 * needed, 1000), 2 * needed, 20)
    # Each average rate at which a fleet grows, and what the fixed and the scaling fleet gain.
    steps = []
    for rate, *gains in [(sizing.peak_rate, 1, 0), *((r, 0, s) for r, s in _day(sizing))]:
        for full in range(1, math.floor(most * (rate / sizing.peak_rate)) + 1):
            steps.append((float(f"{full * usable * sizing.average_rate / rate:.12g}"), *gains))
    low = 0.0
    fixed = scaling = 1.0 + sizing.spares
    for high, here in itertools.groupby(sorted(steps), lambda step: step[0]):
        yield Stretch(low, high, fixed, scaling)
        for _, more_fixed, more_scaling in here:
            fixed, scaling = fixed + more_fixed, scaling + more_scaling
        low = high


def _day(sizing: Sizing) -> list[tuple[float, float]]:
    """Each rate that a scaling fleet is sized for, with the share of the day that is paid for it.

    A cold start costs twice. The fleet is sized for more than the present rate, though never for
    more than the peak. And before each rise, the new replicas are paid for while they start.
    """
    kept = 1 + reserve_share(sizing)
    if sizing.hourly_rates:
        rates = [min(rate * kept, sizing.peak_rate) for rate in sizing.hourly_rates]
        shares = [1 / 24] * 24
    else:
        # The simplest day that has both this peak and this average.
        busy = min(sizing.average_rate * kept / sizing.peak_rate, 1)
        rates, shares = [sizing.peak_rate, 0], [busy, 1 - busy]
    starting = (sizing.cold_start_s + NOTICE_S) / _DAY_S if sizing.cold_start_s else 0
    for now in range(len(rates)):
        if rates[now] > rates[now - 1]:
            early = min(starting, shares[now - 1])
            shares[now] += early
            shares[now - 1] -= early
    return list(zip(rates, shares, strict=True))
