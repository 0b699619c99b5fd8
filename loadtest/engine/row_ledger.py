"""How far a run has come in its dataset, written down so that `resume` repeats no row.

A killed run cannot say where it stopped. So rows are reserved ahead of the load, and a resumed run
starts after the last reservation. It may skip a few seconds' worth of rows, but repeats none.
"""

import math

from loadtest.runs.records import RowsReserved, Stage

_BATCHES_AHEAD = 10  # a second's worth


class RowLedger:
    def __init__(self, used: int) -> None:
        self._used = self._reserved = used
        self._largest_step = 0

    def reserve(self, stage: Stage, used: int) -> RowsReserved | None:
        """A new reservation, once half of the last one is gone."""
        self._largest_step = max(self._largest_step, used - self._used)
        self._used = max(self._used, used)
        at_once = stage.concurrency or math.ceil((stage.burst or stage).rate or 1)
        ahead = 2 * at_once + _BATCHES_AHEAD * self._largest_step
        if self._used + ahead / 2 < self._reserved:
            return None
        self._reserved = self._used + ahead
        return RowsReserved(self._reserved)

    def close(self) -> RowsReserved:
        """A run that ends in order gives back what it did not use."""
        return RowsReserved(min(self._used + self._largest_step, self._reserved))
