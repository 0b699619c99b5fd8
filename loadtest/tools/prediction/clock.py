"""Virtual time: a list of things to do, and a hand that leaps from one to the next."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()  # things due together happen in the order they were asked

    def at(self, moment_s: float, action: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._events, (moment_s, next(self._order), action, arguments))

    def run_until(self, moment_s: float) -> None:
        events = self._events
        while events and events[0][0] <= moment_s:
            due_s, _, action, arguments = heapq.heappop(events)
            if due_s > self.now:
                self.now = due_s
            action(*arguments)
        self.now = moment_s
