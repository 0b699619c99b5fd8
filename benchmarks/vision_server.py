"""The vision server's images/s against a bare loop, and against MLServer on ready tensors.

    python benchmarks/vision_server.py [--mlserver-python PATH]
    python benchmarks/vision_server.py --model facebook/detr-resnet-50 --resolution 320

Contenders take turns in short rounds, so that drift in the machine's speed falls on all alike.
The clients share the server's cores. The exit code is 1 when a target is missed.
"""

import argparse
import contextlib
import http.client
import itertools
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import psutil

from loadtest.workload.images import bundled_images
from loadtest.workload.vision import Payloads, negotiate
from servers.vision import boxes, classes, model, pixels
from servers.vision.options import parse, usable_cores
from servers.vision.source import DEFAULT_MODEL

CLIENTS = 16
TARGET = 0.95  # of a bare loop
IMAGES = bundled_images().images


def repeat(work, threads, seconds):
    """Run `work(thread)` on each thread until the time is up; the sum of its results."""
    deadline = time.perf_counter() + seconds

    def loop(thread):
        done = 0
        while time.perf_counter() < deadline:
            done += work(thread)
        return done

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(loop, range(threads)))


def bare_loop(loaded, *, loops, threads, batch):
    """The server's work on an image, with no HTTP and the runtime's own defaults."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(loaded.path, options)
    names = [output.name for output in session.get_outputs()]
    files = itertools.cycle([Path(image.path).read_bytes() for image in IMAGES])

    def work(thread):
        prepared = [pixels.prepare(next(files), loaded.recipe) for _ in range(batch)]
        arrays = session.run(names, loaded.summary.feeds(np.stack([pair[0] for pair in prepared])))
        outputs = dict(zip(names, arrays, strict=True))
        if not loaded.family:
            classes.top_k(outputs[loaded.scores], 5)
            return batch
        for row, (_, placement) in enumerate(prepared):
            own = {name: array[row : row + 1] for name, array in outputs.items()}
            least = boxes.usual_min_score(loaded.family)
            found = boxes.decode(loaded.family, own, placement.tensor[::-1], least)
            placement.on_image(found.corners)
        return batch

    return psutil.Process(), lambda seconds: repeat(work, loops, seconds)


def exchange(connection, method, path, headers, body):
    connection.request(method, path, body or None, headers)
    reply = connection.getresponse()
    return reply.status, {name.lower(): value for name, value in reply.getheaders()}, reply.read()


def over_http(process, port, preprocess, *, json_only=False):
    def connect():
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60))

    def once(method, path, headers, body):
        if json_only and "inference-header-content-length" in headers:
            return 415, {}, b""
        with connect() as connection:
            return exchange(connection, method, path, headers, body)

    plan = negotiate(
        once, model=None, images=IMAGES, per_request=1, preprocess=preprocess, class_names=None
    )
    payloads, rng = Payloads(plan, IMAGES), random.Random(0)
    ready = itertools.cycle([payloads.next(rng) for _ in IMAGES])

    def run(seconds):
        with contextlib.ExitStack() as stack:
            connections = [stack.enter_context(connect()) for _ in range(CLIENTS)]

            def work(thread):
                sent = next(ready)
                reply = exchange(connections[thread], "POST", sent.path, sent.headers, sent.body)
                if reply[0] != 200:
                    raise RuntimeError(reply)
                return 1

            return repeat(work, CLIENTS, seconds)

    return process, run


@contextlib.contextmanager
def serving(name, *argv):
    """Start a command whose last argument is a port, and wait until its model is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    process = psutil.Popen([*map(str, argv), str(port)], **quiet)
    try:
        for _ in range(300):
            time.sleep(0.2)
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
            with contextlib.closing(connection), contextlib.suppress(OSError):
                if exchange(connection, "GET", f"/v2/models/{name}/ready", {}, b"")[0] == 200:
                    break
        else:
            sys.exit(f"{argv} did not become ready; run it by hand to see why")
        yield process, port
    finally:
        process.terminate()
        process.wait()


def measure(contenders, rounds, seconds):
    """For each contender, its images/s and its CPU milliseconds an image, round by round."""
    speeds, costs = ({name: [] for name in contenders} for _ in range(2))
    for _, run in contenders.values():
        run(0.3)
    for _ in range(rounds):
        for name, (process, run) in contenders.items():
            time.sleep(0.1)  # the last contender's threads stop spinning
            cpu_s, started = sum(process.cpu_times()[:2]), time.perf_counter()
            images = run(seconds)
            speeds[name].append(images / (time.perf_counter() - started))
            costs[name].append(1000 * (sum(process.cpu_times()[:2]) - cpu_s) / images)
    return speeds, costs


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mlserver-python", help="a Python with mlserver and onnxruntime")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a classifier or a detector")
    parser.add_argument("--resolution", help="as the server takes it")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="of one contender's turn")
    arguments = parser.parse_args()
    flags = [f"--model={arguments.model}"]
    flags += [f"--resolution={arguments.resolution}"] if arguments.resolution else []
    loaded, cores = model.load(parse(flags)), usable_cores()
    batch = 1 if loaded.recipe.fit == "aspect" else loaded.max_batch  # their shapes differ
    print(f"{cores} cores, load {psutil.getloadavg()[0]:.1f}, runtime {onnxruntime.__version__}")

    contenders = {
        "bare loop": bare_loop(loaded, loops=1, threads=cores, batch=batch),
        "bare loop on each core": bare_loop(loaded, loops=cores, threads=1, batch=1),
    }
    targets = [("server, JPEG", name, TARGET) for name in contenders]
    with contextlib.ExitStack() as stack:
        server = (sys.executable, "-P", "-m", "servers.vision", *flags, "--port")
        ours = stack.enter_context(serving(loaded.name, *server))
        contenders["server, JPEG"] = over_http(*ours, None)
        if arguments.mlserver_python:
            script = Path(__file__).parent / "peers" / "run_mlserver.py"
            mlserver = (arguments.mlserver_python, script, loaded.path)
            peer = stack.enter_context(serving(loaded.name, *mlserver))
            contenders["server, binary tensors"] = over_http(*ours, "client")
            contenders["server, JSON tensors"] = over_http(*ours, "client", json_only=True)
            contenders["MLServer, JSON tensors"] = over_http(*peer, str(loaded.recipe))
            for form in ("binary", "JSON"):
                targets.append((f"server, {form} tensors", "MLServer, JSON tensors", 1.0))
        speeds, costs = measure(contenders, arguments.rounds, arguments.seconds)

    print(f"\n{'median of rounds':26}{'images/s':>10}{'CPU ms/image':>14}")
    for name in contenders:
        speed, cost = statistics.median(speeds[name]), statistics.median(costs[name])
        print(f"{name:26}{speed:10.1f}{cost:14.1f}")
    print()
    missed = False
    for name, baseline, target in targets:
        ratios = [a / b for a, b in zip(speeds[name], speeds[baseline], strict=True)]
        ratio = statistics.median(ratios)
        missed |= ratio < target
        print(
            f"{name} / {baseline}: {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}), "
            f"target {target:.2f} {'met' if ratio >= target else 'MISSED'}"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
