"""Why the lowest load that failed did so: which limit, which target, and what telemetry says."""

from collections.abc import Iterator, Sequence

from loadtest.config.measures import BUILT_IN, Measure
from loadtest.figures.schema import Group, LimitResult, Measured, StageFigures
from loadtest.verdict.limits import share_used

# A target that slowed by less than this is not what broke a limit, however sure the change is.
_NOTICEABLY = 1.05


def limiting(stage: StageFigures) -> str:
    if limit := _first_to_break(stage):
        return limit.limit
    return "a growing backlog" if stage.backlog_growing else "failed visits"


def _first_to_break(stage: StageFigures) -> LimitResult | None:
    assert stage.slo
    failed = [x for x in (*stage.slo.limits, *stage.slo.implied) if x.result == "fail"]
    # Failures miss every limit, so where they alone explain the misses, they are the cause.
    for limit in failed:
        if limit.metric == "errors" and not any(map(_beyond_its_threshold, failed)):
            return limit
    return max(failed, key=lambda x: (x.metric != "errors", share_used(x)), default=None)


def _beyond_its_threshold(limit: LimitResult) -> bool:
    beyond = (limit.observed or 0) - (limit.threshold or 0) if limit.observed is not None else 0
    return beyond < 0 if limit.is_floor else beyond > 0


def limiting_target(
    broke: StageFigures, calm: StageFigures, measures: Sequence[Measure]
) -> str | None:
    """The one that the broken limit names, or that failed most, or whose time grew most.

    The slowest need not be the one that limits, so without a lighter stage that is not known.
    """
    limit = _first_to_break(broke)
    for name in broke.targets:
        if limit and (limit.group or "").casefold() == f"host={name}".casefold():
            return name
    if limit.metric == "errors" if limit else not broke.backlog_growing:
        failed = {name: group.requests.failed for name, group in broke.targets.items()}
        return max(filter(failed.get, failed), key=failed.__getitem__, default=None)
    if limit and limit.threshold_ms is None:
        return None
    timed = {m.name: m for m in measures if m.kind == "latency" and m.of == "request"}
    measure = timed.get(limit.metric.replace("itl", "tpot") if limit else "", BUILT_IN["e2e"])
    added = {
        name: (now.mean - was.mean) * now.count
        for name, group in broke.targets.items()
        if name in calm.targets
        and (was := calm.targets[name].spread_of(measure))
        and (now := group.spread_of(measure))
        and now.p95 > _NOTICEABLY * was.p95
        and is_slower(group, calm.targets[name], measure)
    }
    return max(added, key=added.__getitem__, default=None)


def is_slower(group: Group, usual: Group, measure: Measure) -> bool:
    """Whether its p95 is above the usual one by more than chance."""
    was, now = usual.spread_of(measure), group.spread_of(measure)
    return bool(was and (not now or now.p95 > (was.intervals["p95"][1] or was.max)))


def hints(server: Measured) -> Iterator[str]:
    seen = server.telemetry
    if (kv := server.memory.peak_kv_cache_fraction or 0) > 0.95:
        yield f"The KV cache was full ({kv:.0%}): more GPU memory or a smaller cache type may help."
    if seen.preemptions:
        yield f"The server preempted {seen.preemptions:,.0f} requests to free its KV cache."
    if (seen.mean_waiting or 0) >= 0.5:
        yield f"Requests queued at the server, up to {seen.peak_waiting:,.0f} at once."
    if seen.gpu_utilisation is not None and seen.gpu_utilisation < 0.5:
        yield (
            f"The GPU was idle {1 - seen.gpu_utilisation:.0%} of the time: look at the CPU, the "
            "batch size or the network."
        )
