"""The child process that `sampler.start` runs."""

import contextlib
import dataclasses
import os
import queue
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

import msgspec

from loadtest.runs.sample import Sample
from loadtest.telemetry.combine import Combiner
from loadtest.telemetry.memory import Tree, read_memory
from loadtest.telemetry.nvml import Nvml
from loadtest.telemetry.pages import read_gpu_page, read_server_page
from loadtest.telemetry.reading import Reading, failure
from loadtest.telemetry.sampler import Sources
from loadtest.telemetry.scrape import page_name, scrape
from servers import registry
from servers.adapter import Adapter

_PATIENCE = 0.8  # The share of an interval that a sample waits for its readings.


class _Source:
    """Reads in a thread, one reading at a time, so that a stuck source holds up no other."""

    def __init__(self, name: str, read: Callable[[], Reading]) -> None:
        self._name = name
        self._read = read
        self._results: queue.SimpleQueue[Reading] = queue.SimpleQueue()
        self._asked = False

    def ask(self) -> None:
        if not self._asked:
            self._asked = True
            threading.Thread(target=self._work, daemon=True).start()

    def collect(self, deadline: float) -> Reading:
        """A reading that misses this sample goes into the next, so a far server is still seen."""
        try:
            reading = self._results.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            return Reading(problems=[f"{self._name} is slow to answer"], failed=True, late=True)
        self._asked = False
        return reading

    def _work(self) -> None:
        try:
            self._results.put(self._read())
        except Exception as error:  # Only its type is shown: its text might quote a key.
            self._results.put(failure(f"{self._name} failed with {type(error).__name__}"))


def samples(sources: Sources) -> Iterator[Sample]:
    """Takes a sample whenever one is asked for."""
    known = sources.adapter in registry.names()  # a service with no adapter has only its memory
    adapter = registry.find(sources.adapter) if known else Adapter(name=sources.adapter)
    adapter = dataclasses.replace(adapter, metrics={**adapter.metrics, **sources.metrics})
    memory = nvml = None
    if sources.pid is not None:
        tree = Tree(sources.pid)
        memory = _Source("The server's memory", partial(read_memory, tree))
        if not adapter.simulated and not sources.gpu_urls:
            nvml = _Source("NVML", Nvml(tree, sources.gpus).read)
    read = partial(read_server_page, adapter=adapter, model=sources.model)
    server_pages = [
        _Source(
            page_name(url), partial(scrape, url, sources.headers_for(url), sources.ca_file, read)
        )
        for url in dict.fromkeys(sources.metrics_urls)
    ]
    gpu_pages = [
        _Source(page_name(url), partial(scrape, url, {}, sources.ca_file, read_gpu_page))
        for url in dict.fromkeys(sources.gpu_urls)
    ]
    combiner = Combiner(sources.gpus)
    while True:
        at_s = time.monotonic()
        deadline = at_s + _PATIENCE * sources.interval_s
        for source in filter(None, [memory, nvml, *server_pages, *gpu_pages]):
            source.ask()
        yield combiner.sample(
            at_s,
            memory.collect(deadline) if memory else None,
            nvml.collect(deadline) if nvml else None,
            [page.collect(deadline) for page in server_pages],
            [page.collect(deadline) for page in gpu_pages],
        )


def main() -> None:
    caller = os.getppid()
    line = sys.stdin.buffer.readline()
    if not line:
        return
    sources = msgspec.json.decode(line, type=Sources)
    for sample in samples(sources):
        sys.stdout.buffer.write(msgspec.json.encode(sample) + b"\n")
        sys.stdout.buffer.flush()
        wait_s = max(0, sample.at_s + sources.interval_s - time.monotonic())
        # A fork of the caller may hold our input open, so the caller's own end is watched too.
        if select.select([sys.stdin], [], [], wait_s)[0] or os.getppid() != caller:
            return


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        main()
    os._exit(0)  # A thread may be stuck inside the GPU driver.
