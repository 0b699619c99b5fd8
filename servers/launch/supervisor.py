"""Runs one server for `servers.launch.start`, and sees that no part of it outlives the caller.

Its first line of input is the job, as JSON. It answers with a line of JSON, holding `pid` or
`error`, and ends the server's process tree when its input closes, which the system does even for a
caller that was killed. Its exit code is the server's, or 128 plus the signal that ended it.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import psutil

GRACE_S = 8.0  # Between asking the server to stop and killing it.
_KILL_S = 3.0
_LONGEST_LINE = 65536
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def main() -> int:
    caller = os.getppid()
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        return 1
    job = json.loads(line)
    told_to_stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: told_to_stop.set())
    # Orphans become our children, so a daemon that left the server's group is still found.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        server = subprocess.Popen(
            job["argv"],
            env={**os.environ, "PYTHONUNBUFFERED": "1", **job["env"]},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
    except (OSError, ValueError) as error:
        _answer({"error": getattr(error, "strerror", None) or str(error)})
        return 1
    assert server.stdout
    copier = threading.Thread(
        target=_copy, args=(server.stdout.fileno(), Path(job["log"]), job["secrets"]), daemon=True
    )
    seen: set[psutil.Process] = set()
    try:
        copier.start()
        _answer({"pid": server.pid})
        # A fork of the caller may hold our input open, so the caller's own end is watched too.
        while server.poll() is None and os.getppid() == caller and not told_to_stop.is_set():
            if sys.platform != "linux":  # With no subreaper, orphans must be known beforehand.
                seen = _living(seen)
            if select.select([sys.stdin], [], [], 0.1)[0]:
                break
    finally:
        _end(server, _living(seen))
    copier.join(1)
    code = server.returncode
    return 1 if code is None else code if code >= 0 else 128 - code


def redacted(chunks: Iterable[bytes], secrets: Sequence[str]) -> Iterator[bytes]:
    """The same bytes without the secrets, wherever the chunks were cut."""
    hidden = sorted((os.fsencode(secret) for secret in secrets if secret), key=len, reverse=True)

    def hide(text: bytes) -> bytes:
        for secret in hidden:
            text = text.replace(secret, b"[hidden]")
        return text

    pending = b""
    for chunk in chunks:
        pending += chunk
        cut = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
        if len(pending) - cut > _LONGEST_LINE:
            pending = hide(pending)
            cut = max(0, len(pending) - max(map(len, hidden), default=0))
        yield hide(pending[:cut])
        pending = pending[cut:]
    yield hide(pending)


def _copy(output: int, log: Path, secrets: Sequence[str]) -> None:
    for text in redacted(iter(lambda: os.read(output, 65536), b""), secrets):
        # On a full disk the output must still be read, or the server would block.
        with contextlib.suppress(OSError), log.open("ab") as file:
            file.write(text)


def _end(server: subprocess.Popen[bytes], tree: set[psutil.Process]) -> None:
    if server.poll() is None:
        # The whole group, because a wrapper script does not pass the signal on.
        with contextlib.suppress(OSError):
            os.killpg(server.pid, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_S
        while time.monotonic() < deadline and _group_lives(server.pid, tree):
            time.sleep(0.02)
    deadline = time.monotonic() + _KILL_S
    while (tree := _living(tree)) and time.monotonic() < deadline:
        for process in tree:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
    server.poll()
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _group_lives(group: int, known: set[psutil.Process]) -> bool:
    for process in _living(known):
        with contextlib.suppress(OSError):
            if os.getpgid(process.pid) == group:
                return True
    return False


def _living(known: set[psutil.Process]) -> set[psutil.Process]:
    """Our descendants, and those of `known`, that have not ended."""
    living = set()
    for process in known.union(psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            # A process whose first thread has ended looks like a zombie while the others run.
            if process.is_running() and (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ):
                living.add(process)
    return living


def _answer(message: dict[str, object]) -> None:
    with contextlib.suppress(OSError):  # The caller may be gone already.
        os.write(sys.stdout.fileno(), json.dumps(message).encode() + b"\n")


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


if __name__ == "__main__":
    sys.exit(main())
