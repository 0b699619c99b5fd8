"""Reading most streams in bulk, once the core cannot afford a read for every token.

The kernel stamps a read with the time of its last packet. So a stream's first and last tokens are
timed exactly as long as each is read at once, and only ITL needs the tokens between.

Contract:

- Every token is read at once until the core runs short. From then on that holds for a random sample
  of streams, each with a `weight` that says how many it stands for.
- Any other stream is left unread after its first token, for at most 0.4 s at a time.
- Its ending is still read at once. If its length is known, it is watched for its last few tokens.
  If not, each arrival gets a glance at its size, and one that is unlike a token is read.
- A stream that falls silent is watched until its next token, so a long pause is timed.
- Where late reads would change the figures, they stop, and the stage stands or falls by its lag.

It knows nothing of HTTP or TLS, and needs Linux's timestamps.
"""

import heapq
import itertools
import random
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from loadtest.transport.sockets import Sockets, When
from servers.protocols.http import Response

# Streams sampled at a time. At 50 tokens/s they give 3,200 gaps a second: plenty for a p99.
SAMPLE = 64
# Beyond this share of a core, or of the time spent behind, tokens soon wait too long to be read.
_MOST_CPU_SHARE, _MOST_LATE_SHARE = 0.7, 0.2
_REVIEW_EVERY_S = 0.2
# Every token is read again at this share of the streams that were too many. The margin keeps a
# steady load from switching to and fro.
_AFFORDABLE_AGAIN = 0.7
# Any core can read every token of this many streams, so if it is busy, something else is the cause.
_FEW = 256
# Longer waits save little more. So many tokens fit any socket's buffer, and hold no server up.
_LONGEST_WAIT_S, _MOST_UNREAD_TOKENS = 0.4, 32
_FIRST_WAIT_S = 0.07  # until a stream's pace is known
# A stream of known length is next read after this share of its remaining time, as it may speed up,
# and is watched for its last few tokens.
_SHARE_OF_THE_REST, _LAST_TOKENS = 0.7, 4
_SLICE_S = 0.001  # of bulk reads, before first tokens and sends get their turn
# An arrival within these multiples of the usual size is taken for one token.
_SMALLEST_TOKEN, _LARGEST_TOKEN = 0.7, 1.3
# A last token may be followed by a finish reason and the usage, each of about its size.
_GLANCES_KEPT = 3
# A way of finding endings is given up when it misses this share of the last few dozen.
_MOST_MISSED_ENDINGS, _ENDINGS_REMEMBERED = 0.1, 32
# A server with Nagle's algorithm holds tokens back until the last were acknowledged, which a socket
# does late when it is unread. They then come several to a packet.
_MOST_CHUNKS_A_PACKET, _CHUNKS_TO_JUDGE_BY = 1.3, 500
_SHARE_COUNTED = 0.2  # of the streams, since asking the kernel for a count is a third of a read


class Source(Protocol):
    """A stream's connection."""

    descriptor: int

    def read(self) -> None:
        """Read what is waiting, as the reader of a socket that is watched."""

    def read_late(self, glances: Sequence[tuple[int, float]] = ()) -> int:
        """Read what has gathered, and return its size.

        Each of `glances` says that so many of its bytes had arrived by such a time.
        """

    def unread_bytes(self) -> int: ...

    def packets_received(self) -> int: ...


