"""Dynamic batching, on a thread of its own so that the model never waits for the event loop."""

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from servers.protocols.oip import Array, Outputs


@dataclass(frozen=True)
class Result:
    """One image's outputs, and when its batch ran, by `time.perf_counter`."""

    outputs: Outputs
    started: float
    ended: float


@dataclass(frozen=True)
class _Job:
    image: Array
    queued: float = field(default_factory=time.perf_counter)
    future: Future[Result] = field(default_factory=Future)


class Batcher:
    """A batch starts when it is full, or when its oldest image has waited `max_wait_s`.

    Images of different shapes run apart, because padding them would change their answers.
    """

    def __init__(
        self, run: Callable[[Sequence[Array]], list[Outputs]], max_batch: int, max_wait_s: float
    ) -> None:
        self.running = 0
        self._run, self._max_batch, self._max_wait_s = run, max_batch, max_wait_s
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="batcher", daemon=True)
        self._thread.start()

    def submit(self, image: Array) -> Future[Result]:
        """Cancelling the future before its batch starts saves the work."""
        job = _Job(image)
        self._jobs.put(job)
        return job.future

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        while (first := self._jobs.get()) is not None:
            batch = [job for job in self._fill(first) if job.future.set_running_or_notify_cancel()]
            by_shape = defaultdict(list)
            for job in batch:
                by_shape[np.shape(job.image)].append(job)
            for alike in by_shape.values():
                self._answer(alike)

    def _fill(self, first: _Job) -> list[_Job]:
        batch, deadline = [first], first.queued + self._max_wait_s
        while len(batch) < self._max_batch:
            try:
                job = self._jobs.get(timeout=max(0, deadline - time.perf_counter()))
            except queue.Empty:
                break
            if job is None:
                self._jobs.put(None)
                break
            batch.append(job)
        return batch

    def _answer(self, batch: list[_Job]) -> None:
        self.running, started = len(batch), time.perf_counter()
        try:
            results = self._run([job.image for job in batch])
        except Exception as error:  # the requests report it, and the server lives on
            for job in batch:
                job.future.set_exception(error)
        else:
            ended = time.perf_counter()
            for job, outputs in zip(batch, results, strict=True):
                job.future.set_result(Result(outputs, started, ended))
        self.running = 0
