"""Stands in for NVML. FAKE_GPUS lists GPUs as JSON: `processes` as [pid, bytes], and `fails`."""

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


def _call(name, answer):
    def call(index):
        if name in _gpus()[index].get("fails", []):
            raise NVMLError("Not Supported")
        return answer(index)

    return call


def nvmlInit():
    if "FAKE_GPUS" not in os.environ:
        raise NVMLError_LibraryNotFound


def nvmlDeviceGetCount():
    return len(_gpus())


def nvmlDeviceGetComputeRunningProcesses(index):
    return [SimpleNamespace(pid=p, usedGpuMemory=used) for p, used in _gpus()[index]["processes"]]


nvmlDeviceGetHandleByIndex = _call("handle", lambda i: i)
nvmlDeviceGetName = _call("name", lambda i: f"Fake {i}")
nvmlDeviceGetUUID = _call("uuid", lambda i: f"GPU-{i}")
nvmlDeviceGetMemoryInfo = _call("memory", lambda i: SimpleNamespace(used=9000, total=10000))
nvmlDeviceGetUtilizationRates = _call("utilisation", lambda i: SimpleNamespace(gpu=25 * (i + 1)))
nvmlDeviceGetPowerUsage = _call("power", lambda i: 150_000)
nvmlDeviceGetTotalEnergyConsumption = _call("energy", lambda i: 5_000_000)
