"""What a candidate costs, from a capacity or an estimate of one. The unit is the price's own.

With --peak-rate, cost is the fleet's, so whole replicas count. Without it, it is one request's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from loadtest.analysis.cost import replicas_needed
from loadtest.config.settings import Settings
from loadtest.tuning.records import Trial
from loadtest.tuning.space import Candidate

# A search signs for about this share of the load at which the SLO breaks.
_SIGNED_SHARE = 0.94
# Two launches of one server differ by this much, which no single run can show.
_BETWEEN_LAUNCHES = 1.03


@dataclass(frozen=True)
class Costs:
    settings: Settings
    space: Sequence[Candidate]

    def rate(self, trial: Trial) -> float | None:
        """What the candidate is signed for, or else might be. None if it did not work."""
        if trial.capacity_rps:
            return trial.capacity_rps
        return _SIGNED_SHARE * trial.estimate.likely if trial.estimate else None

    def replicas(self, trial: Trial) -> int | None:
        settings, rate = self.settings, self.rate(trial)
        if trial.replicas or not (settings.peak_rate and rate):
            return trial.replicas
        return replicas_needed(settings.peak_rate, rate, settings.headroom, settings.spares)

    def cost(self, trial: Trial) -> float:
        replicas = self.replicas(trial)
        return self._price(trial) * replicas if replicas else self._a_request(trial)

    def order(self, trial: Trial) -> tuple[float, float]:
        """Of two fleets that cost the same, the one with more room comes first."""
        return round(self.cost(trial), 9), self._a_request(trial)

    def smooth(self, trial: Trial) -> float:
        """The cost without its steps, to steer by. Rounding up adds half a replica on average."""
        if not (self.settings.peak_rate and (rate := self.rate(trial))):
            return self._a_request(trial)
        return self._price(trial) * (self._peak / rate + 0.5 + self.settings.spares)

    def rate_to_match(self, candidate: int, leader: Trial) -> float:
        """The least that a replica of the candidate must carry to be as cheap as the leader."""
        affordable = self.cost(leader) / self.space[candidate].price
        if not self.settings.peak_rate:
            return 1 / affordable
        return self._peak / max(math.floor(round(affordable, 9)) - self.settings.spares, 1)

    def told_apart(self, better: Trial, worse: Trial) -> bool:
        """Is one still ahead at the low end of its estimate, with the other at its high end?"""
        low = _range_rps(better)[0] / _BETWEEN_LAUNCHES
        high = _range_rps(worse)[1] * _BETWEEN_LAUNCHES
        return self._order_at(better, low) < self._order_at(worse, high)

    def _order_at(self, trial: Trial, rate: float) -> tuple[float, float]:
        return self.order(replace(trial, capacity_rps=rate, replicas=None))

    @property
    def _peak(self) -> float:
        return (self.settings.peak_rate or 0) / (1 - self.settings.headroom)

    def _price(self, trial: Trial) -> float:
        return self.space[trial.candidate].price

    def _a_request(self, trial: Trial) -> float:
        return self._price(trial) / rate if (rate := self.rate(trial)) else math.inf


def _range_rps(trial: Trial) -> tuple[float, float]:
    """What it might be signed for on another day. A given load's sign-off has no estimate."""
    if estimate := trial.estimate:
        return _SIGNED_SHARE * estimate.low, _SIGNED_SHARE * estimate.high
    return trial.capacity_rps or 0, trial.capacity_rps or 0
