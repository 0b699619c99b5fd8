"""Which launch comes next, as a pure function of the launches so far and the time left.

    baseline   a full sign-off, which also shows how long a start and a useful trial take
    trials     short searches that only estimate, for the candidates that look most worth it
    winner     a full sign-off of the cheapest, and of those too near it to tell

The winner's sign-off is what the user came for, so its time is set aside before all else.

A spike, a replay and cameras have no rate to search for. Where the user gives the load, every
launch runs that load in full, and so is a sign-off.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from loadtest.tools.tuning.costs import Costs
from loadtest.tools.tuning.records import Trial
from loadtest.tools.tuning.surrogate import Place, most_promising

# A small space is tried whole. Of a large one, a quarter is launched, the sign-offs included.
_ALL_TRIED, _SHARE_LAUNCHED, _MOST_TRIALS = 10, 0.25, 40
# A sign-off gets this share of --time-budget. Under four minutes it seldom concludes, so the
# winner's gets that much, up to the larger share; and over half an hour it gains nothing.
_SIGN_OFF_SHARE, _WINNERS_SHARE, _SIGN_OFF_S = 0.3, 0.55, (240, 1800)
# No load is signed for in less: a minute's proof, and a scout to confirm it.
_SHORTEST_SIGN_OFF_S = 90
# A trial is as long as the baseline's scouting, plus the stage that may drop it early.
_DROP_STAGE_S, _TRIAL_S = 20, (20, 60)
# Where the budget allows, it goes on this much longer. A queue of slow requests takes minutes to
# show, so scouts alone can put such a server at twice its capacity, and lead the picks astray.
_SETTLING_S = 240
# A candidate that misses the SLO at this share of the load that it needs to win is dropped there.
_DROP_AT = 0.5
# Trials err by about a tenth, so a runner-up within that of the cheapest pass is signed off too.
_WORTH_A_SIGN_OFF, _MOST_FINALISTS = 0.9, 3
# A start may take this many times the slowest so far, and this long at least, before it has hung.
_PATIENCE, _LEAST_PATIENCE_S = 5, 120
# Until a start has been timed. It covers loadtest's own start and its reports.
_START_S = 8
# A launch that is interrupted has this long to stop its server and write its reports.
STOP_S = 10


@dataclass(frozen=True)
class Launch:
    candidate: int
    role: Literal["trial", "sign-off"]
    search_s: float | None  # its --time-budget; None where the user gave the load
    limit_s: float  # after which it is interrupted, whatever it is doing
    start_timeout_s: float | None = None
    min_rps: float | None = None


@dataclass(frozen=True)
class TunePlan:
    costs: Costs
    pick: Callable[[Mapping[int, Place], Mapping[int, float]], int] = most_promising

    def next_launch(self, done: Sequence[Trial]) -> Launch | None:
        settings = self.costs.settings
        left_s = settings.time_budget - sum(trial.seconds for trial in done)
        # A launch that may be the last must stop within the budget too. A tiny one is halved.
        until_stop_s = max(left_s - STOP_S, left_s / 2)
        if settings.rate or settings.concurrency or settings.trace:
            return self._at_the_given_load(done, until_stop_s)
        if not done:
            return self._baseline(left_s)
        return self._trial(done, left_s) or self._finalist(done, until_stop_s)

    @property
    def trials_wanted(self) -> int:
        space = self.costs.space
        quarter = math.floor(_SHARE_LAUNCHED * len(space)) - 1 - _MOST_FINALISTS
        servers = len({candidate.settings.get("name") for candidate in space})
        return min(max(_ALL_TRIED, servers, min(quarter, _MOST_TRIALS)), len(space) - 1)

    @property
    def _sign_off_s(self) -> float:
        return min(_SIGN_OFF_SHARE * self.costs.settings.time_budget, _SIGN_OFF_S[1])

    @property
    def _winners_s(self) -> float:
        most_s = _WINNERS_SHARE * self.costs.settings.time_budget
        return max(self._sign_off_s, min(_SIGN_OFF_S[0], most_s))

    def _at_the_given_load(self, done: Sequence[Trial], left_s: float) -> Launch | None:
        if not done:
            return Launch(0, "sign-off", None, left_s)
        usual_s = max((trial.seconds for trial in done if trial.start_s), default=_START_S)
        if not self._trials_to_come(done) or left_s < usual_s + _START_S:
            return None
        candidate = self._pick(done)
        patience_s = self._patience_s(candidate, done)
        limit_s = min(_PATIENCE * usual_s + patience_s, left_s) if patience_s else left_s
        return Launch(candidate, "sign-off", None, limit_s, patience_s)

    def _baseline(self, left_s: float) -> Launch:
        """With too little time to sign it off, it is ranked like any other."""
        spare_s = left_s - self._winners_s
        search_s = min(self._sign_off_s, spare_s - self.trials_wanted * (_TRIAL_S[0] + _START_S))
        if search_s >= 2 * _SHORTEST_SIGN_OFF_S:
            return Launch(0, "sign-off", search_s, spare_s)
        search_s = spare_s / (self.trials_wanted + 1) - _START_S
        search_s = min(max(search_s, _TRIAL_S[0]), _TRIAL_S[1])
        return Launch(0, "trial", search_s, spare_s)

    def _trial(self, done: Sequence[Trial], left_s: float) -> Launch | None:
        to_come, start_s = self._trials_to_come(done), _start_s(done)
        spare_s = left_s - self._winners_s - start_s
        finals = any(trial.role == "sign-off" for trial in done[1:])
        if not to_come or finals or spare_s < start_s + _TRIAL_S[0]:
            return None
        scouting_s = next((trial.scouting_s for trial in done if trial.scouting_s), 0)
        useful_s = max(scouting_s + _DROP_STAGE_S, _TRIAL_S[1])
        # Where time is short, fewer trials that tell something beat many that do not.
        search_s = max(min(useful_s + _SETTLING_S, spare_s / to_come - start_s), useful_s / 3)
        candidate = self._pick(done)
        return Launch(
            candidate,
            "trial",
            min(search_s, spare_s - start_s),
            # One that hangs must leave time for the others.
            limit_s=min(max(spare_s / min(to_come, 2), search_s + 2 * start_s), spare_s),
            start_timeout_s=self._patience_s(candidate, done),
            min_rps=self._drop_at(candidate, done) if search_s >= _TRIAL_S[1] else None,
        )

    def _finalist(self, done: Sequence[Trial], left_s: float) -> Launch | None:
        signed_off = {trial.candidate for trial in done if trial.role == "sign-off"}
        waiting = [t for t in done if t.result == "ranked" and t.candidate not in signed_off]
        waiting.sort(key=lambda trial: (not trial.candidate, self.costs.order(trial)))
        passed = [self.costs.smooth(trial) for trial in done if trial.result == "pass"]
        finalists = len(signed_off - {0})
        wanted = [
            trial.candidate
            for trial in waiting
            if not trial.candidate
            or not finalists
            or (
                finalists < _MOST_FINALISTS
                and self.costs.smooth(trial) * _WORTH_A_SIGN_OFF < min(passed, default=math.inf)
            )
        ]
        search_s = min(left_s - _start_s(done), _SIGN_OFF_S[1])
        if not wanted or search_s < _SHORTEST_SIGN_OFF_S:
            return None
        return Launch(wanted[0], "sign-off", search_s, left_s)

    def _trials_to_come(self, done: Sequence[Trial]) -> int:
        launched = sum(trial.result != "skipped" for trial in done[1:])
        untried = len(self.costs.space) - len({trial.candidate for trial in done})
        return max(min(self.trials_wanted - launched, untried), 0)

    def _pick(self, done: Sequence[Trial]) -> int:
        places = {n: one.place for n, one in enumerate(self.costs.space) if one.place is not None}
        return self.pick(places, {trial.candidate: self.costs.smooth(trial) for trial in done})

    def _drop_at(self, candidate: int, done: Sequence[Trial]) -> float | None:
        ranked = [trial for trial in done if trial.result in ("pass", "ranked")]
        if not (leader := min(ranked, key=self.costs.order, default=None)):
            return None
        return _DROP_AT * self.costs.rate_to_match(candidate, leader)

    def _patience_s(self, candidate: int, done: Sequence[Trial]) -> float | None:
        """Another model may have to be downloaded first, so only the same one's starts count."""
        space = self.costs.space
        model = space[candidate].flags.get("model")
        alike = [trial for trial in done if space[trial.candidate].flags.get("model") == model]
        slowest_s = max((trial.start_s or 0 for trial in alike), default=0)
        return max(_PATIENCE * slowest_s, _LEAST_PATIENCE_S) if slowest_s else None


def _start_s(done: Sequence[Trial]) -> float:
    """What a launch takes beside its load, with a little to spare."""
    return max((trial.start_s for trial in done if trial.start_s), default=0) + _START_S / 2
