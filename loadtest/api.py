"""`loadtest.run()` and `loadtest.load()`.

A run is the `loadtest run` command in a process of its own, because Locust patches the process
that imports it.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from loadtest.config.config_file import as_typed
from loadtest.figures.flat import flat_requests
from loadtest.figures.schema import Summary
from loadtest.runs.folder import SUMMARY, Reader
from loadtest.verdict.summary import exit_code, summarise
from servers.errors import SetupError

_LINES_OF_AN_ERROR = 5  # Locust's own refusals end with their cause


@dataclass(frozen=True)
class Run:
    """A run folder, as it was last judged."""

    path: Path
    exit_code: int
    summary: dict[str, Any] = field(repr=False)
    _figures: Summary = field(repr=False, compare=False)

    def requests(self) -> list[dict[str, Any]]:
        """A flat dict for each request. Those `in_window` give their stage's percentiles."""
        return list(flat_requests(self.path, self._figures))


def load(path: str | os.PathLike[str]) -> Run:
    """Open a run folder, and change nothing in it. Raises SetupError if it is not one."""
    folder = Path(path).expanduser().resolve()
    Reader(folder).run()  # for its refusals
    try:
        text = (folder / SUMMARY).read_bytes()
        figures = msgspec.json.decode(text, type=Summary)
    except (OSError, ValueError):  # as after a kill
        figures = summarise(folder)
        text = msgspec.json.encode(figures)
    return Run(folder, exit_code(figures), json.loads(text), figures)


def run(scenario: str | os.PathLike[str], /, **flags: object) -> Run:
    """Run a bundled scenario or a locustfile, with flags as keywords: `stage_time="30s"`.

    A missed SLO is a result, in `exit_code`. A run that cannot start raises SetupError.
    """
    with tempfile.TemporaryDirectory() as scratch:
        note = Path(scratch, "ending.json")
        command = [sys.executable, "-P", "-m", "loadtest", "run", os.fspath(scenario)]
        ours = [f"--loadtest-ending-to={note}", f"--loadtest-caller={os.getpid()}"]
        said = _relay([*command, *_arguments(flags), *ours])
        ending = json.loads(note.read_text()) if note.exists() else {}
    if not ending.get("folder"):
        raise SetupError(ending.get("problem") or said or "The run ended before it started.")
    return load(ending["folder"])


def _arguments(flags: Mapping[str, object]) -> Iterator[str]:
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if flag == "target" and isinstance(value, Mapping):
            value = shlex.join(word for one in value for word in (one, *_arguments(value[one])))
        if value is True:
            yield f"--{flag}"
        elif value is not None and value is not False:
            yield f"--{flag}={as_typed(flag, value)}"


def _relay(command: list[str]) -> str:
    """Show its output as it comes, in a notebook too, and return the last of it."""
    last: deque[str] = deque(maxlen=_LINES_OF_AN_ERROR)
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, errors="replace", **pipes) as child:
        assert child.stdout
        try:
            for line in child.stdout:
                print(line, end="", file=sys.stderr)
                last.append(line)
        except BaseException:  # the load must stop, and its reports be written
            child.send_signal(signal.SIGINT)
            print(child.communicate()[0], end="", file=sys.stderr)
            raise
    return "".join(last).strip()