class BulkReads:
    """Decides which of a worker's streams are sampled, and reads the others in their turn."""

    def __init__(self, sockets: Sockets) -> None:
        self.sockets = sockets
        self._streams: set[Stream] = set()
        self._turns: list[tuple[float, int, Stream]] = []
        self._order = itertools.count()
        self._draw = random.Random(0).random
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget what an earlier stage showed."""
        self.weight = 1  # one stream in so many is sampled
        self._too_many: int | None = None
        self._reviewed_at, self._cpu_s, self._late_s = time.monotonic(), time.process_time(), 0.0
        self._chunks = self._packets = 0
        self._missed_by_length = self._missed_by_glance = 0.0
        self.changes_the_figures = False

    @property
    def lengths_hold(self) -> bool:
        """Whether answers of a fixed length really end when their count of chunks says."""
        return self._missed_by_length <= _MOST_MISSED_ENDINGS

    def admit(self, source: Source, response: Response) -> "Stream | None":
        """At a stream's first token. None if it is too short ever to be read in bulk."""
        if response.expected_chunks is not None and response.expected_chunks <= 2 * _LAST_TOKENS:
            return None
        stream = Stream(self, source, response, self._draw())
        self._streams.add(stream)
        stream.sample_one_in(self.weight)
        return stream

    def tick(self, now: float, late_s: float) -> None:
        """Called every few milliseconds. `late_s` is how long the loop has just been held up."""
        turns, slice_ends = self._turns, now + _SLICE_S
        while turns and turns[0][0] <= now and time.monotonic() < slice_ends:
            due, _, stream = heapq.heappop(turns)
            if stream.due == due:
                stream.take_turn()
        self._late_s += late_s
        if now - self._reviewed_at >= _REVIEW_EVERY_S:
            self._review(now)

    def schedule(self, stream: "Stream") -> None:
        heapq.heappush(self._turns, (stream.due, next(self._order), stream))

    def count_packets(self, chunks: int, packets: int) -> None:
        self._chunks += chunks
        self._packets += packets

    def dismiss(self, stream: "Stream", missed_in: When | None) -> None:
        """`missed_in` is how the stream was being followed, if its ending was found late."""
        self._streams.discard(stream)
        response = stream.response
        if not response.settled or response.fault:
            return
        if expected := response.expected_chunks:
            # An ending that came after its turn was due was missed by a busy loop, not by a wrong
            # length. Changing to glances then, which cost more, would put the loop further behind.
            early = missed_in is When.CLOSED and response.at < stream.due
            missed = early or len(response.times) < expected - _LAST_TOKENS / 2
            self._missed_by_length += (missed - self._missed_by_length) / _ENDINGS_REMEMBERED
        missed = missed_in is When.MORE_ARRIVES
        self._missed_by_glance += (missed - self._missed_by_glance) / _ENDINGS_REMEMBERED

    def _review(self, now: float) -> None:
        seconds, cpu_s, count = now - self._reviewed_at, time.process_time(), len(self._streams)
        busy = cpu_s - self._cpu_s > _MOST_CPU_SHARE * seconds
        if self._too_many is None and (busy or self._late_s > _MOST_LATE_SHARE * seconds):
            self._too_many = count
        self._reviewed_at, self._cpu_s, self._late_s = now, cpu_s, 0.0
        if self._too_many is not None and count < max(_AFFORDABLE_AGAIN * self._too_many, _FEW):
            self._too_many = None

        lumped = self._chunks > max(_MOST_CHUNKS_A_PACKET * self._packets, _CHUNKS_TO_JUDGE_BY)
        # It takes many misses to give up glances, since a busy loop alone causes none.
        self.changes_the_figures |= lumped or self._missed_by_glance > 3 * _MOST_MISSED_ENDINGS
        sampling = self._too_many is not None and not self.changes_the_figures
        before, self.weight = self.weight, round(count / SAMPLE) if sampling else 1
        if self.weight > before:
            for stream in self._streams:
                stream.sample_one_in(self.weight)


