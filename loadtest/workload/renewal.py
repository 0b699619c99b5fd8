"""Making prompts new to the server, so that no cache answers in the model's place.

A prompt that is sent again, in this run or by an earlier one, gets a short opening that the server
has never seen. All rows of one lap of the dataset get the same one, so what they share with each
other is still shared. What all of them start with stays in front of it, as warm as in service:

    lap 1   You are a support agent. | [ref kqzvxw] Where is parcel 17?
    lap 2   You are a support agent. | [ref mbtrhd] Where is parcel 17?

Where the server takes a salt for its cache, the first lap needs no opening and goes as written.
"""

import hashlib
import os
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from loadtest.workload.rows import INSTRUCTING_ROLES, Message

# No vowels, so that they spell no word. Six of them tell 60 million laps apart.
_LETTERS, _LENGTH = "bcdfghjklmnpqrstvwxz", 6
_OPENING = re.compile(rf"\[ref [{_LETTERS}]{{{_LENGTH}}}\] ")
# An id, an address, JSON or XML, which a service of the user's own would misread after an opening.
_NOT_PROSE = re.compile(r"[!-~]+$|[\[{<]")


class Shared(msgspec.Struct, frozen=True):
    """What every row starts with: whole messages, then whole lines of the next one."""

    messages: int = 0
    characters: int = 0
    tools: bool = True  # whether all have the same tools, or none


class SharedStart:
    """Finds `Shared`, a row at a time."""

    def __init__(self) -> None:
        self._whole: list[Message] | None = None
        self._text = ""
        self._tools: Any = None
        self._same_tools = True

    @property
    def shared(self) -> Shared:
        return Shared(len(self._whole or ()), self._text.rfind("\n") + 1, self._same_tools)

    @property
    def is_settled(self) -> bool:
        """Whether no row of one plain text could change it."""
        return self._whole == [] and "\n" not in self._text and not self._tools

    def add(self, messages: Sequence[Message], tools: object) -> None:
        if self._whole is None:
            self._whole, self._text, self._tools = list(messages[:-1]), _text(messages[-1]), tools
        self._same_tools &= tools == self._tools
        pairs = enumerate(zip(self._whole, messages[:-1], strict=False))
        same = next((n for n, (a, b) in pairs if a != b), min(len(self._whole), len(messages) - 1))
        if same < len(self._whole):
            self._text = _text(self._whole[same])
            del self._whole[same:]
        self._text = os.path.commonprefix([self._text, _text(messages[same])])  # noqa: RUF071


def opening(nonce: int, lap: int) -> str:
    digest = hashlib.blake2b(b"%d %d" % (nonce, lap), digest_size=_LENGTH).digest()
    return f"[ref {''.join(_LETTERS[byte % len(_LETTERS)] for byte in digest)}] "


def instructions_of(messages: Sequence[Message]) -> Shared:
    """For a scenario's own messages, whose system prompt is taken to be the same for all."""
    asking = (n for n, turn in enumerate(messages) if turn.get("role") not in INSTRUCTING_ROLES)
    return Shared(next(asking, len(messages) - 1))


def is_prose(messages: Sequence[Message]) -> bool:
    return not _NOT_PROSE.match(_text(messages[-1]).lstrip())


def with_opening(messages: Sequence[Message], words: str, shared: Shared) -> list[Message]:
    """Unchanged if they have one already, as a conversation's history has."""
    turn = messages[shared.messages]
    content, at = turn.get("content") or "", shared.characters
    if isinstance(content, str):
        opened = bool(_OPENING.search(content))
        content = content[:at] + words + content[at:]
    else:
        # Each text of an embeddings request is cached by itself.
        opened = any(_OPENING.match(part.get("text", "")) for part in content)
        content = [p | {"text": words + p["text"]} if "text" in p else p for p in content]
        content = content if "text" in content[0] else [{"type": "text", "text": words}, *content]
    turn = turn if opened else {**turn, "content": content}
    return [*messages[: shared.messages], turn, *messages[shared.messages + 1 :]]


def tools_with_opening(body: dict[str, Any], words: str, shared: Shared) -> dict[str, Any]:
    """A chat template may put a row's own tools ahead of its messages."""
    tools = body.get("tools")
    if shared.tools or not (tools and isinstance(tools[0].get("function"), dict)):
        return body
    function = tools[0]["function"]
    first = {**function, "description": words + str(function.get("description") or "")}
    return {**body, "tools": [{**tools[0], "function": first}, *tools[1:]]}


def _text(message: Message) -> str:
    return content if isinstance(content := message.get("content"), str) else ""
