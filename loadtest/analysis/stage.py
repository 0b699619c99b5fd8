"""One stage's figures, from its records."""

from collections.abc import Iterable, Sequence

import numpy as np

from loadtest.analysis import over_time, telemetry
from loadtest.analysis.figures import Accuracy, Counts, Generator, Group, Score, StageFigures
from loadtest.analysis.slo import good_requests, judge
from loadtest.analysis.statistics import ranked, spread
from loadtest.analysis.tally import Tally
from loadtest.analysis.validity import cautions, reasons_invalid
from loadtest.config.settings import Settings
from loadtest.runs.records import Health, Request, StageBegan, StageEnded
from loadtest.runs.sample import Sample


def measure_stage(
    began: StageBegan,
    ended: StageEnded | None,
    seconds: float,
    requests: Iterable[Request],
    samples: Sequence[Sample],
    settings: Settings,
    pattern: str,
) -> StageFigures:
    """Everything but cost, over a window of `seconds`."""
    plan, health = began.stage, ended.health if ended else []
    tally = Tally(requests, plan.warmup_s, seconds, settings.slo)
    ends_s = tally["start_s"] + tally["e2e_ms"] / 1000
    busy_s = np.minimum(ends_s, tally.end_s) - np.maximum(tally["start_s"], tally.start_s)
    users = [worker.mean_users for worker in health if worker.mean_users is not None]
    visits = int((tally.started & (tally["step"] == 0)).sum())
    stage = StageFigures(
        index=plan.index,
        role=plan.role,
        concurrency=plan.concurrency,
        rate=plan.rate,
        input_length=plan.input_length,
        output_length=plan.output_length,
        window_start_s=began.at_s + plan.warmup_s,
        seconds=seconds,
        abandoned=bool(ended and ended.abandoned),
        requests=Counts(*(int(m.sum()) for m in (tally.ok, tally.failed, tally.cancelled))),
        errors=dict(tally.errors.most_common()),
        error_messages=tally.messages,
        achieved_rate=int(tally.started.sum()) / seconds,
        achieved_concurrency=float(busy_s.clip(0).sum()) / seconds,
        mean_users=sum(users) if users else None,
        requests_per_visit=int(tally.started.sum()) / visits if visits else None,
        generator=_generator(tally, began.workers, health),
        accuracy=_accuracy(tally),
        by=_groups(tally),
        timeline=over_time.timeline(tally),
    )
    stage.failure_rate = stage.requests.failure_rate
    _add_throughput(stage, tally, settings)
    _add_latency(stage, tally, settings.confidence)

    window_end_s = stage.window_start_s + seconds
    in_window = [s for s in samples if stage.window_start_s <= s.at_s <= window_end_s]
    # Memory counts the warm-up and the drain too: a peak there would break a server all the same.
    until_s = ended.at_s if ended else window_end_s
    stage.memory = telemetry.peak_memory([s for s in samples if began.at_s <= s.at_s <= until_s])
    stage.telemetry = telemetry.server_view(in_window, stage)
    stage.cache_hit_rate = _cache_hit_rate(tally, stage.telemetry.prefix_hit_rate)
    if plan.burst:
        stage.recovery = over_time.recovery(tally, plan.burst)
    if pattern == "soak":
        stage.drift = over_time.drift(stage.timeline, in_window, seconds)

    invalid = [f"Invalid: {reason}" for reason in reasons_invalid(tally, stage, began, ended)]
    stage.valid = not invalid
    stage.warnings = [*invalid, *cautions(tally, stage)]
    if settings.slo and plan.role not in ("cost-split", "flat-out"):
        steady = pattern in ("steady", "soak")
        stage.slo = judge(tally, stage, settings.slo, settings.confidence, steady)
    return stage


