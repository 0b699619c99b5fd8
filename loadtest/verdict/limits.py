"""One limit of the SLO, tested on one stage.

The test is an exact binomial one, which takes samples to be independent. Where they are not (a
queue delays whole runs of requests, and the gaps of one answer share its fate), the counts are
first divided by how many samples are worth one.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from loadtest.config.measures import MS_IN
from loadtest.config.slo import Limit
from loadtest.figures import binomial
from loadtest.figures.misses import gaps_in_a_failure
from loadtest.figures.schema import LimitResult, Result, Score, StageFigures
from loadtest.figures.statistics import Floats, Ranked, interval, quantile, ranked
from loadtest.figures.tally import Mask, Tally
from loadtest.figures.visits import Visits

# For `_runs`: neighbours less alike than this are independent, and a stage that used this
# share of the room under a limit is near it.
_BLOCKS, _ALIKE, _NEAR = 10, 0.25, 0.45
# In a queue, the wait that a fifth as many exceed is about this much longer. And between stages, a
# percentile of the wait deviates by about this share of itself, over the root of the number of
# runs. Both come from simulated queues of 2 to 32 slots.
_TAIL_RATIO, _DOUBT = 1.7, 2.1
# However many gaps an answer has, it saw the server in only a few states.
_MOST_SAMPLES_AN_ANSWER = 5
_FEWEST_ANSWERS = 20
# No chance burst makes this share of all requests miss, or this many times the share allowed.
_BURST_SHARE, _BURST_TIMES = 0.25, 10
_PATTERN_MARGIN = 0.8  # two runs of one burst differ by up to about a fifth
_UNITS = {"itl": "gaps", "dropped": "frames", "accuracy": "answers", "valid": "answers"}
_VERBS = {"errors": "failed", "dropped": "were dropped or failed"}
_VERBS |= {"accuracy": "were wrong", "valid": "were invalid"}


@dataclass(frozen=True)
class Samples:
    """The requests or visits that one limit is about, in the order of their starts."""

    start_s: Floats
    counts: Floats  # the samples in each: one, or its gaps for ITL, or the numbers that it gave
    misses: Floats
    failed: Mask
    value: Floats  # of those that succeeded, and otherwise NaN. Of several samples, their mean

    def where(self, chosen: Mask | NDArray[np.intp]) -> "Samples":
        return Samples(*(column[chosen] for column in vars(self).values()))

    def miss_share(self) -> float:
        return float(self.misses.sum() / max(self.counts.sum(), 1))


@dataclass(frozen=True)
class _Runs:
    length: float = 1  # this many requests count as one independent sample
    enough: float = math.inf  # with this many, the margin under the limit would outweigh the doubt


_NO_RUNS = _Runs()


def samples_of(limit: Limit, tally: Tally, visits: Visits) -> Samples:
    """Accuracy has none: it is counted over images or rows, whenever they were sent."""
    if limit.measure.of == "visit":
        chosen, found = (_of_visits if limit.measure.built_in else _of_numbers)(limit, visits)
    else:
        chosen, found = _of_requests(limit, tally)
    rows = np.flatnonzero(chosen)
    return found.where(rows[np.argsort(found.start_s[rows], kind="stable")])


def _of_requests(limit: Limit, tally: Tally) -> tuple[Mask, Samples]:
    misses, counts = tally[limit.text], np.ones(tally.count)
    chosen = tally.started & np.isfinite(misses)
    if limit.metric == "itl":
        replies = chosen & tally.ok & (tally["gaps"] > 0)
        lost = gaps_in_a_failure(tally["gaps"][replies].sum(), replies.sum())
        counts = np.where(tally.failed, lost, tally["gaps"] * tally["gaps_weight"])
        misses = np.where(tally.failed, lost, misses * tally["gaps_weight"])
        chosen = replies | (chosen & tally.failed)
    values = np.where(tally.ok, values_of(limit, tally), np.nan)
    failed = tally.failed & (limit.metric != "valid")
    return chosen, Samples(tally["start_s"], counts, misses, failed, values)


def values_of(limit: Limit, tally: Tally) -> Floats:
    """Each request's value of what the limit is about."""
    if limit.metric == "ttft" or limit.threshold is None:
        return tally["first_ms"]
    return tally["tpot_ms"] if limit.metric == "itl" else tally.values(limit.measure)


