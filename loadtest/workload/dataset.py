"""The user's prompts, from text, tables, JSON, ShareGPT or an OpenAI batch file."""

import re
import unicodedata
from collections import Counter
from typing import Any

import msgspec

from loadtest.files import cells, read_records
from loadtest.files.problems import at_line, lines_named, listed, shown
from loadtest.files.records import BARE, Record, no_rows
from loadtest.files.table import column_key
from loadtest.workload.rows import Message, PackedRows, encode_row, pack_rows
from loadtest.workload.rows import Row as Row
from servers.errors import SetupError

_TURN_KEYS = ("messages", "conversations", "conversation")
# In order of preference, for a file that has several.
PROMPT_KEYS = (*_TURN_KEYS, "prompt", "instruction", "question", "query", "input", "text")
_SYSTEM_KEYS = ("system", "systemprompt", "instructions")
_EXPECTED_KEYS = ("expected", "expectedanswer", "expectedoutput")
_LENGTH_KEYS = (
    *("maxcompletiontokens", "maxtokens", "maxoutputtokens", "maxnewtokens"),
    *("outputtokens", "outputlength", "outputlen"),
)
COLUMN_KEYS = (*PROMPT_KEYS, *_SYSTEM_KEYS, *_EXPECTED_KEYS, *_LENGTH_KEYS, "label", "body")
# Leaving these out cannot change what a request costs, so it needs no warning.
_BOOKKEEPING = ("id", "customid", "method", "url", "model", "stream")
_NEEDS = "prompts need a column or key named `prompt` or `messages`"

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **{role: role for role in ("system", "developer", "tool", "function")},
}
_ASKING = ("user", "tool", "function")
_TURN_EXTRAS = ("name", "tool_calls", "tool_call_id", "function_call", "reasoning_content")
# What is left of Hindi once Excel has saved it as plain "CSV".
_LOST_TEXT = re.compile(rb"\?\? \?{2,}+ \?\?")

# Fields of a request that a row may carry.
_BODY_FIELDS = {
    column_key(name): name
    for name in ("tools", "tool_choice", "response_format", "temperature", "top_p", "stop")
}


class Dataset(msgspec.Struct, frozen=True):
    """`read` counts the file's rows, of which `left_out` give no request.

    `changed` counts the requests that lack something of their row that could change their cost.
    `models` counts the rows that name each model.
    """

    packed: PackedRows
    layout: str
    warnings: list[str]
    read: int
    left_out: int
    changed: int
    models: dict[str, int]

    @property
    def rows(self) -> list[Row]:
        return list(self.packed)


def read_dataset(path: str) -> Dataset:
    """One request for each row, in file order."""
    records = read_records(path, COLUMN_KEYS, _NEEDS)
    rows: list[Row] = []
    layouts: dict[str, None] = {}
    unused: dict[str, None] = {}
    digests: set[int] = set()
    empty: list[int] = []
    lost: list[int] = []
    shortened = 0
    for line, record in records.rows:
        try:
            layout, turns = _take_turns(record, records.names)
            last = max((n for n, turn in enumerate(turns, 1) if turn["role"] in _ASKING), default=0)
            row = _take_row(record, turns[:last], records.separator)
            encoded = msgspec.json.encode(row)
        except UnicodeEncodeError:
            raise at_line(path, line, "the text holds half an emoji (a lone \\ud8..)") from None
        except ValueError as error:
            raise at_line(path, line, str(error)) from None
        if not last or _is_blank(turns[last - 1].get("content")):
            empty.append(line)
            continue
        if _LOST_TEXT.search(encoded):
            lost.append(line)
        rows.append(row)
        layouts[layout] = None
        digests.add(hash(encoded))
        shortened += last < len(turns)
        unused.update((key, None) for key, value in record.items() if value not in (None, ""))

    if not rows:
        if empty:
            raise SetupError(f"{path}: no prompt or user turn on {lines_named(empty)}")
        raise no_rows(path)
    warn = records.file.warn
    if records.format in ("CSV", "TSV") and len(rows) > 1 and _is_total(rows[-1]):
        del rows[-1]
        warn("skipped the last row, which holds a spreadsheet's totals")
    if lost:
        warn(f"question marks stand for words on {lines_named(lost)}; save the original as UTF-8")
    if empty:
        warn(f"skipped {lines_named(empty)}, with no prompt or user turn")
    if shortened:
        warn(f"the turns after the last user turn are not sent ({shortened:,} rows have some)")
    if names := [
        records.names[key] or f"column {key}" for key in unused if key not in _BOOKKEEPING
    ]:
        warn(f"not used: {listed(names, 10)}")
    if (repeats := len(rows) - len(digests)) > 0:
        warn(f"{repeats:,} of {len(rows):,} rows repeat an earlier one, and may hit a prefix cache")
    if alike := cells.lookalike_labels(row.label for row in rows):
        warn(f"the labels {alike}")
    return Dataset(
        pack_rows(map(encode_row, rows)),
        f"{' and '.join(layouts)} ({records.format})",
        records.file.warnings,
        read=len(rows) + len(empty),
        left_out=len(empty),
        changed=0,
        models=dict(Counter(row.model for row in rows if row.model)),
    )


