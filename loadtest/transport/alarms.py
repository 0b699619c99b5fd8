"""Waking a greenlet at an exact moment, which the event loop's own timers miss by a millisecond."""

import heapq
import itertools
import time

import gevent
from gevent.hub import Waiter
from gevent.monkey import get_original

from loadtest.transport.sockets import RUNS_LAST

_TIMER_SLACK_S = 0.0013  # the loop rounds a timer up to a millisecond, and then has to wake
_RUNS_FIRST = 2
_block = get_original("time", "sleep")


class Alarms:
    """A timer brings the loop near the next alarm, and from there each turn looks at the time.

    Only a turn with nothing else to do sleeps out the rest. To sleep it out at once would put off
    all other work when alarms are dense, and that work would then make the next ones late.
    """

    def __init__(self) -> None:
        self._loop = gevent.get_hub().loop
        self._alarms: list[tuple[float, int, Waiter[None]]] = []
        self._order = itertools.count()
        self._timer = self._loop.timer(0)
        self._each_turn = self._loop.check(priority=_RUNS_FIRST)
        self._idle_turn = self._loop.idle(priority=RUNS_LAST)

    def sleep_until(self, moment: float) -> None:
        if moment > time.monotonic():
            waiter: Waiter[None] = Waiter()
            heapq.heappush(self._alarms, (moment, next(self._order), waiter))
            if self._alarms[0][2] is waiter:
                self._watch_for_the_next()
            waiter.get()

    def _ring(self) -> None:
        alarms = self._alarms
        while alarms and alarms[0][0] <= time.monotonic():
            heapq.heappop(alarms)[2].switch(None)  # does nothing if its greenlet was killed
        self._watch_for_the_next()

    def _sleep_out_the_rest(self) -> None:
        _block(max(self._alarms[0][0] - time.monotonic(), 0))
        self._ring()

    def _watch_for_the_next(self) -> None:
        ahead_s = self._alarms[0][0] - time.monotonic() - _TIMER_SLACK_S if self._alarms else None
        if ahead_s is not None and ahead_s <= 0:
            if not self._each_turn.active:  # type: ignore[attr-defined]
                self._each_turn.start(self._ring)
                self._idle_turn.start(self._sleep_out_the_rest)
            return
        self._each_turn.stop()
        self._idle_turn.stop()
        self._timer.close()
        if ahead_s is not None:
            self._timer = self._loop.timer(ahead_s, priority=_RUNS_FIRST)
            self._timer.start(self._ring, update=True)