def _of_visits(limit: Limit, visits: Visits) -> tuple[Mask, Samples]:
    chosen, missed = visits.under(limit), ~visits.ok
    if limit.threshold_ms:
        chosen = chosen & visits.timed
        missed = visits.failed | (visits.visit_ms > limit.threshold_ms)
        # One that was cut off says nothing, unless it had already taken too long.
        chosen |= visits.under(limit) & visits.cancelled & missed
    values = np.where(visits.ok, visits.visit_ms, np.nan)
    ones = np.ones(len(visits))
    return chosen, Samples(visits.start_s, ones, missed * ones, visits.failed & missed, values)


def _of_numbers(limit: Limit, visits: Visits) -> tuple[Mask, Samples]:
    """Each number is a sample. A failed visit misses as often as one of its class gives any."""
    rows, numbers = visits.values(limit.measure)
    crossed = np.fromiter(map(limit.crossed_by, numbers), float)
    counts, misses, sums = (np.bincount(rows, w, len(visits)) for w in (None, crossed, numbers))
    gave, failed = visits.ok & (counts > 0), visits.failed & visits.like(rows)
    lost = gaps_in_a_failure(counts[gave].sum(), gave.sum())
    means = np.where(gave, sums / np.maximum(counts, 1), np.nan)
    numbered, missed = (np.where(failed, float(lost), column) for column in (counts, misses))
    chosen = visits.under(limit) & visits.ended & (gave | failed)
    return chosen, Samples(visits.start_s, numbered, missed, failed, means)


def weigh(
    limit: Limit,
    samples: Samples,
    tally: Tally,
    visits: Visits,
    stage: StageFigures,
    confidence: float,
) -> LimitResult:
    found = _counted(limit, int(samples.counts.sum()), int(samples.misses.sum()))
    found.failed = int(samples.misses[samples.failed].sum())
    each = samples.value[np.isfinite(samples.value)]
    shared, runs, several = 1.0, _NO_RUNS, limit.metric == "itl" or (samples.counts > 1).any()
    if limit.threshold is not None:
        values: Ranked = tally.gaps_under[limit] if limit.metric == "itl" else ranked(each)
        if several and limit.measure.of == "visit":
            rows, numbers = visits.values(limit.measure)
            values = ranked(numbers[(visits.under(limit) & visits.ended & visits.ok)[rows]])
        _add_percentile(found, limit, values, confidence)
        if several:
            shared = _gaps_worth_one(samples, limit, confidence)
        elif stage.rate and (not stage.whole_pattern or _just_met(found)):
            runs = _runs(each, limit, confidence)
    # In a search two stages must pass, so each needs only the square root of the risk.
    in_pairs = 1 - math.sqrt(1 - confidence) if stage.role != "load" else confidence
    _decide(found, shared, runs, confidence, in_pairs)
    unit = _UNITS.get(limit.metric, "numbers" if several else f"{limit.measure.of}s")
    found.reason = _sentence(found, unit, in_runs=runs.length > 1)
    if several and found.result == "inconclusive" and found.samples:
        whose = "answers" if limit.measure.of == "request" else "visits"
        found.reason += f" (the {unit} come from only {len(samples.counts):,} {whose})"
    found.reason += "."
    return found


def _add_percentile(found: LimitResult, limit: Limit, values: Ranked, confidence: float) -> None:
    if not len(values):
        return
    share = limit.allowed if limit.is_floor else 1 - limit.allowed
    found.observed, found.interval = quantile(values, share), interval(values, share, confidence)
    if limit.threshold_ms:
        low, high, found.observed_ms = (
            value and value * MS_IN[limit.unit] for value in (*found.interval, found.observed)
        )
        found.interval_ms = low, high


