"""One worker's share of one stage: starting users, and pacing their visits.

Locust's own spawning works in whole seconds and stops users in mid-request, so users are started
here. They still join Locust's group, which keeps its user count true.
"""

import itertools
import math
import random
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import gevent
from gevent.pool import Group
from locust.env import Environment
from locust.exception import StopUser

from loadtest.config.lengths import Length, parse_length
from loadtest.runs.records import Request, Stage
from loadtest.swarm.calls import Call
from loadtest.swarm.kit import Kit
from loadtest.swarm.users import BaseUser
from loadtest.transport.sender import Sender
from loadtest.workload.arrivals import arrival_times
from loadtest.workload.prompts import Writer
from loadtest.workload.replay import TraceRow

# A visit starts this long before its arrival, to build its request and open its connection.
_LEAD_S, _TRACE_LEAD_S = 0.05, 0.5
# A user whose request failed at once waits this long, or a dead server would be hammered.
_PAUSE_AFTER_FAILURE_S = 0.05


@dataclass
class Visit:
    """One pass through a user's `visit()`."""

    driver: "Driver"
    kit: Kit
    rng: random.Random
    writer: Writer
    input_length: Length
    output_length: Length
    labels: dict[str, str]
    due: float | None = None
    trace_row: TraceRow | None = None
    step: int = 0
    lag_s: float = 0  # from the last reply's arrival until its user resumed

    def send(self, call: Call, labels: Mapping[str, object] | None) -> bool:
        if self.labels or labels:
            own = {str(name): str(value) for name, value in (labels or {}).items()}
            call = replace(call, labels=self.labels | call.labels | own)
        due, self.due = self.due, None
        sender = self.driver.sender
        record = sender.sending and sender.send(call, due=due, step=self.step, lag_s=self.lag_s)
        if not record:
            raise gevent.GreenletExit
        self.step += 1
        self.lag_s = 0 if call.response.fault else max(time.monotonic() - call.response.at, 0)
        if record.outcome != "ok":
            gevent.sleep(max(_PAUSE_AFTER_FAILURE_S - record.e2e_ms / 1000, 0))
        return record.outcome == "ok"


