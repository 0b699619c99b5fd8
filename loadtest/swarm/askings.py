"""What a request took when it was first asked, to show a cache that no renewal gets past.

Prompts and pictures are made new. But a cache may match by meaning, and a scenario's own bodies
cannot be changed. So each repeat's record carries the quickest first asking on its route, and the
analysis sees whether repeats were far quicker than that.
"""

import re

from loadtest.runs.records import Request
from loadtest.tasks.task import Call

_MOST_KEPT = 500_000
TELLING_BYTES = 1 << 16  # of a body, to know it again by. Hashing megabytes would delay streams.
_PARTICULARS = re.compile(r"\?.*|/[^/]*\d{2}[^/]*|/\d(?=/|$)")  # a query, or an id in the path


def fingerprint(call: Call, host: str | None) -> int:
    """The same for two calls that ask the same. A form's boundary is drawn anew for each."""
    body = call.body[:TELLING_BYTES] if isinstance(call.body, bytes) else b""
    boundary = call.headers.get("Content-Type", "").partition("boundary=")[2].encode()
    return hash((host, call.method, call.path, body.replace(boundary, b"") if boundary else body))


def route_of(call: Call) -> str:
    return f"{call.method} {_PARTICULARS.sub('', call.path)} {call.model}"


class Askings:
    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._quickest_ms: dict[str, float] = {}

    def was_asked(self, asking: int) -> bool:
        if len(self._seen) + len(self._quickest_ms) > _MOST_KEPT:
            self._seen.clear()
            self._quickest_ms.clear()
        before = asking in self._seen
        self._seen.add(asking)
        return before

    def note(self, route: str, record: Request, again: bool) -> None:
        """`record` is of a success."""
        quickest_ms = self._quickest_ms.get(route)
        if again:
            record.first_asking_ms = quickest_ms
        elif quickest_ms is None or record.e2e_ms < quickest_ms:
            self._quickest_ms[route] = record.e2e_ms
