"""The tune itself: ask the plan, make that launch, note the result, and ask again.

It knows launches only through `Launcher`, so the same loop runs real servers and modelled ones.
"""

from collections.abc import Iterator
from typing import Protocol

from loadtest.config.settings import Settings
from loadtest.engine.planning.timing import round_rate
from loadtest.tools.tuning.costs import Costs
from loadtest.tools.tuning.plan import Launch, TunePlan
from loadtest.tools.tuning.records import Trial, Tune
from servers.errors import SetupError

# A trial keeps a --stage-time only if it is shorter than a scout's own.
_LONGEST_TRIAL_STAGE_S = 10


class Launcher(Protocol):
    def launch(self, trial: Trial, settings: Settings, limit_s: float) -> None:
        """Make a run with these settings, interrupt it after `limit_s`, and fill in the trial."""


def run_tune(tune: Tune, plan: TunePlan, launcher: Launcher) -> Iterator[Trial]:
    """Carries on from the trials that `tune` already has, and gives each new one as it ends."""
    while launch := plan.next_launch(tune.trials):
        candidate = plan.costs.space[launch.candidate]
        trial = Trial(
            candidate=launch.candidate,
            settings=dict(candidate.settings),
            role=launch.role,
            result="broke",
            price_per_hour=candidate.run.price_per_hour,
        )
        launcher.launch(trial, _settings(launch, candidate.run, tune), launch.limit_s)
        _check_same_server(trial, tune)
        tune.trials.append(trial)
        conclude(tune, plan.costs)
        yield trial
    tune.complete = True


def last_words(tune: Tune) -> list[Trial]:
    """For each candidate, its sign-off if it had one, and otherwise its trial."""
    return list({trial.candidate: trial for trial in tune.trials}.values())


def conclude(tune: Tune, costs: Costs) -> None:
    results = sorted(last_words(tune), key=costs.order)
    passed = [trial for trial in results if trial.result == "pass"]
    # At the same cost, named settings are more use than a baseline that leaves them to the server.
    if len(passed) > 1 and costs.space[passed[0].candidate].place is None:
        same_bill = not costs.settings.peak or costs.cost(passed[0]) == costs.cost(passed[1])
        if same_bill and not costs.told_apart(passed[0], passed[1]):
            del passed[0]
    best = tune.best = passed[0] if passed else None
    tune.launches = sum(trial.result != "skipped" for trial in tune.trials)
    baseline = tune.baseline = next(trial for trial in results if trial.candidate == 0)
    rivals = (trial for trial in results if trial is not best and costs.rate(trial))
    tune.runner_up = next(rivals, None) if best else None
    # Where a launch does not even agree with itself, no difference between two is shown.
    tune.repeat_gap = costs.repeat_gap(tune.trials)
    tune.told_apart = tune.monthly_saving = None
    if best and tune.runner_up:
        tune.told_apart = not tune.repeat_gap and costs.told_apart(best, tune.runner_up)
    if best and best.monthly_cost is not None and baseline.monthly_cost is not None:
        saving = round(baseline.monthly_cost - best.monthly_cost, 2)
        shown = not tune.repeat_gap and costs.surely_cheaper(best, baseline)
        tune.monthly_saving = saving if shown or not saving else None


def _settings(launch: Launch, own: Settings, tune: Tune) -> Settings:
    flags: dict[str, str] = {}
    left_out = ["time-budget"]  # the tune's
    if launch.search_s:
        flags |= {"find-capacity": "true", "time-budget": f"{launch.search_s:.0f}s"}
    if launch.role == "trial" and (own.stage_time or 0) > _LONGEST_TRIAL_STAGE_S:
        left_out.append("stage-time")
    if launch.start_timeout_s and own.launch and "start-timeout" not in own.flags:
        flags["start-timeout"] = f"{launch.start_timeout_s:.0f}s"
    if launch.min_rps:
        visits = next(trial.visits_a_request for trial in tune.trials if trial.estimate)
        rate = round_rate(launch.min_rps * visits * own.tested_replicas)
        flags["min-rate"] = f"{min(max(rate, own.min_rate or 0), own.max_rate):g}"
    return own.changed(flags, without=left_out)


def _check_same_server(trial: Trial, tune: Tune) -> None:
    """Figures from before and after an upgrade would be compared as if settings had made them."""
    for earlier in tune.trials:
        versions = earlier.server_version, trial.server_version
        same_entry = earlier.settings.get("name") == trial.settings.get("name")
        same_program = earlier.settings.get("server-python") == trial.settings.get("server-python")
        if same_entry and same_program and all(versions) and len(set(versions)) > 1:
            raise SetupError(
                f"The server was version {versions[0]} and is now {versions[1]}, so its trials "
                "cannot be compared. Put the earlier version back and resume, or start a new tune."
            )
