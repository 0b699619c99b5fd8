"""What a candidate costs, from a capacity or an estimate of one. The unit is the price's own.

With a peak, cost is the fleet's, so whole replicas count. Without it, it is one request's.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from loadtest.config.settings import Settings
from loadtest.cost.prices import replicas_needed
from loadtest.tools.tuning.records import Trial
from loadtest.tools.tuning.space import Candidate, as_launched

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
        if trial.capacity:
            return trial.capacity
        return _SIGNED_SHARE * trial.estimate.likely if trial.estimate else None

    def replicas(self, trial: Trial) -> int | None:
        settings, rate = self.settings, self.rate(trial)
        if trial.replicas or not (settings.peak and rate):
            return trial.replicas
        return replicas_needed(settings.peak, rate, settings.headroom, settings.spares)

    def cost(self, trial: Trial) -> float:
        replicas = self.replicas(trial)
        return self._price(trial) * replicas if replicas else self._a_request(trial)

    def order(self, trial: Trial) -> tuple[float, float]:
        """Of two fleets that cost the same, the one with more room comes first."""
        return round(self.cost(trial), 9), self._a_request(trial)

    def smooth(self, trial: Trial) -> float:
        """The cost without its steps, to steer by. Rounding up adds half a replica on average."""
        if not (self.settings.peak and (rate := self.rate(trial))):
            return self._a_request(trial)
        return self._price(trial) * (self._peak / rate + 0.5 + self.settings.spares)

    def rate_to_match(self, candidate: int, leader: Trial) -> float:
        """The least that a replica of the candidate must carry to be as cheap as the leader."""
        affordable = self.cost(leader) / self.space[candidate].price
        if not self.settings.peak:
            return 1 / affordable
        return self._peak / max(math.floor(round(affordable, 9)) - self.settings.spares, 1)

    def told_apart(self, better: Trial, worse: Trial) -> bool:
        """Is one still ahead at the low end of its estimate, with the other at its high end?"""
        low, high = _at_their_nearest(better, worse)
        return self.order(low) < self.order(high)

    def surely_cheaper(self, better: Trial, worse: Trial) -> bool:
        """The same for the bill, in which a little more room may save no replica."""
        low, high = _at_their_nearest(better, worse)
        return round(self.cost(low), 9) < round(self.cost(high), 9)

    def are_equal(self, one: Trial, other: Trial) -> bool:
        """Whether they are the same settings under two names."""
        first, second = (as_launched(self.space[t.candidate], t.in_force) for t in (one, other))
        return first == second

    def repeat_gap(self, trials: Sequence[Trial]) -> float | None:
        """The most times apart that equal launches came out, where chance cannot explain it."""
        rated = [(trial, rate) for trial in trials if (rate := self.rate(trial))]
        gaps = [
            rate / others_rate
            for (one, rate), (other, others_rate) in itertools.permutations(rated, 2)
            if _range(one)[0] > _range(other)[1] and self.are_equal(one, other)
        ]
        return max(gaps, default=None)

    @property
    def _peak(self) -> float:
        return (self.settings.peak or 0) / (1 - self.settings.headroom)

    def _price(self, trial: Trial) -> float:
        return self.space[trial.candidate].price

    def _a_request(self, trial: Trial) -> float:
        return self._price(trial) / rate if (rate := self.rate(trial)) else math.inf


def _at_their_nearest(better: Trial, worse: Trial) -> tuple[Trial, Trial]:
    at_low = replace(better, capacity=_range(better)[0], replicas=None)
    return at_low, replace(worse, capacity=_range(worse)[1], replicas=None)


def _range(trial: Trial) -> tuple[float, float]:
    """What it might be signed for on another day. A given load's sign-off has no estimate."""
    low = trial.capacity or 0
    high = max(low, trial.unsure_up_to or 0)
    if estimate := trial.estimate:
        low, high = _SIGNED_SHARE * estimate.low, _SIGNED_SHARE * estimate.high
    return low / _BETWEEN_LAUNCHES, high * _BETWEEN_LAUNCHES
