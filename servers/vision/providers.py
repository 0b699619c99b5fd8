"""Opening an ONNX Runtime session on the provider that was asked for, and on no other.

Left alone, the runtime logs a warning and carries on with the CPU, and a run would then report
a CPU's speed at a GPU's price.
"""

import contextlib
import functools
import importlib
import importlib.metadata
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pynvml

from servers.errors import SetupError
from servers.protocols.oip import Array
from servers.vision import cache
from servers.vision.options import EXTRAS

NAMES = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
}
_FIRST_WITH_TF32 = 8  # the compute capability of Ampere


@dataclass(frozen=True, kw_only=True)
class Engine:
    """Everything about a model that shapes its TensorRT engine."""

    fingerprint: str
    precision: str
    input_name: str
    smallest_shape: tuple[int, ...]
    largest_shape: tuple[int, ...]


def check_installed(provider: str) -> None:
    """Fail before any download when the installed wheel cannot have the provider."""
    if NAMES[provider] not in onnxruntime.get_available_providers():
        raise SetupError(
            f"--provider {provider} needs onnxruntime-gpu, and this ONNX Runtime is built without "
            f"it. Run: pip uninstall -y onnxruntime onnxruntime-gpu; "
            f'pip install ".[{EXTRAS[provider]}]". Or use --provider cpu.'
        )


def tensorrt_options(engine: Engine, platform: tuple[str, ...]) -> dict[str, Any]:
    """One shape profile for every batch size, so that no request triggers a rebuild."""
    smallest, largest = (
        f"{engine.input_name}:{'x'.join(map(str, shape))}"
        for shape in (engine.smallest_shape, engine.largest_shape)
    )
    # The runtime's own cache key ignores the weights and most of the platform.
    engines = str(cache.folder("tensorrt", (engine, platform)))
    return {
        "trt_fp16_enable": engine.precision != "fp32",  # with INT8, for the layers left in float
        "trt_int8_enable": engine.precision == "int8",
        "trt_profile_min_shapes": smallest,
        "trt_profile_opt_shapes": largest,
        "trt_profile_max_shapes": largest,
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": engines,
        "trt_timing_cache_enable": True,
        "trt_timing_cache_path": engines,
    }


class SessionsByBatch:
    """Acts as one session, but keeps a session for each of a few batch sizes.

    On CUDA a convolution remembers only its last shape, and plans again when that changes, which
    can take ten times as long as the batch. So each session sees one size, and a batch is padded
    up to the next. The price is a copy of the weights for each.
    """

    def __init__(self, open_one: Callable[[], Any], max_batch: int) -> None:
        sizes = sorted({min(2**power, max_batch) for power in range(max_batch.bit_length() + 1)})
        self._sessions = {size: open_one() for size in sizes}
        self.get_outputs = self._sessions[1].get_outputs

    def run(self, names: list[str], feeds: dict[str, Array]) -> list[Array]:
        images = len(next(iter(feeds.values())))
        size = next(size for size in self._sessions if size >= images)
        if size == images:
            return list(self._sessions[size].run(names, feeds))
        rows = np.arange(size) % images
        padded = {name: array[rows] for name, array in feeds.items()}
        return [array[:images] for array in self._sessions[size].run(names, padded)]


def open_sessions(path: Path, provider: str, engine: Engine, threads: int) -> Any:
    """What runs the model on `provider`, or SetupError."""
    open_one = functools.partial(_open_session, path, provider, engine, threads)
    batch_varies = len(engine.largest_shape) == 4 and engine.smallest_shape[0] == 1
    if provider == "cuda" and batch_varies:
        return SessionsByBatch(open_one, engine.largest_shape[0])
    return open_one()


def precision_in_use(provider: str, precision: str) -> str:
    """From Ampere on, both GPU providers compute FP32 as TF32, which keeps 10 bits of the 23."""
    if provider == "cpu" or precision != "fp32" or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return precision
    generations = _of_each_gpu(lambda gpu: pynvml.nvmlDeviceGetCudaComputeCapability(gpu)[0])
    has_tf32 = {generation >= _FIRST_WITH_TF32 for generation in generations}
    if len(has_tf32) != 1:  # there is no telling which kind of GPU runs the model
        return "fp32 or tf32"
    return "tf32" if has_tf32.pop() else "fp32"


def _open_session(path: Path, provider: str, engine: Engine, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # A brief spin saves waking the threads for each operator; a long one starves the decoders.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "100")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    chain: list[Any] = [NAMES["cpu"]]
    if provider != "cpu":
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        onnxruntime.preload_dlls()
        chain.insert(0, NAMES["cuda"])
    if provider == "tensorrt":
        with contextlib.suppress(ImportError, OSError):
            importlib.import_module("tensorrt_libs")  # loads what `preload_dlls` leaves out
        settings = tensorrt_options(engine, _platform())
        if not any((engines := Path(settings["trt_engine_cache_path"])).glob("*.engine")):
            cache.misses.append(engines)
        chain.insert(0, (NAMES["tensorrt"], settings))
    try:
        session = onnxruntime.InferenceSession(path, options, chain, enable_fallback=False)
    except Exception as error:  # the runtime's exceptions share no base class
        if provider == "cpu":
            raise SetupError(f"Cannot load {path}: {error} Export the model again.") from None
        print(error, file=sys.stderr)
        raise _not_active(provider, "ONNX Runtime gives its reason above") from None
    if (active := session.get_providers()[0]) != NAMES[provider]:
        raise _not_active(provider, f"ONNX Runtime fell back to {active}")
    if provider != "cpu" and NAMES[provider] not in providers_with_work(session):
        raise SetupError(
            f"--provider {provider} is active but supports no part of this model. "
            "Use another provider, or export the model with another opset."
        )
    return session


def providers_with_work(session: Any) -> set[str]:
    return {part.ep_name for part in session.get_provider_graph_assignment_info()}


def _not_active(provider: str, cause: str) -> SetupError:
    return SetupError(
        f"--provider {provider} is not active ({cause}). Check that nvidia-smi shows a GPU and a "
        f'driver for CUDA 13, and install the libraries: pip install ".[{EXTRAS[provider]}]". '
        "Or use --provider cpu."
    )


def _platform() -> tuple[str, ...]:
    """The GPUs and library versions, for an engine is valid only where it was built."""
    found = [onnxruntime.__version__, os.environ.get("CUDA_VISIBLE_DEVICES", "")]
    found += sorted(
        f"{package.name} {package.version}"
        for package in importlib.metadata.distributions()
        if (package.name or "").lower().startswith("tensorrt")
    )
    gpus = _of_each_gpu(pynvml.nvmlDeviceGetName)
    return (*found, *_of_each_gpu(lambda gpu: pynvml.nvmlSystemGetDriverVersion())[:1], *gpus)


def _of_each_gpu(read: Callable[[Any], Any]) -> list[Any]:
    """Nothing, where the driver cannot be asked."""
    try:
        pynvml.nvmlInit()
        indices = range(pynvml.nvmlDeviceGetCount())
        return [read(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in indices]
    except pynvml.NVMLError:
        return []
