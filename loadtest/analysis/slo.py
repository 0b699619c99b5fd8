"""Judging one stage against the SLO."""

import math

import msgspec
import numpy as np

from loadtest.analysis import binomial
from loadtest.analysis.figures import Judgement, LimitResult, Result, StageFigures
from loadtest.analysis.statistics import Floats, fit_line, interval, quantile, ranked
from loadtest.analysis.tally import Mask, Tally
from loadtest.config.slo import Limit

# Latency that rises by 0.01 s every second means that 1% more work arrives than leaves.
_GROWING, _OVERLOADED = 0.01, 0.05
_FEWEST_FOR_A_TREND = 12
# For `_run_length`: neighbours less alike than this are independent, and a stage that used this
# share of the room under a limit is near it.
_BLOCKS, _ALIKE, _NEAR = 10, 0.25, 0.45


def judge(
    tally: Tally, stage: StageFigures, slo: tuple[Limit, ...], confidence: float, steady: bool
) -> Judgement:
    """`steady` says that arrivals come at one rate, so that a rising backlog is the server's."""
    limits = [_test(tally, stage, limit, confidence) for limit in slo]
    growth = _backlog_growth(tally) if steady and stage.rate else 0.0
    failed = [limit for limit in limits if limit.result == "fail"]
    unsure = [limit for limit in limits if limit.result == "inconclusive"]
    result: Result = "inconclusive"
    if not stage.valid:
        reason = "The stage is invalid, so it proves nothing about the server."
        limits = [msgspec.structs.replace(limit, result=result, reason=reason) for limit in limits]
    elif failed:
        result, reason = "fail", " ".join(limit.reason for limit in failed)
    elif growth:
        result = "fail" if growth > max(_OVERLOADED, 2 * _chance_growth(tally)) else "inconclusive"
        reason = f"The backlog was still growing, by {growth:.2f} s of delay a second."
    elif unsure:
        reason = " ".join(limit.reason for limit in unsure)
    elif stage.requests.cancelled:
        reason = "Some of its requests were cancelled before their end."
    elif stage.recovery and stage.recovery.recovery_s is None:
        reason = "Latency was not seen to recover from the burst."
    else:
        result, reason = "pass", "Every limit is met."
    return Judgement(result=result, reason=reason, limits=limits, backlog_growing=growth > 0)


def good_requests(tally: Tally, slo: tuple[Limit, ...]) -> Mask:
    """The requests that succeeded and were themselves within every limit."""
    good = tally.ok.copy()
    for limit in slo:
        if limit.metric == "itl":
            good &= tally[limit.text] <= limit.allowed * tally["gaps"]
        elif limit.threshold_ms:
            good &= ~(tally[f"{limit.metric}_ms"] > limit.threshold_ms)
    return good


def _test(tally: Tally, stage: StageFigures, limit: Limit, confidence: float) -> LimitResult:
    samples, misses = _count(tally, limit)
    found = LimitResult(
        limit=limit.text,
        metric=limit.metric,
        result=binomial.decide(misses, samples, limit.allowed, confidence),
        allowed=limit.allowed,
        threshold_ms=limit.threshold_ms,
        samples=samples,
        misses=misses,
    )
    run_length = 1.0
    if limit.threshold_ms:
        if limit.metric == "itl":
            values = tally.gaps
        else:
            order = np.argsort(tally["start_s"][tally.ok])
            in_order = tally[f"{limit.metric}_ms"][tally.ok][order]
            values = ranked(in_order)  # type: ignore[assignment]
            if stage.rate:
                run_length = _run_length(in_order[np.isfinite(in_order)], limit.threshold_ms)
        if len(values):
            found.observed_ms = quantile(values, 1 - limit.allowed)
            found.interval_ms = interval(values, 1 - limit.allowed, confidence)
    # In a search two stages must pass, so each needs only the square root of the risk.
    in_pairs = 1 - math.sqrt(1 - confidence) if stage.role != "load" else confidence
    if run_length > 1:
        fewer = misses / run_length, samples / run_length, limit.allowed
        if found.result == "pass" and binomial.decide(*fewer, in_pairs) != "pass":
            found.result = "inconclusive"
        # A burst can fail a load that is fine. No burst makes a quarter of all requests miss.
        brief = misses < samples * max(0.25, 2 * limit.allowed)
        if found.result == "fail" and brief and binomial.decide(*fewer, confidence) != "fail":
            found.result = "inconclusive"

    unit = "gaps" if limit.metric == "itl" else "requests"
    found.reason = f"{limit.text}: {misses:,} of {samples:,} {unit} missed"
    if found.result == "inconclusive":
        share = misses / max(samples, 1)
        if needed := binomial.samples_needed(share, limit.allowed, confidence):
            in_runs = (binomial.samples_needed(share, limit.allowed, in_pairs) or 0) * run_length
            found.samples_needed = max(needed, math.ceil(in_runs), samples + 1)
            if run_length > 1:
                found.reason += ", but delays came in runs, as in a queue"
            found.reason += f"; about {found.samples_needed:,} are needed to show a pass"
        else:
            found.reason += ", too near the limit to tell"
    found.reason += "."
    return found


