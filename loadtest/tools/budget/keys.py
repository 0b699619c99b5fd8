"""Reading one table of a plan, so that every complaint names its key."""

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any, TypeVar

from loadtest.config import units
from loadtest.files.problems import shown
from servers.errors import SetupError

T = TypeVar("T")
_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


class Keys:
    """`known` is None for a table whose keys are names that the user chooses."""

    def __init__(self, table: dict[str, Any], path: str, known: Sequence[str] | None) -> None:
        self._table, self.path = table, path
        for key in table:
            if known is not None and key not in known:
                close = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.75)
                guess = f"Did you mean {close[0]}? " if close else ""
                raise SetupError(
                    f"{self.name(key)} is not a known key. {guess}"
                    f"The keys here are: {', '.join(known)}."
                )
            if not key.strip():
                raise SetupError(f"{self.name(key)} is an empty name. Give it one.")

    def __contains__(self, key: str) -> bool:
        return key in self._table

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def name(self, key: str) -> str:
        key = key if re.fullmatch(r"[\w-]{1,60}", key) else shown(key)
        return f"{self.path}.{key}" if self.path else key

    def is_table(self, key: str) -> bool:
        return isinstance(self._table.get(key), dict)

    def table(self, key: str, known: Sequence[str] | None) -> "Keys":
        """An absent table is an empty one."""
        if key in self and not self.is_table(key):
            holding = f" with {', '.join(known)}" if known else ""
            raise SetupError(f"{self.name(key)} must be a table, [{self.name(key)}]{holding}.")
        return Keys(self._table.get(key, {}), self.name(key), known)

    def get(self, key: str, parse: Callable[[str], T]) -> T | None:
        return self.need(key, parse) if key in self else None

    def need(self, key: str, parse: Callable[[str], T]) -> T:
        if key not in self:
            raise SetupError(f"{self.name(key)} is missing. Add it.")
        return _parsed(self.name(key), self._table[key], parse)

    def each(self, key: str, parse: Callable[[str], T], length: int) -> list[T]:
        values = self._table[key]
        if not isinstance(values, list) or len(values) != length:
            found = f"{len(values)}" if isinstance(values, list) else shown(values)
            raise SetupError(f"{self.name(key)} takes a list of {length} numbers, not {found}.")
        return [_parsed(self.name(key), value, parse) for value in values]


def _parsed(name: str, value: object, parse: Callable[[str], T]) -> T:
    if isinstance(value, dict | list):
        raise SetupError(f"{name} takes one value, not a list or a table.")
    try:
        return parse(str(value).strip())
    except ValueError as expected:
        raise SetupError(f"{name} takes {expected}, not {shown(value)}.") from None


def count(text: str) -> float:
    """7e9 or "7B"."""
    match = re.fullmatch(r"(\d+\.?\d*(?:E\+?\d{1,2})?)\s*([KMBT]?)", text.upper())
    if not match or not 1 <= (value := Decimal(match[1]) * _SUFFIXES[match[2]]) <= 10**18:
        raise ValueError('a count such as 7e9, "350M", "7B" or "1.5T"')
    return float(value)


def divisor(text: str) -> float:
    if (value := units.positive(text)) < 1e-6:
        raise ValueError("a number of 0.000001 or more")
    return value


def share(low: float = 0, high: float = 1) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= (value := units.percent(text)) <= high:
                return value
        except ValueError:
            pass
        raise ValueError(
            f'a percentage from {low * 100:g}% to {high * 100:g}%, in quotes with its sign ("18%")'
        )

    return parse


def switch(text: str) -> bool:
    return units.one_of("true", "false")(text) == "true"
