"""One socket to the server, read by an event-loop callback with no greenlet switch a token.

Contract: it hands its bytes to one reply at a time, each read with the time at which the kernel
received it, and says in `Timing` how far a late read can have bent those times. It knows no
deadline, and nothing of what a reply means.
"""

import _socket
import errno
import fcntl
import math
import os
import socket
import ssl
import struct
import sys
import termios
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import gevent
from gevent.socket import wait_read, wait_write

from loadtest.transport.bulk import Stream
from loadtest.transport.clock import LATE_S, LoopClock
from servers.protocols.http import Response

_SO_TIMESTAMPNS = 35  # Linux only, and not named in the socket module
_unpack_stamp = struct.Struct("ll").unpack
_STAMP_SPACE = socket.CMSG_SPACE(struct.calcsize("ll"))
_READ_BYTES = 65536
# Python allocates up to this much cheaply, and a token fits.
_TOKEN_BYTES = 470
# Some servers say [DONE] and leave the body open, with usage to follow or with nothing.
_TRAILER_WAIT_S = 0.5
# What comes this soon after a read may have been let go by it: a round trip within a region.
_ACK_TRIP_S = 0.003
_PACKETS_IN_TCP_INFO = slice(152, 156)  # Linux's tcpi_data_segs_in
_unread = array("i", [0])


@dataclass(slots=True)
class Timing:
    """What the client saw of one exchange, filled in as it goes."""

    sent_at: float | None = None
    read_lag_s: float = 0  # the most that a late read can have added to the first token's time
    blurred_gaps: int = 0  # that a late read merged
    gaps_weight: int = 1  # how many streams it stands for in the sample
    stall_s: float = 0  # the longest pause that was timed while it was read in bulk


