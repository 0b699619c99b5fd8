"""Collecting garbage during a stage, in steps too small to delay a stream.

Python collects once enough more objects were made than freed. Under steady load that may take
minutes, and it then looks through those of every open stream at once: 30 ms for 1,500 streams.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

# Cycles that outlive one step are left, until memory has grown this many times.
_MOST_GROWTH = 2


@contextmanager
def in_steps() -> Iterator[Callable[[], None]]:
    """Gives the step, which looks only at what was made since the last one."""
    process = psutil.Process()

    def in_use() -> tuple[int, int]:
        """Blocks show many small objects, and bytes a few large ones."""
        return sys.getallocatedblocks(), process.memory_info().rss

    usual = in_use()

    def step() -> None:
        nonlocal usual
        gc.collect(0)
        if any(now > _MOST_GROWTH * was for now, was in zip(in_use(), usual, strict=True)):
            gc.collect()
            usual = in_use()

    gc.disable()
    try:
        yield step
    finally:
        gc.enable()
