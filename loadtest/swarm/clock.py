"""Time on the event loop: exact sleeps, the kernel's clock, and how late the loop runs."""

import time

import gevent
from gevent.monkey import get_original

_TICK_S = 0.002
_RUNS_FIRST = 2  # the highest priority of a watcher
# The loop's timers are rounded up to a millisecond.
_TIMER_SLACK_S = 0.0013
_block = get_original("time", "sleep")


def sleep_until(moment: float) -> None:
    """The last millisecond blocks the loop, which is harmless: the kernel stamps what arrives."""
    if (ahead := moment - time.monotonic() - _TIMER_SLACK_S) > 0:
        gevent.sleep(ahead)
    if (rest := moment - time.monotonic()) > 0:
        _block(rest)


class LoopClock:
    """A tick every 2 ms while requests may be in flight.

    `watched_until` is a moment by which every byte that had arrived has since been read. Bytes read
    now came after it, which bounds the error of a timestamp that covers several packets.
    """

    def __init__(self) -> None:
        self.wall_offset = 0.0  # the kernel stamps with the wall clock; subtract this
        self.watched_until = self._ticked = time.monotonic()
        self.stamps_missing = 0
        self._lags_s: list[float] = []
        self._loop = gevent.get_hub().loop
        self._timer = self._loop.timer(_TICK_S, _TICK_S, priority=_RUNS_FIRST)

    def __enter__(self) -> "LoopClock":
        self.watched_until = self._ticked = time.monotonic()
        self.wall_offset = time.time() - time.monotonic()
        self._timer.start(self._tick)
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.stop()

    def take_lags_s(self) -> list[float]:
        lags_s, self._lags_s = self._lags_s, []
        return lags_s

    def _tick(self) -> None:
        before, wall, now = time.monotonic(), time.time(), time.monotonic()
        # Follow steps of the wall clock, but not the jitter of reading it.
        if now - before < 2e-5 and abs(wall - before - self.wall_offset) > 3e-5:
            self.wall_offset = wall - before
        self._lags_s.append(now - self._ticked - _TICK_S)
        self._ticked = now
        # The tick runs before this turn's reads, and a callback after them.
        self._loop.run_callback(setattr, self, "watched_until", now)
