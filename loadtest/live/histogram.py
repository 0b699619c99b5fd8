"""A latency histogram for Prometheus that is filled an array at a time."""

import numpy as np
from numpy.typing import NDArray

_A_DECADE = 25
_FIRST = -3 * _A_DECADE - 1  # one bound under 1 ms, so that 1 ms itself has a narrow bucket
# Each bound is 9.7% above the last. `histogram_quantile` stays inside the right bucket, so it is
# within 10% from 1 ms to the last bound, 302 s.
BOUNDS_S = tuple(float(f"{10 ** (step / _A_DECADE):.4g}") for step in range(_FIRST, 63))
_BOUNDS = np.array(BOUNDS_S)


class Histogram:
    def __init__(self) -> None:
        self._counts = np.zeros(len(BOUNDS_S) + 1, np.int64)
        self.sum_s = 0.0

    def add(self, seconds: NDArray[np.float64], weights: NDArray[np.int64] | None = None) -> None:
        if len(seconds):
            buckets = _BOUNDS.searchsorted(seconds)
            self._counts += np.bincount(buckets, weights, len(self._counts)).astype(np.int64)
            self.sum_s += float(seconds.sum() if weights is None else (seconds * weights).sum())

    def cumulative(self) -> list[int]:
        """How many values are at or under each bound, and then how many there are."""
        counts: list[int] = self._counts.cumsum().tolist()
        return counts
