"""What the benchmarks of `loadtest predict` share."""

import contextlib
import json
import shlex
import subprocess
import sys
import time
import urllib.request

from rig import LOADTEST, free_port

FIGURES = [(name, p) for name in ("ttft", "tpot", "e2e") for p in ("p50", "p95")]
FITTED = (
    "--concurrency 1,4,16,64 --input-tokens 64-2048 --output-tokens 16-96 --warmup-time 1s "
    "--stage-time 5s"
)


def loadtest(words, out):
    """The summary of a command's run folder. One that is there already is not made again."""
    if not (out / "summary.json").exists():
        done = subprocess.run([LOADTEST, *shlex.split(words), "--out", out], capture_output=True)
        if not (out / "summary.json").exists():
            sys.exit(f"loadtest {words}\n{done.stdout.decode()}{done.stderr.decode()}")
    return json.loads((out / "summary.json").read_text())


def figures(stage):
    return {f"{name} {p}": stage[f"{name}_ms"][p] for name, p in FIGURES}


def compare(title, predicted, measured):
    """Prints them side by side, and returns the size of each error."""
    errors = {name: ms / measured[name] - 1 for name, ms in predicted.items()}
    print(f"{title}\n{'ms':10}{'predicted':>10}{'measured':>10}{'error':>8}")
    for name, error in errors.items():
        print(f"{name:10}{predicted[name]:10.1f}{measured[name]:10.1f}{error:+8.1%}")
    return [abs(error) for error in errors.values()]


def simulator(costs):
    return f"{LOADTEST} serve simulator --port {{port}} {costs}"


@contextlib.contextmanager
def serving(command, log, port=None):
    """Runs a server whose `command` has {port} in it, and gives its address once it is well."""
    port = port or free_port()
    with log.open("w") as output:
        words = shlex.split(command.format(port=port))
        server = subprocess.Popen(words, stdout=output, stderr=output)
    try:
        yield _healthy(f"http://127.0.0.1:{port}", server, log)
    finally:
        server.terminate()
        server.wait()


def _healthy(url, server, log):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(3000):
        if server.poll() is not None:
            break
        with contextlib.suppress(OSError), direct.open(f"{url}/health", timeout=5):
            return url
        time.sleep(0.2)
    sys.exit(f"The server did not start. See {log}.")