def _just_met(found: LimitResult) -> bool:
    """A pattern's delays come in runs by design, and would again, so only a near miss is chance."""
    low, high = found.observed or 0, found.threshold or 0
    low, high = (high, low) if found.is_floor else (low, high)
    return _PATTERN_MARGIN * high < low <= high


def weigh_accuracy(
    limit: Limit, stage: StageFigures, rows: int | None, confidence: float
) -> LimitResult:
    """A row that is answered again is no new sample, so the file's `rows` are the most."""
    scores: list[Score] = [stage.accuracy] if stage.accuracy and not limit.group else []
    for name, by in stage.accuracy.by.items() if stage.accuracy and limit.group else ():
        scores += [score for value, score in by.items() if limit.covers({name: value})]
    graded, correct = sum(s.graded for s in scores), sum(s.correct for s in scores)
    lost = stage.accuracy.lost_under_load * graded if stage.accuracy else 0
    found = _counted(limit, graded, min(graded - correct + round(lost), graded))
    repeats = stage.accuracy.graded / rows if stage.accuracy and rows else 1
    _decide(found, max(repeats, 1), _NO_RUNS, confidence, confidence)
    found.reason = _sentence(found, _UNITS[limit.metric], in_runs=False) + "."
    return found


def _counted(limit: Limit, samples: int, misses: int) -> LimitResult:
    found = LimitResult(
        limit=limit.text,
        metric=limit.metric,
        result="inconclusive",
        allowed=limit.allowed,
        threshold_ms=limit.threshold_ms,
        threshold=limit.threshold,
        unit=limit.unit,
        is_floor=limit.is_floor,
        samples=samples,
        misses=misses,
        group="=".join(limit.group) if limit.group else None,
    )
    if samples and limit.threshold is None:
        found.observed_share = 1 - misses / samples if limit.is_floor else misses / samples
    return found


def _decide(
    found: LimitResult, shared: float, runs: _Runs, confidence: float, in_pairs: float
) -> None:
    """`shared` samples count as one, and so does a run of those, for a second test."""
    share, allowed = found.misses / max(found.samples, 1), found.allowed

    def test(worth_one: float, confidence: float) -> Result:
        counts = found.misses / worth_one, found.samples / worth_one
        return binomial.decide(*counts, allowed, confidence)

    found.result = test(shared, confidence)
    # A burst can fail a load that is fine.
    brief = share < max(min(_BURST_SHARE, _BURST_TIMES * allowed), 2 * allowed)
    if runs.length > 1 and (found.result == "pass" or brief):
        again = test(runs.length, in_pairs if found.result == "pass" else confidence)
        found.result = found.result if again == found.result else "inconclusive"
    needed = found.result == "inconclusive" and binomial.samples_needed(share, allowed, confidence)
    if needed:
        in_runs = (binomial.samples_needed(share, allowed, in_pairs) or 0) * runs.length
        in_runs = min(in_runs, runs.enough)
        found.samples_needed = math.ceil(max(needed * shared, in_runs, found.samples + 1))


def _sentence(found: LimitResult, unit: str, in_runs: bool) -> str:
    verb = _VERBS.get(found.metric, "missed")
    if not found.samples:
        return f"{found.limit}: the stage had no {unit} that this limit could be tested on"
    text = f"{found.limit}: {found.misses:,} of {found.samples:,} {unit} {verb}"
    if found.threshold is not None and found.failed:
        how_many = "all" if found.failed == found.misses else f"{found.failed:,}"
        text += f", {how_many} of them by failing"
        text += " and not by being slow" if found.threshold_ms else ""
    if found.result != "inconclusive":
        return text
    if found.samples_needed:
        text += ", but delays came in runs, as in a queue" if in_runs else ""
        return f"{text}; about {found.samples_needed:,} are needed to show a pass"
    if found.misses <= 1.25 * found.allowed * found.samples:
        return f"{text}, too near the limit to tell"
    doubt = "they came in runs, as in one bad spell" if in_runs else "too few to rule out chance"
    return f"{text}. That is over the {found.allowed * 100:g}% allowed, but {doubt}"


