"""What a reply of the user's own route says, whatever its format: an error, content, or neither.

No format is known here, only the words that services use. `self.request(any_body=True)` turns this
reading off, and `reply.fail()` adds to it.
"""

import re
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from servers.protocols.openai_errors import describe, error_message

_LONGEST_ERROR_BYTES = 1 << 20  # a longer reply is work that was done, and is not decoded
_DEEPEST = 8
_ERROR_TEXT = re.compile(rb"\s*((error|exception) ?[:!]|traceback \(|internal server error)", re.I)
_LABELS = ("type", "event", "object", "status", "state")
_CODES = ("code", "status", "status_code", "statusCode")
_FAILED = re.compile(r"(error|fail(ed|ure)?|abort(ed)?)$", re.I)
_ANSWERS = r"text|content|answer|response|output|completion|generated_text|transcript(ion)?"
_WORDS = re.compile(rf"{_ANSWERS}|delta|token|chunk|audio|partial_json|arguments")
_REASONING = re.compile(r"reasoning(_content|_text)?|thinking")
_BOOKKEEPING = re.compile(
    r"(\w*_)?(id|type|role|model|object|event|status|state|stage|reason|index|at|time|timestamp|"
    r"created|fingerprint|usage|timings|tier|progress|sources|citations|meta(data)?|signature)"
)
# An event so named tells of the answer, and is no part of it.
_ANNOUNCES = re.compile(
    r"start|begin|open|init|connect|creat|queue|ping|keep|heartbeat|progress|status|meta|source|"
    r"citation|usage|info|log"
)
# One so named may repeat the whole answer, or be the only one that has it.
_CLOSES = re.compile(r"done|end$|stop|complete|final|finish")


class Weight(IntEnum):
    """How surely a value is the answer. Of a stream's events, the surest kind is taken for it."""

    REASONING = 0  # it is timed with the answer, but is none by itself
    IN_A_CLOSING_EVENT = 1
    ANY_VALUE = 2
    WORDS = 3


class Content(NamedTuple):
    weight: Weight
    kind: str  # the event's name and the value's place, which all of one answer's events share
    text: str


def decoded(data: bytes | bytearray) -> Any:
    """Its JSON, or else its text."""
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        return data.decode(errors="replace")


def fault_of_whole(status: int, body: bytes | bytearray) -> tuple[str, str] | None:
    """Of a reply that is no stream."""
    if status > 299:
        return f"http_{status}", error_message(body)
    if len(body) > _LONGEST_ERROR_BYTES:
        return None
    if message := error_in(document := decoded(body)) or (_ERROR_TEXT.match(body) and document):
        return "stream_error", describe(message)
    # Any other status, such as 202 or 204, says that no content is due.
    if status == 200 and (not body.strip() or _has_a_blank_answer(document)):
        return "empty", "The reply has no content."
    return None


def error_in(document: Any) -> str | None:
    if isinstance(document, list):  # a batch, or a list of records of which some may have failed
        errors = [error_in(item) for item in document[:_DEEPEST] if isinstance(item, dict)]
        return errors[0] if errors and all(errors) else None
    if not isinstance(document, dict):
        return None
    choices = document.get("choices")
    inner = [*document.values(), *(choices if isinstance(choices, list) else ())]
    for part in (document, *(value for value in inner if isinstance(value, dict))):
        if _names_an_error(part) or _FAILED.search(str(part.get("finish_reason"))):
            return describe(part)
    failed = (
        any(document.get(name) is False for name in ("success", "ok"))
        or any(_FAILED.search(text) for text in _labels(document))
        or any(type(code := document.get(n)) is int and 400 <= code < 600 for n in _CODES)
    )
    return describe(document) if failed else None


def content_of(event: str, document: Any) -> Content | None:
    """The value in one event that is most like an answer."""
    label = " ".join([event, *_labels(document)[:1]]).strip().lower()
    found = max(_values(document, "", Weight.ANY_VALUE, 0), key=lambda c: c.weight, default=None)
    if not found or _ANNOUNCES.search(label):
        return None
    weight = min(found.weight, Weight.IN_A_CLOSING_EVENT) if _CLOSES.search(label) else found.weight
    return Content(weight, label + found.kind, found.text)


def _names_an_error(fields: dict[str, Any]) -> bool:
    """A number under `error` is a measurement, and "none" is none."""
    values = (fields.get(name) for name in ("error", "errors", "error_message", "exception"))
    told = (value for value in values if value is True or isinstance(value, str | dict | list))
    return any(value and str(value).lower() not in ("none", "null", "ok") for value in told)


def _labels(document: Any) -> list[str]:
    values = map(document.get, _LABELS) if isinstance(document, dict) else ()
    return [value for value in values if isinstance(value, str)]


def _has_a_blank_answer(document: Any) -> bool:
    """A poll that says how its job is doing may have no answer yet."""
    if not isinstance(document, dict) or document.keys() & {"done", "status", "state"}:
        return False
    choices = document.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        document = choices[0].get("message") or choices[0]
    fields = document.items() if isinstance(document, dict) else ()
    answers = [value for name, value in fields if re.fullmatch(_ANSWERS, name)]
    blank = all(
        value is None or (isinstance(value, str) and not value.strip()) for value in answers
    )
    return bool(answers) and blank and not any(v and isinstance(v, list) for _, v in fields)


def _values(value: Any, place: str, weight: Weight, depth: int) -> Iterator[Content]:
    if isinstance(value, dict) and depth < _DEEPEST:
        for name, inner in value.items():
            if (own := _weight_of(name)) is not None:
                yield from _values(inner, f"{place}.{name}", own, depth + 1)
    elif isinstance(value, list) and depth < _DEEPEST:
        for inner in value[:_DEEPEST]:
            yield from _values(inner, place, weight, depth + 1)
    elif isinstance(value, str) and value:
        yield Content(weight, place, value)
    elif type(value) in (int, float):
        yield Content(Weight.ANY_VALUE, place, str(value))


@lru_cache(maxsize=1024)
def _weight_of(name: str) -> Weight | None:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _REASONING.fullmatch(name):
        return Weight.REASONING
    if _WORDS.fullmatch(name):
        return Weight.WORDS
    return None if _BOOKKEEPING.fullmatch(name) else Weight.ANY_VALUE
