"""What the tests of servers and telemetry share."""

import contextlib
import json
import time
import urllib.error
import urllib.request
from pathlib import Path

import msgspec
import psutil

from loadtest.runs.sample import Sample
from loadtest.telemetry import sampler
from servers.launch import start as launch

DATA = Path(__file__).parents[1] / "data" / "metrics"
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, body=None, headers=()):
    """The open response, whatever its status."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(
        url, data, {"Content-Type": "application/json", **dict(headers)}
    )
    try:
        return _OPENER.open(request, timeout=120)
    except urllib.error.HTTPError as error:
        return error


def ask(url, body=None, headers=()):
    with fetch(url, body, headers) as response:
        return response.status, json.load(response)


def getter(url):
    def get(path):
        with fetch(url + path) as response:
            return json.load(response) if response.status == 200 else None

    return get


@contextlib.contextmanager
def launched(adapter, folder, **options):
    running = launch.start(adapter, log=folder / "server.log", **{"timeout_s": 120, **options})
    try:
        yield running
    finally:
        running.stop()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def sources(**fields):
    nothing = {"headers": {}, "ca_file": None, "pid": None, "gpu_urls": []}
    return sampler.Sources(
        **{"adapter": "vllm", "model": "m", "interval_s": 0.1} | nothing | fields
    )


def sample_where(condition, **fields):
    """The first sample of a real sampler process that meets the condition."""
    with sampler.start(sources(**fields)) as child:
        for _ in range(300):
            sample = msgspec.json.decode(child.stdout.readline(), type=Sample)
            if condition(sample):
                return sample
    raise AssertionError(f"the last sample was {sample}")
