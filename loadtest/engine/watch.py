"""Watching a real server while load runs: its telemetry, and whether it is still there."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from loadtest.engine.setup import Setup
from loadtest.runs.records import Request
from loadtest.runs.sample import Sample
from loadtest.telemetry import sampler

_QUIET_S = 2.0  # with no token for this long, the server is asked whether it is there
_PING_EVERY_S, _PING_TIMEOUT_S = 0.5, 5.0
_RETRY_S = 0.25  # between small requests to a server that fails them
_LAST_LOOK_S = 1.0  # two of the sampler's intervals
_NOT_IMPLEMENTED = 501  # a service with no GET route says this, and is there all the same


class Silence:
    """How long nothing has been heard. Time in which this process was paused does not count."""

    _LONGEST_BLINK_S = 1.0  # it is looked at many times a second

    def __init__(self) -> None:
        self._seconds, self._looked_at = 0.0, time.monotonic()

    def end(self) -> None:
        self._seconds, self._looked_at = 0.0, time.monotonic()

    def seconds(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._looked_at, self._LONGEST_BLINK_S)
        self._looked_at = now
        return self._seconds


class Watches:
    """The real `ServerWatch`: all of a run's targets, by the names that their records have."""

    def __init__(self, each: Mapping[str | None, "Watch"]) -> None:
        self._each = each

    def answered(self, targets: Iterable[str | None]) -> None:
        for name in targets:
            self._each[name].silence.end()

    def lost(self) -> str | None:
        return self._first(Watch.lost)

    def samples(self) -> Sequence[Sample]:
        return [
            replace(s, host=name) for name, watch in self._each.items() for s in watch.samples()
        ]

    def wait_until_idle(self, pause: Callable[[], None]) -> str | None:
        return self._first(lambda watch: watch.wait_until_idle(pause))

    def last_look(self) -> None:
        self._first(Watch.last_look)

    def _first(self, trouble: Callable[["Watch"], str | None]) -> str | None:
        for name, watch in self._each.items():
            if reason := trouble(watch):
                return f"Target {name}: {reason}" if name else reason
        return None


class Watch:
    """One target. `small_request` gives the record of one cheap request."""

    def __init__(self, setup: Setup, small_request: Callable[[], Request | None]) -> None:
        self._link, self._credentials, self._starts = setup.link, setup.credentials, setup.starts
        self._ready_path, self._down_s = setup.adapter.ready_path, setup.job.settings.down_time
        self._small_request, self.silence, sources = small_request, Silence(), setup.sources
        self._samples: list[Sample] = []
        self._background = [self._link.in_background(self._ping)]
        wanted = sources.metrics_urls or sources.pid or sources.gpu_urls
        self._sampler = sampler.start(sources) if wanted else None
        if self._sampler:
            self._background.append(self._link.in_background(self._relay))

    def lost(self) -> str | None:
        if self._starts and self._starts[-1].exited():
            return "The server exited. See server.log in the run folder."
        if self.silence.seconds() > self._down_s:
            return f"The server was lost: it gave no answer for {self._down_s:g} s (--down-time)."
        return None

    def samples(self) -> Sequence[Sample]:
        samples, self._samples = self._samples, []
        return samples

    def wait_until_idle(self, pause: Callable[[], None]) -> str | None:
        """A small request waits behind whatever is left, and shows that the server still works."""
        failing = Silence()
        while True:
            trial = self._link.in_background(self._small_request)
            try:
                while not trial.ready():
                    pause()
                    failing.seconds()
            finally:
                trial.kill()
            record: Request | None = trial.get()
            if not record or record.outcome == "ok":
                return None
            if failing.seconds() > self._down_s:
                said = f"{record.error}: {record.message}"
                return f"The server was lost: it fails even a small request ({said})."
            again_at = time.monotonic() + _RETRY_S
            while time.monotonic() < again_at:
                pause()

    def last_look(self) -> None:
        asked = time.monotonic()
        while self._sampler and time.monotonic() < asked + _LAST_LOOK_S:
            if self._samples and self._samples[-1].at_s >= asked:
                return
            time.sleep(0.02)

    def stop(self) -> None:
        for work in self._background:
            work.kill()
        if self._sampler:
            self._sampler.kill()
            self._sampler.communicate()

    def _relay(self) -> None:
        assert self._sampler and self._sampler.stdout
        for line in self._sampler.stdout:
            try:
                sample = msgspec.json.decode(line, type=Sample)
            except ValueError:  # the server's page had an absurd number
                continue
            sample.problems = [self._credentials.redact(problem) for problem in sample.problems]
            self._samples.append(sample)

    def _ping(self) -> None:
        while True:
            time.sleep(_PING_EVERY_S)
            if self.silence.seconds() > _QUIET_S:
                status = self._link.fetch("GET", self._ready_path, timeout_s=_PING_TIMEOUT_S).status
                if 0 < status < 500 or status == _NOT_IMPLEMENTED:
                    self.silence.end()
