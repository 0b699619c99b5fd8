"""A summary's figures as metrics, for the capacity dashboard."""

from collections.abc import Iterator

from loadtest.config.measures import BUILT_IN, of_kind
from loadtest.figures.schema import Cost, StageFigures, Summary
from loadtest.live.series import Series, series
from loadtest.runs.records import Stage
from loadtest.workload.patterns import STEADY

_CODES = {"pass": 1, "inconclusive": 0, "fail": -1}
_Figures = Iterator[tuple[Series, float | None]]


def stage_labels(stage: Stage | StageFigures) -> dict[str, str]:
    return {"stage": str(stage.index + 1), "load": STEADY.load_name(stage)}


def results(summary: Summary) -> dict[Series, float]:
    return {key: value for key, value in _figures(summary) if value is not None}


def _figures(summary: Summary) -> _Figures:
    currency = (summary.pricing and summary.pricing.currency) or ""
    for stage in summary.counted_stages:
        yield from _stage(stage, currency)
    if (sweep := summary.sweep) and sweep.unit == "requests":
        yield series("sweep_max_requests_per_second"), sweep.max_rps
        yield series("sweep_knee_requests_per_second"), sweep.knee_rps
    if verdict := summary.verdict:
        yield series("verdict"), _CODES[verdict.result]
        yield series("capacity_requests_per_second"), verdict.capacity_rps
        yield series("capacity_visits_per_second"), verdict.capacity_visits_per_s
        yield series("capacity_users"), verdict.capacity_users
        yield series("fleet_replicas"), verdict.replicas
        yield series("fleet_cost_per_month", currency=currency), verdict.monthly_cost
        for name, target in verdict.targets.items():
            yield series("host_replicas", host=name), target.replicas
            yield series("host_limiting", host=name), target.limiting
        yield from _costs("capacity_cost", verdict.cost_at_capacity or Cost(), currency=currency)


def _stage(stage: StageFigures, currency: str) -> _Figures:
    labels = stage_labels(stage)
    yield series("stage_valid", **labels), stage.valid
    yield series("stage_requests_per_second", **labels), stage.requests_per_s
    for measure in of_kind(BUILT_IN.values(), "latency"):
        if spread := stage.spread_of(measure):
            yield series("stage_p95_seconds", **labels, metric=measure.name), spread.p95 / 1000
    for name, own in stage.measures.items():
        for figure in ("mean", "p50", "p95", "per_s"):
            key = series("stage_measure", **labels, measure=name, figure=figure)
            yield key, getattr(own, figure)
    if stage.accuracy:
        yield series("stage_accuracy_ratio", **labels), stage.accuracy.share
    if (frames := stage.frames) and frames.due:
        yield series("stage_frames_dropped_ratio", **labels), frames.dropped / frames.due
    yield from _costs("stage_cost", stage.cost, **labels, currency=currency)
    if stage.slo:
        yield series("stage_result", **labels), _CODES[stage.slo.result]
        for limit in stage.slo.limits:
            if limit.samples:
                key = series("stage_slo_attainment_ratio", **labels, limit=limit.limit)
                yield key, 1 - limit.misses / limit.samples


def _costs(name: str, cost: Cost, /, **labels: str) -> _Figures:
    for field in (field for field in cost.__struct_fields__ if field != "measures"):
        yield series(name, **labels, per=field.removeprefix("per_")), cost.per(field)
    for measure, amount in (cost.measures or {}).items():
        yield series(name, **labels, per=f"thousand_{measure}"), amount