def share_used(limit: LimitResult) -> float:
    """Misses over the misses allowed: above 1, the limit looks missed."""
    return limit.misses / max(limit.samples, 1) / limit.allowed


def _gaps_worth_one(answers: Samples, limit: Limit, confidence: float) -> float:
    """How many gaps count as one independent sample.

    Slow gaps that crowd into a few answers vary more from answer to answer than chance would make
    them, and the ratio of the two variances is how much each is overcounted.
    """
    if not (count := len(answers.counts)):
        return 1.0
    gaps, share = float(answers.counts.sum()), answers.miss_share()
    scatter = float(((answers.misses - share * answers.counts) ** 2).sum())
    crowding = scatter / (gaps * share * (1 - share)) if 0 < share < 1 else 1.0
    clean_needed = binomial.samples_needed(0, limit.allowed, confidence) or 1
    each = min(_MOST_SAMPLES_AN_ANSWER, max(clean_needed / _FEWEST_ANSWERS, 1))
    return max(crowding, gaps / (count * each), 1.0)


def _runs(values: Floats, limit: Limit, confidence: float) -> _Runs:
    """How many requests count as one independent sample.

    The binomial test takes samples to be independent, but a queue delays whole runs of requests.
    Misses are too rare to show how long those runs are, so this looks at how much of the room under
    the limit each request used. Runs that stay far from the limit count for little, and for nothing
    if the limit's percentile is under it by more than so few runs leave in doubt.
    """
    if len(values) < 2 * _BLOCKS:
        return _NO_RUNS
    sign = -1 if limit.is_floor else 1  # a floor is a limit on the negative
    values, threshold = sign * values, sign * (limit.threshold or 0)
    best = min(float(np.quantile(values, 0.05)), threshold)
    unclipped = (values - best) / max(threshold - best, 1e-9)
    used = unclipped.clip(0, 1)
    if not (variance := float(used.var())):
        return _NO_RUNS
    centred = used - used.mean()
    likeness = min(float((centred[1:] * centred[:-1]).mean()) / variance, 0.999)
    if likeness < _ALIKE:
        return _NO_RUNS
    blocks = np.array([block.mean() for block in np.array_split(used, _BLOCKS)])
    by_blocks = float(blocks.var(ddof=1)) * len(used) / _BLOCKS / variance
    # Neighbours that share a batch are almost the same, which alone would suggest an endless run.
    by_neighbours = min((1 + likeness) / (1 - likeness), 2 * _correlation_length(centred))
    length = max(by_blocks, by_neighbours)
    shares = [(1 - limit.allowed) / 2, 1 - limit.allowed, 1 - limit.allowed / 5]
    usual, at_limit, beyond = np.quantile(unclipped, shares)
    tail = max(at_limit - usual, (beyond - usual) / _TAIL_RATIO)
    doubt, margin = _DOUBT * NormalDist().inv_cdf(confidence) * tail, 1 - usual - tail
    enough = length * (doubt / margin) ** 2 if margin > 0 else math.inf
    if len(used) > enough:
        return _NO_RUNS
    nearness = min(float(np.quantile(used, 0.99)) / _NEAR, 1) ** 2
    return _Runs(1 + (length - 1) * nearness, enough)


def _correlation_length(centred: Floats) -> float:
    """The sum of the autocorrelations on both sides, as far as they stay positive."""
    power = np.abs(np.fft.rfft(centred, 2 * len(centred))) ** 2
    alike = np.fft.irfft(power)[: len(centred)]
    return float(2 * alike[: np.argmax(alike <= 0)].sum() / alike[0] - 1)
