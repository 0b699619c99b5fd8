"""JSON in a cell, and as a stream of records with their line numbers: lines, or a long array."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from loadtest.files.problems import (
    MAX_NESTING,
    MAX_RECORD_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    at_line,
    too_deep,
)
from loadtest.files.text import TextFile

# White space, comments and Markdown fences carry no data, so they may stand between records.
FILLER = re.compile(r"(?:[\s\ufeff]++|(?://|#|```)[^\n]*+)*+")
# Python and pandas write NaN for a missing value.
DECODER = json.JSONDecoder(parse_constant=lambda _: None, strict=False)
_SHORTEST_DEEP = 2 * MAX_NESTING


def json_lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    decode = msgspec.json.Decoder().decode
    for line, text in enumerate(file.lines(), 1):
        try:
            value = decode(text)
        except (ValueError, RecursionError):
            # The slower reader allows more, and says better what is wrong.
            yield from _values(file.path, iter([text]), line)
            continue
        if len(text) > _SHORTEST_DEEP and _may_be_deep(text) and too_deep(value):
            raise at_line(file.path, line, TOO_DEEP)
        yield line, value


def json_document(file: TextFile) -> Iterator[tuple[int, Any]]:
    return _values(file.path, file.chunks(), 1)


def from_json(value: object) -> Any:
    """Text that holds JSON, as a table's cell must, gives its value; anything else stays."""
    if not isinstance(value, str):
        return value
    try:
        return msgspec.json.decode(value)
    except (ValueError, RecursionError):
        return value


def _may_be_deep(text: str) -> bool:
    return text.count("[") + text.count("{") > MAX_NESTING


def _values(path: str, chunks: Iterator[str], line: int) -> Iterator[tuple[int, Any]]:
    """Values that follow one another; the items of an outermost array count as such values."""
    text, position, array_line, ended = "", 0, 0, False
    while True:
        filler = FILLER.match(text, position)
        start = filler.end() if filler else position
        here = line + text.count("\n", position, start)
        mark = text[start : start + 1]
        if mark == "," or mark == ("]" if array_line else "["):
            array_line = {"[": here, "]": 0}.get(mark, array_line)
            position, line = start + 1, here
            continue
        if not mark and ended:
            if array_line:
                raise at_line(path, array_line, "this array is never closed; is the file cut off?")
            return
        try:
            value, end = DECODER.raw_decode(text, start)
        except RecursionError:
            raise at_line(path, here, TOO_DEEP) from None
        except json.JSONDecodeError as error:
            # An error well before the end of the text in hand will not go away with more text.
            certain = error.pos < len(text) - 16 and not error.msg.startswith("Unterminated")
            if certain or (ended and len(text) - start <= MAX_RECORD_CHARACTERS):
                here += text.count("\n", start, error.pos)
                cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
                if cause.startswith("expecting property name"):
                    cause = "a comma too many, or a key without double quotes"
                raise at_line(path, here, f"not valid JSON ({cause}); mend or remove it") from None
        except ValueError:
            raise at_line(path, here, "a number has too many digits") from None
        else:
            if end - start > MAX_RECORD_CHARACTERS:
                raise at_line(path, here, f"the record is {TOO_LONG}")
            if end < len(text) or ended:
                if _may_be_deep(text[start:end]) and too_deep(value):
                    raise at_line(path, here, TOO_DEEP)
                yield here, value
                position, line = end, here + text.count("\n", start, end)
                continue
        text, position = text[position:], 0
        if len(text) > MAX_RECORD_CHARACTERS:
            raise at_line(path, here, f"the record is {TOO_LONG}")
        # Doubling keeps the time spent on a long record linear.
        wanted = 2 * len(text)
        while not ended and len(text) <= wanted:
            chunk = next(chunks, "")
            text, ended = text + chunk, not chunk
