"""A queue whose true capacity is known, from a long simulation apart from loadtest."""

import heapq
from dataclasses import dataclass

import numpy as np

from tests.prediction.models import Slots
from tests.virtual import run_virtual


@dataclass(frozen=True)
class Queue:
    """Requests wait for one of `slots`, then hold it for `hold_s`, as on the reference server."""

    slots: int
    hold_s: float
    ttft_s: float = 0.1
    variation: float = 0  # of the holding time: 1 is exponential

    @property
    def flat_out(self):
        return self.slots / self.hold_s

    def serve(self, arrivals_s, rng):
        """Each request's wait and holding time."""
        holds = np.full(len(arrivals_s), self.hold_s, float)
        if self.variation:
            shape = self.variation**-2
            holds *= rng.gamma(shape, 1 / shape, len(holds))
        free_at, waits = [0.0] * self.slots, []
        for at_s, hold_s in zip(arrivals_s, holds.tolist(), strict=True):
            start_s = max(at_s, free_at[0])
            heapq.heapreplace(free_at, start_s + hold_s)
            waits.append(start_s - at_s)
        return np.array(waits), holds

    def true_ttft_s(self, rate, quantile=0.95, count=200_000):
        rng = np.random.default_rng(0)
        waits, _ = self.serve(rng.exponential(1 / rate, count).cumsum().tolist(), rng)
        return self.ttft_s + float(np.quantile(waits[count // 20 :], quantile))

    def true_capacity(self, limit_s, quantile=0.95, count=200_000):
        low, high = 0.0, self.flat_out
        for _ in range(9):
            middle = (low + high) / 2
            meets = self.true_ttft_s(middle, quantile, count) < limit_s
            low, high = (middle, high) if meets else (low, middle)
        return (low + high) / 2

    def run(self, seed=0, **flags):
        """A whole run against this queue, in virtual time."""
        server = Slots(self.slots, self.hold_s, self.ttft_s, self.variation, seed=seed)
        return run_virtual(server, {"output_tokens": 2, **flags}, seed=seed)
