"""A dataset's rows, packed so that millions of them are cheap to hold and to send to a worker.

As Python objects, four million short prompts take 2 GB. Here they lie in small blocks, in file
order, and a row becomes an object only when it is asked for. This module knows nothing of files or
of layouts.
"""

import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import msgspec

Message = dict[str, Any]
INSTRUCTING_ROLES = ("system", "developer")

# One block is unpacked for each request. This size takes some 30 µs, and still packs text by half.
_BLOCK_BYTES = 8_192
# A longer block holds one long row, often an image. Unpacking it would hold up other requests.
_MOST_COMPRESSED_BYTES = 65_536
# Compressing is a third of the time that reading takes, so it starts only beyond this size.
_UNCOMPRESSED_BYTES = 200 << 20


class Row(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One request as the user's file has it."""

    messages: list[Message]
    label: str | None = None
    expected: str | None = None
    output_tokens: int | None = None
    model: str | None = None
    body: dict[str, Any] = {}  # tools, a schema, sampling fields: sent as written
    later_turns: list["Row"] = []  # what the user says next, for a scenario that keeps a history
    documents: list[str] = []  # to rank against its query
    answer_bytes: int | None = None  # the size of the answer that it records


class Question(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A row that is one text from the user, as most are. This form is far quicker to pack."""

    text: str
    label: str | None = None


encode_row = msgspec.json.Encoder().encode
"""A row or a question as one line of JSON."""
_decode_full, _decode_question = (msgspec.json.Decoder(kind).decode for kind in (Row, Question))


def user_says(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


def image_urls(messages: Iterable[Message]) -> Iterator[str]:
    for parts in (m["content"] for m in messages if isinstance(m.get("content"), list)):
        for image in (part.get("image_url") for part in parts if isinstance(part, dict)):
            if isinstance(image, dict):
                yield str(image.get("url"))


def shortest_form(row: Row) -> Row | Question:
    text = row.messages[0].get("content")
    plain = isinstance(text, str) and row == Row(user_says(text), row.label)
    return Question(row.messages[0]["content"], row.label) if plain else row


def _decode_row(line: bytes) -> Row:
    found: Any = (_decode_question if line.startswith(b"[") else _decode_full)(line)
    return found if isinstance(found, Row) else Row(user_says(found.text), found.label)


class PackedRows(msgspec.Struct, frozen=True):
    """A sequence of rows. Block i ends before row `ends[i]`."""

    blocks: list[bytes] = []
    ends: list[int] = []
    # An int32 for each row, equal for those that ask the same. Empty if none do.
    alike: bytes = b""

    def __len__(self) -> int:
        return self.ends[-1] if self.ends else 0

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        block = bisect_right(self.ends, index)
        lines = zlib.decompress(self.blocks[block]).split(b"\n")
        return _decode_row(lines[index - self.ends[block]])

    def __iter__(self) -> Iterator[Row]:
        for block in self.blocks:
            yield from map(_decode_row, zlib.decompress(block).split(b"\n"))


def pack_rows(batches: Iterable[list[bytes]]) -> PackedRows:
    """From lists of the lines that `encode_row` gives."""
    packed, size = PackedRows(), 0
    for lines in batches:
        start, offsets = 0, [0, *accumulate(map(len, lines))]
        while start < len(lines):
            end = min(bisect_left(offsets, offsets[start] + _BLOCK_BYTES), len(lines))
            block = b"\n".join(lines[start:end])
            size += len(block)
            squeeze = size > _UNCOMPRESSED_BYTES and len(block) <= _MOST_COMPRESSED_BYTES
            packed.blocks.append(zlib.compress(block, level=int(squeeze)))
            packed.ends.append(len(packed) + end - start)
            start = end
    return packed
