"""What the generator's benchmarks share: the reference server on one core, a tool on the other."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import trustme

ROOT = Path(__file__).resolve().parents[1]
LOADTEST = Path(sys.executable).with_name("loadtest")
SERVER_CORE, TOOL_CORE = sorted(os.sched_getaffinity(0))[:2]
MISSED = []


def target(name, value, limit, unit=""):
    """Print a figure beside the most that it may be."""
    met = value <= limit
    MISSED.extend([] if met else [name])
    print(f"{'met   ' if met else 'MISSED'} {name}: {value:.3g}{unit}, at most {limit:g}{unit}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def tcp_segments():
    lines = Path("/proc/net/snmp").read_text().splitlines()
    counts = dict(zip(*(line.split() for line in lines if line.startswith("Tcp:")), strict=True))
    return np.array([int(counts["OutSegs"]), int(counts["RetransSegs"])])


@dataclass
class Reference:
    url: str
    log: Path
    flags: list
    process: psutil.Process
    segments_before: np.ndarray

    def cpu_s(self):
        return sum(self.process.cpu_times()[:2])

    def resent_share(self):
        """Of all the TCP segments that this machine has sent since the server started."""
        sent, resent = tcp_segments() - self.segments_before
        return resent / sent

    def stall_later(self, after_s, for_s):
        def stall():
            with contextlib.suppress(psutil.NoSuchProcess):
                self.process.suspend()
                time.sleep(for_s)
                self.process.resume()

        timer = threading.Timer(after_s, stall)
        timer.daemon = True
        timer.start()

    def truth(self):
        """The finished requests, in the order they arrived."""
        rows = np.genfromtxt(self.log, delimiter=",", names=True, ndmin=1)
        return np.sort(rows, order="arrived_s")


@contextlib.contextmanager
def reference(folder, *, ttft_ms=100, itl_ms=20, slots=60_000, tls=False, **switches):
    """`switches` are the server's own: lockstep, nagle and natural."""
    program, port, flags = folder / "refserver", free_port(), []
    build = ["cc", "-O2", "-o", program, ROOT / "tests/wire/refserver.c"]
    subprocess.run(build + (["-DTLS", "-lssl", "-lcrypto"] if tls else []), check=True)
    env = {name.upper(): "1" for name, on in switches.items() if on}
    if tls:
        authority, env["PEM"] = trustme.CA(), str(folder / "server.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(env["PEM"])
        authority.cert_pem.write_to_path(folder / "ca.pem")
        flags = ["--ca-file", folder / "ca.pem"]
    argv = [program, port, ttft_ms, itl_ms, slots, folder / "truth.csv", 1200]
    server = subprocess.Popen(list(map(str, argv)), env=env)
    os.sched_setaffinity(server.pid, {SERVER_CORE})
    time.sleep(0.2)
    try:
        url = f"http{'s' if tls else ''}://127.0.0.1:{port}"
        yield Reference(
            url, folder / "truth.csv", flags, psutil.Process(server.pid), tcp_segments()
        )
    finally:
        server.terminate()
        server.wait()


@dataclass
class Usage:
    began: float  # by the wall clock, as in the server's log
    seconds: float
    # Of the whole process tree, four times a second.
    times: np.ndarray
    cpu_s: np.ndarray
    rss_mb: np.ndarray

    def cpu_s_between(self, start, end):
        return float(np.diff(np.interp([start, end], self.times, self.cpu_s))[0])


def family_of(process):
    """psutil would read every process on the machine, which stalls the server beside it."""
    lists = Path(f"/proc/{process.pid}/task").glob("*/children")
    children = [psutil.Process(int(pid)) for path in lists for pid in path.read_text().split()]
    return [process, *(member for child in children for member in family_of(child))]


def measure(argv, folder, each_second=lambda: None, limit_s=900):
    """Run a command and its children on the tool's core."""
    began, looks, cpu_s = time.time(), [], {}
    with (folder / "output.txt").open("w") as output:
        process = psutil.Popen(
            ["taskset", "-c", str(TOOL_CORE), *map(str, argv)],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    os.sched_setaffinity(0, {SERVER_CORE})
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            family = family_of(process)
            rss_mb = sum(member.memory_info().rss for member in family) / 1e6
            cpu_s |= {member.pid: sum(member.cpu_times()[:2]) for member in family}
            looks.append((time.time(), sum(cpu_s.values()), rss_mb))
        if len(looks) % 4 == 0:
            each_second()
        if time.time() > began + limit_s:
            process.terminate()
        time.sleep(0.25)
    return Usage(began, time.time() - began, *np.array(looks).T)


def run_loadtest(server, folder, flags, scenario="chat"):
    """With recording on, and the metrics scraped every two seconds."""
    port, turn = free_port(), iter(range(10**6))

    def scrape():
        if next(turn) % 2:
            with (
                contextlib.suppress(OSError),
                socket.create_connection(("127.0.0.1", port), 1) as s,
            ):
                s.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
                while s.recv(1 << 20):
                    pass

    argv = [LOADTEST, "run", scenario, "--host", server.url, *server.flags, *flags.split()]
    usage = measure([*argv, "--metrics-port", port, "--out", folder / "run"], folder, scrape)
    return usage, json.loads((folder / "run" / "summary.json").read_text())
