"""Whether a difference between two stages is larger than their own noise.

A percentile's interval takes requests to be independent, and those in a queue are not: one unlucky
cluster of arrivals delays a whole run of them. So a difference must also hold over time. Each
stage's slices are merged into a few blocks, which are long enough to be nearly independent, and
the blocks of the two stages are compared. Logarithms are used, since noise grows with latency.
"""

import math
from collections.abc import Callable

import numpy as np

from loadtest.figures.schema import Slice, Spread, StageFigures
from loadtest.figures.statistics import Floats

_BLOCKS = 6  # few enough that a block of a 30 s stage outlasts a passing queue
# A comparison makes many checks, so each is at 99% (two-sided).
_Z = 2.58
_STUDENT = (63.66, 9.92, 5.84, 4.60, 4.03, 3.71, 3.50, 3.36, 3.25, 3.17)  # by degrees of freedom


def rose(
    before: StageFigures, after: StageFigures, read: Callable[[Slice], float | None], shaped: bool
) -> bool | None:
    """Did what is `read` of the slices rise by more than it wanders? None if they are too few.

    Where both stages are `shaped` alike, as in a spike or a replay, the shape is not noise.
    """
    old, new = (np.log([n for n in map(read, s.timeline) if n and n > 0]) for s in (before, after))
    count = min(len(old), len(new), _BLOCKS)
    if count < 2:
        return None
    first, second = _block_means(old, count), _block_means(new, count)
    if _rose_for_half_the_time(first, second):
        return True
    if shaped:
        spread = _student(count - 1) * np.std(second - first, ddof=1)
    elif before.rate and min(new) <= np.median(old):
        # Near capacity, unlucky arrivals keep a queue long for most of a stage. A slower server
        # is slower at its calmest too.
        return False
    else:
        spread = _student(2 * count - 2) * np.sqrt(first.var(ddof=1) + second.var(ddof=1))
    return bool((second - first).mean() > spread / math.sqrt(count))


def share_rose(before: tuple[int, int], after: tuple[int, int]) -> bool:
    """A two-proportion test, corrected for continuity. Each pair is a count and its total."""
    (old, old_total), (new, new_total) = before, after
    pooled, step = (old + new) / (old_total + new_total), 1 / old_total + 1 / new_total
    return (
        new / new_total - old / old_total > _Z * math.sqrt(pooled * (1 - pooled) * step) + step / 2
    )


def means_differ(before: Spread, after: Spread) -> bool:
    error = math.sqrt(sum((s.deviation or 0) ** 2 / s.count for s in (before, after)))
    return abs(after.mean - before.mean) > _Z * error


def _rose_for_half_the_time(first: Floats, second: Floats) -> bool:
    """Do half of the new blocks lie above anything that the baseline's blocks would predict?

    A server that slows down in mid-stage has blocks so unlike each other that a test of their mean
    takes the slowdown itself for noise.
    """
    if len(first) < _BLOCKS:
        return False
    reach = _student(_BLOCKS - 1) * first.std(ddof=1) * math.sqrt(1 + 1 / _BLOCKS)
    return bool((second > first.mean() + reach).sum() >= _BLOCKS / 2)


def _block_means(values: Floats, count: int) -> Floats:
    return np.array([block.mean() for block in np.array_split(values, count)])


def _student(freedom: int) -> float:
    return _STUDENT[freedom - 1]