class Connection:
    """Carries one reply at a time. `on_settled` and `on_free` are called from the event loop."""

    # Slots keep what the hot path touches in one place in memory.
    __slots__ = ("__dict__", "__weakref__", "_clock", "_response", "_socket", "_stream", "_tls",
                 "descriptor")  # fmt: skip

    def __init__(self, family: int, clock: LoopClock, on_free: Callable[["Connection"], None]):
        self._socket = _socket.socket(family, socket.SOCK_STREAM)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sys.platform == "linux":
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self.descriptor = self._socket.fileno()
        self._clock, self._on_free = clock, on_free
        self._tls: ssl.SSLObject | None = None
        self._incoming: ssl.MemoryBIO | None = None
        self._outgoing: ssl.MemoryBIO | None = None
        self._response: Response | None = None
        self._stream: Stream | None = None
        self._timing = Timing()
        self._prelude_read_at = self._prelude_lag_s = 0.0
        self._on_settled: Callable[[], None] | None = None
        self.open = True
        self.idle_since = 0.0

    def connect(self, address: Any, tls: ssl.SSLContext | None, host: str) -> None:
        if (code := self._socket.connect_ex(address)) == errno.EINPROGRESS:
            wait_write(self.descriptor)
            code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
        if tls:
            self._shake_hands(tls, host)
        self._clock.sockets.add(self.descriptor, self.read)

    def expect(self, response: Response, timing: Timing, on_settled: Callable[[], None]) -> None:
        self._response, self._timing, self._on_settled = response, timing, on_settled
        self._prelude_read_at = self._prelude_lag_s = 0.0

    def seal(self, data: bytes) -> bytes:
        """The bytes to put on the wire."""
        if self._tls and self._outgoing:
            self._tls.write(data)
            return self._outgoing.read()
        return data

    def send(self, data: bytes | memoryview, stalled_s: float = math.inf) -> bool:
        """False if the server took nothing for `stalled_s`."""
        give_up = time.monotonic() + stalled_s
        while self.open:
            try:
                sent = self._socket.send(data)
            except BlockingIOError:
                if time.monotonic() > give_up:
                    return False
            else:
                if sent == len(data):
                    break
                data, give_up = memoryview(data)[sent:], time.monotonic() + stalled_s
            self.wait_for_room()
        return True

    def wait_for_room(self) -> None:
        """For a second at most, so that the caller can look at its deadlines."""
        with suppress(TimeoutError):
            wait_write(self.descriptor, timeout=1)

    def close(self) -> None:
        if self.open:
            self._end_stream()
            self.open = False
            self._clock.sockets.remove(self.descriptor)
            # The loop must forget the descriptor before its number can be used again.
            gevent.get_hub().loop.closing_fd(self.descriptor)
            gevent.get_hub().loop.run_callback(self._socket.close)
        if self._response:
            self._response.release()
        self._response = self._on_settled = None

    def _shake_hands(self, context: ssl.SSLContext, host: str) -> None:
        # TLS runs over memory, so that the socket is still read with its timestamps.
        incoming, outgoing = self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(incoming, outgoing, server_hostname=host)
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                self.send(outgoing.read())
                wait_read(self.descriptor)
                if not (data := self._socket.recv(_READ_BYTES)):
                    raise ssl.SSLError("the server closed the connection") from None
                incoming.write(data)
            else:
                self.send(outgoing.read())
                return

    def _decrypt(self, data: bytes) -> tuple[bytes, bool]:
        """The plain text, and whether the server has said goodbye."""
        assert self._tls and self._incoming
        self._incoming.write(data)
        plain = b""
        try:
            while piece := self._tls.read(16384):
                plain += piece
                if not self._incoming.pending:
                    return plain, False
        except ssl.SSLWantReadError:
            return plain, False
        except ssl.SSLZeroReturnError:
            pass
        return plain, True

    def read(self) -> None:
        """The hot path: it runs once a token."""
        try:
            data, stamps, _, _ = self._socket.recvmsg(_TOKEN_BYTES, _STAMP_SPACE)
            if len(data) == _TOKEN_BYTES:
                with suppress(OSError):  # met again at the next read, as the end of the stream
                    more, later, _, _ = self._socket.recvmsg(_READ_BYTES, _STAMP_SPACE)
                    data, stamps = data + more, later or stamps
        except BlockingIOError:
            return
        except OSError as error:
            self._lost(error)
            return
        self._take(data, self._arrival(stamps), exact=bool(stamps))

    def read_late(self, glances: Sequence[tuple[int, float]] = ()) -> int:
        try:
            data, stamps, _, _ = self._socket.recvmsg(_READ_BYTES, _STAMP_SPACE)
        except BlockingIOError:
            return 0
        except OSError as error:
            self._lost(error)
            return 0
        at, start = self._arrival(stamps), 0
        for end, seen_at in glances:
            if start < end < len(data):
                self._take(data[start:end], min(at, seen_at), exact=True)
                start = end
        if self.open:
            self._take(data[start:], at, exact=bool(stamps))
        return len(data)

    def unread_bytes(self) -> int:
        fcntl.ioctl(self.descriptor, termios.FIONREAD, _unread)
        return _unread[0]

    def packets_received(self) -> int:
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160)
        return int.from_bytes(info[_PACKETS_IN_TCP_INFO], sys.byteorder)

    def _arrival(self, stamps: list[tuple[int, int, bytes]]) -> float:
        if not stamps:
            return time.monotonic()
        seconds, nanoseconds = _unpack_stamp(stamps[0][2])
        return seconds - self._clock.wall_offset + nanoseconds * 1e-9  # type: ignore[no-any-return]

    def _take(self, data: bytes, at: float, exact: bool) -> None:
        ended = not data
        if self._tls and data:
            try:
                data, ended = self._decrypt(data)
            except OSError as error:
                self._lost(error)
                return
        if (response := self._response) is None:
            if data or ended:  # an idle connection that the server closed, or wrote to unasked
                self.close()
            return
        before = len(response.times)
        response.feed(data, at)
        if response.can_wait and before and exact and not ended:
            if len(response.times) > before + 1 and not response.in_bulk:
                self._note_lag(response, before, exact)
            return
        if ended:
            response.closed(at)
        self._clock.stamps_missing += bool(data) and not exact
        if not response.in_bulk:
            self._note_lag(response, before, exact)
        if response.can_wait and not before and exact:
            self._stream = self._clock.bulk.admit(self, response)
        self._note_end(response)

    def _note_lag(self, response: Response, before: int, exact: bool) -> None:
        """A stamp is the last packet's, so it is late for any chunk that waited to be read.

        And a server with Nagle's algorithm holds its first token until the prelude to it (headers,
        or a role) has been read, so lateness in reading that is passed on.
        """
        added = len(response.times) - before
        unwatched_s = max(response.at - self._clock.sockets.watched_until, 0)
        # A lone token in a reply that goes on was the last packet; so was a whole reply's end.
        doubtful = added > 1 or (added and response.settled) or not exact
        if not before and (added or response.settled):
            held_s = self._prelude_lag_s if response.at < self._prelude_read_at + _ACK_TRIP_S else 0
            self._timing.read_lag_s = unwatched_s * bool(doubtful) + held_s
        elif not before:
            self._prelude_read_at = time.monotonic()
            self._prelude_lag_s = self._prelude_read_at - response.at
        if unwatched_s > LATE_S and added:
            self._timing.blurred_gaps += added - exact

    def _note_end(self, response: Response) -> None:
        if response.settled:
            self._wake()
            # After a 500, uvicorn closes the connection without saying that it will.
            if response.complete and response.keep_alive and response.status != 500:
                response.release()
                self._response = None
                self._on_free(self)
            elif response.fault or response.status > 299 or not response.keep_alive:
                self.close()
        if response.ended_at is not None and self._response is response:
            gevent.spawn_later(_TRAILER_WAIT_S, self._end_unended, response)

    def _end_unended(self, response: Response) -> None:
        """The stream said [DONE], and the server has left its body open."""
        if self._response is response:
            response.closed(response.at)
            self._wake()
            self.close()

    def _lost(self, error: OSError) -> None:
        if response := self._response:
            response.at = time.monotonic()
            if response.status > 299 or response.ended_at is not None:
                response.closed(response.at)
            response.fail("connection_lost", f"The connection broke: {error.strerror or error}.")
            self._wake()
        self.close()

    def _end_stream(self) -> None:
        if stream := self._stream:
            self._stream = None
            self._timing.gaps_weight, self._timing.stall_s = stream.weight, stream.stall_s
            stream.end()

    def _wake(self) -> None:
        self._end_stream()
        if self._on_settled:
            self._on_settled()
            self._on_settled = None
