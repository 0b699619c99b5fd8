"""Collecting garbage during a stage, in steps too small to delay a stream.

Python collects once enough more objects were made than freed. Under steady load that may take
minutes, and it then looks through those of every open stream at once: 30 ms for 1,500 streams.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import gevent
import psutil

# A step looks only at what was made since the last. Few users hold so little that one a second is
# small enough, and with short requests more would cost a tenth of the generator's time.
_STEP_S, _RARE_STEP_S, _FEW_USERS = 0.1, 1.0, 256
# Cycles that outlive one step are left, until memory has grown this many times.
_MOST_GROWTH = 2


@contextmanager
def in_steps(users: Callable[[], int]) -> Iterator[None]:
    collecting = gevent.spawn(_collect, users)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        collecting.kill()


def _collect(users: Callable[[], int]) -> None:
    process, usual = psutil.Process(), None
    while True:
        with suppress(OSError):  # the load may have taken every file descriptor
            # Blocks show many small objects, and bytes a few large ones.
            in_use = sys.getallocatedblocks(), process.memory_info().rss
            usual = usual or in_use
            if any(now > _MOST_GROWTH * was for now, was in zip(in_use, usual, strict=True)):
                usual = None
                gc.collect()
        gevent.sleep(_STEP_S if users() > _FEW_USERS else _RARE_STEP_S)
        gc.collect(0)
