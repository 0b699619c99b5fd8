"""The capacity search, as a pure function of the stages measured so far.

Short scouts climb, bracket and narrow on what each stage suggests. Longer proofs then have to show
it: a load is signed for only once two stages at it, or above it, have passed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from loadtest.analysis.binomial import samples_needed
from loadtest.analysis.capacity import find_capacity, load_of, with_result
from loadtest.analysis.figures import StageFigures
from loadtest.analysis.verdict import share_used
from loadtest.settings import Settings

_NARROW_ENOUGH = 1.06
_STEP_DOWN = 0.97
_SCOUT_REQUESTS = 20
_PROOF_REQUESTS = 200
# With a request in flight only this share of the time, a lighter load cannot be any faster.
_IDLE = 0.1


@dataclass(frozen=True)
class Trial:
    role: Literal["scout", "proof"]
    rate: float
    seconds: float


def next_trial(
    stages: Sequence[StageFigures],
    settings: Settings,
    *,
    stage_s: float,
    overhead_s: float,
    request_s: float,
    left_s: float,
) -> Trial | None:
    """`request_s` is one request's time on the idle server; `overhead_s` a warm-up and a drain."""
    trial = _wanted(stages, settings, stage_s, overhead_s, request_s, left_s)
    if trial is None:
        return None
    # A first proof leaves time for the one that confirms it.
    to_come = 2 if trial.role == "proof" and not _passed_at(stages, trial.rate) else 1
    seconds = min(trial.seconds, left_s / to_come - overhead_s)
    if trial.role == "proof" and seconds * trial.rate < _fewest_requests(settings):
        seconds = min(trial.seconds, left_s - overhead_s)
    return Trial(trial.role, trial.rate, seconds) if seconds >= stage_s else None


def _wanted(
    stages: Sequence[StageFigures],
    settings: Settings,
    stage_s: float,
    overhead_s: float,
    request_s: float,
    left_s: float,
) -> Trial | None:
    def scout(rate: float) -> Trial:
        rate = min(_rounded(rate), settings.max_rate)
        return Trial("scout", rate, max(stage_s, min(_SCOUT_REQUESTS / rate, 4 * stage_s)))

    def proof(rate: float) -> Trial:
        requests = max(1.1 * _fewest_requests(settings), _PROOF_REQUESTS)
        return Trial("proof", rate, max(2 * stage_s, math.ceil(requests / rate)))

    if not stages:
        return scout(1 / request_s)
    last = stages[-1]
    if not last.valid and sum(not s.valid and s.rate == last.rate for s in stages) == 1:
        return Trial("proof" if last.role == "proof" else "scout", load_of(last), last.seconds)
    if any(stage.role == "proof" for stage in stages):
        rate, stretch = _next_proof(stages)
        if rate is None or rate * request_s < _IDLE / 4:
            return None
        return Trial("proof", rate, max(proof(rate).seconds, stretch))

    high = min((load_of(s) for s in stages if _too_much(s, stages)), default=math.inf)
    low = max((load_of(s) for s in stages if s.valid and load_of(s) < high), default=0.0)
    if not low:
        return scout(high / 3) if high * request_s > _IDLE else None
    if high == math.inf:
        trial = scout(low * (3 if _unstrained(last, stages[0]) else 2))
    else:
        # An overloaded stage shows what the server delivers flat out, and capacity is below that.
        flat_out = min((_flat_out(s) for s in stages), default=math.inf)
        high = min(high, max(flat_out, low))
        trial = scout(math.sqrt(low * high)) if high / low > _NARROW_ENOUGH else scout(low)
    time_for_proofs = 3 * (proof(low).seconds + overhead_s)
    spare_s = left_s - trial.seconds - overhead_s
    # While a higher load would make the proofs shorter, climbing is the way to afford them.
    affordable = spare_s > time_for_proofs or (high == math.inf and spare_s > 4 * stage_s)
    return trial if low < trial.rate < high and affordable else proof(low)


def _next_proof(stages: Sequence[StageFigures]) -> tuple[float | None, float]:
    """The rate to prove next, or None when one is proved, and the least time to give it."""
    last = stages[-1]
    rate = load_of(last)
    carried = find_capacity(stages, confirm=True).carried
    if carried and load_of(carried) >= rate:
        return None, 0
    if with_result([last], "pass"):
        return rate, last.seconds
    proofs = [stage for stage in stages if stage.role == "proof"]
    tries = sum(stage.rate == rate for stage in with_result(proofs, "inconclusive"))
    if last.slo and last.valid and tries == 1 and not _looks_missed(last):
        needs = [
            (limit.samples_needed or math.inf) / max(limit.samples, 1)
            for limit in last.slo.limits
            if limit.result != "pass"
        ]
        if max(needs, default=1) <= 3:
            return rate, last.seconds * max(1.5, 1.25 * max(needs, default=1))
    steps = len({stage.rate for stage in proofs})
    lower = _rounded(rate * _STEP_DOWN ** (steps if steps < 4 else 2 * steps))
    if carried and load_of(carried) >= lower:
        return None, 0
    return lower, last.seconds


def _passed_at(stages: Sequence[StageFigures], rate: float) -> bool:
    return any(load_of(stage) >= rate for stage in with_result(stages, "pass"))


def _fewest_requests(settings: Settings) -> int:
    """The clean requests it takes to pass the strictest limit."""
    counted = [limit for limit in settings.slo if limit.metric != "itl"]
    return max((samples_needed(0, x.allowed, settings.confidence) or 0 for x in counted), default=0)


def _too_much(stage: StageFigures, stages: Sequence[StageFigures]) -> bool:
    """A load that the generator could not apply twice bounds the search, but not the capacity."""
    if not stage.valid:
        return not any(other.valid and other.rate == stage.rate for other in stages)
    return _looks_missed(stage)


def _looks_missed(stage: StageFigures) -> bool:
    if not stage.slo:
        return False
    # One or two slow requests in a short stage are as likely chance as overload.
    over = any(share_used(limit) > 1 and limit.misses > 2 for limit in stage.slo.limits)
    return over or stage.slo.result == "fail" or stage.slo.backlog_growing


def _flat_out(stage: StageFigures) -> float:
    delivered = (stage.requests_per_s or 0) / (stage.requests_per_visit or 1)
    saturated = stage.valid and not stage.abandoned and not stage.requests.failed
    if saturated and with_result([stage], "fail") and 0 < delivered < 0.85 * load_of(stage):
        return delivered * 1.05
    return math.inf


def _unstrained(stage: StageFigures, first: StageFigures) -> bool:
    return bool(stage.e2e_ms and first.e2e_ms and stage.e2e_ms.p95 < 1.1 * first.e2e_ms.p95)


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