def _count(tally: Tally, limit: Limit) -> tuple[int, int]:
    """Samples and misses. A failed request misses every limit."""
    failed = int(tally.failed.sum())
    if limit.threshold_ms is None:
        return int(tally.started.sum()), failed
    if limit.metric == "itl":
        # A failure stands for as many gaps as a reply has; as one gap it would vanish among them.
        gaps = len(tally.gaps)
        lost = failed * max(round(gaps / max(int(tally.ok.sum()), 1)), 1)
        return gaps + lost, int(tally[limit.text][tally.ok].sum()) + lost
    # A cancelled request has missed if it had already waited too long.
    values = tally.first_response_ms() if limit.metric == "ttft" else tally[f"{limit.metric}_ms"]
    values = values[(tally.ok | tally.cancelled) & np.isfinite(values)]
    return len(values) + failed, int((values > limit.threshold_ms).sum()) + failed


def _run_length(latencies_ms: Floats, threshold_ms: float) -> float:
    """How many requests count as one independent sample.

    The binomial test takes samples to be independent, but a queue delays whole runs of requests.
    Misses are too rare to show how long those runs are, so this looks at how much of the room under
    the limit each request used. Runs that stay far from the limit count for little.
    """
    if len(latencies_ms) < 2 * _BLOCKS:
        return 1.0
    floor_ms = min(float(np.quantile(latencies_ms, 0.05)), threshold_ms)
    used = ((latencies_ms - floor_ms) / max(threshold_ms - floor_ms, 1e-9)).clip(0, 1)
    if not (variance := float(used.var())):
        return 1.0
    centred = used - used.mean()
    likeness = min(float((centred[1:] * centred[:-1]).mean()) / variance, 0.999)
    if likeness < _ALIKE:
        return 1.0
    blocks = np.array([block.mean() for block in np.array_split(used, _BLOCKS)])
    by_blocks = float(blocks.var(ddof=1)) * len(used) / _BLOCKS / variance
    by_neighbours = (1 + likeness) / (1 - likeness)
    nearness = min(float(np.quantile(used, 0.99)) / _NEAR, 1) ** 2
    return 1 + (max(by_blocks, by_neighbours) - 1) * nearness


def _backlog_growth(tally: Tally) -> float:
    """Seconds of delay added each second, or 0 where the rise is within noise."""
    if tally.ok.sum() < _FEWEST_FOR_A_TREND:
        return 0.0
    starts_s = tally["start_s"][tally.ok]
    noticeable_s = 0.25 * float(np.quantile(tally["e2e_ms"][tally.ok], 0.25)) / 1000
    least = max(_GROWING, _chance_growth(tally) / 2, noticeable_s / tally.seconds)
    lines = [fit_line(starts_s, tally[name][tally.ok] / 1000) for name in ("ttft_ms", "e2e_ms")]
    slopes = [
        line.slope for line in lines if line and line.slope > max(least, 3 * line.slope_error)
    ]
    return max(slopes, default=0.0)


def _chance_growth(tally: Tally) -> float:
    """The growth that a chance cluster of arrivals can give a server that keeps up."""
    return 1 / math.sqrt(max(int(tally.started.sum()), 1))
