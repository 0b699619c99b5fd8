"""Which untried candidate is most worth a launch, given the costs of those tried.

Near settings cost about the same, and each setting has an effect of its own. A Gaussian process
with those two beliefs gives every candidate a likely cost and a doubt. The pick is the one with
the greatest expected improvement on the cheapest so far: it either looks good or is little known.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from loadtest.figures.statistics import Floats

Place = tuple[float | str, ...]

# Settings this share of their range apart are still alike, and two different words count as that.
_REACH = 0.6
# The share of the differences in cost that comes from each setting alone, not from combinations.
_ALONE = 0.5
# In logarithms: a trial's own error, and the least that candidates are taken to differ by.
_NOISE, _LEAST_SPREAD = 0.04, 0.15
# How bad a bad candidate is says little about the good ones, so costs are capped at this multiple.
_WORST = 2.5


def most_promising(places: Mapping[int, Place], costs: Mapping[int, float]) -> int:
    """`costs` are those tried, infinite where one did not work. Both are keyed by candidate."""
    tried = [number for number in costs if number in places]
    untried = _with_a_new_word([n for n in places if n not in costs], tried, places)
    options, known = [places[n] for n in untried], [places[n] for n in tried]
    cheapest = min((costs[number] for number in tried), default=math.inf)
    if cheapest == math.inf:
        # Start in the middle, and while nothing works, go as far away as possible.
        likeness = _likeness(options, known or [_middle(options[0])]).max(axis=1)
        return untried[int(likeness.argmin() if known else likeness.argmax())]

    excess = np.log(np.minimum([costs[number] / cheapest for number in tried], _WORST))
    spread = max(float(excess.std()), _LEAST_SPREAD)
    inverse = np.linalg.inv(_likeness(known, known) + (_NOISE / spread) ** 2 * np.eye(len(known)))
    across = _likeness(options, known)
    likely = excess.mean() + across @ inverse @ (excess - excess.mean())
    doubt = spread * np.sqrt((1 - ((across @ inverse) * across).sum(axis=1)).clip(1e-9))
    return untried[int(_expected_gain(-likely, doubt).argmax())]


def _with_a_new_word(
    untried: list[int], tried: list[int], places: Mapping[int, Place]
) -> list[int]:
    """A server or a named mode cannot be guessed from its neighbours, so each gets a trial."""

    def words(number: int) -> set[tuple[int, float | str]]:
        return {part for part in enumerate(places[number]) if isinstance(part[1], str)}

    seen = set().union(*map(words, tried))
    return [number for number in untried if words(number) - seen] or untried


def _middle(place: Place) -> Place:
    return tuple(part if isinstance(part, str) else 0.5 for part in place)


def _likeness(rows: Sequence[Place], columns: Sequence[Place]) -> Floats:
    """From 1 for the same settings, toward 0."""
    each = []
    for setting in range(len(rows[0])):
        row, column = (np.array([place[setting] for place in side]) for side in (rows, columns))
        words = isinstance(rows[0][setting], str)
        apart = row[:, None] != column if words else np.abs(row[:, None] - column) / _REACH
        # Matérn's 5/2 kernel, which allows for the sharp bends of a limit being reached.
        scaled = math.sqrt(5) * apart
        each.append((1 + scaled + scaled**2 / 3) * np.exp(-scaled))
    return np.asarray(_ALONE * np.mean(each, axis=0) + (1 - _ALONE) * np.prod(each, axis=0))


def _expected_gain(gain: Floats, doubt: Floats) -> Floats:
    """The mean of max(0, x), for x normal around `gain`."""
    z = gain / doubt
    chance = (1 + np.vectorize(math.erf)(z / math.sqrt(2))) / 2
    return np.asarray(gain * chance + doubt * np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))
