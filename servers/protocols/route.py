"""The reply of any HTTP route: kept whole, and timed event by event if it is a stream."""

import re

from servers.protocols import sse
from servers.protocols.http import Response
from servers.protocols.openai_errors import error_message

_JSON_LINES = re.compile(r"nd-?json|jsonl|json-?lines|json-seq|stream\+json")


class RouteReply(Response):
    """`times` has the arrival of each server-sent event or line of NDJSON, and is else empty.

    The body belongs to the user's service, so nothing in it is read as an error, but for an event
    that is named `error`.
    """

    def __init__(self, method: str = "GET") -> None:
        super().__init__()
        self._has_body = method.upper() != "HEAD"
        self._lines: sse.Lines | None = None
        self._is_sse = False
        self._event = b""
        self._in_event = False

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        kind = self.headers.get("content-type", "").lower()
        self._is_sse = "event-stream" in kind
        if 200 <= self.status <= 299 and (self._is_sse or _JSON_LINES.search(kind)):
            self._lines = sse.Lines()
        if self.status and not self._has_body:
            # The parser would wait for the body that the headers describe.
            self.keep_alive, self.complete = False, True

    def read(self, pieces: list[bytes]) -> None:
        super().read(pieces)
        self._time_events(b"".join(pieces))

    def finish(self) -> None:
        if self.status > 299:
            self.fail(f"http_{self.status}", error_message(self.body))
        else:
            self._time_events(b"\n\n")

    def _time_events(self, data: bytes) -> None:
        if self._lines is None or self.settled:
            return
        for name, value in self._lines.feed(data):
            if not self._is_sse:
                if value.strip():
                    self.times.append(self.at)
            elif name == b"event":
                self._event = value.lower()
            elif name == b"data" and self._event == b"error":
                self.fail("stream_error", error_message(value))
            elif name == b"data" and not self._in_event:
                self._in_event = True
                if value not in (b"", b"[DONE]") and self._event not in sse.KEEP_ALIVE_EVENTS:
                    self.times.append(self.at)
            elif not name:
                self._event, self._in_event = b"", False
