"""What a run was made with: versions, hardware and the command that repeats it."""

import os
import platform
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil

from loadtest.config.bundled import is_bundled
from loadtest.config.options import OPTIONS


def versions() -> dict[str, str]:
    return {
        "loadtest": version("inference-loadtest"),
        "locust": version("locust"),
        "python": platform.python_version(),
    }


def hardware() -> dict[str, str]:
    processor = platform.machine()
    with suppress(OSError):
        if named := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            processor = named[1]
    return {
        "generator system": f"{platform.system()} {platform.release()}",
        "generator processor": f"{os.cpu_count()} cores, {processor}",
        "generator memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
    }


def command(file: str, flags: Mapping[str, str], processes: int | None) -> str:
    """`flags` must already be free of keys."""
    words = ["loadtest", "run", Path(file).stem if is_bundled(file) else os.path.relpath(file)]
    for name, text in flags.items():
        for value in text.split("\n") if name == "header" else [text]:
            if name in OPTIONS and not OPTIONS[name].metavar:
                words.append(f"--{name}")
            else:
                words += [f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value]
    return shlex.join(words + (["--processes", str(processes)] if processes else []))
