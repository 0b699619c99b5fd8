"""The user's prompts as requests, and the rule by which an answer matches the one expected."""

import random
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress, islice

import msgspec
import numpy as np

from loadtest.files import cells
from loadtest.files.problems import at_line, lines_named, listed
from loadtest.files.records import TABLES, Record, Records, no_rows, read_records
from loadtest.runs.records import RowCounts
from loadtest.workload.dataset_row import COLUMN_KEYS, NEEDS, RowReader
from loadtest.workload.renewal import Shared, SharedStart
from loadtest.workload.rows import (
    PackedRows,
    Question,
    Row,
    encode_row,
    image_urls,
    pack_rows,
    shortest_form,
    user_says,
)
from servers.errors import SetupError

# What is left of Hindi once Excel has saved it as plain "CSV".
_LOST_TEXT = re.compile(rb"\?\? \?{2,}+ \?\?")
# No label beyond these can have 1% of the rows, and a verdict asks only after those that do.
_MOST_LABELS_KEPT = 100
# Larger batches are no quicker, and rows with images in them would fill the memory.
_MOST_IN_A_BATCH, _BATCH_BYTES = 250, 1 << 20

# Some 300 tokens of English in all, which fits any model's context.
_SAMPLED_ANSWERS, _SAMPLED_CHARACTERS = 20, 60

_Rows = Sequence[Row | Question]


class Dataset(msgspec.Struct, frozen=True):
    """`read` counts the file's rows, of which `left_out` give no request.

    `changed` counts the requests that lack something of their row that could change their cost.
    `models` and `labels` count the requests that have each, and `parts` those that have something
    that only some scenarios send: "documents", "images" or "later turns".
    """

    packed: PackedRows
    layout: str
    warnings: list[str]
    read: int
    left_out: int
    changed: int
    models: dict[str, int]
    labels: dict[str, int]
    parts: dict[str, int]
    shared: Shared
    answers_sample: str  # from all over the recorded answers, to learn how they count in tokens

    @property
    def counts(self) -> RowCounts:
        """For the run folder. A column of customers' numbers would otherwise fill run.json."""
        commonest = Counter(self.labels).most_common(_MOST_LABELS_KEPT)
        shares = {label: rows / len(self.packed) for label, rows in commonest}
        return RowCounts(self.read, self.left_out, self.changed, shares)


class _Tally:
    """What is kept of the rows as they stream by to be packed."""

    def __init__(self) -> None:
        self.empty: list[int] = []
        self.garbled: list[int] = []
        self.digests = array("q")
        self.models: Counter[str] = Counter()
        self.labels: Counter[str] = Counter()
        self.parts: Counter[str] = Counter()
        self.start = SharedStart()
        self.answered = 0
        self.answers: list[str] = []
        self._rng = random.Random(0)

    def add_answer(self, answer: str) -> None:
        """Keeps a piece of it, with the same chance for every answer of the file."""
        self.answered += 1
        if (place := self._rng.randrange(self.answered)) < _SAMPLED_ANSWERS:
            at = max(len(answer) - _SAMPLED_CHARACTERS, 0) // 2
            piece = answer[at : at + _SAMPLED_CHARACTERS]
            self.answers.append(piece)
            if len(self.answers) > _SAMPLED_ANSWERS:
                self.answers[place] = self.answers.pop()

    def add(self, lines: Sequence[int], rows: _Rows, encoded: list[bytes]) -> None:
        self.digests.fromlist(list(map(hash, map(_what_it_asks, rows))))
        self.labels.update([row.label for row in rows if row.label])
        full = [row for row in rows if type(row) is Row]
        self.models.update([row.model for row in full if row.model])
        self.parts.update(part for row in full for part in _parts_of(row))
        for row in full if self.start.is_settled else rows:
            whole = row if isinstance(row, Row) else Row(user_says(row.text))
            self.start.add(whole.messages, whole.body.get("tools"))
        if b"?? ??" in b"".join(encoded):
            self.garbled += compress(lines, map(_LOST_TEXT.search, encoded))

    def alike(self) -> bytes:
        """As `PackedRows` has it."""
        digests = np.frombuffer(self.digests, np.int64)
        if np.diff(np.sort(digests)).all():
            return b""
        return np.unique(digests, return_inverse=True)[1].astype(np.int32).tobytes()


def _what_it_asks(row: Row | Question) -> str | bytes:
    """Rows that differ only in a label or a limit are the same to a cache."""
    if isinstance(row, Question):
        return row.text
    return encode_row((row.messages, row.documents, row.body.get("tools")))


def _parts_of(row: Row) -> list[str]:
    has = {"documents": row.documents, "later turns": row.later_turns}
    return [name for name, part in has.items() if part] + ["images"] * any(image_urls(row.messages))


def read_dataset(path: str) -> Dataset:
    """One request for each row, in file order."""
    records = read_records(path, COLUMN_KEYS, NEEDS)
    reader, tally = RowReader(records), _Tally()
    packed = pack_rows(_encoded_rows(records, reader, tally))
    if not packed:
        if tally.empty:
            raise SetupError(f"{path}: no prompt or user turn on {lines_named(tally.empty)}")
        raise no_rows(path)
    for warning in _warnings(reader, tally, len(packed)):
        records.file.warn(warning)
    return Dataset(
        msgspec.structs.replace(packed, alike=tally.alike()),
        f"{' and '.join(reader.layouts)} ({records.format})",
        records.file.warnings,
        read=len(packed) + len(tally.empty),
        left_out=len(tally.empty),
        changed=reader.changed,
        models=dict(tally.models),
        labels=dict(tally.labels),
        parts=dict(tally.parts),
        shared=tally.start.shared,
        answers_sample=" ".join(tally.answers),
    )


