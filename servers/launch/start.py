"""Starts a server on loopback, waits until it is ready, and stops it.

This runs inside Locust's patched process, so it waits only in ways that gevent can switch on.
"""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servers.adapter import Adapter, Launch
from servers.errors import SetupError, or_else

_STOP_S = 15.0  # Longer than the supervisor's own limits added up.
_LINES_SHOWN = 8
# Colours, and what vLLM puts before every line, tracebacks included.
_DECORATION = re.compile(
    r"\x1b\[[\d;]*[A-Za-z]|\(\w+ pid=\d+\) ?|[A-Z]+ [\d-]+ [\d:]+ \[[^\]]+:\d+\] ?"
)
_NOISE = re.compile(r"\s|$|usage: |Traceback \(|During handling of |The above exception ")


@dataclass
class Running:
    """A launched server. `pid` is the root of its process tree."""

    url: str
    pid: int
    cold_start_s: float
    _supervisor: "subprocess.Popen[bytes]"

    def exited(self) -> bool:
        return self._supervisor.poll() is not None

    def stop(self) -> None:
        """Ends the whole process tree in bounded time. A second call does nothing."""
        _stop(self._supervisor, self.pid)


def start(
    adapter: Adapter,
    *,
    log: Path,
    timeout_s: float,
    secrets: Sequence[str] = (),
    headers: Mapping[str, str] | None = None,
    python: str | None = None,
    **asked: Any,
) -> Running:
    """Launches the adapter's server, appending its output to `log` without the `secrets`.

    `asked` are further fields of `Launch`.
    """
    if adapter.command is None:
        raise SetupError(
            f"The {adapter.name} adapter cannot launch a server. Start it yourself and give --host."
        )
    port, python = _port(asked.get("args", ())), python or sys.executable
    command = adapter.command(Launch(port=port, python=python, timeout_s=timeout_s, **asked))
    with or_else("Cannot write the server's log", "Check --out.", OSError), log.open("ab") as file:
        log_start = file.tell()
    job = {
        "argv": list(command.argv),
        "env": dict(command.env),
        "log": str(log),
        "secrets": list(secrets),
    }
    # In its own session, Ctrl-C reaches only the caller, which then decides when the server stops.
    supervisor = subprocess.Popen(
        [sys.executable, "-P", "-m", "servers.launch.supervisor"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    pid = None
    try:
        pid = _hand_over(supervisor, job, command.argv[0])
        began = time.monotonic()
        while not _ready(port, adapter.ready_path, headers or {}):
            waited_s = time.monotonic() - began
            if (code := supervisor.poll()) is not None:
                raise SetupError(_why_it_ended(adapter.name, code, log, log_start))
            if waited_s > timeout_s:
                cause = f"{adapter.name} was not ready after {timeout_s:g} s."
                cure = "If it needs longer, raise --start-timeout."
                raise SetupError(_with_log(f"{cause} {cure}", _useful_lines(log, log_start), log))
            time.sleep(min(max(0.02, waited_s / 100), 0.5))
        return Running(f"http://127.0.0.1:{port}", pid, time.monotonic() - began, supervisor)
    except BaseException:
        _stop(supervisor, pid)
        raise


def _port(args: Sequence[str]) -> int:
    """A free port: the one in the user's own arguments, if they name one."""
    named = re.findall(r"(?:^|\0)--port[=\0](\d+)(?=\0|$)", "\0".join(args))
    wanted = int(named[-1]) if named else 0
    with or_else(f"Port {wanted} is in use or not allowed", "Leave --port out of --server-args."):
        probe = socket.create_server(("127.0.0.1", wanted))
    with probe:
        return int(probe.getsockname()[1])


def _hand_over(supervisor: "subprocess.Popen[bytes]", job: object, program: str) -> int:
    assert supervisor.stdin and supervisor.stdout
    with contextlib.suppress(BrokenPipeError):
        supervisor.stdin.write(json.dumps(job).encode() + b"\n")
        supervisor.stdin.flush()
    with supervisor.stdout:
        answer = json.loads(supervisor.stdout.readline() or '{"error": "its supervisor ended"}')
    if "error" in answer:
        raise SetupError(f"Cannot run {program}: {answer['error']}. Check that it is installed.")
    return int(answer["pid"])


def _ready(port: int, path: str, headers: Mapping[str, str]) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", path, headers=dict(headers))
        # Waiting does not cure a refused key; the first real request will explain it.
        return connection.getresponse().status in (200, 204, 401, 403)
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def _stop(supervisor: "subprocess.Popen[bytes]", pid: int | None) -> None:
    assert supervisor.stdin
    first_call = not supervisor.stdin.closed
    with contextlib.suppress(OSError):
        supervisor.stdin.close()
    supervisor.terminate()  # A fork of this process may still hold its input open.
    deadline = time.monotonic() + _STOP_S
    while supervisor.poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)
    supervisor.kill()
    if first_call and pid and supervisor.wait() == -signal.SIGKILL:
        with contextlib.suppress(OSError):  # It had no chance to do this itself.
            os.killpg(pid, signal.SIGKILL)


def _why_it_ended(name: str, code: int, log: Path, log_start: int) -> str:
    lines = _useful_lines(log, log_start)
    if code == 2 and len(lines) == 1:
        return lines[0]
    if code == 128 + signal.SIGKILL:
        cause = f"{name} was killed before it was ready, which usually means too little memory."
    else:
        cause = f"{name} exited with code {code} before it was ready."
    return _with_log(cause, lines, log)


def _with_log(message: str, lines: list[str], log: Path) -> str:
    if not lines:
        return f"{message} It printed nothing."
    return "\n  ".join([f"{message} The end of {log}:", *lines])


def _useful_lines(log: Path, log_start: int) -> list[str]:
    """The last lines of this launch. Stack frames are left out, as they would bury the cause."""
    try:
        with log.open("rb") as file:
            file.seek(max(log_start, log.stat().st_size - 100_000))
            text = file.read(100_000).decode(errors="replace")
    except OSError:
        return []
    lines = _DECORATION.sub("", text).splitlines()
    useful = [line for line in lines if not _NOISE.match(line)] or list(filter(str.strip, lines))
    shown = list(dict.fromkeys(reversed(useful)))[:_LINES_SHOWN][::-1]
    return ["".join(filter(str.isprintable, line[:1000])) for line in shown]
