"""`loadtest serve monitor`: memory and GPU figures for a load test run from another machine."""

import sys
from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from loadtest.telemetry.memory import Tree, read_memory
from loadtest.telemetry.nvml import WHOLE_DEVICE, Nvml
from loadtest.telemetry.pages import MONITOR_GPU, MONITOR_OURS, MONITOR_RSS, MONITOR_WHOLE_DEVICE
from loadtest.telemetry.reading import Reading
from servers.errors import SetupError
from servers.flags import Flags
from servers.serving import listen, metrics_page, serve


class _Readings(Collector):
    def __init__(self, tree: Tree | None) -> None:
        self._tree = tree
        self._nvml = Nvml(tree)
        self._reported: set[str] = set()

    def collect(self) -> Iterator[Metric]:
        memory = read_memory(self._tree) if self._tree else Reading()
        nvml = self._nvml.read()
        for problem in {*memory.problems, *nvml.problems} - self._reported:
            self._reported.add(problem)
            print(problem, file=sys.stderr)
        if "rss_bytes" in memory.values:
            yield GaugeMetricFamily(
                MONITOR_RSS, "Resident memory of the process tree.", memory.values["rss_bytes"]
            )
        if nvml.failed:
            return
        if WHOLE_DEVICE in nvml.problems:
            yield GaugeMetricFamily(MONITOR_WHOLE_DEVICE, "The server's share is not known.", 1)
        for key, name in MONITOR_GPU.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(name, "Read from NVML.", labels=["gpu_uuid", "name", "gpu", MONITOR_OURS])
            for uuid, gpu in nvml.gpus.items():
                if key in gpu.values:
                    labels = [uuid, gpu.name, gpu.index or "", str(gpu.ours).lower()]
                    family.add_metric(labels, gpu.values[key])
            if family.samples:
                yield family


def main(argv: list[str]) -> int:
    about = "Serve this machine's GPU and memory figures as Prometheus metrics."
    parser = Flags("monitor", about, port=9401)
    parser.add("pid", "N", "the server's process: adds its memory, and keeps to its GPUs", type=int)
    options = parser.parse_args(argv)
    app = web.Application()
    app.router.add_get("/metrics", metrics_page(_registry(options.pid)))
    listener, url = listen(options.host, options.port)
    print(f"Serving {url}/metrics for --gpu-metrics-url", flush=True)
    serve(app, listener, shutdown_timeout=1)
    return 0


def _registry(pid: int | None) -> CollectorRegistry:
    tree = None if pid is None else Tree(pid)
    if tree and not tree.processes():
        raise SetupError(f"No process has the id {pid}. Give --pid the server's process id.")
    readings = _Readings(tree)
    if not list(readings.collect()):
        raise SetupError("There is no NVIDIA GPU to read. Give --pid to serve a process's memory.")
    registry = CollectorRegistry()
    registry.register(readings)
    return registry
