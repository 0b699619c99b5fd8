"""msgspec checks a plan's keys and types. This puts its complaints in the plan's own words."""

import difflib
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_args

import msgspec

from loadtest.files.problems import shown
from servers.errors import SetupError

T = TypeVar("T")
Parsers = Mapping[type, Callable[[str], object]]

_COMPLAINT = re.compile(r"(.*?)(?:, got `\w+`)?(?: - at `\$([\w.]*)[^`]*`)?", re.DOTALL)
_TYPES = {
    "int": "a whole number",
    "bool": "true or false",
    "str": "text in quotes",
    "array": "a list",
    "object": "a table",
}


def checked(value: object, kind: type[T], key: str, parsers: Parsers | None = None) -> T:
    """`value`, which stands at `key`. A type that is not in `parsers` has its own `parse`."""

    def from_text(wanted: Any, given: object) -> object:
        parse = (parsers or {}).get(wanted) or wanted.parse
        if isinstance(given, dict | list):
            raise ValueError("Expected one value, not a list or a table")
        try:
            return wanted(parse(str(given).strip()))
        except ValueError as expected:
            raise ValueError(f"Expected {expected}, not {shown(given)}") from None

    try:
        # Not strict, since a whole number or a switch may stand in quotes.
        return msgspec.convert(value, kind, strict=False, dec_hook=from_text)
    except msgspec.ValidationError as error:
        raise SetupError(_reworded(str(error), kind, key)) from None


def named_entries(document: Mapping[str, Any], group: str, within: str = "") -> dict[str, Any]:
    """The entries of a table such as [serving], whose names the user chooses."""
    key = key_name(within, group)
    entries = checked(document.get(group, {}), dict[str, Any], key)
    if not all(map(str.strip, entries)):
        raise SetupError(f"{key} holds an empty name. Give it one.")
    return entries


def key_name(table: str, key: str) -> str:
    key = key if re.fullmatch(r"[\w-]{1,60}", key) else shown(key)
    return f"{table}.{key}" if table else key


def _reworded(complaint: str, kind: Any, key: str) -> str:
    parts = _COMPLAINT.fullmatch(complaint)
    assert parts
    cause, path = parts.groups("")
    for step in path.split(".")[1:]:
        key, field = key_name(key, step), _fields(kind)[step]
        kind = (get_args(field) or [field])[0]  # without its `| None`
    name = cause.partition("`")[2][:-1]
    if cause.startswith("Object missing"):
        return f"{key_name(key, name)} is missing. Add it."
    if cause.startswith("Object contains unknown"):
        close = difflib.get_close_matches(name.lower(), _fields(kind), n=1, cutoff=0.75)
        guess = f"Did you mean {close[0]}? " if close else ""
        known = ", ".join(_fields(kind))
        return f"{key_name(key, name)} is not a known key. {guess}The keys here are: {known}."
    if cause.startswith("Expected `object") and hasattr(kind, "__struct_fields__"):
        return f"{key} must be a table, [{key}] with {', '.join(_fields(kind))}."
    expected = re.sub(r"^`(\w+)[^`]*`", lambda m: _TYPES[m[1]], cause.removeprefix("Expected "))
    return f"{key} takes {expected}."


def _fields(table: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.encode_name: field.type for field in msgspec.structs.fields(table)}
