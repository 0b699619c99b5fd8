"""`make gpu-check`: our GPU readings beside nvidia-smi's under a real load, and every GPU test.

It writes gpu-check.txt, to attach to a bug report. That file holds versions and figures, and no
environment variable. The load needs only the NVIDIA driver: it takes 1 GiB on the first GPU that
CUDA sees, and keeps it busy for half a minute. Exits 0 if all agree, 1 if not, 2 without a GPU.
"""

import ctypes
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from statistics import fmean

from loadtest.runs.sample import Sample
from loadtest.telemetry.nvml import WHOLE_DEVICE
from loadtest.telemetry.sampler import Sources
from loadtest.telemetry.sampling import samples

ROOT = Path(__file__).parents[1]
LOOKS, INTERVAL_S = 40, 0.5
SETTLE_S = 3  # utilisation and power are averages over the last second
HELD_BYTES = 2**30
PACKAGES = ("inference-loadtest", "nvidia-ml-py", "onnxruntime", "tensorrt", "torch", "vllm")
# Every thread spins for 20 million clock ticks: about a hundredth of a second.
SPIN = b"""
.version 6.3
.target sm_50
.address_size 64
.visible .entry spin() {
    .reg .u64 %began, %now, %spent;
    .reg .pred %more;
    mov.u64 %began, %clock64;
AGAIN:
    mov.u64 %now, %clock64;
    sub.u64 %spent, %now, %began;
    setp.lt.u64 %more, %spent, 20000000;
    @%more bra AGAIN;
    ret;
}
"""


