"""A measured stage, in the one form that the fit reads, whether from a run or from a table."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

from loadtest.config.lengths import Length
from loadtest.figures.schema import StageFigures
from loadtest.runs.records import Request, Stage
from loadtest.runs.sample import Sample
from loadtest.tools.prediction.traffic import even_draws

FIGURES = tuple(f"{name}_ms_{p}" for name in ("ttft", "tpot", "e2e") for p in ("p50", "p95"))
# Enough draws that the mean and spread of lengths are within 2%.
_DRAWS = 400


@dataclass(frozen=True, kw_only=True)
class Measured:
    name: str
    stage: Stage  # its rate is of requests, not visits
    arrivals: str
    figures: dict[str, float]  # those of FIGURES that it has
    requests_per_s: float | None
    # The lengths of some of its requests, in the order they were sent, and their cached tokens.
    inputs: Sequence[int]
    outputs: Sequence[int]
    cached: Sequence[int]
    # Only from a run: every request, its warm-up's too, and the server's readings on their clock.
    requests: Sequence[Request] = ()
    samples: Sequence[Sample] = field(default=(), repr=False)

    @cached_property
    def mean_computed(self) -> float:
        return (sum(self.inputs) - sum(self.cached)) / len(self.inputs)


@cache
def spread_of(length: Length) -> list[int]:
    """Lengths that stand for the distribution, in a fixed random order."""
    lengths = even_draws(length, random.Random(length.text))
    return list(itertools.islice(lengths, _DRAWS))


def figures_in(stage: StageFigures) -> dict[str, float]:
    """Those of FIGURES that it has."""
    spreads = {name: getattr(stage, name[:-4]) for name in FIGURES}
    return {name: getattr(spread, name[-3:]) for name, spread in spreads.items() if spread}


def work_in(request: Request) -> int:
    """What the engine computes before the first reply: tokens, images, or the request itself."""
    return request.input_tokens or request.images or 1
