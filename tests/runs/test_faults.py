"""Whatever goes wrong, the tool ends, keeps each finished stage, and never passes."""

import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import time

import psutil
import pytest

from tests.running import SHORT, Started, run
from tests.servers.tools import eventually, fetch, gone
from tests.support import free_port, need

pytestmark = pytest.mark.slow

TWO_STAGES = (
    "loadtest run chat --concurrency 8,9,10 --stage-time 2s --warmup-time 0.3s --output-tokens 10 "
    "--slo 'e2e_p50<30s' --down-time 3s"
)


def in_second_stage(flags, tmp_path):
    started = Started(f"{TWO_STAGES} {flags}", tmp_path)
    started.wait_for("Stage 2")
    time.sleep(0.7)
    return started, psutil.Process(started.process.pid).children(recursive=True)


def assert_cut_short(result, family, why):
    summary = result.summary
    assert result.code == 4, result.text
    assert summary["complete"] is False and re.search(why, summary["problem"])
    assert summary["verdict"]["result"] == "inconclusive"
    first = summary["stages"][0]
    assert first["seconds"] == 2 and first["requests"]["ok"] > 8
    assert "the run ended" not in str(first["warnings"])
    eventually(lambda: all(gone(process.pid) for process in family))


@pytest.mark.parametrize(
    ("number", "processes"),
    [(signal.SIGINT, "--processes 2"), (signal.SIGTERM, ""), (signal.SIGTERM, "--processes 2")],
)
def test_ctrl_c_and_sigterm(number, processes, tmp_path):
    started, family = in_second_stage(processes, tmp_path)
    (os.killpg if number == signal.SIGINT else os.kill)(started.process.pid, number)
    result = started.finish(60)
    assert_cut_short(result, family, "interrupted")
    assert not any(stage["valid"] for stage in result.summary["stages"][1:])


@pytest.mark.parametrize("processes", ["", "--processes 2"])
def test_after_sigkill_and_a_torn_line_report_rebuilds_the_summary(processes, tmp_path):
    started, family = in_second_stage(processes, tmp_path)
    started.process.kill()
    started.finish()
    with (started.folder / "requests.jsonl").open("a") as file:
        file.write('{"stage":1,"start_s":1.2,"outc')
    result = run("loadtest report run", tmp_path, out=None)
    result.folder = started.folder
    assert_cut_short(result, family, "killed")
    assert "1 damaged line" in str(result.summary["warnings"])


def test_ctrl_c_while_the_server_starts_leaves_no_server(tmp_path):
    slow = tmp_path / "llama-server"
    slow.write_text("#!/bin/sh\nexec sleep 120\n")
    slow.chmod(0o755)
    (tmp_path / "m.gguf").touch()
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    started = Started("loadtest run chat --launch llama.cpp --model m.gguf", tmp_path, env=path)
    parent = psutil.Process(started.process.pid)
    eventually(lambda: any(child.name() == "sleep" for child in parent.children(recursive=True)))
    family = parent.children(recursive=True)
    os.killpg(parent.pid, signal.SIGINT)
    assert started.finish(60).code == 4
    eventually(lambda: all(gone(process.pid) for process in family))


def test_ctrl_c_in_the_first_moments_prints_no_traceback(tmp_path):
    for wait_s in (0.1, 0.3, 0.6, 1.0):
        started = Started("loadtest run chat", tmp_path)
        # Before this, Python itself is still starting.
        own = psutil.Process(started.process.pid)
        eventually(lambda own=own: sum(own.cpu_times()[:2]) > 0.1)
        time.sleep(wait_s)
        os.killpg(own.pid, signal.SIGINT)
        assert started.finish(60).code == 4


def test_a_pause_of_our_own_process_is_no_lost_server(refserver, tmp_path):
    started, _ = in_second_stage(f"--host {refserver().url} --down-time 2s", tmp_path)
    started.process.send_signal(signal.SIGSTOP)
    time.sleep(4)
    started.process.send_signal(signal.SIGCONT)
    assert started.finish(60).summary["complete"]


def test_a_worker_killed(tmp_path):
    started, family = in_second_stage("--processes 2", tmp_path)
    next(process for process in family if "--processes" in process.cmdline()).kill()
    assert_cut_short(started.finish(60), family, "worker was lost")


