import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from servers import registry
from servers.adapter import Adapter, Command
from servers.errors import SetupError
from servers.launch import start as launch
from servers.launch.supervisor import redacted
from tests.servers.tools import eventually, gone, launched
from tests.support import free_port

# Leaves behind a daemon: in its own session, deaf to SIGTERM, and with no living parent.
DAEMON = """
import http.server, os, pathlib, signal, sys, time
if not os.fork():
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if daemon := os.fork():
        pathlib.Path(sys.argv[2]).write_text(f"{os.getsid(os.getppid())} {daemon}")
    else:
        time.sleep(120)
    os._exit(0)
os.wait()
"""
SERVE = """
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), http.server.SimpleHTTPRequestHandler
).serve_forever()
"""
CALLER = """
from gevent import monkey; monkey.patch_all()
import gevent, os, pathlib, sys, time
from servers.launch import start as launch
from servers.adapter import Adapter, Command
code, pids, log = sys.argv[1:]
adapter = Adapter(name="script", ready_path="/",
                  command=lambda at: Command([at.python, "-c", code, str(at.port), pids]))
ticks = []
gevent.spawn(lambda: [ticks.append(time.sleep(0.001)) for _ in range(10)])
server = launch.start(adapter, log=pathlib.Path(log), timeout_s=60)
print("ready", bool(ticks), server.exited(), flush=True)
sys.stdin.readline()
server.stop()
print("stopped", server.exited(), flush=True)
"""


def script(code, *words):
    return Adapter(
        name="script",
        ready_path="/",
        command=lambda at: Command([at.python, "-c", code, str(at.port), *map(str, words)]),
    )


def refusal(adapter, folder, **options):
    with pytest.raises(SetupError) as caught, launched(adapter, folder, **options):
        pass
    return str(caught.value)


def pids_in(path):
    return [int(word) for word in eventually(lambda: path.exists() and path.read_text()).split()]


def caller(code, folder):
    return subprocess.Popen(
        [sys.executable, "-c", CALLER, code, folder / "pids", folder / "log"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )


def test_stop_ends_the_whole_tree_and_can_be_repeated(tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    with launched(
        script(DAEMON + "time.sleep(0.3)" + SERVE, tmp_path / "pids"), tmp_path
    ) as server:
        root, daemon = pids_in(tmp_path / "pids")
        assert (server.pid, server.exited(), gone(daemon)) == (root, False, False)
        assert server.cold_start_s > 0.1
        server.stop()
        assert server.exited() and gone(root) and gone(daemon)


def test_a_server_that_ignores_sigterm_is_killed(tmp_path):
    deaf = "import http.server, signal, sys; signal.signal(signal.SIGTERM, signal.SIG_IGN)"
    with launched(script(deaf + SERVE), tmp_path) as server:
        pass
    assert gone(server.pid)


def test_a_server_that_dies_is_noticed_and_its_orphans_are_ended(tmp_path):
    with launched(script(DAEMON + SERVE, tmp_path / "pids"), tmp_path) as server:
        os.kill(server.pid, signal.SIGKILL)
        eventually(server.exited)
        assert all(map(gone, pids_in(tmp_path / "pids")))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's parent-death signal")
def test_a_server_does_not_outlive_a_killed_supervisor(tmp_path):
    with launched(script("import http.server, sys" + SERVE), tmp_path) as server:
        psutil.Process(server.pid).parent().kill()
        eventually(lambda: gone(server.pid))


def test_it_works_under_gevent_and_lets_other_greenlets_run(tmp_path):
    output, _ = caller(DAEMON + SERVE, tmp_path).communicate("\n")
    assert output == "ready True False\nstopped True\n"
    assert all(map(gone, pids_in(tmp_path / "pids")))


@pytest.mark.parametrize(
    ("number", "ready"), [(signal.SIGKILL, True), (signal.SIGKILL, False), (signal.SIGINT, False)]
)
def test_no_server_outlives_its_caller(tmp_path, number, ready):
    with caller(DAEMON + (SERVE if ready else "time.sleep(120)"), tmp_path) as process:
        pids = pids_in(tmp_path / "pids")
        if ready:
            assert process.stdout.readline().startswith("ready")
        process.send_signal(number)
        eventually(lambda: all(map(gone, pids)))


def test_a_server_that_never_gets_ready_is_stopped(tmp_path):
    before = set(psutil.Process().children(recursive=True))
    message = refusal(script("import time; time.sleep(120)"), tmp_path, timeout_s=0.2)
    assert "not ready after 0.2 s" in message and "--start-timeout" in message
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_crash_shows_its_cause_without_frames_keys_or_earlier_launches(tmp_path):
    (tmp_path / "server.log").write_text("an earlier launch\n")
    code = """
print("(EngineCore pid=7) ERROR 12-25 05:00:00 [core.py:9] ValueError: no memory for sk-123")
for n in range(50): print(f"(APIServer pid=6)   File frame{n}.py")
raise RuntimeError("see above")
"""
    message = refusal(script(code), tmp_path, secrets=["sk-123", ""])
    assert "exited with code 1" in message
    assert message.splitlines()[1:] == [
        "  ValueError: no memory for [hidden]",
        "  RuntimeError: see above",
    ]
    log = (tmp_path / "server.log").read_text()
    assert log.startswith("an earlier launch\n") and "frame49" in log and "sk-123" not in log


def test_a_one_line_refusal_is_shown_alone(tmp_path):
    assert refusal(script("print('No GPU. Use cpu.'); exit(2)"), tmp_path) == "No GPU. Use cpu."


def test_what_cannot_be_launched_says_so(tmp_path):
    assert "--host" in refusal(registry.find("openai"), tmp_path)
    absent = Adapter(name="absent", command=lambda at: Command([str(tmp_path / "absent")]))
    assert "No such file" in refusal(absent, tmp_path)
    assert "Cannot write" in refusal(script(""), tmp_path / "no-folder")


def test_the_users_own_port_is_used_unless_another_server_has_it(tmp_path):
    adapter = script("import http.server, sys" + SERVE)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "in use" in refusal(adapter, tmp_path, args=["--port", str(port)])
    with launched(adapter, tmp_path, args=[f"--port={port}"]) as server:
        assert server.url == f"http://127.0.0.1:{port}"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_does_not_block_the_server():
    noisy = script("import http.server, sys; print('line\\n' * 100000)" + SERVE)
    server = launch.start(noisy, log=Path("/dev/full"), timeout_s=60)
    assert not server.exited()
    server.stop()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from([0, 65530, 70000]), st.lists(st.integers(0, 30), max_size=6))
def test_secrets_are_hidden_wherever_the_output_is_cut(padding, cuts):
    text = b"x" * padding + b"a sk-secret b\nother-key c"
    edges = [0, *sorted(padding + cut for cut in cuts), None]
    chunks = [text[edges[i] : edges[i + 1]] for i in range(len(edges) - 1)]
    hidden = b"".join(redacted(chunks, ["sk-secret", "other-key"]))
    assert hidden == b"x" * padding + b"a [hidden] b\n[hidden] c"
