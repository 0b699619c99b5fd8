"""Where the stages so far suggest that the SLO breaks. For choosing a rate, never for judging one.

A short stage is a noisy witness, so all are weighed together. The model has two unknowns:

    odds of a miss at a rate = odds that the limit allows × (rate / boundary) ** steepness

Every pair of them on a grid gets a weight: how likely it was beforehand, given the flat-out rate,
times how well it explains each stage's misses. With a steepness of 14, a load 5% under the boundary
has half the misses allowed. A wrong model costs time or a lower figure, but never a false pass.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from loadtest.config.slo import Limit
from loadtest.engine.planning.signs import gave_way, load_limits, looks_missed, plainly_too_slow
from loadtest.figures.schema import LimitResult, StageFigures
from loadtest.figures.statistics import Floats
from loadtest.figures.sweep import flat_out, levelled_off, visits_a_second
from loadtest.verdict.capacity import load_of
from loadtest.verdict.limits import share_used

_STEEPNESS = np.geomspace(2, 60, 20)[None, :]
# The grid of boundaries is in steps of 1%, and reaches this far beyond the loads that were seen.
_STEP, _BELOW, _ABOVE = 1.01, 10, 4
# Beforehand: most servers hold their limits until near the ceiling, and few beyond it. What is
# left beyond it lets the stages overrule a ceiling that was measured too low.
_RISE_TO_CEILING, _FALL_BEYOND, _LEFT_BEYOND = 2, 20, 0.005
# Queueing theory: at a utilisation u, the odds of a long wait rise about as rate ** (3 / (1 - u)).
# Real servers differ from that by a factor of e ** 0.5 or so.
_QUEUE_STEEPNESS, _STEEPNESS_SPREAD = 3, 0.5
# A queue delays runs of about 2.5 / (1 - u) requests, and a run counts as one sample.
_QUEUE_RUN = 2.5
# Both formulas blow up toward a utilisation of 1, which no stage is long enough to show.
_BUSIEST = 0.94
# A queue builds up over about this many requests, divided by (1 - u) ** 2. A stage with very few is
# one that was abandoned, and is not flattered any further.
_BUILD_UP, _FEWEST_REQUESTS = 3, 200
# A server that has shown no strain is taken to have this many times the room.
_UNSTRAINED = 3
# A stray miss, or a stray success, must not rule a boundary out.
_FEWEST_MISSES, _MOST_MISSES = 1e-3, 0.9
# A stage whose backlog grew, or that gave way otherwise, counts as missing with this share.
_OVERLOADED = 0.5


@dataclass(frozen=True)
class Boundary:
    """Rates are in the unit of `--rate`."""

    rates: Floats  # a column
    belief: Floats  # a row for each rate and a column for each steepness, adding up to 1

    def quantile(self, share: float) -> float:
        """The boundary is under this rate with a chance of `share`."""
        return float(self.rates[np.searchsorted(self.belief.sum(axis=1).cumsum(), share), 0])

    def rate_with(self, used: float) -> float:
        """The rate that is expected to have `used` times the misses allowed."""
        return math.exp(float((self.belief * np.log(self.rates * used ** (1 / _STEEPNESS))).sum()))


def find_boundary(stages: Sequence[StageFigures], slo: Sequence[Limit]) -> Boundary:
    judged = [stage for stage in stages if load_limits(stage)]
    ceiling = _likely_ceiling(stages, slo)
    loads = [ceiling, *map(load_of, judged)]
    exponents = np.arange(math.log(min(loads) / _BELOW), math.log(max(loads) * _ABOVE), _STEP - 1)
    rates = np.exp(exponents)[:, None]
    fit = _beforehand(rates / ceiling)
    for stage in judged:
        fit = fit + _explains(stage, rates, ceiling)
    belief = np.exp(fit - fit.max())
    return Boundary(rates, belief / belief.sum())


def _likely_ceiling(stages: Sequence[StageFigures], slo: Sequence[Limit]) -> float:
    """The most that was delivered, or more where the server showed no strain at all."""
    ramp = flat_out(stages)
    strained = levelled_off(ramp) or any(plainly_too_slow(stage, slo) for stage in ramp)
    most = max(map(visits_a_second, stages), default=0)
    most = most or min((stage.rate for stage in stages if stage.rate), default=1)
    return most if strained or any(map(looks_missed, stages)) else _UNSTRAINED * most


def _beforehand(utilisation: Floats) -> Floats:
    beyond = np.maximum(utilisation, 1) ** -_FALL_BEYOND + _LEFT_BEYOND
    place = np.minimum(utilisation, 1) ** _RISE_TO_CEILING * beyond
    usual = _QUEUE_STEEPNESS / (1 - np.minimum(utilisation, _BUSIEST))
    return np.asarray(np.log(place) - (np.log(_STEEPNESS / usual) / _STEEPNESS_SPREAD) ** 2 / 2)


def _explains(stage: StageFigures, rates: Floats, ceiling: float) -> Floats:
    """The log-likelihood of the misses of the limit that fared worst."""
    assert stage.slo
    worst = max(load_limits(stage), key=_strain)
    share = worst.misses / max(worst.samples, 1)
    if gave_way(stage) and (stage.slo.backlog_growing or share <= worst.allowed):
        share = max(share, _OVERLOADED, (1 + worst.allowed) / 2)
    odds = worst.allowed / (1 - worst.allowed) * (_as_if(stage, ceiling) / rates) ** _STEEPNESS
    expected = (odds / (1 + odds)).clip(_FEWEST_MISSES * worst.allowed, _MOST_MISSES)
    run = _QUEUE_RUN / (1 - min(load_of(stage) / ceiling, _BUSIEST))
    runs = max((stage.requests.ok + stage.requests.failed) / run, 1)
    return np.asarray(runs * (share * np.log(expected) + (1 - share) * np.log1p(-expected)))


def _as_if(stage: StageFigures, ceiling: float) -> float:
    """The load that would do as well for ever. A stage starts with no queue, and so is flattered.

    At the ceiling, 300 requests wait about as long as they would for ever at 0.9 of it.
    """
    room = max(1 - load_of(stage) / ceiling, 0)
    flattery = math.sqrt(room**2 + _BUILD_UP / max(stage.requests.started, _FEWEST_REQUESTS)) - room
    return load_of(stage) * (1 - flattery)


def _strain(limit: LimitResult) -> tuple[float, float]:
    """Where nothing missed, the limit that allows most says most about the room that is left."""
    return share_used(limit), limit.allowed
