"""Looks into the Python environment that `--server-python` names, without importing the server."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from servers.errors import SetupError, or_else

_PROBE_S = 60  # it imports no server, but the environment may be on a slow disk
_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.metadata, importlib.util
if importlib.util.find_spec(sys.argv[1]):
    print("importable")
if any(importlib.metadata.distributions(name=sys.argv[1])):
    print("distributed")
if hasattr(sys.flags, "safe_path"):
    print("safe_path")
"""


@dataclass(frozen=True)
class Interpreter:
    """A Python that can import a server's package."""

    # The command up to and including `-m`.
    run_module: list[str]
    # PATH as if its environment were active: servers compile kernels with tools installed there.
    path: str
    # False for a rebuild that is published under another name than the package's.
    makers_build: bool


def interpreter_with(package: str, python: str) -> Interpreter:
    """Checks that `python` has `package`."""
    program, asked = shutil.which(python) or python, ["-c", _PROBE, package]
    with or_else(f"--server-python {python} did not run", "Give the path of a Python."):
        ran = subprocess.run([program, *asked], input=b"", capture_output=True, timeout=_PROBE_S)
    found = ran.stdout.split()
    if b"importable" not in found:
        raise SetupError(
            f"{package} is not installed for {python}. Run `pip install {package}`, "
            "or name a Python that has it with --server-python."
        )
    return Interpreter(
        run_module=[program, "-P", "-m"] if b"safe_path" in found else [program, "-m"],
        path=os.pathsep.join([str(Path(program).absolute().parent), *os.get_exec_path()]),
        makers_build=b"distributed" in found,
    )