def _add_throughput(stage: StageFigures, tally: Tally, settings: Settings) -> None:
    """A request that straddles an edge of the window counts by the share of its chunks inside."""

    def per_second(name: str) -> float | None:
        amounts = tally[name]
        if not (amounts[tally["ok"] > 0] > 0).any():
            return None
        return float(np.nansum(amounts * tally["delivered"])) / tally.seconds

    if tally.count:
        stage.requests_per_s = float(tally["delivered"].sum()) / tally.seconds
    stage.input_tokens_per_s = per_second("input_tokens")
    stage.output_tokens_per_s = per_second("output_tokens")
    stage.images_per_s = per_second("images")
    if settings.slo and stage.requests_per_s is not None and tally.started.any():
        good = int(good_requests(tally, settings.slo).sum())
        stage.goodput_per_s = min(good / tally.seconds, stage.requests_per_s)


def _add_latency(stage: StageFigures, tally: Tally, confidence: float) -> None:
    for name in ("ttft_ms", "tpot_ms", "e2e_ms"):
        setattr(stage, name, spread(ranked(tally[name][tally.ok]), confidence))
    stage.itl_ms = spread(tally.gaps, confidence)
    stage.first_answer_ms = spread(ranked(tally["answer_ms"][tally.ok]))
    stage.input_tokens = spread(ranked(tally["input_tokens"][tally.ok]))
    stage.output_tokens = spread(ranked(tally["output_tokens"][tally.ok]))
    stage.tokens_estimated = bool((tally["estimated"] * tally["ok"]).any())


def _cache_hit_rate(tally: Tally, from_metrics: float | None) -> float | None:
    if not np.isfinite(cached := tally["cached_tokens"][tally.ok]).any():
        return from_metrics
    # Some servers leave the count out when it is zero.
    return float(np.nansum(cached) / max(np.nansum(tally["input_tokens"][tally.ok]), 1))


def _generator(tally: Tally, workers: int, health: Sequence[Health]) -> Generator:
    def worst(name: str) -> float | None:
        values = [getattr(worker, name) for worker in health]
        return max((value for value in values if value is not None), default=None)

    connect_ms = tally["connect_ms"][tally.started]
    return Generator(
        workers=workers,
        cpu_share=worst("cpu_share"),
        loop_lag_p99_ms=worst("loop_lag_p99_ms"),
        loop_lag_max_ms=worst("loop_lag_max_ms"),
        send_lag_ms=spread(ranked(tally["send_lag_ms"][tally.started])),
        connect_ms=spread(ranked(connect_ms[connect_ms > 0])),
        clock=max((worker.clock for worker in health), key=lambda c: c == "read", default=None),
    )


def _in_reading_order(label: tuple[str, str]) -> tuple[str, int, str]:
    dimension, value = label
    return dimension, len(value) if value.isdigit() else 0, value


def _groups(tally: Tally) -> dict[str, dict[str, Group]]:
    found: dict[str, dict[str, Group]] = {}
    for dimension, value in sorted(tally.labelled, key=_in_reading_order):
        rows = np.array(tally.labelled[dimension, value])
        ok = rows[tally.ok[rows]]
        names = ("ttft_ms", "tpot_ms", "e2e_ms", "input_tokens", "output_tokens")
        found.setdefault(dimension, {})[value] = Group(
            requests=Counts(
                len(ok), int(tally.failed[rows].sum()), int(tally.cancelled[rows].sum())
            ),
            cost_per_request=None,
            **{name: spread(ranked(tally[name][ok])) for name in names},
        )
    return found


def _accuracy(tally: Tally) -> Accuracy | None:
    scores: dict[str, dict[str, Score]] = {}
    for dimension, value in sorted({key[:2] for key in tally.grades}, key=_in_reading_order):
        correct = tally.grades[dimension, value, True]
        graded = correct + tally.grades[dimension, value, False]
        scores.setdefault(dimension, {})[value] = Score(correct, graded, correct / graded)
    if not scores:
        return None
    overall = scores.pop("")[""]
    return Accuracy(overall.correct, overall.graded, overall.share, scores)
