"""Watching the server while load runs: its telemetry, and whether it is still there."""

import time
from collections.abc import Callable

import gevent
import msgspec
from gevent.pool import Group

from loadtest.runs.sample import Sample
from loadtest.swarm.setup import Setup
from loadtest.telemetry import sampler

_QUIET_S = 2.0  # with no token for this long, the server is asked whether it is there
_PING_TIMEOUT_S = 5.0


class Watch:
    def __init__(self, setup: Setup, began: float, on_sample: Callable[[Sample], None]) -> None:
        self._setup, self._began, self._on_sample = setup, began, on_sample
        self.alive_at = time.monotonic()
        self._sampled_at = 0.0
        self._greenlets = Group()
        self._greenlets.spawn(self._ping)
        sources = setup.sources
        wanted = sources.metrics_url or sources.pid or sources.gpu_urls
        self._sampler = sampler.start(sources) if wanted else None
        if self._sampler:
            self._greenlets.spawn(self._relay)

    def lost(self) -> str | None:
        if self._setup.launched and self._setup.launched.exited():
            return "The server exited. See server.log in the run folder."
        if time.monotonic() - self.alive_at > (down_s := self._setup.kit.settings.down_time):
            return f"The server was lost: it gave no answer for {down_s:g} s (--down-time)."
        return None

    def last_look(self) -> None:
        """Wait for a sample taken after the load, so that the folder has the server's totals."""
        asked = time.monotonic()
        while self._sampler and self._sampled_at < asked and time.monotonic() < asked + 1:
            gevent.sleep(0.02)

    def stop(self) -> None:
        self._greenlets.kill()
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
            self._sampled_at = sample.at_s
            sample.at_s = round(sample.at_s - self._began, 3)
            sample.problems = [self._setup.kit.credentials.redact(p) for p in sample.problems]
            self._on_sample(sample)

    def _ping(self) -> None:
        client, path = self._setup.kit.client, self._setup.adapter.ready_path
        while True:
            gevent.sleep(0.5)
            if time.monotonic() - self.alive_at > _QUIET_S:
                reply = client.fetch("GET", path, timeout_s=_PING_TIMEOUT_S)
                if 0 < reply.status < 500:
                    self.alive_at = time.monotonic()
