"""Flags as one would type them, from a config file or from values. Any name is taken for one."""

import io
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from loadtest.config.targets import targets_text
from loadtest.files.problems import at_line, shown
from loadtest.files.text import read_text
from loadtest.files.toml import parse_toml
from servers.errors import SetupError

_Entry = tuple[int, str, Any]

_TABLES = (("loadtest",), ("tool", "loadtest"), ("tool", "locust"), ("locust",))
_TARGETS = "targets"
_PYPROJECTS = ("project", "build-system", "dependency-groups")


def read_config(path: str) -> dict[str, str | bool]:
    return _flags(_entries(read_text(path), path), path)


def flag_name(key: str) -> str:
    return key.strip().lstrip("-").replace("_", "-").lower()


def as_typed(flag: str, value: object) -> str:
    """The text for a value of TOML's or of Python's."""
    if isinstance(value, Mapping):
        headers = "\n".join(f"{name}: {text}" for name, text in value.items())
        return headers if flag == "header" else json.dumps(value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        parts = [as_typed(flag, part) for part in value]
        joint = {"header": "\n", "target": " "}.get(flag, ",")
        return shlex.join(parts) if flag == "server-args" else joint.join(parts)
    if isinstance(value, timedelta):
        return f"{value.total_seconds()}s"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _flags(entries: Iterable[_Entry], path: str) -> dict[str, str | bool]:
    flags: dict[str, str | bool] = {}
    lines: dict[str, int] = {}
    for line, key, value in entries:
        flag = flag_name(key)
        if flag == _TARGETS and isinstance(value, dict):
            flag, value = "target", _as_targets(value, path, line)
        if flag in flags:
            cause = f"{shown(flag)} is already set on line {lines[flag]}; keep one, or use a [list]"
            raise at_line(path, line, cause)
        items = value if isinstance(value, list) else [value]
        if any(item is None or isinstance(item, dict | list) for item in items):
            raise at_line(path, line, f"{shown(flag)} must be text, a number or a list of those")
        flags[flag] = value if isinstance(value, bool) else as_typed(flag, value)
        lines[flag] = line
    return flags


def _as_targets(tables: dict[str, Any], path: str, line: int) -> str:
    if not all(isinstance(table, dict) for table in tables.values()):
        raise at_line(path, line, "each target needs a table of its own, such as [targets.ranker]")
    own = {n: _flags(((line, f, v) for f, v in t.items()), path) for n, t in tables.items()}
    return targets_text({n: {f: str(v) for f, v in flags.items()} for n, flags in own.items()})


def _entries(text: str, path: str) -> Iterator[_Entry]:
    """Like Locust, goes by the name; but TOML under another name is still read as TOML."""
    suffix = Path(path).suffix.lower()
    if suffix == ".toml" or re.search(
        r"^[ \t]*\[(tool|targets)\.|=\s*(\[\s*$|\"\"\"|''')", text, re.MULTILINE
    ):
        try:
            return _toml_entries(parse_toml(text, path), text, path)
        except SetupError:
            if suffix == ".toml":
                raise
    return _conf_entries(text, path)


def _toml_entries(document: dict[str, Any], text: str, path: str) -> Iterator[_Entry]:
    tables = []
    for names in _TABLES:
        table: Any = document
        for name in names:
            found = table.items() if isinstance(table, dict) else ()
            table = next((value for key, value in found if key.lower() == name), None)
        if isinstance(table, dict):
            tables.append(table)
    for name, value in document.items():
        if name.lower() == _TARGETS or not isinstance(value, dict):
            continue
        for table_name in [f"tool.{tool}" for tool in value] if name.lower() == "tool" else [name]:
            if not _is_read_or_anothers(table_name.lower(), bool(tables)):
                raise at_line(
                    path,
                    _line_of(table_name, text, 0),
                    f"{shown(table_name)} is a table that is not read; "
                    "put the settings at the top, or under [loadtest] or [tool.locust]",
                )
    if tables:
        top = {k: v for k, v in document.items() if k.lower() == _TARGETS or type(v) is not dict}
        tables.insert(0, top)
    seen: dict[str, int] = {}
    for table in tables or [document]:
        for key, value in table.items():
            seen[key] = _line_of(key, text, seen.get(key, 0))
            yield seen[key], key, value


def _is_read_or_anothers(table: str, beside_ours: bool) -> bool:
    """A pyproject.toml has other tools' tables. One that is named after this tool is a slip."""
    if tuple(table.split(".")) in _TABLES:
        return True
    anothers = table in _PYPROJECTS or table.startswith("tool.")
    return beside_ours and anothers and not re.search("load.?test|locust", table)


def _line_of(key: str, text: str, after: int) -> int:
    """tomllib keeps no positions, so the key is looked up again."""
    pattern = re.compile(rf"""[\s\["']*(?:[\w-]+\.)*{re.escape(key)}["']?\s*[=.\]]""")
    lines = enumerate(text.split("\n"), 1)
    return next((number for number, line in lines if number > after and pattern.match(line)), 1)


def _conf_entries(text: str, path: str) -> Iterator[_Entry]:
    """By Locust's own parser, a line at a time, so that a message can name the line."""
    import configargparse  # here, because importing it patches argparse

    for number, line in enumerate(text.split("\n"), 1):
        if line.lstrip().startswith("```"):
            continue
        try:
            found = configargparse.DefaultConfigFileParser().parse(io.StringIO(line))
        except configargparse.ConfigFileParserException:
            raise at_line(path, number, "this is not a setting; write `name = value`") from None
        for key, value in found.items():
            try:
                yield number, key, _conf_value(value)
            except ValueError as error:
                raise at_line(path, number, f"at {shown(key)}, {error}") from None


def _conf_value(value: Any) -> Any:
    """The parser leaves quotes on a list's items, and a word processor's on any value."""
    if isinstance(value, list):
        return [_unquoted(item) if isinstance(item, str) else item for item in value]
    if value.startswith(("'", '"')) and value.count(value[0]) == 1:
        raise ValueError("the quote is never closed")
    if value.startswith("[") and "]" not in value:
        raise ValueError("the list is never closed; write it on one line")
    return {"true": True, "false": False}.get(value.lower(), _unquoted(value))


def _unquoted(text: str) -> str:
    return text[1:-1] if text[:1] + text[-1:] in ('""', "''", "“”") else text
