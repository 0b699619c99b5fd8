"""Reading and converting ONNX graphs. Run through `cache.made`, once a result."""

import logging
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import onnx
from onnx import TensorProto, helper, version_converter

from servers.errors import SetupError
from servers.protocols.oip import DATATYPES, Array, TensorSpec
from servers.vision.formats import BadImage
from servers.vision.pixels import to_tensor
from servers.vision.precision import MODEL_FILE, SUMMARY_FILE, Summary
from servers.vision.preprocess import Preprocess

PER_CHANNEL_OPSET = 13


def summarise(folder: Path, path: Path) -> None:
    """Record the model's input, and the precision in which most of its weights are stored."""
    with _or_else(f"{path} is not an ONNX model", "Give --model an .onnx file."):
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    if len(inputs) != 1:
        raise SetupError(
            f"The model has {len(inputs)} inputs: {[value.name for value in inputs]}. "
            "Give --model an ONNX model whose only input is the image."
        )
    kind = inputs[0].type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type) if kind.elem_type else np.dtype(object)
    shape = [side.dim_value if side.dim_value > 0 else -1 for side in kind.shape.dim]
    weights: Counter[int] = Counter()
    for tensor in graph.initializer:
        weights[tensor.data_type] += math.prod(tensor.dims)
    by_precision = {
        "fp32": weights[TensorProto.FLOAT],
        "fp16": weights[TensorProto.FLOAT16],
        "int8": weights[TensorProto.INT8] + weights[TensorProto.UINT8],
    }
    # Some exporters keep float weights, and leave it to the runtime to fold the quantisation in.
    quantised = any(node.op_type == "QuantizeLinear" for node in graph.node)
    summary = Summary(
        TensorSpec(inputs[0].name, DATATYPES.get(dtype, str(dtype)), shape),
        "int8" if quantised else max(by_precision, key=by_precision.__getitem__),
    )
    (folder / SUMMARY_FILE).write_bytes(msgspec.json.encode(summary))


def to_fp16(folder: Path, path: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    with _or_else("Cannot convert the model to FP16", "Export it as FP16, or use fp32."):
        model = convert_float_to_float16(onnx.load(path), keep_io_types=True)
        onnx.save(model, folder / MODEL_FILE)


def to_int8(
    folder: Path,
    path: Path,
    spec: TensorSpec,
    recipe: Preprocess,
    images: Sequence[Path],
    tensorrt: bool,
    reduce_range: bool,
) -> None:
    """Static quantisation: the ranges of the activations are measured on `images`."""
    from onnxruntime import quantization

    feeds = _feeds(spec, recipe, images)

    class Reader:
        def get_next(self) -> dict[str, Array] | None:
            return next(feeds, None)

    logging.disable(logging.WARNING)  # advice meant for whoever calls the quantiser
    fused = folder / "fused.onnx"
    with _or_else("Cannot quantise the model", "Quantise it yourself, or use fp32."):
        model = onnx.load(path)
        if any(s.domain == "" and s.version < PER_CHANNEL_OPSET for s in model.opset_import):
            model = version_converter.convert_version(model, PER_CHANNEL_OPSET)
        onnx.save(model, fused)
        quantization.quant_pre_process(fused, fused, skip_symbolic_shape=True)
        # TensorRT takes only symmetric signed activations; CPUs are fastest with unsigned ones.
        quantization.quantize_static(
            fused,
            folder / MODEL_FILE,
            Reader(),
            per_channel=True,
            reduce_range=reduce_range,
            activation_type=quantization.QuantType["QInt8" if tensorrt else "QUInt8"],
            extra_options={"ActivationSymmetric": tensorrt, "QuantizeBias": not tensorrt},
        )
    fused.unlink()


def _feeds(
    spec: TensorSpec, recipe: Preprocess, images: Sequence[Path]
) -> Iterator[dict[str, Array]]:
    batch = [max(1, side) for side in spec.shape[:-3]]
    used = 0
    for image in images:
        try:
            tensor = to_tensor(image.read_bytes(), recipe)
        except (OSError, BadImage) as error:
            print(f"Calibration leaves out {image}: {error}", file=sys.stderr)
            continue
        used += 1
        yield {spec.name: np.broadcast_to(tensor, (*batch, *tensor.shape)).copy()}
    if not used:
        raise SetupError("No calibration image can be read. Give JPEG, PNG or WebP files.")


@contextmanager
def _or_else(failure: str, cure: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # protobuf, onnx and the runtime share no base class
        raise SetupError(f"{failure} ({str(error)[:300]}). {cure}") from None
