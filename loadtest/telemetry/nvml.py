"""This machine's NVIDIA GPUs, through NVML.

Memory is the server's own where NVML tells it. In a container NVML may list the host's process ids
or no bytes, and under MIG it lists processes only to root. Then the whole device is read, and a
problem says so, which reaches the report as a warning.
"""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pynvml

from loadtest.telemetry.gpus import in_use, named
from loadtest.telemetry.memory import Tree
from loadtest.telemetry.reading import Gpu, Reading, failure

WHOLE_DEVICE = (
    "GPU figures are for the whole device, other programs included: NVML does not show the "
    "server's own share, as is usual in a container (--pid=host may help) or under MIG"
)
# Linux gives its first namespace of process ids this fixed number (PROC_PID_INIT_INO).
_HOST_NAMESPACE = "pid:[4026531836]"


class Nvml:
    """With a tree: the GPUs it uses, and its own memory on them. Without: every GPU, whole.

    `selected` is --gpus. Those GPUs are read whether or not the tree is seen on them.
    """

    def __init__(self, tree: Tree | None, selected: Sequence[str] = ()) -> None:
        self._tree, self._selected = tree, selected
        self._started = self._absent = self._seen_on_a_gpu = False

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
        pids = {process.pid for process in self._tree.processes()} if self._tree else set()
        reading, devices = Reading(), []
        for index in range(count):
            try:
                devices.append(_Device(index, pids))
            except pynvml.NVMLError as error:
                reading.problems.append(f"NVML cannot read GPU {index}: {error}")
                # Another tenant's GPU may be closed to us; any other may be the server's.
                reading.failed |= not isinstance(error, pynvml.NVMLError_NoPermission)
        for device in self._choose(devices, running=bool(pids)):
            reading.gpus[device.uuid] = device.gpu
            reading.problems += device.problems
            if self._tree and not device.own_memory:
                reading.problems.append(WHOLE_DEVICE)
        return reading

    def _choose(self, devices: list["_Device"], running: bool) -> list["_Device"]:
        if self._selected:
            chosen = [d for d in devices if any(d.is_named(name) for name in self._selected)]
            return chosen or devices  # with all of them, the totals can say which to choose among
        if not self._tree:
            return devices
        ours = [device for device in devices if device.gpu.ours]
        self._seen_on_a_gpu |= bool(ours)
        if self._seen_on_a_gpu or not running:
            return ours
        # On the host, a server that NVML does not list is simply not using a GPU.
        hidden = [device for device in devices if _in_container() or not device.lists_processes]
        return [device for device in hidden if in_use(device.gpu)]


class _Device:
    """One look at one GPU. A call that fails loses only its own figure."""

    def __init__(self, index: int, pids: set[int]) -> None:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = pynvml.nvmlDeviceGetUUID(handle)
        self.gpu = Gpu(pynvml.nvmlDeviceGetName(handle), index=str(index))
        self.problems: list[str] = []
        parts = _mig_instances(handle) or [handle]
        listed = [_processes(part) for part in parts]
        self.lists_processes = None not in listed
        used = [p.usedGpuMemory for some in listed for p in some or () if p.pid in pids]
        self.gpu.ours = bool(used)
        self.own_memory = bool(used) and all(used)  # Some drivers answer None or 0 in a container.

        take = self._take
        if self.own_memory:
            take("gpu_memory_bytes", lambda: sum(used))
        else:
            take("gpu_memory_bytes", lambda: sum(_memory(part).used for part in parts))
        take("gpu_memory_total_bytes", lambda: sum(_memory(part).total for part in parts))
        take("gpu_utilisation", lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)
        take("gpu_power_watts", lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000)
        take("gpu_energy_joules", lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000)

    def is_named(self, name: str) -> bool:
        return named(name, self.uuid, self.gpu.index)

    def _take(self, name: str, call: Callable[[], float]) -> None:
        try:
            self.gpu.values[name] = call()
        except pynvml.NVMLError as error:
            self.problems.append(f"NVML gives no {name}: {error}")


def _memory(handle: Any) -> Any:
    """As nvidia-smi shows it: the first form of this call counts the driver's reserve as used."""
    return pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)


def _processes(handle: Any) -> list[Any] | None:
    try:
        return list(pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
    except pynvml.NVMLError:
        return None


def _mig_instances(handle: Any) -> list[Any]:
    """Under MIG, memory and processes are read through the instances that we may see."""
    instances = []
    with contextlib.suppress(pynvml.NVMLError):  # a GPU that has no MIG
        if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with contextlib.suppress(pynvml.NVMLError):  # an empty slot, or another tenant's
                    instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot))
    return instances


def _in_container() -> bool:
    try:
        return str(Path("/proc/self/ns/pid").readlink()) != _HOST_NAMESPACE
    except OSError:
        return False
