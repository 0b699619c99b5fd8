"""Telling the answer from reasoning that a server leaves in the content, between tags."""

import re

# Qwen and DeepSeek; prompted models; Gemma behind Google's API; Seed; Magistral; Kimi; gpt-oss.
_TAGS = {
    b"<think>": b"</think>",
    b"<thinking>": b"</thinking>",
    b"<thought>": b"</thought>",
    b"<seed:think>": b"</seed:think>",
    b"[THINK]": b"[/THINK]",
    "◁think▷".encode(): "◁/think▷".encode(),
    b"<|channel|>analysis": b"<|channel|>final<|message|>",
}
_OPENING = tuple(_TAGS)
_PART_OF_AN_OPENING = {tag[:end] for tag in _TAGS for end in range(len(tag))}
# A chat template may write the opening tag into the prompt, so that only this one is ever seen.
_CLOSING_ALONE = b"</think>"
_find_a_letter = re.compile(rb"\S").search


class Content:
    """The content of one answer, added chunk by chunk. A tag may be cut anywhere."""

    __slots__ = ("_answer_from", "_closing", "answer_chunk", "raw", "reasoned")

    def __init__(self) -> None:
        self.raw = bytearray()
        self.reasoned = False  # a tag has been seen
        self.answer_chunk: int | None = None  # the number of the chunk that starts the answer
        self._answer_from = 0
        self._closing: bytes | None = _CLOSING_ALONE  # the tag that may still end the reasoning

    @property
    def answer(self) -> str:
        if self.reasoned and self.answer_chunk is None:
            return ""
        text = self.raw[self._answer_from :].decode(errors="replace")
        return text.lstrip() if self.reasoned else text

    def add(self, text: bytes, first_chunk: int, chunks: int = 1) -> None:
        """`text` came in so many `chunks`, numbered from `first_chunk`."""
        self.raw += text
        if self.answer_chunk is not None and not (self._closing and b">" in text):
            return
        before = len(self.raw) - len(text)
        if not self.reasoned and self.answer_chunk is None:
            start = bytes(self.raw.lstrip())
            if start in _PART_OF_AN_OPENING:
                return
            if start.startswith(_OPENING):
                self.reasoned = True
                self._closing = next(end for tag, end in _TAGS.items() if start.startswith(tag))
        self._look_for_closing(before)
        still_reasoning = self.reasoned and self._closing
        if self.answer_chunk is None and not still_reasoning:
            letter = _find_a_letter(self.raw, self._answer_from)
            if letter:
                share = max(letter.start() - before, 0) / len(text)
                self.answer_chunk = first_chunk + int(share * chunks)

    def _look_for_closing(self, new_from: int) -> None:
        if not (tag := self._closing):
            return
        if (found := self.raw.find(tag, max(new_from - len(tag), 0))) < 0:
            return
        self._closing = None
        # An answer that merely speaks of the tags has the opening one somewhere in its middle.
        if self.reasoned or b"<think>" not in self.raw[:found]:
            self.reasoned, self.answer_chunk, self._answer_from = True, None, found + len(tag)
