"""The server's own metrics, over the replicas whose pages are read.

Each page must be one replica's. A balancer hands each look at its /metrics to another replica, so
counters leap up and down, and their rise means nothing. That shows as a counter that falls, or a
start time that changes, between two looks in a row. A restart shows the same, but after a gap:
no server loads a model between two looks.

By the time a jump shows, an upward one may have been recorded already. So the samples carry a mark,
and `trusted` takes the server's readings out of the whole run.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

import msgspec

from loadtest.runs.sample import Sample
from loadtest.telemetry.reading import Reading
from servers.adapter import COUNTERS, GAUGES

JUMPED = "counters_jumped"  # the mark, in `Sample.values`
_JUMPED_PROBLEM = (
    "The server's counters jumped, as they do when several replicas answer at one address, so none "
    "of its own metrics are shown. Give each replica's page: --server-metrics-url A,B"
)
# Everything else adds up. The fullest cache is the one that preempts.
_NOT_SUMMED: dict[str, Callable[[list[float]], float]] = {
    "kv_cache_fraction": max,
    "prefix_hit_rate": fmean,
}


class _Page:
    """Follows one page, and carries its counters over a restart so that they never fall."""

    def __init__(self) -> None:
        self.jumped = False
        self._last: dict[str, float] = {}
        self._carried: dict[str, float] = {}
        self._started_at: float | None = None
        self._was_down = False

    def follow(self, reading: Reading) -> dict[str, float]:
        if reading.failed or not reading.values:
            self._was_down |= not reading.late
            return {}
        counters = {key: value for key, value in reading.values.items() if key in COUNTERS}
        fell = any(value < self._last.get(key, 0) for key, value in counters.items())
        if fell or self._started_at not in (None, reading.started_at):
            self.jumped |= not self._was_down
            for key, value in self._last.items():
                self._carried[key] = self._carried.get(key, 0) + value
            self._last = {}
        self._last |= counters
        self._started_at, self._was_down = reading.started_at, False
        return {key: value + self._carried.get(key, 0) for key, value in reading.values.items()}


class Replicas:
    """Joins one reading of each page, given in the same order every time."""

    def __init__(self) -> None:
        self._pages: dict[int, _Page] = defaultdict(_Page)

    def join(self, readings: Sequence[Reading]) -> Reading:
        followed = [self._pages[at].follow(reading) for at, reading in enumerate(readings)]
        if any(page.jumped for page in self._pages.values()):
            return Reading({JUMPED: 1}, problems=[_JUMPED_PROBLEM], failed=True)
        joined = Reading(failed=any(reading.failed for reading in readings))
        for key in followed[0] if followed else ():
            if all(key in values for values in followed):
                joined.values[key] = _NOT_SUMMED.get(key, sum)([each[key] for each in followed])
        for reading in readings:
            joined.gpus |= reading.gpus
        return joined


def trusted(samples: Sequence[Sample]) -> list[Sample]:
    """A run's samples, without the server's own readings if they ever jumped between replicas."""
    if not any(JUMPED in sample.values for sample in samples):
        return list(samples)
    mixed = {*GAUGES, *COUNTERS}
    return [
        msgspec.structs.replace(
            sample, values={key: value for key, value in sample.values.items() if key not in mixed}
        )
        for sample in samples
    ]
