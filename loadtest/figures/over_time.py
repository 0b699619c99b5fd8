"""How a stage changed as it went: its timeline, recovery from a spike, and drift in a soak."""

from collections import ChainMap
from collections.abc import Sequence

import numpy as np

from loadtest.config.measures import BUILT_IN, Measure
from loadtest.figures.schema import Drift, Recovery, Slice
from loadtest.figures.statistics import Floats, fit_line, quantile_of
from loadtest.figures.tally import Mask, Tally
from loadtest.figures.telemetry import series
from loadtest.figures.visits import Visits
from loadtest.runs.records import Burst
from loadtest.runs.sample import Sample

_MOST_SLICES = 60
# Latency is disturbed while most of this many neighbouring requests are slow or fail.
_NEIGHBOURS = 5
# An outage is this many failures in a row. Refusals must also last a while, or a server that sheds
# the top of a burst would be said to be down.
_FEWEST_IN_AN_OUTAGE, _SHORTEST_REFUSAL_S = 3, 1.0
# For `steady_rise`: the parts of the window, the fewest requests in each, and how far the rise must
# stand out of the noise and of the starting level.
_PARTS, _FEWEST_IN_A_PART, _RISE_DEVIATIONS, _RISE_SHARE = 10, 3, 5, 0.05
_SAME_WORK = 1.2  # two halves of steady traffic differ by up to this much by chance
_OUTAGE_ERRORS = ("connect", "connect_timeout", "connection_lost", "http_502", "http_504")


def timeline(tally: Tally, visits: Visits, own: Sequence[Measure]) -> list[Slice]:
    count = int(np.clip(min(tally.started.sum() / 5, tally.seconds), 1, _MOST_SLICES))
    width_s = tally.seconds / count

    def percentiles(measure: Measure, ending: str = "") -> dict[str, list[float | None]]:
        if measure.of == "visit":
            rows, values = visits.values(measure)
            starts_s, ok = visits.start_s[rows], (visits.ended & visits.ok)[rows]
        else:
            starts_s, values, ok = tally["start_s"], tally.values(measure), tally.ok
        which = (starts_s - tally.start_s) // width_s
        parts = [values[ok & (which == number)] for number in range(count)]
        return {
            f"{measure.name}_{name}{ending}": [quantile_of(part, share) for part in parts]
            for name, share in (("p50", 0.5), ("p95", 0.95))
        }

    usual = ChainMap(*(percentiles(BUILT_IN[name], "_ms") for name in ("ttft", "tpot", "e2e")))
    others = ChainMap(*map(percentiles, own))
    which = (tally["start_s"] - tally.start_s) // width_s
    return [
        Slice(
            start_s=number * width_s,
            ok=int((tally.ok & (which == number)).sum()),
            failed=int((tally.failed & (which == number)).sum()),
            measures={key: values[number] for key, values in others.items()},
            **{key: values[number] for key, values in usual.items()},
        )
        for number in range(count)
    ]


def recovery(tally: Tally, burst: Burst) -> Recovery:
    """Normal is within 1.5 times the p95 from before the burst, in first response and in e2e."""
    order = np.flatnonzero(tally.started)
    order = order[np.argsort(tally["start_s"][order])]
    times_s, ok = tally["start_s"][order] - tally.start_s, tally.ok[order]
    first_ms, e2e_ms = tally["first_ms"][order], tally["e2e_ms"][order]
    # Requests that the burst caught in mid-answer do not show what is normal.
    before = ok & (times_s + e2e_ms / 1000 < burst.start_s)
    found = Recovery(burst=burst, normal_ms=None, recovery_s=None)
    if outage := _longest_outage(tally, times_s, ok):
        down_s, up_s = outage
        found.restarted = any(tally.errors[kind] for kind in _OUTAGE_ERRORS)
        found.outage_start_s, found.outage_s = down_s, up_s and up_s - down_s
    if not before.any():
        return found
    found.normal_ms, normal_e2e_ms = (
        1.5 * float(np.quantile(values[before], 0.95)) for values in (first_ms, e2e_ms)
    )
    bad = ~ok | (first_ms > found.normal_ms) | (e2e_ms > normal_e2e_ms)
    burst_end_s = burst.start_s + burst.seconds
    found.recovery_s = _time_to_calm(times_s, bad, burst_end_s)
    if not outage:
        return found
    if found.outage_s and (calm_s := _time_to_calm(times_s, bad, down_s)) is not None:
        found.outage_recovery_s = max(calm_s, found.outage_s)
    # A calm moment between the burst and an outage is no recovery.
    if found.outage_recovery_s is None:
        found.recovery_s = None
    elif found.recovery_s is not None:
        found.recovery_s = max(found.recovery_s, down_s + found.outage_recovery_s - burst_end_s)
    return found


