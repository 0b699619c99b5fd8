"""The sign-off: capacity, fleet and monthly cost."""

from collections.abc import Iterator, Sequence

from loadtest.analysis.capacity import (
    Capacity,
    by_input_length,
    find_capacity,
    load_of,
    requests_a_second,
)
from loadtest.analysis.cost import monthly_bill, replicas_needed, unit_costs
from loadtest.analysis.figures import LimitResult, Pricing, StageFigures, Verdict
from loadtest.config.settings import Settings


def sign_off(
    stages: Sequence[StageFigures], settings: Settings, pricing: Pricing | None, problem: str | None
) -> Verdict:
    """A sweep is signed for the input length with the lowest capacity."""
    if problem:
        return Verdict(result="inconclusive", reason=f"The run is incomplete. {problem}")
    sweep = by_input_length(stages)
    verdicts = {length: _verdict(group, settings, pricing) for length, group in sweep.items()}
    if not verdicts:
        return Verdict(result="inconclusive", reason="No stage was measured.")
    length = min(
        verdicts, key=lambda n: (verdicts[n].capacity_rps or 0, verdicts[n].result != "fail")
    )
    verdict = verdicts[length]
    if len(verdicts) > 1:
        each = ", ".join(
            f"{n} tokens: {f'{v.capacity_rps:.4g}/s' if v.capacity_rps else 'none'}"
            for n, v in verdicts.items()
        )
        verdict.reason += f" This is for {length} input tokens, the hardest length ({each})."
    return verdict


def _verdict(stages: list[StageFigures], settings: Settings, pricing: Pricing | None) -> Verdict:
    found = find_capacity(stages, confirm=settings.find_capacity)
    verdict = Verdict(result="inconclusive", reason="")
    if found.broke:
        verdict.capacity_upper_rps = requests_a_second(found.broke)
        verdict.limiting = _limiting(found.broke)
        verdict.hints = list(_hints(found.broke))
    if not found.carried:
        _explain_no_capacity(verdict, found, stages, settings)
        return verdict

    capacity_rps = verdict.capacity_rps = verdict.sizing_rps = requests_a_second(found.carried)
    if (verdict.capacity_upper_rps or 0) <= capacity_rps:
        verdict.capacity_upper_rps = None  # a closed loop can fail at a lower throughput
    verdict.result, verdict.capacity_stage = "pass", found.carried.index
    verdict.reason = f"One replica carries {capacity_rps:.4g} requests/s within the SLO."
    if not found.broke:
        verdict.reason += " No stage was shown to fail, so it may carry more."
    _add_fleet(verdict, found.carried, capacity_rps, settings, pricing)
    if settings.replicas and verdict.replicas and settings.replicas < verdict.replicas:
        blind = not found.broke and any(
            not stage.valid and load_of(stage) > load_of(found.carried) for stage in stages
        )
        verdict.result = "inconclusive" if blind else "fail"
        verdict.reason += (
            f" The peak needs {verdict.replicas} replicas, and --replicas is {settings.replicas}."
        )
    return verdict


def _explain_no_capacity(
    verdict: Verdict, found: Capacity, stages: list[StageFigures], settings: Settings
) -> None:
    lowest = min(stages, key=load_of)
    if found.broke and found.broke.slo and not _may_pass_below(found.broke, stages):
        verdict.result = "fail"
        verdict.reason = f"No load tried meets the SLO. {found.broke.slo.reason}"
    elif settings.find_capacity and find_capacity(stages, confirm=False).carried:
        verdict.reason = "A stage passed, but no second one confirmed it. Raise --time-budget."
    else:
        below = [s for s in stages if not found.broke or load_of(s) < load_of(found.broke)]
        best = max(below, key=lambda s: (s.valid, s.requests.ok), default=lowest)
        cure = "Raise --time-budget." if settings.find_capacity else "Lengthen --stage-time."
        verdict.reason = f"No stage is shown to pass. {best.slo.reason if best.slo else ''}"
        verdict.reason += f" {cure if best.valid else best.warnings[0]}"


def _may_pass_below(broke: StageFigures, stages: list[StageFigures]) -> bool:
    """Is there a lighter stage that might have passed, given more samples or a sound generator?"""
    return any(
        not stage.valid or all(share_used(limit) <= 1 for limit in stage.slo.limits)
        for stage in stages
        if stage.slo and load_of(stage) < load_of(broke)
    )


def _add_fleet(
    verdict: Verdict,
    stage: StageFigures,
    capacity_rps: float,
    settings: Settings,
    pricing: Pricing | None,
) -> None:
    verdict.replicas = verdict.planned_replicas = settings.replicas
    if settings.peak_rate:
        verdict.replicas = replicas_needed(
            settings.peak_rate, capacity_rps, settings.headroom, settings.spares
        )
    if not pricing:
        return
    ratio = pricing.output_cost_ratio
    verdict.cost_at_capacity = unit_costs(stage, pricing.hourly_cost, ratio, capacity_rps)
    if verdict.replicas:
        verdict.bill = monthly_bill(verdict.replicas, pricing)
        verdict.monthly_cost = verdict.bill.total
        if settings.replicas:
            verdict.planned_bill = monthly_bill(settings.replicas, pricing)
        paid_for = max(verdict.replicas, settings.replicas or 0)
        if settings.average_rate and settings.average_rate <= paid_for * capacity_rps:
            hourly = pricing.hourly_cost * paid_for
            verdict.cost_at_average = unit_costs(stage, hourly, ratio, settings.average_rate)


def share_used(limit: LimitResult) -> float:
    """Misses over the misses allowed: above 1, the limit looks missed."""
    return limit.misses / max(limit.samples, 1) / limit.allowed


def _limiting(stage: StageFigures) -> str:
    failed = [limit for limit in stage.slo.limits if limit.result == "fail"] if stage.slo else []
    if not failed:
        return "a growing backlog"
    # Failures miss every limit, so where they alone explain the misses, they are the cause.
    for limit in failed:
        if limit.metric == "errors" and all(
            (other.observed_ms or 0) <= (other.threshold_ms or 0) for other in failed
        ):
            return limit.limit
    return max(failed, key=lambda limit: (limit.metric != "errors", share_used(limit))).limit


def _hints(stage: StageFigures) -> Iterator[str]:
    """What the telemetry suggests about the lowest load that failed."""
    seen = stage.telemetry
    if (kv := stage.memory.peak_kv_cache_fraction or 0) > 0.95:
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
