"""One worker's source of the user's own prompts, each made new to the server as it is dealt."""

import base64
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from loadtest.engine.briefing import Briefing
from loadtest.tasks.pictures import with_other_urls
from loadtest.tasks.task import Checked
from loadtest.workload import renewal
from loadtest.workload.new_pixels import Picture
from loadtest.workload.prompts import Deck, Prompt, prompt_of
from loadtest.workload.rows import Message, PackedRows, image_urls

# Beyond this many different texts, counting starts again under openings that were not yet used.
_MOST_COUNTED = 500_000


class OwnPrompts:
    def __init__(self, briefing: Briefing, checked: Checked) -> None:
        self._briefing, self._checked, inputs = briefing, checked, briefing.inputs
        share = briefing.worker, briefing.workers, briefing.rows_used
        self.deck = Deck(inputs.rows, briefing.seed, *share) if inputs.rows else None
        self._asked: Counter[int] = Counter()
        self._first_lap = 0
        self._pictures = dict(_pictures_in(inputs.rows)) if inputs.row_parts.get("images") else {}

    def next_row(self, cap: int | None, as_written: bool, only_prose: bool) -> Prompt:
        """`only_prose` is for a service that is no model, to which other text goes as it is."""
        assert self.deck
        (row, lap), briefing = self.deck.deal(), self._briefing
        prompt = prompt_of(row, cap, self._checked.calibration.tokens_a_byte)
        if as_written or (only_prose and not renewal.is_prose(row.messages)):
            return replace(prompt, again=lap > 0, repeat=lap > 0)
        messages, body, shared = prompt.messages, prompt.body, briefing.inputs.shared
        if words := self._opening(lap):
            messages = renewal.with_opening(messages, words, shared)
            body = renewal.tools_with_opening(body, words, shared)
        urls = list(image_urls(messages))
        pictures = [self._pictures.get(url) for url in urls]
        stale = not all(picture and picture.changes_pixels for picture in pictures)
        if self._pictures and urls:
            new_url = partial(self._new_url, lap)
            messages = [with_other_urls(message, new_url) for message in messages]
        return replace(
            prompt, messages=messages, body=body, again=lap > 0, repeat=lap > 0 and stale
        )

    def lap_of(self, messages: list[Message]) -> tuple[int, bool]:
        """For a scenario's own text: a lap in which it is new, and whether it was asked before."""
        if len(self._asked) > _MOST_COUNTED:
            self._first_lap += max(self._asked.values())
            self._asked.clear()
        digest = hash(msgspec.json.encode(messages, enc_hook=str))
        before = self._asked[digest]
        self._asked[digest] += 1
        lap = (self._first_lap + before) * self._briefing.workers + self._briefing.worker
        return lap, before > 0

    def made_new(self, messages: list[Message], lap: int) -> list[Message]:
        words = self._opening(lap)
        shared = renewal.instructions_of(messages)
        return renewal.with_opening(messages, words, shared) if words and messages else messages

    def _opening(self, lap: int) -> str:
        salted = self._checked.salt and not lap
        return "" if salted else renewal.opening(self._briefing.nonce, lap)

    def _new_url(self, lap: int, url: str) -> str:
        """Rows of one lap that share a picture still do."""
        picture = self._pictures.get(url)
        return picture.url(np.random.default_rng([self._briefing.nonce, lap])) if picture else url


def _pictures_in(rows: PackedRows) -> Iterator[tuple[str, Picture]]:
    for url in {url for row in rows for url in image_urls(row.messages)}:
        kind, inline, data = url.removeprefix("data:").partition(";base64,")
        try:
            if inline:
                yield url, Picture(base64.b64decode(data), kind)
        except ValueError:  # it is not base64, which is for the server to refuse
            pass
        time.sleep(0)  # lets the worker's heartbeat out
