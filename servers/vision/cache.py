"""Folders that are slow to make and made once: downloads, converted models.

Each is made by a child process, so that the memory the work takes never counts as the server's,
and appears by a rename, so that an interrupted or concurrent start leaves nothing half-written.
"""

import hashlib
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from servers.errors import SetupError, or_else

_MESSAGE_FILE = "message"

# What this process did not find ready. A start that adds nothing here was not truly cold.
misses: list[Path] = []


def folder(kind: str, key: object) -> Path:
    """Where the thing of this kind with this key is kept."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "loadtest" / "vision"
    return root / f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"


def fingerprint(files: Iterable[Path]) -> str:
    """A digest of the files' content."""
    digest = hashlib.sha256()
    for path in files:
        with or_else(f"Cannot read {path}", "Check --model.", OSError), path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def made(target: Path, task: str, *arguments: object) -> Path:
    """`target`, filled first if need be by `task`: a "module:function" that takes a folder."""
    if target.is_dir():
        return target
    misses.append(target)
    with or_else("Cannot write the model cache", "Set XDG_CACHE_HOME to another folder.", OSError):
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="partial-", dir=target.parent)
    with scratch:
        result, message = Path(scratch.name, "result"), Path(scratch.name, _MESSAGE_FILE)
        result.mkdir()
        job = pickle.dumps((task, result, arguments))
        code = subprocess.run([sys.executable, "-P", "-m", __name__], input=job).returncode
        if message.exists():
            raise SetupError(message.read_text())
        if code:
            raise SetupError(
                f"Preparing the model ended with code {code}. Check free memory and disk space."
            )
        try:
            result.rename(target)
        except OSError:
            if not target.is_dir():  # otherwise another server got there first
                raise
    return target


def _work() -> None:
    task, result, arguments = pickle.load(sys.stdin.buffer)
    try:
        pkgutil.resolve_name(task)(result, *arguments)
    except SetupError as error:
        result.with_name(_MESSAGE_FILE).write_text(str(error))
    except ModuleNotFoundError as error:
        cure = f'{error}. In the loadtest checkout, run: pip install ".[vision]"'
        result.with_name(_MESSAGE_FILE).write_text(cure)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    _work()
