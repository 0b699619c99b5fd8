"""Trial visits on the idle servers. They show which targets the scenario sends to, and how long a
request and a whole visit take. Stages are sized from those times.
"""

import time

from msgspec.structs import replace

from loadtest.config.bundled import is_bundled
from loadtest.engine.briefing import RealWorkers, TrialVisits
from loadtest.engine.scenario import Scenario
from loadtest.engine.targets import Targets
from loadtest.runs import folder
from servers.errors import SetupError

_SHORTEST_REQUEST_S = 0.001  # rates are worked out from its inverse
# A service that fails half of its requests still starts 31 times in 32, and is then judged.
_MOST_FAILED_VISITS = 5
# A target that one visit in ten needs is then met 19 times in 20, unless visits are very long.
_MOST_LOOKS, _LONGEST_LOOKING_S = 30, 120
_NO_SUCH_ROUTE = ("http_404", "http_405", "http_501")
_ANY_BODY = "Mend the request. If that is a good reply, give request() any_body=True."


def meet_targets(scenario: Scenario, targets: Targets, workers: RealWorkers, seed: int) -> None:
    """Where calls name their own hosts, a visit is begun again after each new one is checked."""
    if not scenario.code.names_hosts:
        targets.add_homes()
    give_up, looks = time.monotonic() + _LONGEST_LOOKING_S, 0
    while scenario.code.names_hosts and looks < _MOST_LOOKS:
        workers.brief(replace(targets.briefing(seed), rows_used=workers.rows_used))
        if (tried := workers.try_visits()).wanted:
            targets.add(*tried.wanted)
            give_up = time.monotonic() + _LONGEST_LOOKING_S
        elif tried.problem:
            raise SetupError(tried.problem)
        elif not targets.unmet or time.monotonic() > give_up:
            break
        looks += 1
    targets.settle()
    workers.brief(replace(targets.briefing(seed), rows_used=workers.rows_used))


def idle_times(
    scenario: Scenario, targets: Targets, workers: RealWorkers, appender: folder.Appender
) -> tuple[float, float]:
    """A request's seconds, and a visit's."""
    setup = targets.lead
    request_s, settings = setup.job.checked.request_s, setup.job.settings
    told = settings.warmup_time is not None and settings.stage_time
    # The visit of a bundled scenario is --turns requests, or little more. Any other is tried.
    plain = len(scenario.own_flags) == len(scenario.tasks) == len(targets.setups) == 1
    if request_s is not None and ((told and plain) or is_bundled(scenario.file)):
        turns = settings.turns if "turns" in settings.flags else 1
        request_s = max(request_s, _SHORTEST_REQUEST_S)
        return request_s, turns * request_s + (turns - 1) * settings.think_time

    setup.trials.say("Trying one visit")
    failed = 0
    while True:
        tried = workers.try_visits()
        for record in tried.requests:
            appender.add(folder.REQUESTS, record)
        _refuse_missing_routes(tried, targets)
        good_ms = [record.e2e_ms for record in tried.requests if record.outcome == "ok"]
        if good_ms or not tried.requests:
            break
        record, attempt = tried.requests[0], tried.attempts[0]
        if record.error == "http_429" and setup.trials.wait_out(attempt.retry_after):
            continue
        if (failed := failed + 1) == _MOST_FAILED_VISITS or "timeout" in (record.error or ""):
            if request_s is None:  # nothing else has shown that the server works
                judged = record.error in ("empty", "stream_error")
                raise setup.trials.failure(record, attempt, _ANY_BODY if judged else None)
            break
    if request_s is None:
        request_s = sum(good_ms) / max(len(good_ms), 1) / 1000
    request_s = max(request_s, _SHORTEST_REQUEST_S)
    return request_s, max(tried.visit_s, request_s)


def _refuse_missing_routes(tried: TrialVisits, targets: Targets) -> None:
    """A target's check covers one task. Any other is first seen here."""
    for record, attempt in zip(tried.requests, tried.attempts, strict=True):
        if record.error in _NO_SUCH_ROUTE and record.task not in (None, "route"):
            whose = record.labels.get("user", "The scenario")
            cure = f"{whose} makes {record.task} requests, which this host does not serve."
            raise targets.lead.trials.failure(record, attempt, f"{cure} Give them their own host.")
