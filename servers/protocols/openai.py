"""OpenAI-style replies: streamed chat and completions, and embeddings.

Nothing here knows a socket or a clock. A stream is read at three speeds, which agree: a chunk that
differs from the last only in its text is not parsed at all, another plain token takes one typed
decode, and anything else takes the slow, forgiving path.
"""

import re
from typing import Any

import msgspec

from servers.protocols import sse
from servers.protocols.http import Response
from servers.protocols.openai_errors import describe, error_in, error_message, load_json

MOST_CHUNKS = 500_000
MOST_TEXT = 32 << 20
_FAILED_FINISHES = ("error", "abort", "aborted", "failed", "cancelled", "canceled")


class _Delta(msgspec.Struct, gc=False):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None
    function_call: Any = None
    refusal: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None  # from a server that does not stream
    text: Any = None
    finish_reason: Any = None
    usage: Any = None
    error: Any = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Any = None
    error: Any = None
    x_groq: Any = None
    model: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode
_NO_DELTA = _Delta()
# For each length that a whole HTTP chunk may have, its first line without the line end.
_SIZE_LINES = {len(b"%x" % size) + size + 4: b"%x" % size for size in range(1, 2048)}
_needs_no_escape = re.compile(rb'[^"\\\x00-\x1f]+').fullmatch
_MOST_WASTED_MOULDS = 8


class Usage(Response):
    """A reply that carries token counts."""

    def __init__(self) -> None:
        super().__init__()
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.cached_tokens: int | None = None

    def _count(self, usage: Any) -> None:
        """Later counts replace earlier ones. Zeros are placeholders, except for the cache."""
        if not isinstance(usage, dict):
            return
        self.input_tokens = _number(usage, "prompt_tokens", "input_tokens") or self.input_tokens
        outputs = _number(usage, "completion_tokens", "output_tokens")
        self.output_tokens = outputs or self.output_tokens
        cached = _number(usage.get("prompt_tokens_details"), "cached_tokens")
        if cached is not None:
            self.cached_tokens = cached

    def _failed_by_status(self) -> bool:
        if self.status > 299:
            self.fail(f"http_{self.status}", error_message(self.body))
        return self.status > 299


