"""The capacity search, as a pure function of the stages measured so far.

It only chooses loads. What is signed for is the verdict's business (`find_capacity`), so a poor
choice here costs time or a lower figure, and never a false pass. The first phase that wants a stage
gets it, and the search ends when none does:

    repeat     a stage that the generator spoiled is run once more
    start      at --min-rate, if it is given
    flat out   closed-loop stages find the ceiling, or a load that is plainly too slow
    scout      short stages at the likeliest boundary, until it is roughly known
    prove      stages of a minute or more a little under the boundary, until two have passed
    bound      a short stage above the signed load shows which limit breaks first

Rates are in the unit of `--rate`: visits a second.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import msgspec

from loadtest.config.slo import Limit, with_implied
from loadtest.engine.planning.boundary import Boundary, find_boundary
from loadtest.engine.planning.flat_out import next_ramp_stage
from loadtest.engine.planning.outlook import Outlook
from loadtest.engine.planning.signs import (
    dead_end,
    load_limits,
    looks_met,
    looks_missed,
    plainly_too_slow,
)
from loadtest.engine.planning.timing import Timing, round_rate
from loadtest.figures.binomial import samples_needed
from loadtest.figures.schema import StageFigures
from loadtest.figures.sweep import flat_out, visits_a_second
from loadtest.runs.records import Stage
from loadtest.verdict.capacity import find_capacity, load_of, with_result

# A queue near its ceiling takes a few seconds to settle.
_SCOUT_WARMUP_S, _PROOF_WARMUP_S = 3.0, 5.0
# A scout has enough requests to pass, and so to confirm a proof, if they fit within these times.
_SCOUT_S = (10, 35)
# On a slow server it takes longer, for this many requests at least.
_FEWEST_SCOUT_REQUESTS, _LONGEST_SCOUT_S = 20, 90
# Proofs tell far more than scouts do, so scouting ends once the boundary's quartiles are this
# close, or after this many scouts.
_ROUGHLY_KNOWN, _MOST_SCOUTS = 1.08, 3
# No scout may take the time of one of the first so many proofs.
_PROOFS_KEPT = 2
# While every load has missed, each scout is at most this share of the last, then its square, ...
_STEP_DOWN = 0.7
# With a request in flight only this share of the time, a lighter load cannot be any faster.
_IDLE = 0.1

# A proof aims at this share of the misses allowed. Nearer 1, too few proofs would pass.
_AIM = 0.8
# With no time for the usual number of proofs, it aims lower, so as to sign for something.
_USUAL_PROOFS, _HURRIED_AIM = 4, 0.15
# After this many proofs, a load that has passed once is repeated if the aim is this near above it.
_EXPLORING, _NEAR, _NEAR_IN_A_HURRY = 3, 1.05, 1.1
# Near the boundary, a few proofs look fine and yet cannot tell, by chance. Beyond this many, the
# next is lower than all of them, by a share that doubles each time. It is also longer.
_PATIENT_PROOFS, _FIRST_RETREAT, _LONGEST_RETREAT = 2, 0.02, 0.3
_STRETCH, _MOST_STRETCH = 1.2, 4
# A proof wants this many requests, if they take no more than this share of --time-budget.
_PROOF_REQUESTS, _PROOF_SHARE = 500, 1 / 12
# Arrivals are random, and a limit may see few of the requests, so a proof plans a tenth more.
_SPARE_REQUESTS = 1.1
# Once a load is signed for, a higher one is worth a proof if it gains this much, while there have
# been few proofs; or if it gains that much, however many there have been.
_SMALL_GAIN, _SPENT, _POWER, _LARGE_GAIN = 0.025, 5, 4, 1.15
_NO_STAGE = Stage(seconds=0, warmup_s=4)
# How far to keep under a load that failed, and under one that the generator could not apply.
_UNDER_FAILED, _UNDER_UNUSABLE = 0.98, 0.9

# The upper end is tried this far above the signed load, then further.
_UPPER_ENDS = (1.25, 1.5, 2, 3)


class Search:
    """`stages` are those of one input length; `left_s` is what remains of its time."""

    def __init__(self, stages: Sequence[StageFigures], timing: Timing, left_s: float) -> None:
        self._stages, self._timing, self._left_s = stages, timing, left_s
        self._settings = timing.settings
        self._tried = [stage for stage in stages if stage.slo]
        self._proofs = [stage for stage in stages if stage.role == "proof"]
        found = find_capacity(self._tried, confirm=True)
        self._signed = load_of(found.carried) if found.carried else 0.0
        self._failed = load_of(found.broke) if found.broke else math.inf
        self._lowest = self._settings.min_rate or round_rate(_IDLE / timing.request_s)
        self._missed = min((load_of(s) for s in self._tried if looks_missed(s)), default=math.inf)
        self._met = max((load_of(s) for s in self._tried if looks_met(s)), default=0.0)
        self._passed = max(map(load_of, with_result(self._tried, "pass")), default=0.0)
        unsure = with_result(self._proofs, "inconclusive")
        self._fell_short = [s for s in unsure if looks_met(s) and load_of(s) > self._signed]

    def next_stage(self) -> Stage | None:
        if dead_end(self._tried):
            return None
        opening = self._repeat, self._start, self._flat_out, self._scout
        phases = *opening, self._prove, self._confirm, self._bound
        wanted = (phase() for phase in phases)
        return next((stage for stage in wanted if stage and self._fits(stage)), None)

    def outlook(self) -> Outlook:
        stage = self.next_stage()
        if not stage:
            return Outlook(left_s=0)
        low = self._signed or self._met
        above = (load_of(s) for s in self._tried if looks_missed(s) and load_of(s) > low)
        ceiling = max(map(visits_a_second, flat_out(self._stages)), default=0)
        high = min(above, default=ceiling if stage.rate else 0)
        # About one proof in two passes.
        proofs = 0 if self._signed else 2 * self._passes_wanted(stage.rate or math.inf) - 1
        proof_s = self._timing.takes_s(self._proof_at(stage.rate or self._settings.max_rate))
        left_s = min(self._timing.takes_s(stage) + proofs * proof_s, self._left_s)
        return Outlook(left_s=left_s, low_rps=low or None, high_rps=high if high > low else None)

    @cached_property
    def boundary(self) -> Boundary:
        return find_boundary(self._stages, self._settings.slo)

    # The phases

    def _repeat(self) -> Stage | None:
        last = self._stages[-1] if self._stages else None
        if not (last and last.rate) or last.valid or self._unusable <= last.rate:
            return None
        return (self._proof_at if last.role == "proof" else self._scout_at)(last.rate)

    def _start(self) -> Stage | None:
        return self._scout_at(self._lowest) if self._settings.min_rate and not self._tried else None

    def _flat_out(self) -> Stage | None:
        ramp = flat_out(self._stages)
        scouting = len({stage.rate for stage in self._tried}) > bool(self._settings.min_rate)
        too_slow = any(plainly_too_slow(stage, self._settings.slo) for stage in ramp)
        if scouting or too_slow or self._missed < math.inf:
            return None
        return next_ramp_stage(self._stages, self._timing)

    def _scout(self) -> Stage | None:
        rate = self.boundary.rate_with(1)
        if not self._met:
            rate = min(rate, self._missed * _STEP_DOWN ** len(self._tried))
        rate = self._within_bounds(rate)
        if any(stage.rate == rate for stage in self._tried):
            return None
        stage, proof = self._scout_at(rate), self._proof_at(rate)
        if not self._met or not (self._proofs or self._fits(self._proof_that_fits(rate))):
            return stage
        known = self.boundary.quantile(0.75) / self.boundary.quantile(0.25) < _ROUGHLY_KNOWN
        enough = self._missed < math.inf and len(self._tried) >= _MOST_SCOUTS
        proofs = [proof] * min(int(self._left_s // self._timing.takes_s(proof)), _PROOFS_KEPT)
        return None if known or enough or not self._fits(stage, *proofs) else stage

    def _prove(self) -> Stage | None:
        if self._failed <= self._lowest:
            return None
        rate = self._within_bounds(min(self.boundary.rate_with(_AIM), self._retreat()))
        hurried = not self._signed and not self._fits(*[self._proof_at(rate)] * _USUAL_PROOFS)
        if hurried:
            rate = self._within_bounds(min(rate, self.boundary.rate_with(_HURRIED_AIM)))
        # A pass above a load that has passed once signs for no more than a pass at it does.
        near = _NEAR_IN_A_HURRY if hurried else _NEAR if len(self._proofs) >= _EXPLORING else 1
        if self._signed < self._passed < rate <= near * self._passed:
            rate = self._passed
        if not self._worth_proving(rate):
            return None
        return self._proof_that_fits(rate)

    def _confirm(self) -> Stage | None:
        """With no time for a second proof, a short stage may still confirm the first."""
        unconfirmed = self._passed > self._signed * _LARGE_GAIN
        tries = sum(s.role == "scout" and s.rate == self._passed for s in self._tried)
        if not (unconfirmed and self._proofs) or tries > 1:
            return None
        stage = self._scout_at(self._passed)
        to_pass_s = math.ceil(self._time_to_pass_s(self._passed, self._settings.slo))
        return msgspec.structs.replace(stage, seconds=max(stage.seconds, to_pass_s))

    def _bound(self) -> Stage | None:
        if not self._signed or self._unusable < math.inf:
            return None
        heaviest = max(load_of(stage) for stage in self._tried if load_of(stage) < self._failed)
        rates = (min(round_rate(self._signed * x), self._settings.max_rate) for x in _UPPER_ENDS)
        rate = next((rate for rate in rates if rate > heaviest), math.inf)
        return self._scout_at(rate) if rate * _LARGE_GAIN < self._failed else None

    # Choosing a proof's rate

    def _retreat(self) -> float:
        """A proof can fall short though few requests miss, as when delays come in long runs."""
        if (beyond := len(self._fell_short) - _PATIENT_PROOFS) <= 0:
            return math.inf
        step = min(_FIRST_RETREAT * 2 ** (beyond - 1), _LONGEST_RETREAT)
        return min(map(load_of, self._fell_short)) * (1 - step)

    def _worth_proving(self, rate: float) -> bool:
        if sum(stage.rate == rate for stage in self._proofs) >= _USUAL_PROOFS:
            return False
        spent_s = sum(stage.seconds + self._timing.takes_s(_NO_STAGE) for stage in self._stages)
        spent = spent_s / self._proof_at(rate).seconds + self._passes_wanted(rate)
        gain = min(1 + _SMALL_GAIN * (spent / _SPENT) ** _POWER, _LARGE_GAIN)
        at_the_top = rate == self._settings.max_rate > self._signed
        return rate >= gain * self._signed or (at_the_top and spent < _SPENT)

    # Sizing stages

    def _scout_at(self, rate: float) -> Stage:
        to_pass_s = self._time_to_pass_s(rate, with_implied(self._settings.slo))
        usual_s = min(max(to_pass_s, _SCOUT_S[0]), _SCOUT_S[1])
        least_s = min(_FEWEST_SCOUT_REQUESTS / self._requests_s(rate), _LONGEST_SCOUT_S)
        seconds = max(self._timing.window_s(math.ceil(usual_s)), math.ceil(least_s))
        warmup_s = self._timing.warmup_s(_SCOUT_WARMUP_S)
        return Stage(role="scout", rate=rate, seconds=seconds, warmup_s=warmup_s)

    def _proof_at(self, rate: float) -> Stage:
        settings, requests_s = self._settings, self._requests_s(rate)
        wanted_s = min(_PROOF_REQUESTS / requests_s, settings.time_budget * _PROOF_SHARE)
        telling_s = self._time_to_pass_s(rate, with_implied(settings.slo))
        seconds = max(self._timing.shortest_proof_s, telling_s, wanted_s)
        seconds *= min(_STRETCH ** max(len(self._fell_short) - _PATIENT_PROOFS, 0), _MOST_STRETCH)
        warmup_s = self._timing.warmup_s(_PROOF_WARMUP_S)
        return Stage(role="proof", rate=rate, seconds=math.ceil(seconds), warmup_s=warmup_s)

    def _time_to_pass_s(self, rate: float, limits: Sequence[Limit]) -> float:
        """Long enough to pass each limit, if no request misses."""
        requests = (
            (samples_needed(0, limit.allowed, self._settings.confidence) or 0)
            / self._seen_by(limit)
            for limit in limits
            if limit.metric not in ("itl", "accuracy")
        )
        return _SPARE_REQUESTS * max(requests, default=0) / self._requests_s(rate)

    def _proof_that_fits(self, rate: float) -> Stage:
        """Shortened to the time left, with room for the second pass if that is still wanted."""
        proof = self._proof_at(rate)
        overhead_s = self._timing.takes_s(proof) - proof.seconds
        share_s = self._left_s / self._passes_wanted(rate) - overhead_s
        to_pass_s = self._time_to_pass_s(rate, self._settings.slo)
        seconds = min(proof.seconds, max(share_s, to_pass_s, self._timing.shortest_proof_s))
        return msgspec.structs.replace(proof, seconds=math.ceil(seconds))

    def _fits(self, *stages: Stage) -> bool:
        return sum(map(self._timing.takes_s, stages)) <= self._left_s

    # Reading the stages so far

    def _requests_s(self, rate: float) -> float:
        per_visit = [s.requests_per_visit for s in self._stages if s.requests_per_visit]
        return rate * (per_visit[-1] if per_visit else 1)

    def _seen_by(self, limit: Limit) -> float:
        """Its samples a request: under 1 for a limit on one group, or on whole visits."""
        found = (x for stage in self._tried for x in load_limits(stage) if x.limit == limit.text)
        samples = sum(result.samples for result in found)
        requests = sum(stage.requests.started for stage in self._tried if stage.valid)
        return min(samples / requests, 1) if samples and requests else 1

    def _passes_wanted(self, rate: float) -> int:
        return 1 if self._passed >= rate else 2

    def _within_bounds(self, rate: float) -> float:
        rate = round_rate(min(rate, _UNDER_FAILED * self._failed, _UNDER_UNUSABLE * self._unusable))
        return min(max(rate, self._lowest), self._settings.max_rate)

    @cached_property
    def _unusable(self) -> float:
        """The lowest load that the generator spoiled twice. It bounds the search, not capacity."""
        spoiled = [load_of(stage) for stage in self._tried if not stage.valid]
        applied = max((load_of(stage) for stage in self._tried if stage.valid), default=0)
        return min((x for x in spoiled if spoiled.count(x) > 1 and x > applied), default=math.inf)
