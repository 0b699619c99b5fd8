"""The master's side of a run's load: stage after stage, into the run folder."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import gevent
import msgspec

from loadtest.analysis.figures import StageFigures
from loadtest.analysis.stage import measure_stage
from loadtest.analysis.summary import conclude
from loadtest.config.settings import Settings
from loadtest.engine.observer import Observer, Pulse
from loadtest.planning.early_end import Misses
from loadtest.runs import folder
from loadtest.runs.records import Request, Run, RunEnded, Stage, StageBegan, StageEnded
from loadtest.runs.sample import Sample
from loadtest.swarm.crew import Crew
from loadtest.swarm.messages import Batch, Begin, Drain
from loadtest.swarm.setup import Setup
from loadtest.swarm.watch import Watch

_POLL_S = 0.05
_LONGEST_DRAIN_S = 30.0
_FLUSH_S = 3.0  # for the workers' last records, once their requests are cancelled
_decode_lines = msgspec.json.Decoder(Request).decode_lines


class _CutShort(Exception):
    """Its text says why."""


class Conductor:
    def __init__(
        self,
        setup: Setup,
        run: Run,
        settings: Settings,
        path: Path,
        crew: Crew,
        observers: Sequence[Observer],
        deadline_s: float | None,
    ) -> None:
        self._setup, self._run, self._settings, self._path = setup, run, settings, path
        self._crew, self._observers = crew, observers
        self._began = time.monotonic()
        self._deadline_s = deadline_s or math.inf
        self._stage: Stage | None = None
        self._misses: Misses | None = None
        self._left_work = (
            False  # whether the stage cancelled requests that the server may still hold
        )
        self._problem: str | None = None
        self._watch = Watch(setup, self._began, self._on_sample)
        crew.on_batch = self._on_batch

    def cut_short(self, reason: str) -> None:
        self._problem = self._problem or reason

    def conduct(self) -> str | None:
        """Returns why the run is incomplete, if it is."""
        stages: list[StageFigures] = []
        try:
            while stage := self._setup.plan.next_stage(stages, self._elapsed_s()):
                stages.append(self._run_stage(stage))
                so_far = conclude(self._run, self._settings, stages, [], None)
                for observer in self._observers:
                    observer.stage_ended(so_far)
                if stages[-1].requests.failed or stages[-1].abandoned or self._left_work:
                    self._let_server_drain()
            self._watch.last_look()
            problem = self._problem
        except _CutShort as reason:
            problem = str(reason)
        finally:
            self._watch.stop()
        self._append(folder.EVENTS, RunEnded(self._elapsed_s(), problem))
        return problem or self._problem

    def _elapsed_s(self) -> float:
        return round(time.monotonic() - self._began, 3)

    def _run_stage(self, stage: Stage) -> StageFigures:
        crew, settings = self._crew, self._settings
        offset = (self._path / folder.REQUESTS).stat().st_size
        began = StageBegan(stage, self._elapsed_s(), len(crew.members))
        self._append(folder.EVENTS, began)
        self._stage, self._left_work = stage, False
        searching = stage.role in ("scout", "proof")
        misses = self._misses = Misses(
            stage, settings.slo if searching else (), settings.confidence
        )
        crew.forget_batches()
        crew.tell(Begin(stage))
        for observer in self._observers:
            observer.stage_began(stage)

        ended = StageEnded(stage.index, 0, stage.seconds, [], cut_short=True)
        try:
            self._wait(lambda: self._all(lambda b: b.window_done) or misses.hopeless(), began)
            drain_s = _LONGEST_DRAIN_S
            if not self._all(lambda batch: batch.window_done):
                measured_s = self._elapsed_s() - began.at_s - stage.warmup_s
                ended.abandoned, ended.seconds = True, min(max(measured_s, _POLL_S), stage.seconds)
                drain_s = min(2 * self._setup.plan.request_s, drain_s)
            crew.tell(Drain(drain_s))
            self._wait(lambda: self._all(lambda batch: batch.health is not None), began)
            ended.cut_short = False
        finally:
            if ended.cut_short:
                self._flush()
            ended.at_s = self._elapsed_s()
            ended.health = [batch.health for batch in crew.batches() if batch.health]
            self._stage = None
            self._append(folder.EVENTS, ended)
        reader = folder.Reader(self._path)
        requests = (r for r in reader.requests(offset) if r.stage == stage.index)
        window = ended.seconds, _yielding(requests), reader.samples()
        return measure_stage(began, ended, *window, settings, self._run.pattern)

    def _all(self, holds: Callable[[Batch], bool]) -> bool:
        batches = self._crew.batches()
        return len(batches) == len(self._crew.members) and all(map(holds, batches))

    def _wait(self, until: Callable[[], bool], began: StageBegan) -> None:
        while not until():
            gevent.sleep(_POLL_S)
            self._check()
            batches = self._crew.batches()
            pulse = Pulse(
                elapsed_s=self._elapsed_s() - began.at_s,
                in_flight=sum(batch.in_flight for batch in batches),
                users=sum(batch.users for batch in batches),
                started=sum(batch.started for batch in batches),
                cpu_share=max((batch.cpu_share for batch in batches), default=0),
                loop_lag_ms=max((batch.loop_lag_ms for batch in batches), default=0),
            )
            for observer in self._observers:
                observer.pulsed(pulse)

    def _check(self) -> None:
        if self._elapsed_s() > self._deadline_s:
            self.cut_short(
                "Locust's --run-time ended it. To set a stage's length, use --stage-time."
            )
        if lost := self._crew.lost(reporting=self._stage is not None):
            self.cut_short(f"A worker was lost ({lost[0].name}). Check its machine and its log.")
        if reason := self._problem or self._watch.lost():
            raise _CutShort(reason)

    def _flush(self) -> None:
        self._crew.tell(Drain(0))
        deadline = time.monotonic() + _FLUSH_S
        while time.monotonic() < deadline and not self._all(lambda b: b.health is not None):
            gevent.sleep(0.01)

    def _let_server_drain(self) -> None:
        """A small request waits behind whatever is left, and shows that the server still works."""
        give_up = time.monotonic() + self._settings.down_time
        with self._setup.kit.clock:
            while True:
                trial = gevent.spawn(self._setup.probe.small_request)
                try:
                    while not gevent.wait([trial], timeout=_POLL_S):
                        self._check()
                finally:
                    trial.kill()
                record = trial.value
                if record and record.outcome == "ok":
                    return
                self._check()
                if time.monotonic() > give_up:
                    said = f" ({record.error}: {record.message})" if record else ""
                    raise _CutShort(f"The server was lost: it fails even a small request{said}.")
                gevent.sleep(0.25)

    def _on_batch(self, batch: Batch) -> None:
        if not self._stage or batch.stage != self._stage.index or not self._misses:
            return
        if batch.answering:
            self._watch.alive_at = time.monotonic()
        if batch.problem:
            self.cut_short(batch.problem)
        if batch.lines:
            self._append(folder.REQUESTS, batch.lines)
            requests = _decode_lines(batch.lines)
            self._left_work |= any(request.outcome == "cancelled" for request in requests)
            self._misses.add(requests)
            for observer in self._observers:
                observer.requests_ended(requests)

    def _on_sample(self, sample: Sample) -> None:
        self._append(folder.TELEMETRY, sample)
        for observer in self._observers:
            observer.sampled(sample)

    def _append(self, name: str, record: object) -> None:
        try:
            self._setup.appender.add(name, record)
        except OSError as error:
            self.cut_short(f"Cannot write to the run folder: {error.strerror}. Free some space.")


def _yielding(requests: Iterable[Request]) -> Iterator[Request]:
    """Lets heartbeats through while a long stage is read back."""
    for count, request in enumerate(requests):
        if count % 2048 == 2047:
            gevent.sleep(0.001)
        yield request
