"""The capacity search, as a pure function of the stages measured so far.

Short scouts climb, bracket and narrow on what each stage suggests. Longer proofs then have to show
it: a load is signed for only once two stages at it, or above it, have passed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from loadtest.analysis.binomial import samples_needed
from loadtest.analysis.capacity import find_capacity, load_of, with_result
from loadtest.analysis.figures import StageFigures
from loadtest.analysis.verdict import share_used
from loadtest.config.settings import Settings

_NARROW_ENOUGH, _WORTH_A_STEP = 1.1, 1.035
_SCOUT_REQUESTS, _NARROWING_REQUESTS, _PROOF_REQUESTS = 10, 200, 1200
# For choosing a rate, never for judging one: the share of misses that limits are scaled to, the
# part of it that a proof can afford, and how many requests count as one.
_ALLOWED, _PROVABLE, _RUN_LENGTH = 0.05, 0.4, 10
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
    def scout(rate: float, requests: int = _SCOUT_REQUESTS) -> Trial:
        rate = min(_rounded(rate), settings.max_rate)
        return Trial("scout", rate, max(stage_s, min(math.ceil(requests / rate), 3 * stage_s)))

    def proof(rate: float, stretch: float = 1) -> Trial:
        wanted_s = min(_PROOF_REQUESTS / rate, settings.time_budget / 12)
        seconds = max(stage_s, wanted_s, 1.1 * _fewest_requests(settings) / rate)
        return Trial("proof", rate, math.ceil(seconds * stretch))

    if not stages:
        return scout(1 / request_s)
    last = stages[-1]
    if not last.valid and sum(not s.valid and s.rate == last.rate for s in stages) == 1:
        return Trial("proof" if last.role == "proof" else "scout", load_of(last), last.seconds)
    if proofs := [stage for stage in stages if stage.role == "proof"]:
        # With little time left, a lower figure that can be proved is better than none.
        hurried = left_s < 6 * (proof(load_of(last)).seconds + overhead_s)
        proving = last.role == "proof"
        rate = _next_proof(stages, proofs, settings.max_rate, hurried) if proving else None
        if rate is None:
            above = _upper_end_to_try(stages, proofs, settings.max_rate)
            return scout(above, _PROOF_REQUESTS) if above else None
        if rate * request_s < _IDLE / 4:
            return None
        # Each proof that was too short to tell makes the next ones longer.
        unsure = [s for s in with_result(proofs, "inconclusive") if not _looks_missed(s)]
        affordable_stretch = max(left_s / 7 / (proof(rate).seconds + overhead_s), 1)
        return proof(rate, min(1.4 ** len(unsure), affordable_stretch, 4))

    high = min((load_of(s) for s in stages if _too_much(s, stages)), default=math.inf)
    low = max((load_of(s) for s in stages if s.valid and load_of(s) < high), default=0.0)
    if not low:
        return scout(high / 3) if high * request_s > _IDLE else None
    if high == math.inf:
        trial = scout(low * (3 if _unstrained(last, stages[0]) else 2))
    else:
        # An overloaded stage shows what the server delivers flat out, and capacity is below that.
        high = min(high, max(min(map(_flat_out, stages)), low))
        middle = math.sqrt(low * high) if high / low > _NARROW_ENOUGH else low
        trial = scout(middle, _NARROWING_REQUESTS)
    spare_s = left_s - trial.seconds - overhead_s
    # While a higher load would make the proofs shorter, climbing is the way to afford them.
    affordable = spare_s > 3 * (proof(low).seconds + overhead_s) or (
        high == math.inf and spare_s > 4 * stage_s
    )
    if low < trial.rate < high and affordable:
        return trial
    return proof(_worth_proving(stages, settings.max_rate) or low)


def _next_proof(
    stages: Sequence[StageFigures], proofs: Sequence[StageFigures], max_rate: float, hurried: bool
) -> float | None:
    """None once a load is proved, and no clearly higher one is worth the time."""
    last, rate = proofs[-1], load_of(proofs[-1])
    carried = find_capacity(stages, confirm=True).carried
    proved = load_of(carried) if carried else 0.0
    best = _worth_proving(stages, max_rate)
    if with_result([last], "pass"):
        unbroken = len(proofs) == len(with_result(proofs, "pass"))
        if best > rate * _WORTH_A_STEP and unbroken and len(proofs) < 4 and not hurried:
            return best
        return rate if proved < rate else None
    ceiling = rate * (0.97 if _looks_missed(last) or not last.valid else 0.98)
    retreat = 0.88 if hurried else 0.97 ** max(len(proofs) - 5, 0)
    lower = _rounded(min(max(best, 0.85 * ceiling), ceiling) * retreat)
    # A load that has passed once needs only its confirmation.
    once = find_capacity(stages, confirm=False).carried
    if once and proved < load_of(once) < rate and 0.985 < load_of(once) / lower < 1.01:
        return load_of(once)
    return lower if lower > proved * 1.02 else None


def _upper_end_to_try(
    stages: Sequence[StageFigures], proofs: Sequence[StageFigures], max_rate: float
) -> float | None:
    """A load whose failure would narrow the range, and show which limit breaks first."""
    found = find_capacity(stages, confirm=True)
    tried = stages[-1].index - proofs[-1].index
    if not found.carried or tried > 1:
        return None
    if not found.broke:  # on a noisy server, heavier loads may have looked bad and proved nothing
        heaviest = max(map(load_of, stages))
        return heaviest * 1.3 if heaviest < max_rate and all(s.valid for s in stages) else None
    rate = load_of(found.carried) * (1.15 + 0.15 * tried)
    return rate if rate * 1.08 < load_of(found.broke) else None


def _worth_proving(stages: Sequence[StageFigures], max_rate: float) -> float:
    """A load a little under the limit, where a proof can succeed; 0 if there is no telling.

    A short stage is a noisy witness, so all are weighed together. The share of misses is taken to
    be a power of the rate, and every pair of boundary and power is weighted by how well it fits.
    """
    sound = [stage for stage in stages if stage.valid and stage.slo and stage.requests.ok]
    unusable = min((load_of(s) for s in stages if not s.valid and _too_much(s, stages)), default=0)
    failed = min((load_of(s) for s in with_result(stages, "fail")), default=math.inf)
    missed = min((load_of(s) for s in stages if _too_much(s, stages)), default=math.inf)
    met = max((load_of(s) for s in sound if load_of(s) < missed), default=0)
    if missed == math.inf or not met:
        return met
    rates = np.array([load_of(stage) for stage in sound])
    shares = np.array([_miss_share(stage) for stage in sound])
    weights = np.array([stage.requests.ok for stage in sound]) / _RUN_LENGTH
    boundaries = np.geomspace(met * 0.9, min(failed, 1.5 * missed), 60)[:, None, None]
    powers = np.geomspace(5, 100, 20)[None, :, None]
    odds = _ALLOWED / (1 - _ALLOWED) * (rates / boundaries) ** powers
    expected = (odds / (1 + odds)).clip(1e-3, 0.9)
    fit = (weights * (shares * np.log(expected) + (1 - shares) * np.log1p(-expected))).sum(axis=2)
    belief = np.exp(fit - fit.max())
    targets = (boundaries * (_PROVABLE ** (1 / powers)).clip(0.93, 0.955))[:, :, 0]
    target = float((belief * targets).sum() / belief.sum())
    return min(_rounded(min(target, 0.98 * failed, 0.9 * (unusable or math.inf))), max_rate)


def _miss_share(stage: StageFigures) -> float:
    """Of the limit that fared worst, as if every limit allowed the same share."""
    assert stage.slo
    share = min(max(map(share_used, stage.slo.limits)) * _ALLOWED, 1)
    return max(share, 0.5) if stage.slo.backlog_growing and stage.slo.result == "fail" else share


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
    return over or stage.slo.result == "fail"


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
