"""Whether one run is worse than another, by more than both a tolerance and the noise."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec
import numpy as np

from loadtest.analysis.figures import Spread, StageFigures, Summary
from loadtest.analysis.statistics import Floats
from loadtest.analysis.validity import TOLERANCE_MS

_BLOCKS = 6  # neighbouring slices share their queue, so they are merged into a few longer ones
_Z = 2.58  # 99%, since every comparison makes many checks
_LEAST_MS, _LEAST_PER_TOKEN_MS = 1.0, 0.5

Finding = Literal["regression", "within tolerance", "within noise", "too few samples"]


class Check(msgspec.Struct, kw_only=True):
    figure: str  # as summary.json names it, or failure_rate or wrong_answers
    stage: int | None  # the baseline's
    baseline: float
    value: float | None
    finding: Finding


def checks(baseline: Summary, run: Summary, tolerance: float) -> Iterator[Check]:
    """Latency, failures and accuracy at each load that both ran; throughput in a closed loop."""
    for before, after in shared_stages(baseline, run):
        if not _overloaded(before):
            yield from _latency(before, after, tolerance, run.pattern in ("spike", "replay"))
            yield from _shares(before, after, tolerance)
        if before.concurrency and before.requests_per_s and after.requests_per_s is not None:
            yield _throughput(before, after, tolerance)


def capacity_check(baseline: Summary, run: Summary, tolerance: float) -> Check | None:
    """Capacity is a range, so it has regressed only if the whole range lies too low."""
    if not (baseline.verdict and run.verdict and (before := baseline.verdict.capacity_rps)):
        return None
    if any(stage.concurrency for stage in (*baseline.stages, *run.stages) if stage.slo):
        return None  # a closed loop's failing stage puts no bound on capacity
    lower, upper = run.verdict.capacity_rps, run.verdict.capacity_upper_rps
    finding: Finding = "within noise"
    if (lower or 0) >= before * (1 - tolerance):
        finding = "within tolerance"
    elif upper is None:
        finding = "too few samples"
    elif upper < before * (1 - tolerance):
        finding = "regression"
    return Check(figure="capacity_rps", stage=None, baseline=before, value=lower, finding=finding)


def stages_by_load(summary: Summary) -> dict[tuple[object, ...], StageFigures]:
    """The longest valid stage at each load."""
    stages = [stage for stage in summary.stages if stage.valid and stage.role != "cost-split"]
    return {
        (stage.concurrency, stage.rate, stage.input_length): stage
        for stage in sorted(stages, key=lambda stage: stage.seconds)
    }


def shared_stages(baseline: Summary, run: Summary) -> list[tuple[StageFigures, StageFigures]]:
    others = stages_by_load(run)
    pairs = [(s, others[load]) for load, s in stages_by_load(baseline).items() if load in others]
    return sorted(pairs, key=lambda pair: pair[0].index)


def _overloaded(stage: StageFigures) -> bool:
    """Past capacity, an open loop's latency depends on luck and on how long the stage lasted."""
    judged = stage.slo
    return bool(stage.rate and judged and (judged.result == "fail" or judged.backlog_growing))


def _latency(
    before: StageFigures, after: StageFigures, tolerance: float, shaped: bool
) -> Iterator[Check]:
    lags = [stage.generator.loop_lag_p99_ms for stage in (before, after)]
    lag_ms = max(TOLERANCE_MS if lag is None else lag for lag in lags)
    for metric in ("ttft", "tpot", "e2e"):
        old: Spread | None = getattr(before, f"{metric}_ms")
        new: Spread | None = getattr(after, f"{metric}_ms")
        if not (old and new):
            continue
        # A valid stage may still hold a little of the generator's own lag.
        least_ms = min(max(lag_ms, _LEAST_MS), TOLERANCE_MS)
        least_ms = _LEAST_PER_TOKEN_MS if metric == "tpot" else least_ms
        for name in ("p50", "p95"):
            was, now = getattr(old, name), getattr(new, name)
            # Slices hold no TPOT. It wanders with the batch size, as end-to-end time does.
            field = f"{'e2e' if metric == 'tpot' else metric}_{name}_ms"
            rose = _rise(before, after, field, shaped)
            highest = old.intervals.get(name, (None, None))[1]
            lowest = new.intervals.get(name, (None, None))[0]
            finding: Finding = "within noise"
            if now <= was * (1 + tolerance):
                finding = "within tolerance"
            elif highest is None or lowest is None or rose is None:
                finding = "too few samples"
            elif rose and lowest > highest and now > was + least_ms:
                finding = "regression"
            figure = f"{metric}_ms.{name}"
            yield Check(figure=figure, stage=before.index, baseline=was, value=now, finding=finding)


