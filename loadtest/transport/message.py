"""An HTTP request as bytes. A large body is never copied whole, which would stall every stream."""

from collections.abc import Iterator, Sequence

from loadtest.tasks.task import Body

Message = Sequence[bytes | str]
"""The request line and headers come first, with the whole body if that is small."""

# Copying and writing this much takes about a quarter of a millisecond.
SLICE_BYTES = 1 << 18


def http_message(method: str, target: str, headers: dict[str, str], body: Body) -> Message:
    pieces = [body] if isinstance(body, bytes) else body
    size = sum(map(len, pieces))
    if size or method not in ("GET", "HEAD"):
        headers["content-length"] = str(size)
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    head = f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode()
    if size > SLICE_BYTES:
        return [head, *pieces]
    return [b"".join([head, *map(_as_bytes, pieces)])]


def slices(message: Message, most: int) -> Iterator[bytes]:
    for piece in message:
        for start in range(0, len(piece), most):
            yield _as_bytes(piece[start : start + most])


def _as_bytes(piece: bytes | str) -> bytes:
    return piece.encode("ascii") if isinstance(piece, str) else piece
