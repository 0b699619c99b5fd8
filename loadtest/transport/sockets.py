"""Calling each open socket's reader when it has bytes, the longest-waiting first."""

import sys
import time
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import gevent
from gevent.monkey import get_original

RUNS_LAST = -2  # the lowest priority of a watcher: sends that are due go ahead of reads
# With this many sockets, a wake-up for every few tokens is a tenth of the work. The kernel stamps
# what arrives, so nothing is lost by leaving them to the clock's next tick.
_CROWD = 200


class When(IntEnum):
    """When a socket's reader is called, as epoll's flags."""

    READABLE = 0x1  # for as long as it has bytes
    MORE_ARRIVES = 0x1 | 1 << 31  # once for each arrival, though the bytes stay unread
    NEXT_ARRIVES = 0x1 | 1 << 30  # once, and then never
    CLOSED = 0x2000  # only when the server closes it


class Sockets:
    """On Linux they share an epoll of their own, which the event loop watches as one.

    The loop would call them newest first, which doubles the longest wait, and at more cost each.

    `watched_until` is a moment by which every byte that had arrived has since been read, but for
    streams that are read in bulk. Bytes read now came after it, which bounds the error of a
    timestamp that covers several packets.
    """

    def __init__(self) -> None:
        self.watched_until = time.monotonic()
        self._loop = gevent.get_hub().loop
        self._epoll = get_original("select", "epoll")() if sys.platform == "linux" else None
        self._readers: dict[int, Callable[[], None]] = {}
        self._watchers: dict[int, Any] = {}

    def add(self, descriptor: int, reader: Callable[[], None]) -> None:
        if not self._epoll:
            self._watch(descriptor, reader)
            return
        if not self._readers:
            self._watch(self._epoll.fileno(), self.read)
        self._epoll.register(descriptor, When.READABLE)
        self._readers[descriptor] = reader

    def change(self, descriptor: int, when: When, reader: Callable[[], None]) -> None:
        """Linux only."""
        assert self._epoll
        self._epoll.modify(descriptor, when)
        self._readers[descriptor] = reader

    def remove(self, descriptor: int) -> None:
        if self._epoll and self._readers.pop(descriptor, None):
            self._epoll.unregister(descriptor)
            if self._readers:
                return
            descriptor = self._epoll.fileno()
        if watcher := self._watchers.pop(descriptor, None):
            watcher.stop()
            watcher.close()

    def read(self) -> None:
        """Read whatever is waiting."""
        # Taken before the poll, so that a pause of the whole process can only widen the bound.
        polled, readers = time.monotonic(), self._readers
        if readers and self._epoll:
            for descriptor, _ in self._epoll.poll(0, len(readers)):
                readers[descriptor]()
        self.watched_until = polled

    def wake_the_loop(self, unless_crowded: bool) -> None:
        """Whether bytes that arrive are read at once, or only when `read` is next called."""
        if self._epoll and (watcher := self._watchers.get(self._epoll.fileno())):
            if unless_crowded and len(self._readers) >= _CROWD:
                watcher.stop()
            elif not watcher.active:
                watcher.start(self.read)

    def _watch(self, descriptor: int, callback: Callable[[], None]) -> None:
        watcher = self._loop.io(descriptor, When.READABLE, priority=RUNS_LAST + (not self._epoll))
        watcher.start(callback)
        self._watchers[descriptor] = watcher
