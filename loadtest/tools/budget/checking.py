"""msgspec checks a plan's keys and types. This puts its complaints in the plan's own words."""

import difflib
import re
from collections.abc import Callable
from typing import Any, TypeVar, get_args, get_type_hints

import msgspec

from loadtest.files.problems import shown
from servers.errors import SetupError

T = TypeVar("T")

_TYPES = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text in quotes",
    "array": "a list",
    "object": "a table",
}


def checked(value: object, kind: type[T], key: str, price: Callable[[str], float] = float) -> T:
    """`value`, which stands at `key`. `price` reads a Price; our other types have a `parse`."""

    def from_text(wanted: Any, given: object) -> object:
        try:
            return wanted(getattr(wanted, "parse", price)(str(given).strip()))
        except ValueError as expected:
            raise ValueError(f"Expected {expected}, not {shown(given)}") from None

    try:
        # Not strict, since a number or a switch may stand in quotes.
        return msgspec.convert(value, kind, strict=False, dec_hook=from_text)
    except msgspec.ValidationError as error:
        raise SetupError(_reworded(str(error), kind, key)) from None


def key_name(table: str, key: str) -> str:
    key = key if re.fullmatch(r"[\w-]{1,60}", key) else shown(key)
    return f"{table}.{key}" if table else key


def _reworded(complaint: str, kind: Any, key: str) -> str:
    """From the likes of: Object contains unknown field `price` - at `$.spot`."""
    cause, _, path = complaint.partition(" - at `$")
    for step in re.findall(r"\.(\w+)", path):
        key, field = key_name(key, step), get_type_hints(kind).get(step)
        kind = (get_args(field) or [field])[0]  # without its `| None`
    name, known = cause.partition("`")[2][:-1], getattr(kind, "__struct_encode_fields__", ())
    keys_here = f" The keys here are: {', '.join(known)}." if known else ""
    if cause.startswith("Object missing"):
        return f"{key_name(key, name)} is missing. Add it."
    if cause.startswith("Object contains unknown"):
        close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.75)
        guess = f" Did you mean {close[0]}?" if close else ""
        return f"{key_name(key, name)} is not a known key.{guess}{keys_here}"
    expected = cause.removeprefix("Expected ").partition(", got `")[0]
    expected = re.sub(r"^`(\w+).*?`", lambda found: _TYPES[found[1]], expected)
    return f"{key} takes {expected}.{keys_here}"