def _throughput(before: StageFigures, after: StageFigures, tolerance: float) -> Check:
    was, now = before.requests_per_s or 0, after.requests_per_s or 0
    fell = _rise(after, before, "ok", shaped=False)
    finding: Finding = "within noise"
    if now >= was * (1 - tolerance):
        finding = "within tolerance"
    elif fell is None:
        finding = "too few samples"
    # Each user may have one request on either side of the window's edge.
    elif fell and (was - now) * before.seconds > (before.concurrency or 0):
        finding = "regression"
    return Check(
        figure="requests_per_s", stage=before.index, baseline=was, value=now, finding=finding
    )


def _shares(before: StageFigures, after: StageFigures, tolerance: float) -> Iterator[Check]:
    def failures(stage: StageFigures) -> tuple[int, int]:
        return stage.requests.failed, stage.requests.failed + stage.requests.ok

    def wrong(stage: StageFigures) -> tuple[int, int]:
        score = stage.accuracy
        return (score.graded - score.correct, score.graded) if score else (0, 0)

    for figure, count in (("failure_rate", failures), ("wrong_answers", wrong)):
        (old_bad, old_all), (new_bad, new_all) = count(before), count(after)
        if not (old_all and new_all):
            continue
        was, now = old_bad / old_all, new_bad / new_all
        pooled = (old_bad + new_bad) / (old_all + new_all)
        noise = _Z * math.sqrt(pooled * (1 - pooled) * (1 / old_all + 1 / new_all))
        finding: Finding = "within noise"
        if now <= was * (1 + tolerance):
            finding = "within tolerance"
        elif now - was > noise + (1 / old_all + 1 / new_all) / 2:
            finding = "regression"
        yield Check(figure=figure, stage=before.index, baseline=was, value=now, finding=finding)


def _rise(before: StageFigures, after: StageFigures, field: str, shaped: bool) -> bool | None:
    """Did the slices' `field` rise by more than it wanders from slice to slice?

    A percentile's interval takes requests to be independent, which those in a queue are not.
    Where both stages are `shaped` alike, as in a spike or a replay, the shape is not noise.
    """
    old, new = ([getattr(part, field) for part in stage.timeline] for stage in (before, after))
    old, new = ([math.log(value) for value in values if value] for values in (old, new))
    count = min(len(old), len(new), _BLOCKS)
    if count < 2:
        return None
    first, second = _block_means(old, count), _block_means(new, count)
    if shaped:
        spread = _student(count - 1) * np.std(second - first, ddof=1)
    elif before.rate and min(new) <= np.median(old):
        # Near capacity, unlucky arrivals keep a queue long for most of a stage. A slower server
        # is slower at its calmest too.
        return False
    else:
        spread = _student(2 * count - 2) * np.sqrt(first.var(ddof=1) + second.var(ddof=1))
    return bool((second - first).mean() > spread / math.sqrt(count))


def _block_means(values: Sequence[float], count: int) -> Floats:
    return np.array([block.mean() for block in np.array_split(np.array(values), count)])


def _student(freedom: int) -> float:
    """Student's t for a two-sided 99% interval, at up to 2 × _BLOCKS − 2 degrees of freedom."""
    return (63.66, 9.92, 5.84, 4.60, 4.03, 3.71, 3.50, 3.36, 3.25, 3.17)[freedom - 1]
