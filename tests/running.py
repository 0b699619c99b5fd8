"""Running the command as a user does, and the servers to aim it at."""

import contextlib
import csv
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import free_port, need

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
SHORT = "--stage-time 2s --warmup-time 0.5s"


@dataclass
class Outcome:
    code: int
    text: str
    folder: Path

    @property
    def summary(self):
        assert (self.folder / "summary.json").exists(), self.text
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def stages(self):
        """Without any that a busy machine made the run try again."""
        return [stage for stage in self.summary["stages"] if not stage["set_aside"]]

    @property
    def stage(self):
        return self.stages[0]

    def requests(self):
        """The records of those stages, and so none of the set-up."""
        counted = {stage["index"] for stage in self.stages}
        lines = (self.folder / "requests.jsonl").read_text().splitlines()
        return [record for record in map(json.loads, lines) if record["stage"] in counted]


class Started:
    """A command that is running, with its output in a file so that no pipe can fill up."""

    def __init__(self, command, cwd, env=None, out="run", prefix=(), **popen):
        words = shlex.split(command)
        self.folder, self._log = cwd / (out or ""), cwd / f"{Path(out or 'command').name}.log"
        environment = {k: v for k, v in os.environ.items() if k != "OPENAI_API_KEY"} | (env or {})
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, BIN / words[0], *words[1:], *(["--out", out] if out else [])],
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **popen,
            )

    @property
    def text(self):
        return self._log.read_text()

    def wait_for(self, text, timeout_s=60):
        deadline = time.monotonic() + timeout_s
        while text not in self.text:
            if time.monotonic() > deadline:
                self.process.kill()
            assert self.process.poll() is None, self.text
            time.sleep(0.05)

    def finish(self, timeout_s=200):
        try:
            code = self.process.wait(timeout_s)
        finally:
            self.process.kill()
        assert "Traceback" not in self.text, self.text
        return Outcome(code, self.text, self.folder)


def run(command, cwd, **options):
    return Started(command, cwd, **options).finish()


def wait_for_port(port, process, host="127.0.0.1"):
    deadline = time.monotonic() + 60
    while True:
        with contextlib.suppress(OSError), socket.create_connection((host, port), 1):
            return
        assert process.poll() is None and time.monotonic() < deadline, "the server did not start"
        time.sleep(0.02)


@contextlib.contextmanager
def serving(argv, port, host="127.0.0.1", **popen):
    process = subprocess.Popen(list(map(str, argv)), stdout=subprocess.DEVNULL, **popen)
    try:
        wait_for_port(port, process, host)
        yield process
    finally:
        process.kill()
        process.wait()


@dataclass
class Server:
    url: str
    port: int
    process: subprocess.Popen
    log: Path | None = None

    def truth(self):
        with self.log.open() as file:
            return [{k: float(v) for k, v in row.items()} for row in csv.DictReader(file)]


@pytest.fixture(scope="session")
def refserver_program(tmp_path_factory):
    need(sys.platform == "linux" and shutil.which("cc"), "the reference server needs Linux and cc")
    program = tmp_path_factory.mktemp("refserver") / "refserver"
    subprocess.run(["cc", "-O2", "-o", program, ROOT / "tests/wire/refserver.c"], check=True)
    return program


@pytest.fixture
def refserver(refserver_program, tmp_path):
    """Starts the server with known timing, which logs the truth."""
    with contextlib.ExitStack() as stack:

        def start(ttft_ms=100, itl_ms=20, slots=1000, port=None):
            port, log = port or free_port(), tmp_path / "truth.csv"
            argv = [refserver_program, port, ttft_ms, itl_ms, slots, log, 300]
            process = stack.enter_context(serving(argv, port))
            return Server(f"http://127.0.0.1:{port}", port, process, log)

        yield start


@pytest.fixture
def simulator():
    with contextlib.ExitStack() as stack:

        def start(args="", env=None, host="127.0.0.1", port=None):
            port = port or free_port()
            argv = [BIN / "loadtest", "serve", "simulator", "--host", host, "--port", port]
            environment = os.environ | (env or {})
            process = stack.enter_context(serving(argv + args.split(), port, host, env=environment))
            return Server(f"http://{f'[{host}]' if ':' in host else host}:{port}", port, process)

        yield start