@dataclass(eq=False, slots=True)
class Stream:
    """One answer, from its first token to its end."""

    _bulk: BulkReads
    _source: Source
    response: Response
    _draw: float
    weight: int = 1  # its chance to stay in the sample is one in the largest weight of its life
    stall_s: float = 0.0  # the longest pause that was timed after it left the sample
    due: float = 0.0  # of its next turn; 0 while it is watched
    _when: When = When.READABLE
    _in_its_turn: bool = False
    _token_bytes: float = 0.0
    _silent_until: float = 0.0
    _unread: int = 0
    _packets: int = 0
    _glances: deque[tuple[int, float]] | None = None

    def sample_one_in(self, weight: int) -> None:
        if weight > self.weight and self.response.can_wait and not self.response.in_bulk:
            self.weight = weight
            if self._draw * weight >= 1:
                self.response.in_bulk = True
                self._plan()

    def end(self) -> None:
        """Hand the socket back to its connection."""
        self._bulk.dismiss(self, missed_in=self._when if self._in_its_turn else None)
        if self.response.in_bulk:
            self._follow(When.READABLE)

    def take_turn(self) -> None:
        times = self.response.times
        before, self._in_its_turn = len(times), True
        going_on = self._read()
        self._in_its_turn = False
        if self._when is When.NEXT_ARRIVES and len(times) > before:
            # Of several chunks only the last has its own time.
            arrived = times[-1] if len(times) == before + 1 else self._silent_until
            self.stall_s = max(self.stall_s, arrived - times[before - 1])
        if going_on:
            self._plan()
        elif self.response.can_wait:
            self._follow(When.NEXT_ARRIVES)

    def _read(self, glances: Sequence[tuple[int, float]] = ()) -> bool:
        """Whether tokens came, and more will."""
        response, source = self.response, self._source
        before = len(response.times)
        size, self._unread = source.read_late(glances), 0
        if self._glances:
            self._glances.clear()
        if not response.can_wait:
            if not response.settled:
                self._follow(When.READABLE)
            return False
        if chunks := len(response.times) - before:
            self._token_bytes = size / chunks
            if self._draw > 1 - _SHARE_COUNTED and self._when is not When.READABLE:
                counted, self._packets = self._packets, source.packets_received()
                self._bulk.count_packets(chunks, self._packets - counted)
        return bool(chunks)

    def _plan(self) -> None:
        """Choose when the stream is next read, and how its ending will be seen."""
        times, expected, bulk = self.response.times, self.response.expected_chunks, self._bulk
        gap_s = (times[-1] - times[0]) / max(len(times) - 1, 1)
        wait_s = min(_MOST_UNREAD_TOKENS * gap_s, _LONGEST_WAIT_S)
        if len(times) <= 2:
            wait_s = _FIRST_WAIT_S
        left = expected - len(times) if expected else None
        if bulk.changes_the_figures or (left is not None and 0 <= left <= _LAST_TOKENS):
            self._follow(When.READABLE)
        elif left is not None and left > 0 and bulk.lengths_hold:
            rest_s = _SHARE_OF_THE_REST * left * gap_s
            self._leave_until(times[-1] + min(wait_s, rest_s or wait_s), When.CLOSED)
        elif self._token_bytes:
            self._leave_until(times[-1] + wait_s, When.MORE_ARRIVES)
        else:
            self._follow(When.NEXT_ARRIVES)  # to learn its size

    def _leave_until(self, due: float, when: When) -> None:
        self._follow(when)
        self.due = due
        self._bulk.schedule(self)

    def _follow(self, when: When) -> None:
        self.due = 0
        if when is self._when and when in (When.CLOSED, When.MORE_ARRIVES):
            return
        if self._when is When.READABLE is not when and self._draw > 1 - _SHARE_COUNTED:
            self._packets = self._source.packets_received()
        readers = {When.MORE_ARRIVES: self._glance, When.NEXT_ARRIVES: self._note_the_pause}
        self._bulk.sockets.change(
            self._source.descriptor, when, readers.get(when, self._source.read)
        )
        self._when = when

    def _note_the_pause(self) -> None:
        """The read waits for its turn. After a server's stall, every stream wakes at once, and to
        read them all first would hold up first tokens."""
        self._silent_until = self.due = self._bulk.sockets.watched_until
        self._bulk.schedule(self)

    def _glance(self) -> None:
        """Runs once a token, at a third of a read's cost."""
        unread = self._source.unread_bytes()
        if _SMALLEST_TOKEN <= (unread - self._unread) / self._token_bytes <= _LARGEST_TOKEN:
            self._unread = unread
            if self._glances is None:
                self._glances = deque(maxlen=_GLANCES_KEPT)
            self._glances.append((unread, time.monotonic()))
        elif self._read(self._glances or ()) and self._bulk.changes_the_figures:
            self._follow(When.READABLE)
