"""Samples the server from a process of its own, so that no reading can delay a token's timing."""

import subprocess
import sys

import msgspec


class Sources(msgspec.Struct):
    """What to read. `headers` go to `metrics_url` only."""

    adapter: str
    model: str
    metrics_url: str | None
    headers: dict[str, str]
    ca_file: str | None
    pid: int | None
    gpu_urls: list[str]
    interval_s: float = 0.5


def start(sources: Sources) -> "subprocess.Popen[bytes]":
    """A child that prints a JSON `Sample` line each interval, and ends when its input is closed."""
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "loadtest.telemetry.sampling"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert child.stdin
    # Not as an argument, where any user of the machine could read the keys.
    child.stdin.write(msgspec.json.encode(sources) + b"\n")
    child.stdin.flush()
    return child
