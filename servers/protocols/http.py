"""One HTTP/1.1 reply, read as its bytes arrive. The caller says when each piece arrived."""

from array import array

import httptools

MOST_HEADER_BYTES = 1 << 20
MOST_BODY_BYTES = 256 << 20
MOST_ERROR_BYTES = 1 << 16


class Response:
    """Keeps the body whole. Subclasses read it as it comes, by replacing `on_body` and `finish`.

    The methods named `on_…` are httptools' callbacks.
    """

    def __init__(self) -> None:
        self.at = 0.0  # when the bytes now being read arrived
        self.times = array("d")  # when each chunk of a streamed answer arrived
        self.status = 0
        self.headers: dict[str, str] = {}
        self.body = bytearray()
        self.settled = False  # the outcome is known, though the HTTP message may go on
        self.complete = False
        self.keep_alive = False
        self.ended_at: float | None = None
        self.fault: tuple[str, str] | None = None  # its kind, and a message
        self._header_bytes = 0
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def feed(self, data: bytes, at: float) -> bool:
        """True promises that `data` was one more token after the first, and nothing else."""
        self.at = at
        if self._parser is None:
            return False
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.keep_alive = False
            self.fail("protocol", "The reply is not HTTP/1.1. Check the port, and http or https.")
        if not self.status:
            self._header_bytes += len(data)
            if self._header_bytes > MOST_HEADER_BYTES:
                self.fail("oversized", "The reply's headers do not end.")
        return False

    def closed(self, at: float) -> None:
        """The server closed the connection, which is the end only of a body with no framing."""
        self.at, self.keep_alive = at, False
        framed = self.headers.keys() & {"content-length", "transfer-encoding"}
        if self.status and not framed:
            self._end()
        elif self.status > 299 or self.ended_at is not None:
            self._end()  # the status, or the stream's own end mark, has said all there is
        else:
            self.fail("connection_lost", "The server closed the connection before the reply ended.")

    def fail(self, kind: str, message: str) -> None:
        """The first fault is the one that counts."""
        if not self.settled:
            self.fault, self.ended_at, self.settled = (kind, message), self.at, True

    def release(self) -> None:
        """Break the cycle with the parser, so that no garbage collection has to pause for it."""
        self._parser = None

    def finish(self) -> None:
        """The body has ended, and the outcome is not yet known."""

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        assert self._parser
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self.keep_alive = status, self._parser.should_keep_alive()

    def on_body(self, data: bytes) -> None:
        if self.settled:
            return
        self.body += data
        if self.status > 299 and len(self.body) > MOST_ERROR_BYTES:
            self._settle()
        elif len(self.body) > MOST_BODY_BYTES:
            self.fail("oversized", f"The reply is larger than {MOST_BODY_BYTES >> 20} MiB.")

    def on_message_complete(self) -> None:
        if self.status:
            self._end()

    def _end(self) -> None:
        self.complete = True
        self._settle()

    def _settle(self) -> None:
        if not self.settled:
            self.finish()
            self.settled = True
            if self.ended_at is None:
                self.ended_at = self.at
