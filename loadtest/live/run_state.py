"""One run's metrics as they stand now."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence

from loadtest.config.settings import Settings
from loadtest.cost.prices import hourly_cost
from loadtest.engine.observer import Observer, Pulse
from loadtest.engine.planning.outlook import Outlook
from loadtest.figures.schema import Summary
from loadtest.live.results import results, stage_labels
from loadtest.live.series import READINGS, Series, series
from loadtest.live.totals import Totals
from loadtest.runs.records import Request, Run, Stage, Visit
from loadtest.runs.sample import Sample
from loadtest.verdict.pipeline import as_one_replica
from loadtest.verdict.terms import limits_of

_STRAIN_S = 2.0  # a scrape interval, so that no stall falls between two scrapes
_FRESH_S = 5.0  # an older sample of the server is no longer shown as the present
_Values = Iterator[tuple[Series, float]]


class LiveRun(Observer):
    def __init__(self, run: Run, settings: Settings) -> None:
        self.labels = {"run": run.name, "scenario": run.scenario, "model": run.server.model}
        self.totals = Totals(run, limits_of(run, settings))
        self.outlook: Outlook | None = None
        self._fixed = dict(_fixed(run, settings))
        self._stage: Stage | None = None
        self._pulses: deque[Pulse] = deque()
        self._started = self._started_before = 0
        self._samples: dict[str | None, tuple[float, Sample]] = {}  # each target's last, and when
        self._results: dict[Series, float] = {}

    def planned(self, outlook: Outlook | None) -> None:
        self.outlook = outlook

    def requests_ended(self, requests: Sequence[Request]) -> None:
        self.totals.add(requests)

    def visits_ended(self, visits: Sequence[Visit]) -> None:
        self.totals.add_visits(visits)

    def stage_began(self, stage: Stage) -> None:
        self._stage, self._started_before = stage, self._started
        self._pulses.clear()

    def pulsed(self, pulse: Pulse) -> None:
        self._started = max(self._started, self._started_before + pulse.started)
        self._pulses.append(pulse)
        while self._pulses[0].elapsed_s < pulse.elapsed_s - _STRAIN_S:
            self._pulses.popleft()

    def sampled(self, sample: Sample) -> None:
        self._samples[sample.host] = time.monotonic(), sample

    def stage_ended(self, so_far: Summary | None) -> None:
        self._stage = None
        # Dashboards show a result's last value after the run. One that is taken back, such as the
        # capacity of a run that then broke off, has to be overwritten, or it would stay on show.
        withdrawn = dict.fromkeys(self._results, math.nan)
        self._results = withdrawn | (results(so_far) if so_far else {})

    def values(self) -> _Values:
        yield from self._fixed.items()
        yield from self.totals.values()
        yield series("requests_started_total"), self._started
        if self._stage:
            yield from _load(self._stage, list(self._pulses))
        if self._stage and self.outlook:
            for end, rate in {"low": self.outlook.low_rps, "high": self.outlook.high_rps}.items():
                if rate:
                    yield series("search_bracket_arrivals_per_second", end=end), rate
        for host, (at, sample) in self._samples.items():
            labels = {"host": host} if host else {}
            for key in READINGS if time.monotonic() - at < _FRESH_S else ():
                if key in sample.values:
                    yield series(READINGS[key][0], **labels), sample.values[key]
        yield from self._results.items()


def _fixed(run: Run, settings: Settings) -> _Values:
    if run.targets:
        settings = as_one_replica(
            settings, {name: settings.of_target(name) for name in run.targets}
        )
    yield series("run_info", kind=run.kind, server=run.server.adapter), 1
    yield series("simulated"), run.server.simulated
    if not run.targets:  # without it, dashboards do not charge a pipeline's bill to its tokens
        yield series("tested_replicas"), settings.tested_replicas
    if settings.price_per_hour is not None:
        cost = hourly_cost(settings.price_per_hour, settings.exchange_rate, settings.tax)
        yield series("replica_cost_per_hour", currency=settings.currency or ""), cost


def _load(stage: Stage, pulses: list[Pulse]) -> _Values:
    at_s = (pulses[-1].elapsed_s if pulses else 0) - stage.warmup_s
    phase = "warmup" if at_s < 0 else "window" if at_s < stage.seconds else "drain"
    yield series("stage"), stage.index + 1
    yield series("stage_info", **stage_labels(stage), role=stage.role, phase=phase), 1
    # A drain stops the load once the window's requests have ended, so it has no target.
    if stage.concurrency and phase != "drain":
        yield series("target_users"), stage.concurrency
    if (rate := stage.rate) and phase != "drain":
        if stage.burst and 0 <= at_s - stage.burst.start_s < stage.burst.seconds:
            rate = stage.burst.rate
        yield series("target_arrivals_per_second"), rate
    # Until a worker has reported, a pulse is all zeros.
    if heard := [pulse for pulse in pulses if pulse.cpu_share or pulse.started]:
        yield series("users"), heard[-1].users
        yield series("requests_in_flight"), heard[-1].in_flight
        yield series("generator_cpu_ratio"), sum(pulse.cpu_share for pulse in heard) / len(heard)
        yield series("generator_lag_seconds"), max(pulse.loop_lag_ms for pulse in heard) / 1000
