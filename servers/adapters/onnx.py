"""The adapter for the bundled vision server, `servers.vision`."""

import atexit
import importlib.util
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from servers.adapter import Command, Facts, Get, Launch, Metric
from servers.adapters.oip import adapter_for, server_metadata
from servers.errors import SetupError
from servers.vision.options import EXTRAS, usable_cores

SERVER_NAME = "loadtest-onnx"
# The server's parameters that a report records, and their names there.
_SETTINGS = (
    ("resolution", "resolution"),
    ("max_batch", "batch limit"),
    ("threads", "threads"),
    ("calibration", "calibration set"),
    ("preprocess", "pre-processing"),
)
_FLAGS = ("provider", "precision", "max_batch", "threads")


def require_runtime(provider: str | None) -> None:
    """Name the extra to install when this Python has no ONNX Runtime."""
    if not all(map(importlib.util.find_spec, ("onnxruntime", "onnx"))):
        extra = EXTRAS.get(provider or "", "vision")
        raise SetupError(
            f"The vision server needs the {extra} extra. "
            f'In the loadtest checkout, run: pip install ".[{extra}]"'
        )


def _list_file(paths: Sequence[str]) -> str:
    """Thousands of paths do not fit on a command line, so they travel in a file."""
    descriptor, name = tempfile.mkstemp(prefix="loadtest-calibration-", suffix=".txt")
    with os.fdopen(descriptor, "wb") as file:
        file.writelines(os.fsencode(Path(path).absolute()) + b"\n" for path in paths)
    atexit.register(Path(name).unlink, missing_ok=True)
    return name


def _command(launch: Launch) -> Command:
    if launch.python == sys.executable:
        require_runtime(launch.provider)
    argv = [launch.python, "-P", "-m", "servers.vision", f"--port={launch.port}"]
    chosen = {"model": launch.model, "provider": launch.provider, "precision": launch.precision}
    argv += [f"--{flag}={value}" for flag, value in chosen.items() if value]
    if launch.calibration_images:
        # Always passed, because the precision may come with `launch.args`; only INT8 reads it.
        argv.append(f"--calibration={_list_file(launch.calibration_images)}")
    return Command([*argv, *launch.args])


def _describe(get: Get, model: str) -> Facts:
    metadata = server_metadata(get)
    parameters = metadata.get("parameters") or {}
    return Facts(
        version=metadata.get("version"),
        provider=parameters.get("provider"),
        precision=parameters.get("precision"),
        settings={name: str(parameters[key]) for key, name in _SETTINGS if key in parameters},
        calibrated_on=str(parameters.get("calibrated_on", "")).split(),
        flags={n.replace("_", "-"): str(parameters[n]) for n in _FLAGS if n in parameters},
        cache_was_full=parameters.get("cache_was_full"),
    )


ADAPTER = adapter_for(
    "onnx",
    SERVER_NAME,
    describe=_describe,
    command=_command,
    metrics_path="/metrics",
    tuning={
        "precision": ("fp32", "int8"),
        "max-batch": ("1", "4", "8", "16"),
        "threads": [str(n) for n in sorted({max(1, usable_cores() // d) for d in (1, 2, 4)})],
    },
    metrics={
        "cpu_seconds": Metric(["process_cpu_seconds_total"]),
        "running": Metric(["vision_images_running"]),
        "waiting": Metric(["vision_images_waiting"]),
        "requests": Metric(["vision_inference_seconds_count"]),
        "images": Metric(["vision_batch_size_sum"]),
        "batches": Metric(["vision_batch_size_count"]),
        **{
            f"{phase}_seconds": Metric([f"vision_{phase}_seconds_sum"])
            for phase in ("queue", "decode", "inference", "postprocess")
        },
    },
)