def test_a_launched_server_killed(tmp_path):
    started, family = in_second_stage("", tmp_path)
    next(process for process in family if "servers.simulator" in process.cmdline()).kill()
    assert_cut_short(started.finish(60), family, "server exited")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_a_server_that_stays_down(number, refserver, tmp_path):
    server = refserver()
    started, family = in_second_stage(f"--host {server.url}", tmp_path)
    server.process.send_signal(number)
    assert_cut_short(started.finish(60), family, "server was lost")


def test_a_restart_is_counted_and_its_recovery_timed(refserver, tmp_path):
    server = refserver()
    started = Started(
        f"loadtest run spike --host {server.url} --rate 20 --spike-rate 40 --output-tokens 5 "
        "--stage-time 8s --warmup-time 0 --slo 'errors<1%'",
        tmp_path,
    )
    started.wait_for("Stage 1")
    time.sleep(4)
    server.process.kill()
    down = time.monotonic()
    time.sleep(1.5)
    refserver(port=server.port)
    outage_s = time.monotonic() - down
    result = started.finish()
    assert result.summary["complete"] and result.summary["verdict"]["result"] != "pass"
    assert result.stage["errors"]["connect"] > 10
    assert result.stage["recovery"]["outage_s"] == pytest.approx(outage_s, abs=0.6)


def test_a_full_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]
    mounted = shutil.which("mount") and not subprocess.run(mount, capture_output=True).returncode
    need(mounted, "making a small disk needs root")
    try:
        started = Started(TWO_STAGES.replace("8,9,10", "8,64,64"), tmp_path, out="disk/run")
        started.wait_for("Stage 2")
        family = psutil.Process(started.process.pid).children(recursive=True)
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(4 << 20))
        full = started.finish(60)
        assert full.code == 4 and "No space left" in " ".join(full.text.split())
        (disk / "filler").unlink()
        result = run("loadtest report disk/run", tmp_path, out=None)
        result.folder = started.folder
        # The run's own last line may or may not have found room.
        assert_cut_short(result, family, "killed|No space left|damaged")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_low_open_file_limit_is_the_generators_fault(refserver, tmp_path):
    result = run(
        f"loadtest run chat --host {refserver().url} -u 200 --output-tokens 10 {SHORT} "
        "--slo 'errors<1%'",
        tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100)),
    )
    assert (result.code, result.stage["valid"]) == (4, False)
    assert "ulimit -n" in str(result.stage["warnings"])


def test_arrivals_beyond_the_limit_in_flight_are_counted(refserver, tmp_path):
    result = run(
        f"loadtest run chat --host {refserver(ttft_ms=500).url} --rate 20 --max-in-flight 3 "
        f"--output-tokens 1 {SHORT}",
        tmp_path,
    )
    assert sum(result.stage["requests"].values()) == 40
    assert result.stage["errors"]["not_sent"] > 20 and result.stage["achieved_concurrency"] <= 3.2
    assert (result.code, result.stage["valid"]) == (4, False)


@pytest.mark.parametrize("flag", ["--metrics-port {}", "--server-args '--port {}'"])
def test_a_port_in_use(flag, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run(f"loadtest run chat {flag.format(taken.getsockname()[1])}", tmp_path)
    assert result.code == 2 and "in use" in result.text


def test_planted_keys_appear_nowhere(simulator, tmp_path):
    keys = ["env-PLANTED", "url-PLANTED", "query-PLANTED", "header-PLANTED", "page-PLANTED"]
    server, metrics = simulator(), free_port()
    started = Started(
        f"loadtest run chat --host http://me:{keys[1]}@127.0.0.1:{server.port}?key={keys[2]} "
        f"--header 'X-Api-Key: {keys[3]}' -u 2 --output-tokens 10 {SHORT} --processes 2 "
        f"--server-metrics-url http://me:{keys[4]}@127.0.0.1:{server.port}/metrics "
        f"--metrics-port {metrics} --loglevel DEBUG --html run/locust.html --csv locust",
        tmp_path,
        env={"OPENAI_API_KEY": keys[0]},
    )
    started.wait_for("Stage 1")
    with fetch(f"http://127.0.0.1:{metrics}/metrics") as page:
        assert b"PLANTED" not in page.read()
    assert started.finish().stage["requests"]["ok"] > 0
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) > 8
    assert [path.name for path in files if b"PLANTED" in path.read_bytes()] == []