class ChatStream(Usage):
    """An answer, streamed or whole. `times` has the arrival of each chunk that is a token."""

    # Slots keep what the hot path touches in one place in memory.
    __slots__ = ("_head", "_tail", "_text", "_wasted_moulds", "at", "settled", "times")

    def __init__(self) -> None:
        super().__init__()
        self.answer_at: float | None = None  # the first token after any reasoning
        self.model: str | None = None  # as the reply names it
        self.finish_reason: str | None = None
        self._calls: dict[Any, dict[str, Any]] = {}
        self._text = bytearray()
        self._between_events = True
        self._plain = False  # between events, and between the answer's first token and its end
        self._plain_event = self._plain_text = self._head = self._tail = b""
        self._wasted_moulds = 0  # made since one last fitted
        self._lines = sse.Lines()
        self._event = b""
        self._data: list[bytes] = []
        self._data_bytes = self._unprinted = 0
        self._events = 0
        self._finished = False
        self._maybe_token_at: float | None = None

    @property
    def text(self) -> str:
        """The answer so far, without any reasoning."""
        return self._text.decode(errors="replace")

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Put together from their pieces, in the form in which a request sends them back."""
        return list(self._calls.values())

    def _add_calls(self, pieces: Any) -> None:
        for at, piece in enumerate(pieces if isinstance(pieces, list) else ()):
            if isinstance(piece, dict) and isinstance(function := piece.get("function"), dict):
                empty = {"id": "", "type": "function", "function": {"name": "", "arguments": ""}}
                call = self._calls.setdefault(str(piece.get("index", at)), empty)
                call["id"] = piece.get("id") or call["id"]
                for name in ("name", "arguments"):
                    call["function"][name] += _text_of(function.get(name))

    def feed(self, data: bytes, at: float) -> bool:
        """The hot path: it runs once a token."""
        if head := self._head:
            size, tail = len(data), self._tail
            head = _SIZE_LINES.get(size, b"-") + head
            text = data[len(head) : size - len(tail)]
            fits = head + text + tail == data and _needs_no_escape(text)
            if fits and len(times := self.times) < MOST_CHUNKS:
                self.at, self._wasted_moulds = at, 0
                self._text += text
                times.append(at)
                return True
            if len(pieces := data.split(tail)) > 2:
                # A reader that is behind must not also be slower, or it would never catch up.
                for piece in pieces[:-1]:
                    self.feed(piece + tail, at)
                if pieces[-1]:
                    self.feed(pieces[-1], at)
                return False
            self._head = b""
        self._plain_event = b""
        super().feed(data, at)
        if self._plain_event and self._wasted_moulds < _MOST_WASTED_MOULDS:
            self._make_mould(data)
        return False

    def _make_mould(self, data: bytes) -> None:
        """Keep what surrounds the text, if `data` was one whole HTTP chunk with one plain token."""
        self._wasted_moulds += 1
        event, quoted = self._plain_event, b'"%s"' % self._plain_text
        whole = data == b"%x\r\n%s\r\n" % (len(event), event)
        if whole and self._plain and b"\\" not in event and event.count(quoted) == 1:
            head, _, tail = event.partition(quoted)
            self._head, self._tail = b'\r\n%s"' % head, b'"%s\r\n' % tail

    def on_body(self, data: bytes) -> None:
        if self._plain and len(data) < 2048 and data[:7] == b"data: {" and data[-2:] == b"\n\n":
            try:
                chunk = _decode(data[6:])
                (choice,) = chunk.choices  # type: ignore[misc]
                text = choice.delta.content if choice.delta else choice.text
            except (ValueError, TypeError, RecursionError):
                pass
            else:
                unusual = choice.finish_reason or choice.error or choice.usage or chunk.x_groq
                plain = text and type(text) is str and not (unusual or chunk.usage or chunk.error)
                if plain and len(self.times) < MOST_CHUNKS:
                    self.times.append(self.at)
                    self._plain_event, self._plain_text = data, text.encode()
                    self._text += self._plain_text
                    return
        self._read(data)

    def _read(self, data: bytes) -> None:
        if self.status > 299:
            super().on_body(data)
            return
        if self.settled:
            return
        one_line = data[:6] == b"data: " and data.find(b"\n") == len(data) - 2 and b"\r" not in data
        if self._between_events and one_line and data[-1:] == b"\n":
            self._data.append(data[6:])
            self._dispatch(last_chance=True)
        else:
            for name, value in self._lines.feed(data):
                self._field(name, value)
                if self.settled:
                    break
        if len(self._lines) + self._data_bytes + len(self.body) > sse.MOST_EVENT_BYTES:
            self.fail("oversized", f"One event is larger than {sse.MOST_EVENT_BYTES >> 20} MiB.")
        if len(self.times) >= MOST_CHUNKS or len(self._text) > MOST_TEXT:
            self.fail("oversized", "The answer does not end.")
        self._between_events = not (self._lines.pending or self._data or self._event)
        self._plain = self._between_events and self.answer_at is not None and self.ended_at is None

    def _field(self, name: bytes, value: bytes) -> None:
        if name == b"data":
            self._data.append(value)
            self._data_bytes += len(value) + 1
            # A line that is whole counts at once, as some servers leave out the blank line.
            if len(self._data) == 1:
                self._dispatch(last_chance=False)
        elif name == b"event":
            self._event = value.lower()
        elif name == b"error":
            self.fail("stream_error", error_message(value))
        elif name == b"other":
            self._stray(value)
        else:
            if self._data:
                self._dispatch(last_chance=True)
            if self._named_error():
                self.fail("stream_error", "The server sent an error event.")
            self._event = b""

    def _named_error(self) -> bool:
        return b"error" in self._event or self._event.endswith((b"failed", b"exception", b"abort"))

    def _stray(self, line: bytes) -> None:
        """Not an event: part of a reply that was not streamed, or an error written bare."""
        if self._events and (message := error_in(load_json(line))):
            self.fail("stream_error", message)
        self.body += line + b"\n"

    def _dispatch(self, last_chance: bool) -> None:
        data = b"\n".join(self._data).strip()
        if self._event and self._named_error():
            if not last_chance and load_json(data) is None:
                return
            self.fail("stream_error", error_message(data) or "The server sent an error event.")
        elif data == b"[DONE]":
            self._done()
        elif data and self._event not in sse.KEEP_ALIVE_EVENTS and not self._document(data):
            if not last_chance:
                return
            if data.startswith(b"{"):
                self.fail("protocol", f"An event is not JSON: {error_message(data[:200])}")
            elif b"error" in data.lower():
                self.fail("stream_error", error_message(data))
        self._data.clear()
        self._data_bytes = 0

    def _document(self, data: bytes | bytearray) -> bool:
        """Take one JSON event; False if it is not JSON."""
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError):
            if (document := load_json(data)) is None:
                return False
            chunk = _salvage(document)
        self._events += 1
        if (chunk.error or not (chunk.choices or chunk.usage)) and (
            message := error_in(load_json(data))
        ):
            self.fail("stream_error", message)
        else:
            self._take(chunk)
        return True

    def _take(self, chunk: _Chunk) -> None:
        counted_before = self.output_tokens
        if isinstance(chunk.x_groq, dict):
            self._count(chunk.x_groq.get("usage"))
        self._count(chunk.usage)
        self.model = self.model or _text_of(chunk.model) or None
        printed = blank = False
        was_finished = self._finished
        for choice in chunk.choices or ():
            self._count(choice.usage)
            delta = choice.delta or choice.message or _NO_DELTA
            content = choice.text if delta is _NO_DELTA else delta.content
            text = _text_of(content) or _text_of(delta.refusal)
            if text or delta.tool_calls or delta.function_call:
                self._text += text.encode(errors="replace")
                self.answer_at = self.at if self.answer_at is None else self.answer_at
            printed |= bool(text or content or delta.reasoning or delta.reasoning_content)
            printed |= bool(delta.tool_calls or delta.function_call)
            blank |= content == ""
            self._add_calls(delta.tool_calls)
            self.finish_reason = _text_of(choice.finish_reason) or self.finish_reason
            self._finished |= bool(choice.finish_reason)
            if choice.error:
                self.fail("stream_error", describe(choice.error))
            elif str(choice.finish_reason).lower() in _FAILED_FINISHES:
                self.fail("stream_error", f"The finish reason was '{choice.finish_reason}'.")
        if printed:
            self.times.append(self.at)
        elif blank and not self.times:
            self._unprinted += 1
        elif blank and not was_finished:
            running_count = counted_before is not None and self.output_tokens != counted_before
            if running_count or not (self._finished or chunk.usage):
                self.times.append(self.at)
            else:
                self._maybe_token_at = self.at

    def _done(self) -> None:
        """Usage sometimes trails [DONE], so without it the body is read to its end."""
        self.ended_at = self.at if self.ended_at is None else self.ended_at
        if self.output_tokens is not None:
            self._conclude()
            self.settled = True

    def finish(self) -> None:
        if self._failed_by_status():
            return
        self._read(b"\n\n")
        if not self._events and self.body.strip():
            if self._document(self.body):
                self._finished = True
            else:
                self.fail("protocol", f"Not an event stream: {error_message(self.body)}")
        elif message := error_in(load_json(self.body)):
            self.fail("stream_error", message)
        if not self.settled:
            self._conclude()

    def _conclude(self) -> None:
        if not self._finished and self.ended_at is None:
            self.fail("truncated", "The stream ended with neither a finish reason nor [DONE].")
        elif not self.times:
            self.fail("empty", "The answer is empty.")
        elif self._maybe_token_at is not None:
            # An empty finishing chunk is vLLM's last token but llama.cpp's bare finish. It is a
            # token if the count is one short without it; one early blank chunk is the role's.
            short = (self.output_tokens or 0) - len(self.times)
            if 1 <= short <= max(self._unprinted, 1) and self._maybe_token_at >= self.times[-1]:
                self.times.append(self._maybe_token_at)


class _Vector(msgspec.Struct):
    embedding: msgspec.Raw


class _Vectors(msgspec.Struct):
    data: list[_Vector]
    usage: Any = None


class Embeddings(Usage):
    """An embeddings reply. The vectors are checked to be there, and not decoded."""

    def finish(self) -> None:
        if self._failed_by_status():
            return
        try:
            reply = msgspec.json.decode(self.body, type=_Vectors)
        except (ValueError, RecursionError):
            kind = "stream_error" if error_in(load_json(self.body)) else "protocol"
            self.fail(kind, error_message(self.body))
            return
        self._count(reply.usage)
        self.output_tokens = None
        if not reply.data or any(len(item.embedding) <= len("null") for item in reply.data):
            self.fail("empty", "The reply has no embedding.")


def _number(fields: Any, *names: str) -> int | None:
    for name in names if isinstance(fields, dict) else ():
        value = fields.get(name)
        if type(value) in (int, float) and 0 <= value < 10**9:
            return int(value)
    return None


def _text_of(content: Any) -> str:
    """Content is text, or a list of typed parts."""
    if isinstance(content, list):
        texts = [part.get("text") for part in content if isinstance(part, dict)]
        content = "".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""


def _salvage(document: Any) -> _Chunk:
    """What can be read of an event whose fields have unexpected types."""
    if not isinstance(document, dict):
        return _Chunk()
    listed = document.get("choices")
    choices = [
        _Choice(**_fields(_Choice, choice) | {"delta": _delta(choice), "message": None})
        for choice in (listed if isinstance(listed, list) else [listed])
        if isinstance(choice, dict)
    ]
    return _Chunk(**_fields(_Chunk, document) | {"choices": choices})


def _delta(choice: dict[str, Any]) -> _Delta | None:
    delta = choice.get("delta") or choice.get("message")
    if isinstance(delta, str):
        return _Delta(content=delta)
    return _Delta(**_fields(_Delta, delta)) if isinstance(delta, dict) else None


def _fields(kind: type[msgspec.Struct], document: dict[str, Any]) -> dict[str, Any]:
    return {name: document.get(name) for name in kind.__struct_fields__}
