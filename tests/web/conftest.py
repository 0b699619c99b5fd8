"""Bare `locust -f scenarios/chat.py`, on loopback, and a headless Chromium to look at it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support import free_port, need

SCENARIOS = Path(__file__).parents[2] / "scenarios"
QUICK = ("--warmup-time", "0.2s", "--input-tokens", "16", "--output-tokens", "8")


class Locust:
    def __init__(self, folder, flags, file, base, environment):
        self.folder, self.port, self.log = folder, free_port(), folder / "locust.log"
        self.url = f"http://127.0.0.1:{self.port}{base}/"
        port = str(free_port())
        command = [sys.executable, "-m", "locust", "-f", str(file), "--web-port", str(self.port)]
        command += ["--master-bind-port", port, "--master-port", port, "--out", "run"]
        command += ["--web-base-path", base] if base else []
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *flags],
                cwd=folder,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def ask(self, path, form=None, headers=None):
        """The status, the text and the headers."""
        data = None if form is None else urllib.parse.urlencode(form).encode()
        request = urllib.request.Request(self.url + path, data, headers or {})
        try:
            answer = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as refusal:
            answer = refusal
        with answer:
            return answer.status, answer.read().decode(), answer.headers

    def json(self, path, form=None, headers=None):
        return json.loads(self.ask(path, form, headers)[1])

    def until(self, holds):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and self.process.poll() is None:
            with suppress(OSError):
                if found := holds():
                    return found
            time.sleep(0.1)
        raise AssertionError(self.log.read_text())

    def until_shown(self, words):
        self.until(lambda: words in self.json("loadtest/live")["html"])

    def summary(self, name="run"):
        return json.loads((self.folder / name / "summary.json").read_text())

    def end(self, number):
        """Ctrl-C goes to the whole family, as from a terminal. Nothing may outlive Locust."""
        family = psutil.Process(self.process.pid).children(recursive=True)
        (os.killpg if number == signal.SIGINT else os.kill)(self.process.pid, number)
        code = self.process.wait(30)
        alive = psutil.wait_procs(family, timeout=5)[1]
        assert not [member for member in alive if member.status() != psutil.STATUS_ZOMBIE]
        assert "Traceback" not in self.log.read_text()
        return code


@contextmanager
def locusts(tmp_path):
    started = []

    def start(*more, file=SCENARIOS / "chat.py", flags=QUICK, base="", environment=None, wait=True):
        started.append(one := Locust(tmp_path, [*flags, *more], file, base, environment or {}))
        if wait:
            one.until(lambda: one.ask("worker-count"))
        return one

    try:
        yield start
    finally:
        for one in started:
            if one.process.poll() is None:
                os.killpg(one.process.pid, signal.SIGKILL)
                one.process.wait()


@pytest.fixture
def locust(tmp_path):
    with locusts(tmp_path) as start:
        yield start


@pytest.fixture(scope="module")
def idle_locust(tmp_path_factory):
    """For the tests in which no run ever begins."""
    with locusts(tmp_path_factory.mktemp("idle")) as start:
        yield start()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    need(program, "Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(viewport={"width": 1400, "height": 1000}), []
    page.set_default_timeout(30_000)
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert errors == []
