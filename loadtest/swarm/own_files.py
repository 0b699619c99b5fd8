"""The files that make up a scenario: its own modules, and whatever their code reads.

`resume` checks that none has changed, and their text shows which flags the scenario can use.
"""

import ast
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_TOP = Path(__file__).absolute().parents[2]
_NOT_THE_USERS = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "scripts")),
    *(f"{_TOP / package}{os.sep}" for package in ("loadtest", "servers")),
    *("/proc/", "/sys/", "/dev/", "/etc/", "<"),
)
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]|\.pyc$")


class OwnFiles:
    """Notes what the scenario's code opens for reading, from its import until `found` is asked."""

    def __init__(self) -> None:
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._watching = True
        sys.addaudithook(self._heard)

    def found(self, locustfiles: Iterable[str]) -> list[str]:
        self._watching = False
        files = {*locustfiles, *_own_modules(), *(self._read - self._written)}
        return sorted({os.path.relpath(file) for file in files if Path(file).is_file()})

    def _heard(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not self._watching or isinstance(arguments[0], int):
            return
        path, frame = os.fsdecode(arguments[0]), inspect.currentframe()
        while frame and not _is_own(frame.f_code.co_filename):
            frame = frame.f_back
        if frame and _is_own(path := str(Path(path).absolute())):
            (self._written if arguments[2] & os.O_ACCMODE else self._read).add(path)


class Source:
    """What the scenario's source names, whether or not it is ever reached."""

    def __init__(self, classes: Iterable[type]) -> None:
        parents = {parent for kind in classes for parent in kind.__mro__}
        theirs = (p for p in parents if not p.__module__.startswith(("loadtest.swarm", "locust.")))
        methods = (member for parent in theirs for member in vars(parent).values())
        files = {method.__code__.co_filename for method in methods if inspect.isfunction(method)}
        paths = map(Path, sorted({*files, *_own_modules()}))
        sources = (path for path in paths if path.suffix == ".py" and path.is_file())
        self._nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_bytes()))]

    def members(self) -> set[str]:
        """Every attribute and keyword, and every name that is given a value."""
        variables = (node for node in self._nodes if isinstance(node, ast.Name))
        names = {node.id for node in variables if isinstance(node.ctx, ast.Store)}
        names |= {node.arg for node in self._nodes if isinstance(node, ast.keyword) and node.arg}
        return names | {node.attr for node in self._nodes if isinstance(node, ast.Attribute)}

    def keywords_of(self, *methods: str) -> list[str]:
        """Those in any call of these, made directly or through `functools.partial`."""
        words: list[ast.keyword] = []
        for call in (node for node in self._nodes if isinstance(node, ast.Call)):
            if any(getattr(f, "attr", "") in methods for f in (call.func, *call.args[:1])):
                words += call.keywords
        return list(dict.fromkeys(word.arg for word in words if word.arg))


def _own_modules() -> list[str]:
    files = (vars(m).get("__file__") for m in list(sys.modules.values()) if inspect.ismodule(m))
    return [file for file in files if isinstance(file, str) and _is_own(file)]


def _is_own(path: str) -> bool:
    return not (path.startswith(_NOT_THE_USERS) or _INSTALLED.search(path))


OWN_FILES = OwnFiles()
