"""Recorded traffic: when each request came, and how long its prompt and answer were."""

import re
from array import array
from itertools import chain

import msgspec
import numpy as np
from numpy.typing import NDArray

from loadtest.files import Records, read_records
from loadtest.files.cells import count
from loadtest.files.problems import at_line, listed, shown
from loadtest.files.records import Record, no_rows
from loadtest.files.text import TextFile
from loadtest.files.times import NUMBER, TimeColumn
from servers.errors import SetupError

_UNITS_S = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0),
    **dict.fromkeys(("ms", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "μs", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nanoseconds"), 1e-9),
    **dict.fromkeys(("min", "minutes"), 60.0),
}
_TIME_NAMES = (
    *("timestamp", "time", "at", "arrival", "arrivaltime", "arrivedat", "starttime", "start"),
    *("requesttime", "createdat", "datetime", "offset", "ts", "t"),
)
# Each key of a time column, with its unit in seconds if the name states one.
TIME_KEYS: dict[str, float | None] = {
    **{name + unit: size for name in _TIME_NAMES for unit, size in _UNITS_S.items()},
    "seconds": 1.0,
    **dict.fromkeys((*_TIME_NAMES, "timestamps", "date")),
}
_SIZES = ("tokens", "length", "len")
INPUT_KEYS = (
    *(side + size for side in ("input", "prompt", "context", "request") for size in _SIZES),
    *("numprefilltokens", "isl", "input"),
)
OUTPUT_KEYS = (
    *(side + size for side in ("output", "completion", "generated", "response") for size in _SIZES),
    *("numdecodetokens", "osl", "output", "maxtokens"),
)
COLUMN_KEYS = frozenset((*TIME_KEYS, *INPUT_KEYS, *OUTPUT_KEYS, "hashids"))
_NEEDS = "a trace needs a header such as `time_s,input_tokens,output_tokens`"

_LAYOUTS = {
    ("timestamp", "contexttokens", "generatedtokens"): "Azure",
    ("timestamp", "requesttokens", "responsetokens"): "BurstGPT",
    ("timestamp", "inputlength", "outputlength"): "Mooncake",
}
_MOONCAKE_BLOCK_TOKENS = 512


class Trace(msgspec.Struct, frozen=True):
    """Requests in time order. Request i has `block_ids[block_offsets[i]:block_offsets[i + 1]]`."""

    layout: str
    warnings: list[str]
    at_s: NDArray[np.float64]
    input_tokens: NDArray[np.int32]
    output_tokens: NDArray[np.int32]
    block_ids: NDArray[np.int64] | None = None
    block_offsets: NDArray[np.int64] | None = None
    block_tokens: int | None = None


def read_trace(path: str) -> Trace:
    records = read_records(path, COLUMN_KEYS, _NEEDS)
    file, separator = records.file, records.separator
    first = next(records.rows, None)
    if first is None:
        raise no_rows(path)
    time_key, input_key, output_key = keys = _columns(records, *first)
    time_name, input_name, output_name = (records.names[key] for key in keys)
    # A spreadsheet often keeps the day in a column of its own.
    day_apart = time_key != "date" and "date" in first[1] and _is_clock(first[1][time_key])

    # Typed arrays, because a million rows of Python objects would take hundreds of megabytes.
    times = TimeColumn(file, time_name, separator)
    inputs, outputs, ids, ends = array("i"), array("i"), array("q"), array("q", [0])
    for line, record in chain([first], records.rows):
        try:
            time = record.get(time_key)
            times.add(f"{record.get('date')} {time}" if day_apart else time, line)
            inputs.append(count(record.get(input_key), input_name, separator))
            outputs.append(count(record.get(output_key), output_name, separator))
            if blocks := record.get("hashids"):
                _append_blocks(ids, blocks)
            ends.append(len(ids))
        except ValueError as error:
            raise at_line(path, line, str(error)) from None

    layout = _LAYOUTS.get(keys, "trace")
    if layout == "Mooncake" and not ids and not records.format.startswith("JSON"):
        layout = "trace"
    values = times.values()
    unit_s = 1.0
    if times.kind == NUMBER:
        unit_s = TIME_KEYS[time_key] or _unstated_unit_s(file, time_name, values, layout, bool(ids))
    # Microseconds are finer than any replay, and rounding to them hides the noise of subtraction.
    at_s = np.round((values - values.min()) * unit_s, 6)
    trace = Trace(
        f"{layout} ({records.format})",
        file.warnings,
        at_s,
        np.frombuffer(inputs, np.int32),
        np.frombuffer(outputs, np.int32),
    )
    if ids:
        offsets = np.frombuffer(ends, np.int64)
        trace = msgspec.structs.replace(
            trace,
            block_ids=np.frombuffer(ids, np.int64),
            block_offsets=offsets,
            block_tokens=_block_tokens(file, trace.input_tokens, np.diff(offsets)),
        )
    for side, tokens in (("input", trace.input_tokens), ("output", trace.output_tokens)):
        if zeros := np.count_nonzero(tokens == 0):
            file.warn(f"{zeros:,} of {len(at_s):,} rows have 0 {side} tokens; replay uses 1")
    if len(at_s) > 1 and not at_s.any():
        file.warn("every row has the same time, so all requests leave at once")
    return _in_time_order(trace) if (np.diff(at_s) < 0).any() else trace


def _is_clock(value: object) -> bool:
    return bool(re.match(r"\d\d?:\d\d", str(value)))


def _columns(records: Records, line: int, record: Record) -> tuple[str, str, str]:
    chosen = []
    for what, keys in (("time", TIME_KEYS), ("input", INPUT_KEYS), ("output", OUTPUT_KEYS)):
        present = [key for key in keys if key in record]
        if not present:
            found = listed([records.names.get(key) or record[key] for key in record], 10)
            raise at_line(records.file.path, line, f"no {what} column among {found}; {_NEEDS}")
        if others := [records.names[key] for key in present[1:] if key != "date"]:
            name = shown(records.names[present[0]])
            records.file.warn(f"the {what} is read from {name}, not from {listed(others)}")
        chosen.append(present[0])
    return chosen[0], chosen[1], chosen[2]


def _unstated_unit_s(
    file: TextFile, name: str, values: NDArray[np.float64], layout: str, has_blocks: bool
) -> float:
    cure = "name the column `time_s` or `time_ms` to state the unit"
    # From 2001 to 2096, Unix time has a different number of digits in each unit.
    for unit in ("seconds", "milliseconds", "microseconds", "nanoseconds"):
        if values.min() * _UNITS_S[unit] >= 1e9 and values.max() * _UNITS_S[unit] < 4e9:
            file.warn(f"{shown(name)} is read as Unix time in {unit}; {cure}")
            return _UNITS_S[unit]
    if layout == "BurstGPT":
        return 1.0
    if layout == "Mooncake":
        # Other traces borrow Mooncake's keys and count in seconds.
        if not has_blocks or (values % 1).any():
            file.warn(f"{shown(name)} is read as milliseconds, as in Mooncake; {cure}")
        return 1e-3
    if values.max() >= 4e9:
        raise SetupError(f"{file.path}: {shown(name)} reaches {values.max():.0f}; {cure}")
    file.warn(f"{shown(name)} is read as seconds; {cure}")
    return 1.0


def _append_blocks(ids: "array[int]", blocks: object) -> None:
    try:
        ids.fromlist(blocks)  # type: ignore[arg-type]
    except (TypeError, OverflowError):
        # A list in a CSV cell, numbers stored as text, or unsigned 64-bit hashes.
        for item in re.findall(r"""[^\s,;\[\]'"]+""", str(blocks)):
            if not re.fullmatch(r"-?\d{1,40}(\.0)?", item):
                raise ValueError(f"hash_ids holds {shown(item)}; use whole numbers") from None
            ids.append((int(item.removesuffix(".0")) + 2**63) % 2**64 - 2**63)


def _block_tokens(file: TextFile, tokens: NDArray[np.int32], blocks: NDArray[np.int64]) -> int:
    """Mooncake's size if the rows agree with it, or else the power of two that they agree with."""
    tokens, blocks = tokens[blocks > 0], blocks[blocks > 0]
    for size in (_MOONCAKE_BLOCK_TOKENS, *(2**power for power in range(13))):
        if (np.abs(blocks * size - tokens) < size).all():
            if size != _MOONCAKE_BLOCK_TOKENS:
                file.warn(f"each of hash_ids stands for {size} tokens here, not Mooncake's 512")
            return size
    file.warn("hash_ids do not fit the input lengths; each is taken as 512 tokens of the prompt")
    return _MOONCAKE_BLOCK_TOKENS


def _in_time_order(trace: Trace) -> Trace:
    order = np.argsort(trace.at_s, kind="stable")
    ids, offsets = trace.block_ids, trace.block_offsets
    if ids is not None and offsets is not None:
        starts, sizes = offsets[order], np.diff(offsets)[order]
        offsets = np.concatenate(([0], np.cumsum(sizes)))
        unsorted, ids = ids, np.empty_like(ids)
        # In slices, so that the index is never as large as the blocks themselves.
        for low in range(0, len(order), 10_000):
            high = min(low + 10_000, len(order))
            shift = np.repeat(starts[low:high] - offsets[low:high], sizes[low:high])
            places = np.arange(offsets[low], offsets[high])
            ids[places] = unsorted[places + shift]
    return msgspec.structs.replace(
        trace,
        at_s=trace.at_s[order],
        input_tokens=trace.input_tokens[order],
        output_tokens=trace.output_tokens[order],
        block_ids=ids,
        block_offsets=offsets,
    )
