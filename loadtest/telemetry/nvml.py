"""This machine's NVIDIA GPUs, through NVML."""

from collections.abc import Callable
from typing import Any

import pynvml

from loadtest.telemetry.memory import Tree
from loadtest.telemetry.reading import Gpu, Reading, failure

_NOT_LISTED = (
    "NVML lists no GPU process of the server. If it uses a GPU from a container, "
    "share the host's process ids (--pid=host) or give --gpu-metrics-url"
)
_NO_FIGURE = "NVML does not give the server's own GPU memory here; give --gpu-metrics-url"


class Nvml:
    """With a tree: the GPUs it uses, and its own memory on them. Without: every GPU, whole."""

    def __init__(self, tree: Tree | None) -> None:
        self._tree = tree
        self._started = False
        self._absent = False

    def read(self) -> Reading:
        if self._absent:
            return Reading()
        try:
            if not self._started:
                pynvml.nvmlInit()
                self._started = True
            count = pynvml.nvmlDeviceGetCount()
        except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
            self._absent = True  # A machine without a GPU is no problem.
            return Reading()
        except pynvml.NVMLError as error:
            return failure(f"NVML failed: {error}")
        pids = {process.pid for process in self._tree.processes()} if self._tree else None
        reading = Reading()
        for index in range(count):
            try:
                _add_gpu(reading, pynvml.nvmlDeviceGetHandleByIndex(index), pids)
            except pynvml.NVMLError as error:
                reading.problems.append(f"NVML cannot read GPU {index}: {error}")
                # Another tenant's GPU may be closed to us; any other may be the server's.
                reading.failed |= not isinstance(error, pynvml.NVMLError_NoPermission)
        if count and pids and not reading.gpus and not reading.problems:
            reading.problems.append(_NOT_LISTED)
        return reading


def _add_gpu(reading: Reading, handle: Any, pids: set[int] | None) -> None:
    values: dict[str, float] = {}

    def take(name: str, call: Callable[[], float]) -> None:
        try:
            values[name] = call()
        except pynvml.NVMLError as error:
            reading.problems.append(f"NVML gives no {name}: {error}")

    if pids is None:
        take("gpu_memory_bytes", lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used)
    else:
        listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        used = [process.usedGpuMemory for process in listed if process.pid in pids]
        if not used:
            return
        if all(used):
            values["gpu_memory_bytes"] = sum(used)
        else:  # Some drivers answer None or 0 inside a container.
            reading.problems.append(_NO_FIGURE)
    take("gpu_memory_total_bytes", lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    take("gpu_utilisation", lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)
    take("gpu_power_watts", lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000)
    take("gpu_energy_joules", lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000)
    name = pynvml.nvmlDeviceGetName(handle)
    reading.gpus[pynvml.nvmlDeviceGetUUID(handle)] = Gpu(name, values)
