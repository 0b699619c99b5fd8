"""Time on the event loop: exact sleeps, the kernel's clock, and how late the loop runs."""

import ctypes
import os
import platform
import struct
import sys
import time

import gevent

from loadtest.transport.alarms import Alarms
from loadtest.transport.bulk import BulkReads
from loadtest.transport.sockets import RUNS_LAST, Sockets

_TICK_S = 0.002
# The loop is late once it has looked away for the 5 ms by which a figure may err, and for a tick.
LATE_S = 0.008


def ask_for_prompt_wakeups() -> None:
    """Ask Linux 6.12 or newer for short turns on the CPU, which then come sooner.

    It takes no privilege and gives no larger share, but a server that fills every core no longer
    holds up each send by several milliseconds. Children do not inherit it.
    """
    sched_setattr = {"x86_64": 314, "aarch64": 274}.get(platform.machine())
    if sys.platform == "linux" and sched_setattr and os.sched_getscheduler(0) == os.SCHED_OTHER:
        size, reset_on_fork, slice_ns = 48, 1, 300_000
        fields = size, os.SCHED_OTHER, reset_on_fork, os.nice(0), 0, slice_ns, 0, 0
        ctypes.CDLL(None).syscall(sched_setattr, 0, struct.pack("IIQiIQQQ", *fields), 0)


class LoopClock:
    """A tick every 2 ms while requests may be in flight, which also looks at every socket."""

    def __init__(self) -> None:
        self.wall_offset = 0.0  # the kernel stamps with the wall clock; subtract this
        self.sleep_until = Alarms().sleep_until
        self.sockets = Sockets()
        self.bulk = BulkReads(self.sockets)
        self._ticked = time.monotonic()
        self.stamps_missing = 0
        self._lags_s: list[float] = []
        self._timer = gevent.get_hub().loop.timer(_TICK_S, _TICK_S, priority=RUNS_LAST)

    def __enter__(self) -> "LoopClock":
        self._ticked = time.monotonic()
        self.wall_offset = time.time() - time.monotonic()
        self.sockets.read()
        self.bulk.start_afresh()
        self._timer.start(self._tick)
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.stop()
        self.sockets.wake_the_loop(unless_crowded=False)

    def take_lags_s(self) -> list[float]:
        lags_s, self._lags_s = self._lags_s, []
        return lags_s

    def _tick(self) -> None:
        before, wall, now = time.monotonic(), time.time(), time.monotonic()
        # Follow steps of the wall clock, but not the jitter of reading it.
        if now - before < 2e-5 and abs(wall - before - self.wall_offset) > 3e-5:
            self.wall_offset = wall - before
        since_s, self._ticked = now - self._ticked, now
        self._lags_s.append(since_s - _TICK_S)
        self.sockets.wake_the_loop(unless_crowded=True)
        self.sockets.read()
        self.bulk.tick(time.monotonic(), late_s=since_s if since_s > LATE_S else 0)