def _time_to_calm(times_s: Floats, bad: Mask, since_s: float) -> float | None:
    """From `since_s` to the first request that starts a calm stretch."""
    bad, times_s = bad[times_s >= since_s], times_s[times_s >= since_s]
    if len(bad) < _NEIGHBOURS:
        return None
    ahead = np.convolve(bad, np.ones(_NEIGHBOURS), "valid")
    calm = np.flatnonzero((ahead <= 1) & ~bad[: len(ahead)])
    if not len(calm):
        return None
    return float(times_s[calm[0]] - since_s) if calm[0] else 0.0


def _longest_outage(tally: Tally, times_s: Floats, ok: Mask) -> tuple[float, float | None] | None:
    if not tally.failed.any():
        return None
    edges = np.diff(np.concatenate([[1], ok.astype(int), [1]]))
    downs, ups = np.flatnonzero(edges < 0), np.flatnonzero(edges > 0)
    lasted_s = times_s[ups - 1] - times_s[downs]
    real = ups - downs >= _FEWEST_IN_AN_OUTAGE
    if not any(tally.errors[kind] for kind in _OUTAGE_ERRORS):
        real &= lasted_s >= _SHORTEST_REFUSAL_S
    if not real.any():
        return None
    longest = int(np.argmax(np.where(real, lasted_s, -1)))
    down, up = downs[longest], ups[longest]
    return float(times_s[down]), float(times_s[up]) if up < len(ok) else None


def steady_rise(times_s: Floats, values: Floats, seconds: float, each_s: float) -> Drift | None:
    """A rise through the window that is still going at its end, as settling in is not.

    It is fitted to each part's lower quartile, which a passing queue moves least. Samples that last
    `each_s` and span several parts share their luck, so their rise must be that many times larger.
    """
    times_s, values = times_s[np.isfinite(values)], values[np.isfinite(values)]
    if len(values) < _PARTS * _FEWEST_IN_A_PART:
        return None
    x = np.array([part.mean() for part in np.array_split(times_s, _PARTS)])
    y = np.array([np.quantile(part, 0.25) for part in np.array_split(values, _PARTS)])
    line, late = fit_line(x, y), fit_line(x[_PARTS // 2 :], y[_PARTS // 2 :])
    if not (line and late) or late.slope < line.slope / 3:
        return None
    least = _RISE_SHARE * abs(y.min()) * max(each_s * _PARTS / seconds, 1)
    for fit, span_s, deviations in ((line, seconds, 1), (late, seconds / 2, 3)):
        stands_out = fit.slope > deviations * _RISE_DEVIATIONS * fit.slope_error
        if stands_out and fit.slope * span_s > least > 0:
            end = fit.intercept + fit.slope * seconds
            return Drift(start=float(y[0]), end=end, per_hour=fit.slope * 3600, significant=True)
    return None


def same_work_throughout(tally: Tally) -> bool:
    """Did the window's second half bring about as many requests and tokens as its first?"""
    late = tally["start_s"] >= tally.start_s + tally.seconds / 2
    for work in (np.ones(tally.count), tally["input_tokens"], tally["output_tokens"]):
        first, second = (np.nansum(work[tally.ok & half]) for half in (~late, late))
        if second > _SAME_WORK * first:
            return False
    return True


def drift(slices: Sequence[Slice], samples: Sequence[Sample], seconds: float) -> dict[str, Drift]:
    """Lines through slice medians, since neighbouring requests and samples are not independent."""
    middles_s = np.array([part.start_s for part in slices]) + seconds / max(len(slices), 1) / 2
    points = {
        "ttft_ms": (middles_s, np.array([part.ttft_p50_ms for part in slices], float)),
        "e2e_ms": (middles_s, np.array([part.e2e_p50_ms for part in slices], float)),
    }
    for name in ("rss_bytes", "gpu_memory_bytes"):
        times_s, values = series(samples, name)
        if len(values):
            parts = min(len(values), 20)
            x, y = (
                np.array([np.median(part) for part in np.array_split(column, parts)])
                for column in (times_s - times_s[0], values)
            )
            points[name] = (x, y)
    return {
        name: Drift(
            start=line.intercept,
            end=line.intercept + line.slope * seconds,
            per_hour=line.slope * 3600,
            significant=abs(line.slope)
            > max(3 * line.slope_error, 0.02 * abs(line.intercept) / seconds),
        )
        for name, (x, y) in points.items()
        if (line := fit_line(x, y))
    }