def _encoded_rows(records: Records, reader: RowReader, tally: _Tally) -> Iterator[list[bytes]]:
    """A batch at a time, which is far quicker. Its length follows the size of the rows."""
    batch = list(islice(records.rows, 1))
    while batch:
        ahead = list(islice(records.rows, 1))
        lines, rows = _read(batch, reader, records.file.path, tally)
        ends_a_table = not ahead and records.format in TABLES and batch[-1][0] in lines
        if ends_a_table and len(tally.digests) + len(rows) > 1 and _is_total(rows[-1]):
            records.file.warn("skipped the last row, which holds a spreadsheet's totals")
            rows = rows[:-1]
        encoded = _encode(rows, lines, records.file.path)
        tally.add(lines, rows, encoded)
        yield encoded
        fitting = _BATCH_BYTES * len(encoded) // max(sum(map(len, encoded)), 1)
        batch = [*ahead, *islice(records.rows, min(fitting, _MOST_IN_A_BATCH))]


def _read(
    batch: list[tuple[int, Record]], reader: RowReader, path: str, tally: _Tally
) -> tuple[Sequence[int], _Rows]:
    """The rows that have something to ask, and their lines."""
    all_lines, records = zip(*batch, strict=True)
    if questions := reader.read_plain(records):
        return all_lines, questions
    lines, rows = [], []
    for line, record in batch:
        try:
            row = reader.read(record)
        except ValueError as error:
            raise at_line(path, line, _cause(error)) from None
        if row is None:
            tally.empty.append(line)
        else:
            lines.append(line)
            rows.append(shortest_form(row))
            if reader.answer:
                tally.add_answer(reader.answer)
    return lines, rows


def _encode(rows: _Rows, lines: Sequence[int], path: str) -> list[bytes]:
    encoded: list[bytes] = []
    try:
        encoded.extend(map(encode_row, rows))
    except ValueError as error:
        raise at_line(path, lines[len(encoded)], _cause(error)) from None
    return encoded


def _cause(error: ValueError) -> str:
    half_an_emoji = isinstance(error, UnicodeEncodeError)
    return "the text holds half an emoji (a lone \\ud8..)" if half_an_emoji else str(error)


def _is_total(row: Row | Question) -> bool:
    return cells.says_total(row.messages[-1]["content"] if isinstance(row, Row) else row.text)


def _warnings(reader: RowReader, tally: _Tally, rows: int) -> Iterator[str]:
    if tally.garbled:
        lines = lines_named(tally.garbled)
        yield f"question marks stand for words on {lines}; save the original as UTF-8"
    if tally.empty:
        yield f"skipped {lines_named(tally.empty)}, with no prompt or user turn"
    if tally.answered:
        yield f"a recorded answer is not sent, but gives its length ({tally.answered:,} rows)"
    if reader.lost:
        lost = listed(list(reader.lost), 10)
        yield (
            f"{reader.changed:,} of {rows:,} rows would go without {lost}, "
            "which may make them cheaper; put it in the prompt, mend it, or remove it from the file"
        )
    if unused := [name for name in reader.unused if name not in reader.lost]:
        yield f"not used: {listed(unused, 10)}"
    if alike := cells.lookalike_labels(tally.labels):
        yield f"the labels {alike}"


def matches(expected: str, answer: str) -> bool:
    """Whether the words of `expected` stand in `answer`, whole, in order and side by side.

    Case, Unicode form, the script of digits and punctuation are ignored. A number is one word with
    its sign, fraction and separators, so 4 is not in 42, 4.5, -4 or 1/4.
    """
    wanted, given = _words(expected), _words(answer)
    if not wanted:
        return bool(expected.strip()) and expected.strip() == answer.strip()
    return f" {' '.join(wanted)} " in f" {' '.join(given)} "


class _Folding(dict[int, str]):
    """A translation table that marks what `\\w` misses, such as Devanagari's vowel signs."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if category == "Nd":
            character = str(unicodedata.decimal(character))
        elif category == "Cf":  # Joiners change how a word is drawn, not the word.
            character = ""
        elif category.startswith("M"):
            character = f"\0{character}"
        elif unicodedata.name(character, "").startswith(("CJK", "HIRAGANA", "KATAKANA")):
            character = f" {character} "  # These scripts put no spaces between words.
        self[code] = character
        return character


_FOLDING = _Folding({ord("−"): "-", ord("⁄"): "/", ord("’"): "'", ord("_"): " ", 0: " "})
_WORD = re.compile(
    r"(?:(?<![\w).])(?:-\.?|\.)(?=\d))?"  # a sign or a leading decimal point
    r"(?:\w|\0.|(?<=\d)[.,/:](?=\d)|(?<=\w)'(?=t\b))+"  # "can't" is not "can"
    r"(?:(?:\+\+|#)(?!\w))?"  # nor is C++ C
)


def _words(text: str) -> list[str]:
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return _WORD.findall(folded.translate(_FOLDING))
