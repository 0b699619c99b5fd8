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

from loadtest.analysis.capacity import load_of
from loadtest.analysis.figures import LimitResult, StageFigures
from loadtest.analysis.limits import share_used
from loadtest.analysis.statistics import Floats

_STEEPNESS = np.geomspace(2, 100, 24)[None, :]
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
# A stray miss, or a stray success, must not rule a boundary out.
_FEWEST_MISSES, _MOST_MISSES = 1e-3, 0.9
# A stage whose backlog grew would in time miss with at least this share.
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


def find_boundary(stages: Sequence[StageFigures], ceiling: float) -> Boundary:
    """`ceiling` is the flat-out rate, or the best guess at it."""
    judged = [stage for stage in stages if stage.valid and stage.slo]
    loads = [ceiling, *map(load_of, judged)]
    exponents = np.arange(math.log(min(loads) / _BELOW), math.log(max(loads) * _ABOVE), _STEP - 1)
    rates = np.exp(exponents)[:, None]
    fit = _beforehand(rates / ceiling)
    for stage in judged:
        fit = fit + _explains(stage, rates, ceiling)
    belief = np.exp(fit - fit.max())
    return Boundary(rates, belief / belief.sum())


def _beforehand(utilisation: Floats) -> Floats:
    beyond = np.maximum(utilisation, 1) ** -_FALL_BEYOND + _LEFT_BEYOND
    place = np.minimum(utilisation, 1) ** _RISE_TO_CEILING * beyond
    usual = _QUEUE_STEEPNESS / (1 - np.minimum(utilisation, _BUSIEST))
    return np.asarray(np.log(place) - (np.log(_STEEPNESS / usual) / _STEEPNESS_SPREAD) ** 2 / 2)


def _explains(stage: StageFigures, rates: Floats, ceiling: float) -> Floats:
    """The log-likelihood of the misses of the limit that fared worst."""
    assert stage.slo
    worst = max(stage.slo.limits, key=_strain)
    share = worst.misses / max(worst.samples, 1)
    if stage.slo.result == "fail" and (stage.slo.backlog_growing or share <= worst.allowed):
        share = max(share, _OVERLOADED, (1 + worst.allowed) / 2)
    odds = worst.allowed / (1 - worst.allowed) * (load_of(stage) / rates) ** _STEEPNESS.clip(0, 60)
    expected = (odds / (1 + odds)).clip(_FEWEST_MISSES * worst.allowed, _MOST_MISSES)
    run = _QUEUE_RUN / (1 - min(load_of(stage) / ceiling, _BUSIEST))
    runs = max((stage.requests.ok + stage.requests.failed) / run, 1)
    return np.asarray(runs * (share * np.log(expected) + (1 - share) * np.log1p(-expected)))


def _strain(limit: LimitResult) -> tuple[float, float]:
    """Where nothing missed, the limit that allows most says most about the room that is left."""
    return share_used(limit), limit.allowed
