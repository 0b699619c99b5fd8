"""One stage's figures, from its records."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from loadtest.config.settings import Settings
from loadtest.config.slo import with_implied
from loadtest.cost import split as cost_split
from loadtest.figures import caches, delivery, misses, over_time, telemetry
from loadtest.figures.accuracy import Scored, share_interval
from loadtest.figures.schema import (
    Counts,
    Generator,
    Group,
    ItlSample,
    Score,
    StageFigures,
)
from loadtest.figures.statistics import ranked, spread
from loadtest.figures.tally import Tally
from loadtest.figures.visits import Visits
from loadtest.runs.records import Burst, Health, Request, Run, StageBegan, StageEnded, Visit
from loadtest.runs.sample import Sample
from loadtest.telemetry.replicas import trusted
from loadtest.verdict import cautions
from loadtest.verdict.judgement import Evidence, good_requests, judge, within_limits
from loadtest.verdict.validity import MORE_CORES, reasons_invalid

_UNJUDGED_ROLES = ("cost-split", "flat-out")


def measure_stage(
    began: StageBegan,
    ended: StageEnded | None,
    seconds: float,
    requests: Iterable[Request],
    samples: Sequence[Sample],
    settings: Settings,
    run: Run,
    visit_records: Iterable[Visit] = (),
    scored: Scored | None = None,
) -> StageFigures:
    """Everything but cost, over a window of `seconds`. The records are the stage's own.

    `scored` is the run's pass over its labelled images, if it made one.
    """
    plan, health = began.stage, ended.health if ended else []
    if from_first_release(run):
        requests = _counting_every_answer(requests)
    slo = with_implied(settings.slo)
    tally = Tally(requests, plan.warmup_s, seconds, slo, misses.usual_groups(run))
    visits = Visits(visit_records, tally, slo)
    ends_s = tally["start_s"] + tally["e2e_ms"] / 1000
    busy_s = np.minimum(ends_s, tally.end_s) - np.maximum(tally["start_s"], tally.start_s)
    users = [worker.mean_users for worker in health if worker.mean_users is not None]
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
        cut_short=not ended or ended.cut_short,
        requests=Counts(*(int(m.sum()) for m in (tally.ok, tally.failed, tally.cancelled))),
        errors=dict(tally.errors.most_common()),
        error_messages=tally.messages,
        achieved_rate=int(tally.started.sum()) / seconds,
        achieved_concurrency=float(busy_s.clip(0).sum()) / seconds,
        mean_users=sum(users) if users else None,
        requests_per_visit=_requests_per_visit(tally, visits),
        whole_pattern=run.pattern in ("spike", "replay"),
        warmup_failed=int(tally["failed"][tally["start_s"] < tally.start_s].sum()),
        all_requests=_all_requests(tally),
        counts_visits=visits.depend_on_speed(),
        other_models=dict(tally.other_models.most_common()),
        valid_answers=_valid_answers(tally, settings.confidence),
        repeats=caches.repeats(tally),
        frames=visits.frames() if run.pattern == "cameras" else None,
        generator=_generator(tally, began.workers, health),
        by=_groups(tally, settings.confidence),
        timeline=over_time.timeline(tally),
    )
    stage.failure_rate = stage.requests.failure_rate
    stage.accuracy, stage.under_load = tally.grades.figures(scored, settings.confidence)
    _add_throughput(stage, tally, settings)
    _add_latency(stage, tally, settings.confidence)
    ended_well = visits.whole() & visits.ok
    stage.visit_ms = spread(ranked(visits.visit_ms[ended_well]), settings.confidence)

    if np.isfinite(tally["reply_characters"]).any():
        stage.reply_characters = spread(ranked(visits.totals("reply_characters")[ended_well]))
    if stage.concurrency and not stage.tokens_estimated:
        stage.output_cost_ratio = cost_split.ratio_within(tally, stage.concurrency)

    samples = trusted(samples)
    window_end_s = stage.window_start_s + seconds
    in_window = [s for s in samples if stage.window_start_s <= s.at_s <= window_end_s]
    # Memory counts the warm-up and the drain too: a peak there would break a server all the same.
    until_s = ended.at_s if ended else window_end_s
    stage.memory = telemetry.peak_memory([s for s in samples if began.at_s <= s.at_s <= until_s])
    stage.telemetry = telemetry.server_view(in_window, stage)
    stage.cache_hit_rate = _cache_hit_rate(tally, stage.telemetry.prefix_hit_rate)
    stage.relies_on_routing = caches.relies_on_routing(tally, stage, settings)
    if plan.burst:
        stage.recovery = over_time.recovery(tally, plan.burst)
    if run.pattern == "soak":
        stage.drift = over_time.drift(stage.timeline, in_window, seconds)

    growth = 0.0
    if stage.rate:
        growth = delivery.backlog_growth(tally, visits, plan.burst, stage.whole_pattern)
    stage.backlog_growing = growth > 0
    evidence = Evidence(run, settings, tally, visits, stage, growth)
    _add_carried(evidence, plan.burst)

    invalid = [f"Invalid: {reason}" for reason in reasons_invalid(tally, stage, began, ended)]
    stage.valid = not invalid
    stage.generator.lagged = any(reason.endswith(MORE_CORES) for reason in invalid)
    noted = list(cautions.of_stage(tally, stage))
    stage.warnings = [*invalid, *(caution.text for caution in noted)]
    stage.concerns = [caution.text for caution in noted if caution.headline]
    if settings.slo and plan.role not in _UNJUDGED_ROLES:
        stage.slo = judge(evidence)
    return stage


def from_first_release(run: Run) -> bool:
    """Such a folder keeps the figures that it was signed with, where they are only defined anew.

    Those are the signed stage's cost, over its throughput, and accuracy, over every answer.
    """
    return run.visit_s is None


def _counting_every_answer(requests: Iterable[Request]) -> Iterator[Request]:
    for request in requests:
        for grade in request.grades:
            grade.item = None
        yield request


def _all_requests(tally: Tally) -> Counts:
    ok, failed = int(tally["ok"].sum()), int(tally["failed"].sum())
    return Counts(ok, failed, tally.count - ok - failed)


def _requests_per_visit(tally: Tally, visits: Visits) -> float | None:
    """A visit that made no request counts too, where there are records of visits.

    The window's own requests are the last resort, since its edges cut through visits.
    """
    if tally.started.any() and (each := visits.requests_each()):
        return each
    firsts = tally.started & (tally["step"] == 0)
    begun = visits.started & ~visits.dropped if len(visits) else firsts
    return int(tally.started.sum()) / int(begun.sum()) if begun.any() else None


def _add_carried(evidence: Evidence, burst: Burst | None) -> None:
    """A pattern's peak counts only if its own requests were within the limits."""
    tally, stage = evidence.tally, evidence.stage
    stage.carried_rps = delivery.carried_rps(tally, stage)
    stage.carried_visits_per_s = delivery.carried_visits_per_s(evidence.visits, stage)
    if stage.whole_pattern and stage.carried_rps:
        requests, peak_rps = delivery.busiest_stretch(tally, burst)
        held = peak_rps > stage.carried_rps and within_limits(evidence, requests)
        stage.peak_rps = peak_rps if held else stage.carried_rps


def _valid_answers(tally: Tally, confidence: float) -> Score | None:
    checked = tally["valid"][tally.started & np.isfinite(tally["valid"])]
    valid, asked = int(checked.sum()), len(checked)
    return (
        Score(valid, asked, valid / asked, share_interval(valid, asked, confidence))
        if asked
        else None
    )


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
    if (in_bulk := tally.ok & np.isfinite(tally["streamed_ms"]) & (tally["gaps"] == 0)).any():
        gaps = tally["gaps"][tally.ok]
        read = int((gaps > 0).sum())
        stage.itl_sample = ItlSample(read, read + int(in_bulk.sum()), int(gaps.sum()))
        if stage.itl_ms:
            stalls_ms = np.nan_to_num(tally["stall_ms"][in_bulk])
            stage.itl_ms.max = max(stage.itl_ms.max, float(stalls_ms.max()))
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


def _groups(tally: Tally, confidence: float) -> dict[str, dict[str, Group]]:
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
            **{name: spread(ranked(tally[name][ok]), confidence) for name in names},
        )
    return found
