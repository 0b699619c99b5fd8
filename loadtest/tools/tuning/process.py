"""One `loadtest run` as a child process, which ends on time and leaves nothing running.

The run launches its own server and stops it. What is added here is a deadline, and the wait for
the last of its processes, since the next trial must have the whole machine.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from loadtest.tools.tuning.plan import STOP_S


def run_child(arguments: Sequence[str], output: Path, limit_s: float, directory: str) -> int | None:
    """The exit code, or None if it had to be stopped. `arguments` follow `loadtest run`.

    On Ctrl-C it ends the child too, and then raises.
    """
    command = [sys.executable, "-P", "-m", "loadtest", "run", *arguments]
    with output.open("wb") as file:
        # In its own session, so that Ctrl-C reaches it once, from here.
        child = subprocess.Popen(
            [*command, f"--loadtest-caller={os.getpid()}"],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            cwd=directory,
            env={**os.environ, "COLUMNS": "1000"},  # so that a message stays on one line
            start_new_session=True,
        )
    try:
        return child.wait(limit_s)
    except subprocess.TimeoutExpired:
        return None
    finally:
        _stop(child)


def _stop(child: "subprocess.Popen[bytes]") -> None:
    if child.poll() is not None:
        return
    family = psutil.Process(child.pid).children(recursive=True)
    try:
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(STOP_S)
    finally:
        child.kill()
        child.wait()
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=1)
