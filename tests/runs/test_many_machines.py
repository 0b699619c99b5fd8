"""Locust's master and workers on separate hosts: network namespaces, each with its own clock."""

import os
import shutil
import subprocess
import sys

import pytest

from loadtest.runs.folder import Reader
from tests.running import ROOT, Started
from tests.support import need

pytestmark = pytest.mark.slow

HUB = "10.213.0.1"


def ip(*words):
    subprocess.run(["ip", *map(str, words)], check=True)


@pytest.fixture
def hosts():
    """Three hosts on a bridge of their own, which is joined to nothing else."""
    names = [f"loadtest{os.getpid()}-{number}" for number in range(3)]
    able = shutil.which("ip") and shutil.which("unshare") and os.geteuid() == 0
    need(
        able and not subprocess.run(["ip", "netns", "add", names[0]]).returncode,
        "needs root and iproute2",
    )
    try:
        ip("-n", names[0], "link", "add", "hub", "type", "bridge")
        ip("-n", names[0], "address", "add", f"{HUB}/24", "dev", "hub")
        for device in ("lo", "hub"):
            ip("-n", names[0], "link", "set", device, "up")
        for number, name in enumerate(names[1:], 2):
            ip("netns", "add", name)
            ip(
                "-n",
                names[0],
                "link",
                "add",
                f"to{number}",
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                name,
            )
            ip("-n", names[0], "link", "set", f"to{number}", "master", "hub", "up")
            ip("-n", name, "address", "add", f"10.213.0.{number}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_workers_split_the_rate_repeat_nothing_and_match_the_servers_totals(hosts, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(f"question {n}" for n in range(500)))
    elsewhere = tmp_path / "elsewhere"  # the workers have no copy of the file
    elsewhere.mkdir()
    locust = f"locust -f {ROOT}/scenarios/chat.py"
    started = [
        Started(f"loadtest serve simulator --host {HUB}", tmp_path, out=None, prefix=hosts[0])
    ]
    try:
        started[0].wait_for("Serving")
        for number, host in enumerate(hosts[1:], 1):
            (folder := elsewhere / str(number)).mkdir()
            own_clock = ["unshare", "--time", f"--monotonic={number * 86400}"]
            command = f"{locust} --worker --master-host {HUB}"
            started.append(Started(command, folder, out=None, prefix=[*host, *own_clock]))
        result = Started(
            f"{locust} --headless --master --master-bind-host {HUB} --expect-workers 2 "
            f"--host {HUB}:8000 --rate 20 --stage-time 4s --warmup-time 1s --dataset prompts.txt "
            "--output-tokens 8 --save-text",
            tmp_path,
            prefix=hosts[0],
        ).finish()
        read = (
            f"import http.client as h; c = h.HTTPConnection('{HUB}:8000');"
            "c.request('GET', '/metrics'); print(c.getresponse().read().decode())"
        )
        page = subprocess.check_output([*hosts[0], sys.executable, "-c", read], text=True)
        assert [worker.finish(30).code for worker in started[1:]] == [0, 0]
    finally:
        for command in started:
            command.process.kill()

    records = result.requests()
    in_window = [record.get("worker", 0) for record in records if 1 <= record["start_s"] < 5]
    assert (in_window.count(0), in_window.count(1), result.stage["requests"]["ok"]) == (40, 40, 80)
    assert len({str(record["prompt"]) for record in records}) == len(records)
    assert 0 < result.stage["ttft_ms"]["p50"] < 500
    everything = list(Reader(result.folder).requests())
    for name, ours in [("prompt", "input_tokens"), ("generation", "output_tokens")]:
        (line,) = [x for x in page.splitlines() if x.startswith(f"vllm:{name}_tokens_total")]
        assert float(line.split()[-1]) == sum(getattr(request, ours) for request in everything)
