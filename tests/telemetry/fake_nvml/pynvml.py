"""Stands in for NVML. FAKE_GPUS lists GPUs as JSON: `processes` as [pid, bytes], `fails`,
`used` (bytes), and `mig`: the instances, each described like a GPU, or null for an empty slot.
"""

import json
import os
from types import SimpleNamespace


class NVMLError(Exception):
    pass


class NVMLError_LibraryNotFound(NVMLError):
    pass


class NVMLError_DriverNotLoaded(NVMLError):
    pass


class NVMLError_NoPermission(NVMLError):
    pass


def _gpus():
    return json.loads(os.environ["FAKE_GPUS"])


def _gpu(handle):
    return _gpus()[handle] if isinstance(handle, int) else _gpus()[handle[0]]["mig"][handle[1]]


def _call(name, answer):
    def call(index, **_):
        if name in _gpu(index).get("fails", []):
            raise NVMLError("Not Supported")
        return answer(index)

    return call


def nvmlInit():
    if "FAKE_GPUS" not in os.environ:
        raise NVMLError_LibraryNotFound


def nvmlDeviceGetCount():
    return len(_gpus())


def _processes(handle):
    return [SimpleNamespace(pid=p, usedGpuMemory=used) for p, used in _gpu(handle)["processes"]]


def _memory(handle):
    return SimpleNamespace(used=_gpu(handle).get("used", 9 * 10**9), total=10**10)


def nvmlDeviceGetMigDeviceHandleByIndex(index, slot):
    if not _gpu((index, slot)):
        raise NVMLError("Not Found")
    return index, slot


nvmlMemory_v2 = 2
NVML_DEVICE_MIG_ENABLE = 1
nvmlDeviceGetMigMode = _call("mig", lambda i: [int("mig" in _gpu(i))] * 2)
nvmlDeviceGetMaxMigDeviceCount = _call("mig", lambda i: len(_gpu(i)["mig"]))
nvmlDeviceGetComputeRunningProcesses = _call("processes", _processes)
nvmlDeviceGetHandleByIndex = _call("handle", lambda i: i)
nvmlDeviceGetName = _call("name", lambda i: f"Fake {i}")
nvmlDeviceGetUUID = _call("uuid", lambda i: f"GPU-{i}")
nvmlDeviceGetMemoryInfo = _call("memory", _memory)
nvmlDeviceGetUtilizationRates = _call("utilisation", lambda i: SimpleNamespace(gpu=25 * (i + 1)))
nvmlDeviceGetPowerUsage = _call("power", lambda i: 150_000)
nvmlDeviceGetTotalEnergyConsumption = _call("energy", lambda i: 5_000_000)