def _is_total(row: Row) -> bool:
    return column_key(str(row.messages[-1]["content"])) in ("total", "totals", "grandtotal")


def _is_blank(content: object) -> bool:
    return not (content.strip() if isinstance(content, str) else content)


def _take(record: Record, keys: tuple[str, ...]) -> Any:
    """Removes and returns the first value that is filled in; what stays behind was not used."""
    return next((record.pop(key) for key in keys if record.get(key) not in (None, "")), None)


def _take_turns(record: Record, names: dict[str, str]) -> tuple[str, list[Message]]:
    batch = isinstance(record.get("body"), dict)
    if batch:
        for name, value in record.pop("body").items():
            record[column_key(name)] = value
            names.setdefault(column_key(name), name)
    present = [key for key in (*PROMPT_KEYS, BARE) if key in record]
    if not present:
        raise ValueError(f"no prompt among {listed([names[key] for key in record])}; {_NEEDS}")
    # An export may mix `messages` and `prompt` rows, but an empty prompt never falls back on
    # some other column.
    key = next((k for k in present if k in (*_TURN_KEYS, "prompt") and record[k]), present[0])
    value = record.pop(key)
    if key in _TURN_KEYS and isinstance(value, str) and value:
        try:
            value = msgspec.json.decode(value)
        except (ValueError, RecursionError):
            raise ValueError(f"{key} must be a JSON list; name plain text `prompt`") from None

    if value is None or value == "":
        layout, turns = "prompts", []
    elif isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        layout = "ShareGPT" if value and "from" in value[0] else "messages"
        turns = [_message(turn, record, names) for turn in value]
    elif isinstance(value, str) and key not in _TURN_KEYS:
        # Alpaca keeps the task in `instruction` and its material in `input`.
        if key == "instruction" and (material := _take(record, ("input", "context"))):
            value = f"{value}\n\n{material}"
        layout, turns = "prompts", [{"role": "user", "content": value}]
    else:
        kind = "a list of turns with `role` and `content`" if key in _TURN_KEYS else "one text"
        raise ValueError(f"{key or 'the row'} is {shown(value)}; it must be {kind}")
    if turns and (system := _take(record, _SYSTEM_KEYS)):
        turns.insert(0, _message({"role": "system", "content": system}, record, names))
    return "OpenAI batch" if batch else layout, turns


def _message(turn: Message, record: Record, names: dict[str, str]) -> Message:
    """Keys that a server would refuse go to `record`, to be reported as not used."""
    fields = {name.strip().lower(): value for name, value in turn.items()}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise ValueError(f"a turn's role is {shown(speaker)}; use system, user, assistant or tool")
    content = fields.pop("content" if "content" in fields else "value", None)
    if not isinstance(content, str | list) and not (content is None and role == "assistant"):
        raise ValueError(f"a {role} turn has the content {shown(content)}; it must be text")
    extras = {name: fields.pop(name) for name in _TURN_EXTRAS if fields.get(name) is not None}
    for name, value in fields.items():
        record[f"turn.{name}"], names[f"turn.{name}"] = value, name
    return {"role": role, "content": content, **extras}


def _take_row(record: Record, messages: list[Message], separator: str) -> Row:
    length = _take(record, _LENGTH_KEYS)
    if length is not None:
        length = cells.count(length, "the output length", separator)
        if not length:
            raise ValueError("the output length is 0; ask for a token or more, or leave it empty")
    label = cells.label(_take(record, ("label",)), "the label")
    expected = cells.label(_take(record, _EXPECTED_KEYS), "expected")
    model = cells.label(_take(record, ("model",)), "the model")
    body = {name: record.pop(key) for key, name in _BODY_FIELDS.items() if key in record}
    return Row(messages, label, expected, length, model, body)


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
