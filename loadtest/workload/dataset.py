"""The user's prompts as requests, and the rule by which an answer matches the one expected."""

import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec
import numpy as np

from loadtest.files import Records, cells, read_records
from loadtest.files.problems import at_line, lines_named, listed
from loadtest.files.records import TABLES, no_rows
from loadtest.runs.records import RowCounts
from loadtest.workload.dataset_row import COLUMN_KEYS, NEEDS, RowReader
from loadtest.workload.rows import PackedRows, encode_row, pack_rows
from loadtest.workload.rows import Row as Row
from servers.errors import SetupError

# What is left of Hindi once Excel has saved it as plain "CSV".
_LOST_TEXT = re.compile(rb"\?\? \?{2,}+ \?\?")
# No label beyond these can have 1% of the rows, and a verdict asks only after those that do.
_MOST_LABELS_KEPT = 100


class Dataset(msgspec.Struct, frozen=True):
    """`read` counts the file's rows, of which `left_out` give no request.

    `changed` counts the requests that lack something of their row that could change their cost.
    `models` and `labels` count the requests that have each.
    """

    packed: PackedRows
    layout: str
    warnings: list[str]
    read: int
    left_out: int
    changed: int
    models: dict[str, int]
    labels: dict[str, int]

    @property
    def rows(self) -> list[Row]:
        return list(self.packed)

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
        self.models: dict[str, int] = defaultdict(int)
        self.labels: dict[str, int] = defaultdict(int)

    def repeats(self) -> int:
        digests = np.frombuffer(self.digests, np.int64)
        digests.sort()
        return int(np.count_nonzero(digests[1:] == digests[:-1]))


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
        packed,
        f"{' and '.join(reader.layouts)} ({records.format})",
        records.file.warnings,
        read=len(packed) + len(tally.empty),
        left_out=len(tally.empty),
        changed=reader.changed,
        models=dict(tally.models),
        labels=dict(tally.labels),
    )


def _encoded_rows(records: Records, reader: RowReader, tally: _Tally) -> Iterator[bytes]:
    path, rows = records.file.path, records.rows
    ahead = next(rows, None)
    while ahead:
        (line, record), ahead = ahead, next(rows, None)
        try:
            if (row := reader.read(record)) is None:
                tally.empty.append(line)
                continue
            encoded = encode_row(row)
        except UnicodeEncodeError:
            raise at_line(path, line, "the text holds half an emoji (a lone \\ud8..)") from None
        except ValueError as error:
            raise at_line(path, line, str(error)) from None
        if not ahead and tally.digests and records.format in TABLES and _is_total(row):
            records.file.warn("skipped the last row, which holds a spreadsheet's totals")
            return
        if _LOST_TEXT.search(encoded):
            tally.garbled.append(line)
        tally.digests.append(hash(encoded))
        if row.label:
            tally.labels[row.label] += 1
        if row.model:
            tally.models[row.model] += 1
        yield encoded


def _is_total(row: Row) -> bool:
    return cells.says_total(row.messages[-1]["content"])


def _warnings(reader: RowReader, tally: _Tally, rows: int) -> Iterator[str]:
    if tally.garbled:
        lines = lines_named(tally.garbled)
        yield f"question marks stand for words on {lines}; save the original as UTF-8"
    if tally.empty:
        yield f"skipped {lines_named(tally.empty)}, with no prompt or user turn"
    if reader.answered:
        yield f"the answer that ends a row is not sent ({reader.answered:,} rows have one)"
    if reader.with_later_turns:
        yield (
            f"{reader.with_later_turns:,} of {rows:,} rows have several turns; only a scenario "
            "that keeps a history, such as `conversation`, sends more than the first"
        )
    if reader.lost:
        lost = listed(list(reader.lost), 10)
        yield (
            f"{reader.changed:,} of {rows:,} rows are sent without {lost}, "
            "which may make them cheaper; put it in the prompt, mend it, or remove it from the file"
        )
    if reader.unused:
        yield f"not used: {listed(list(reader.unused), 10)}"
    if repeats := tally.repeats():
        yield f"{repeats:,} of {rows:,} rows repeat an earlier one, and may hit a prefix cache"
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
