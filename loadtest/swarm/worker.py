"""A worker: takes the master's orders, and reports its records as they happen."""

import gc
import time
from collections.abc import Callable

import gevent
import msgspec
import numpy as np
from gevent.queue import Empty, Queue
from locust.env import Environment

from loadtest.analysis.statistics import GapHistogram, quantile
from loadtest.runs.records import Health, Request, Stage
from loadtest.swarm.driver import Driver
from loadtest.swarm.kit import Kit
from loadtest.swarm.locust_stats import tell_locust
from loadtest.swarm.messages import Batch, Begin, Drain, Job, Order, Ready, Report
from loadtest.transport.client import NoConnection
from loadtest.transport.clock import ask_for_prompt_wakeups
from servers.errors import SetupError

_REPORT_EVERY_S = 0.1
_encode_lines = msgspec.json.Encoder().encode_lines


class Worker:
    """Orders are carried out one at a time, in the order they came."""

    def __init__(self, environment: Environment, report: Callable[[Report], None]) -> None:
        self._environment, self._report = environment, report
        self._orders: Queue[Order] = Queue()
        self._kit: Kit | None = None
        gevent.spawn(self._obey)

    @property
    def busy(self) -> bool:
        return self._kit is not None

    def order(self, order: Order) -> None:
        self._orders.put(order)

    def _obey(self) -> None:
        while True:
            order = self._orders.get()
            if isinstance(order, Begin) and self._kit:
                order = self._run_stage(self._kit, order.stage)
            if isinstance(order, Begin | Drain):
                continue
            if self._kit:
                self._kit.client.close()
                self._kit = None
            if isinstance(order, Job):
                self._report(Ready(self._prepare(order)))

    def _prepare(self, job: Job) -> str | None:
        try:
            kit = Kit(job)
            kit.client.give_back(kit.client.connect())
        except SetupError as error:
            return str(error)
        except NoConnection as error:
            return f"{error.message} Give a --host that every worker can reach."
        self._kit = kit
        ask_for_prompt_wakeups()
        # A full collection pauses every stream, so what is loaded by now is exempted from it.
        gc.collect()
        gc.freeze()
        gc.set_threshold(10_000, 50, 100)
        return None

    def _run_stage(self, kit: Kit, stage: Stage) -> Order:
        """Until the next order, which is returned."""
        records: list[Request] = []
        with kit.clock:
            driver = Driver(self._environment, kit, stage, records.append)
            vitals = _Vitals(self._environment, kit, driver, stage.index, records)
            driver.start()
            order = None
            while order is None:
                try:
                    order = self._orders.get(timeout=_REPORT_EVERY_S)
                except Empty:
                    self._report(vitals.batch())
            draining = gevent.spawn(driver.stop, order.seconds if isinstance(order, Drain) else 0)
            while not gevent.wait([draining], timeout=_REPORT_EVERY_S):
                if not self._orders.empty():  # told again: the wait is over
                    driver.stop(0)
                self._report(vitals.batch())
            kit.client.close()
            last = vitals.batch()
            last.health = vitals.health()
            self._report(last)
        return order


class _Vitals:
    """Turns a stage's records and the worker's own strain into batches."""

    def __init__(
        self, environment: Environment, kit: Kit, driver: Driver, stage: int, records: list[Request]
    ) -> None:
        self._environment = environment
        self._name = kit.settings.endpoint if kit.job.kind == "llm" else kit.job.kind
        self._clock, self._driver, self._stage, self._records = kit.clock, driver, stage, records
        self._at, self._cpu_s = time.monotonic(), time.process_time()
        self._lags = GapHistogram()
        self._lags_s: list[float] = []
        self._sent = 0
        self._window_s = self._window_cpu_s = self._user_seconds = 0.0
        self._clock.stamps_missing = 0

    def batch(self) -> Batch:
        driver, records = self._driver, self._records
        now, cpu_s, users = time.monotonic(), time.process_time(), driver.users()
        lags_s = self._clock.take_lags_s()
        cpu_share = (cpu_s - self._cpu_s) / max(now - self._at, 1e-3)
        if (inside_s := min(now, driver.window[1]) - max(self._at, driver.window[0])) > 0:
            self._window_s += inside_s
            self._window_cpu_s += cpu_share * inside_s
            self._user_seconds += users * inside_s
            self._lags_s += lags_s
            if len(self._lags_s) > 5000:
                self._pool_lags()
        streams = (call.response.times for call in driver.sender.in_flight.values())
        batch = Batch(
            stage=self._stage,
            lines=_encode_lines(records),
            in_flight=len(driver.sender.in_flight),
            users=users,
            started=driver.sender.started,
            answering=any(record.outcome == "ok" for record in records)
            or any(times and times[-1] > self._at for times in streams),
            window_done=driver.window_done(),
            cpu_share=cpu_share,
            loop_lag_ms=max([0.0, *lags_s]) * 1000,
            problem=driver.problem,
        )
        self._sent += len(records)
        tell_locust(self._environment, self._name, records)
        records.clear()
        self._at, self._cpu_s = now, cpu_s
        return batch

    def health(self) -> Health:
        self._pool_lags()
        health = Health(requests=self._sent)
        # The kernel takes a moment to start stamping, so a few reads without a stamp are usual.
        if self._clock.stamps_missing > max(self._sent / 2, 5):
            health.clock = "read"
        if self._window_s and len(self._lags):
            health.cpu_share = self._window_cpu_s / self._window_s
            health.mean_users = self._user_seconds / self._window_s
            health.loop_lag_p99_ms = quantile(self._lags, 0.99)
            health.loop_lag_max_ms = quantile(self._lags, 1)
        return health

    def _pool_lags(self) -> None:
        self._lags.add(np.array(self._lags_s).clip(0) * 1e6)
        self._lags_s.clear()
