"""A view of a plan's table before it is checked, for from_run.py to see what it leaves out."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from loadtest.tools.budget.checking import key_name
from loadtest.tools.budget.plan import run_path

T = TypeVar("T")


class Keys:
    def __init__(self, table: dict[str, Any], path: str, _: None) -> None:
        self._table, self.path = table, path

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def name(self, key: str) -> str:
        return key_name(self.path, key)

    def is_table(self, key: str) -> bool:
        return isinstance(self._table.get(key), dict)

    def table(self, key: str, _: None) -> "Keys":
        return Keys(self._table.get(key, {}), self.name(key), None)

    def get(self, key: str, parse: Callable[[str], T]) -> T | None:
        return parse(str(self._table[key]).strip()) if key in self else None


def switch(text: str) -> bool:
    """What msgspec takes for true."""
    return text.lower() in ("true", "1")


def run_folder(keys: Keys, folder: Path) -> Path | None:
    return keys.get("run", lambda run: run_path(run, folder))
