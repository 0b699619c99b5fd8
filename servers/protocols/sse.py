"""Cutting a stream of server-sent events into fields, whatever its line ends."""

from collections.abc import Iterator

MOST_EVENT_BYTES = 32 << 20
KEEP_ALIVE_EVENTS = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")


class Lines:
    """`pending` is false when the last piece ended exactly at a line feed."""

    def __init__(self) -> None:
        self.pending = False
        self._partial = bytearray()
        self._after_cr = False

    def __len__(self) -> int:
        return len(self._partial)

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Each whole line as (field, value). The blank line that ends an event has neither."""
        if not data:
            return
        if self._after_cr and data.startswith(b"\n"):
            data = data[1:]
        self._after_cr = data.endswith(b"\r")
        lines = data.splitlines()
        rest = b"" if data.endswith((b"\n", b"\r")) or not lines else lines.pop()
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        self.pending = self._after_cr or bool(self._partial)
        for line in lines:
            line = line.removeprefix(b"\xef\xbb\xbf")
            name, colon, value = line.partition(b":")
            if name in (b"data", b"event", b"error"):
                yield name, value.strip()
            elif not line:
                yield b"", b""
            elif name not in (b"", b"id", b"retry") or not colon:
                yield b"other", line