def keep_a_gpu_busy() -> None:
    """In a child, through the driver's own library. It prints the GPU's UUID once it has begun."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(driver, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {code}")

    device, memory, uuid = ctypes.c_int(), ctypes.c_uint64(), ctypes.create_string_buffer(16)
    context, module, kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDeviceGetUuid", uuid, device)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(HELD_BYTES))
    call("cuModuleLoadData", ctypes.byref(module), SPIN)
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"spin")
    print(uuid.raw[:4].hex(), flush=True)
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        call("cuLaunchKernel", kernel, 1024, 1, 1, 256, 1, 1, 0, None, None, None)
        call("cuCtxSynchronize")


def output_of(*argv: str) -> str:
    done = subprocess.run(argv, capture_output=True, text=True, cwd=ROOT, check=False)
    return done.stdout + done.stderr


def smi(query: str) -> list[list[str]]:
    text = output_of("nvidia-smi", query, "--format=csv,noheader,nounits")
    return [[cell.strip() for cell in line.split(",")] for line in text.splitlines()]


def smi_look(gpu: str, pid: int, whole_device: bool) -> dict[str, float]:
    """Under our names and in our units. A figure that nvidia-smi lacks is left out."""
    rows = smi("--query-gpu=uuid,memory.used,memory.total,utilization.gpu,power.draw")
    _, used, total, busy, watts = next(row for row in rows if row[0].startswith(f"GPU-{gpu}"))
    if not whole_device:
        processes = smi("--query-compute-apps=pid,used_memory")
        used = next((row[1] for row in processes if row[0] == str(pid)), "")
    cells = {
        "gpu_memory_bytes": (used, 2**20),
        "gpu_memory_total_bytes": (total, 2**20),
        "gpu_utilisation": (busy, 0.01),
        "gpu_power_watts": (watts, 1),
    }
    return {key: float(cell) * unit for key, (cell, unit) in cells.items() if cell[:1].isdigit()}


def looks(gpu: str, pid: int) -> Iterator[tuple[Sample, dict[str, float]]]:
    """The sampler of a real run, with nvidia-smi asked after each sample."""
    sources = Sources(
        adapter="openai",
        model="",
        headers={},
        ca_file=None,
        pid=pid,
        gpu_urls=[],
        gpus=[f"GPU-{gpu}"],
    )
    for sample in islice(samples(sources), LOOKS):
        yield sample, smi_look(gpu, pid, WHOLE_DEVICE in sample.problems)
        time.sleep(INTERVAL_S)


def compare(seen: list[tuple[Sample, dict[str, float]]]) -> tuple[list[str], bool]:
    """A line for each reading, and whether all agree."""

    def means(key: str) -> tuple[float | None, float | None]:
        ours = [sample.values[key] for sample, _ in seen if key in sample.values]
        theirs = [look[key] for _, look in seen if key in look]
        return fmean(ours) if ours else None, fmean(theirs) if theirs else None

    # nvidia-smi has no energy counter, so ours is held against its power over the same time.
    counted = [
        (s.at_s, s.values["gpu_energy_joules"]) for s, _ in seen if "gpu_energy_joules" in s.values
    ]
    watts = None
    if len(counted) > 1:
        watts = (counted[-1][1] - counted[0][1]) / (counted[-1][0] - counted[0][0])
    # The two are read a moment apart, so what moves gets more room than what stands still.
    checks = {
        "Memory in use, bytes": (*means("gpu_memory_bytes"), 0.02),
        "Memory installed, bytes": (*means("gpu_memory_total_bytes"), 0.01),
        "Utilisation": (*means("gpu_utilisation"), 0.05),
        "Power, W": (*means("gpu_power_watts"), 0.05),
        "Energy, J a second": (watts, means("gpu_power_watts")[1], 0.10),
    }
    lines, results = [], []
    for name, (ours, theirs, tolerance) in checks.items():
        if theirs is None:
            result = "not checked"
        else:
            result = (
                "agrees"
                if ours is not None and abs(ours - theirs) <= tolerance * theirs
                else "DIFFERS"
            )
        shown = ["none" if value is None else f"{value:.5g}" for value in (ours, theirs)]
        lines.append(f"{name}: ours {shown[0]}, nvidia-smi {shown[1]}: {result}")
        results.append(result)
    lines += dict.fromkeys(f"Warning: {p}" for sample, _ in seen for p in sample.problems)
    return lines, "agrees" in results and "DIFFERS" not in results


def check_readings() -> tuple[list[str], bool]:
    argv = [sys.executable, __file__, "--load"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as load:
        try:
            if not (gpu := load.stdout.readline().strip()):
                return ["The load did not start:", load.stderr.read()], False
            time.sleep(SETTLE_S)
            lines, agreed = compare(list(looks(gpu, load.pid)))
            if load.poll() is not None:
                return [*lines, "The load ended early:", load.stderr.read()], False
            return lines, agreed
        finally:
            load.kill()


def main() -> int:
    if not shutil.which("nvidia-smi"):
        print("gpu-check needs an NVIDIA GPU, and nvidia-smi is not on PATH.", file=sys.stderr)
        return 2
    print("Reading the GPU under load, for half a minute", flush=True)
    lines, agreed = check_readings()
    print("\n".join([*lines, "Running the GPU tests"]), flush=True)
    argv = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--tb=short"]
    tests = subprocess.run(argv, capture_output=True, text=True, cwd=ROOT, check=False)
    installed = {f"{d.name} {d.version}" for d in distributions() if d.name.startswith(PACKAGES)}
    parts = {
        "Readings under load": "\n".join(lines),
        "Tests": tests.stdout + tests.stderr,
        "Machine": "\n".join([platform.platform(), sys.version, *sorted(installed)]),
        "nvidia-smi": output_of("nvidia-smi"),
    }
    report = Path("gpu-check.txt")
    report.write_text("".join(f"== {name} ==\n{text}\n\n" for name, text in parts.items()), "utf-8")
    passed = agreed and tests.returncode == 0
    print(f"{'Passed' if passed else 'FAILED'}. Wrote {report}: attach it to a bug report.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(keep_a_gpu_busy() if sys.argv[1:] == ["--load"] else main())