class Driver:
    def __init__(
        self, environment: Environment, kit: Kit, stage: Stage, emit: Callable[[Request], None]
    ) -> None:
        job, settings = kit.job, kit.settings
        self._environment, self._kit, self._stage = environment, kit, stage
        self._classes = [c for c in environment.user_classes if issubclass(c, BaseUser)]
        self._weights = list(itertools.accumulate(c.weight for c in self._classes))
        self._rng = random.Random(f"{job.seed} {stage.index} {job.worker}")
        self._writer = Writer(job.seed, stage.index, job.worker, job.calibration)
        self._input_length = parse_length(stage.input_length or settings.input_tokens[0].text)
        self._output_length = parse_length(stage.output_length or settings.output_tokens.text)
        self._lead_s = 0 if stage.concurrency else _TRACE_LEAD_S if job.replay else _LEAD_S
        self._users, self._pacer = Group(), Group()
        self._paced_until = math.inf if stage.concurrency else 0.0
        self.began = time.monotonic() + self._lead_s
        self.window = (self.began + stage.warmup_s, self.began + stage.warmup_s + stage.seconds)
        self.problem: str | None = None
        self.sender = Sender(
            kit.client,
            kit.clock,
            kit.credentials,
            stage=stage.index,
            began=self.began,
            emit=emit,
            worker=job.worker,
            most_in_flight=math.ceil(settings.max_in_flight / job.workers),
        )

    def start(self) -> None:
        self._pacer.spawn(self._open_streams if self._stage.concurrency else self._pace)

    def stop(self, drain_s: float) -> None:
        self.sender.sending = False
        self._pacer.kill()
        deadline = time.monotonic() + drain_s
        while self.sender.in_flight and time.monotonic() < deadline:
            gevent.sleep(0.01)
        self._users.kill(timeout=5)

    def users(self) -> int:
        """In flight or thinking. A visit that is only preparing has not arrived yet."""
        now = time.monotonic()
        early = sum(start > now for start in self.sender.owed.values()) if self._lead_s else 0
        return len(self._users) - early

    def window_done(self) -> bool:
        end = self.window[1]
        owed = any(start < end for start in self.sender.owed.values())
        return min(time.monotonic(), self._paced_until) >= end and not owed

    def _open_streams(self) -> None:
        """Staggered over one visit's time, or the streams would march in step for ever."""
        job, stage = self._kit.job, self._stage
        assert stage.concurrency
        spread_s = min(max(job.visit_s, stage.concurrency / 1000), stage.warmup_s)
        for stream in range(job.worker, stage.concurrency, job.workers):
            _pause_until(self.began + spread_s * stream / stage.concurrency)
            self._spawn(self._repeat, self._pick_class()(self._environment))

    def _pace(self) -> None:
        for at_s, row in self._arrivals():
            self._paced_until = self.began + at_s - self._lead_s
            _pause_until(self._paced_until)
            user = self._pick_class()(self._environment)
            self._spawn(self._once, user, self._visit_for(user, self.began + at_s, row))
        gevent.sleep(0)
        self._paced_until = math.inf

    def _arrivals(self) -> Iterator[tuple[float, TraceRow | None]]:
        job, settings = self._kit.job, self._kit.settings
        if job.replay:
            return ((row.at_s, row) for row in job.replay.share(job.worker, job.workers))
        variation = {"constant": 0, "poisson": 1}.get(settings.arrivals, settings.burstiness)
        times_s = arrival_times(self._stage, variation, job.seed)
        return ((at_s, None) for at_s in itertools.islice(times_s, job.worker, None, job.workers))

    def _pick_class(self) -> type[BaseUser]:
        if len(self._classes) == 1:
            return self._classes[0]
        return self._rng.choices(self._classes, cum_weights=self._weights)[0]

    def _spawn(self, work: Callable[..., None], user: BaseUser, *arguments: object) -> None:
        assert self._environment.runner
        self._environment.runner.user_greenlets.add(self._users.spawn(work, user, *arguments))

    def _visit_for(self, user: BaseUser, due: float | None, row: TraceRow | None = None) -> Visit:
        labels = {"user": type(user).__name__} if len(self._classes) > 1 else {}
        if due and (burst := self._stage.burst):
            since_s = due - self.window[0] - burst.start_s
            phase = 0 if since_s < 0 else 1 if since_s < burst.seconds else 2
            labels["phase"] = ("1 before", "2 burst", "3 after")[phase]
        lengths = self._input_length, self._output_length
        return Visit(self, self._kit, self._rng, self._writer, *lengths, labels, due, row)

    def _once(self, user: BaseUser, visit: Visit) -> None:
        user._visit = visit
        with self._scenario_code([user]):
            user.on_start()
            user.visit()

    def _repeat(self, first: BaseUser) -> None:
        """Each visit draws its class afresh, so that weights are shares of visits in both loops."""
        users: dict[type[BaseUser], BaseUser] = {}
        started: list[BaseUser] = []
        kind, lag_s = type(first), 0.0
        with self._scenario_code(started):
            while self.sender.sending:
                user = users.get(kind) or users.setdefault(kind, kind(self._environment))
                visit = user._visit = self._visit_for(user, None)
                visit.lag_s = lag_s
                if user not in started:
                    started.append(user)
                    user.on_start()
                user.visit()
                kind, lag_s = self._pick_class(), visit.lag_s
                if (pause_s := user.wait_time()) or not visit.step:
                    gevent.sleep(pause_s or 0.01)

    @contextmanager
    def _scenario_code(self, users: list[BaseUser]) -> Iterator[None]:
        try:
            try:
                yield
            finally:
                for user in users:
                    user.on_stop()  # type: ignore[no-untyped-call]
        except StopUser:
            pass
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = next((f for f in frames if f.name in ("visit", "on_start")), frames[-1])
            self.problem = self._kit.credentials.redact(
                f"The scenario raised {error!r} at {place.filename}, line {place.lineno}."
            )


def _pause_until(moment: float) -> None:
    """Always yields, so that a pacer that has fallen behind cannot starve the streams."""
    gevent.sleep(max(moment - time.monotonic(), 0))
