"""Reading and converting ONNX graphs. Run through `cache.made`, once a result."""

import logging
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
from onnx import TensorProto, helper, version_converter

from servers.errors import SetupError, or_else
from servers.protocols.oip import DATATYPES, DTYPES, Array, TensorSpec
from servers.vision.formats import BadImage
from servers.vision.pixels import to_tensor
from servers.vision.precision import MODEL_FILE
from servers.vision.preprocess import Preprocess
from servers.vision.summary import MASK_INPUT, SHAPES_FILE, SUMMARY_FILE, Summary

PER_CHANNEL_OPSET = 13
_SQUASHERS = ("Sigmoid", "HardSigmoid", "Softmax")
_LAYERS = ("Gemm", "MatMul", "Conv")  # in the names of the operators that apply weights


def summarise(folder: Path, path: Path) -> None:
    model = _without_weights(path)
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: _spec(value) for value in graph.input if value.name not in constants}
    mask = inputs.pop(MASK_INPUT, None)
    if len(inputs) != 1:
        raise SetupError(
            f"The model has {len(inputs)} inputs: {list(inputs)}. "
            "Give --model an ONNX model whose only input is the image."
        )
    [image] = inputs.values()
    ranks = {len(_spec(output).shape) for output in graph.output}  # 0 where none is declared
    summary = Summary(
        input=image,
        mask=mask,
        precision=_precision(graph),
        metadata={entry.key: entry.value for entry in model.metadata_props},
        weight_files=_weight_files(model),
        may_detect=len(image.shape) == 4 and bool(ranks & {0, 3}),
        squashed=[output.name for output in graph.output if _is_squashed(graph, output.name)],
    )
    (folder / SUMMARY_FILE).write_bytes(msgspec.json.encode(summary))


def weight_files(path: Path) -> list[str]:
    """The files outside the graph that hold its weights, relative to it."""
    return _weight_files(_without_weights(path))


def try_shapes(folder: Path, path: Path, summary: Summary, shape: list[int]) -> None:
    """Record the shapes of the outputs for a blank input; none, if the model will not take it."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    shapes = {}
    with suppress(Exception):  # loading it for real will say why
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        arrays = session.run(None, summary.feeds(np.zeros(shape, DTYPES[summary.input.datatype])))
        shapes = {o.name: a.shape for o, a in zip(session.get_outputs(), arrays, strict=True)}
    (folder / SHAPES_FILE).write_bytes(msgspec.json.encode(shapes))


def _without_weights(path: Path) -> onnx.ModelProto:
    with or_else(f"{path} is not an ONNX model", "Give --model an .onnx file."):
        return onnx.load(path, format="protobuf", load_external_data=False)


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    kind = value.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type) if kind.elem_type else np.dtype(object)
    shape = [side.dim_value if side.dim_value > 0 else -1 for side in kind.shape.dim]
    return TensorSpec(value.name, DATATYPES.get(dtype, str(dtype)), shape)


def _weight_files(message: Any) -> list[str]:
    """Tensors may sit anywhere: in constants, in the branches of an If, in functions."""
    if isinstance(message, TensorProto):
        return [entry.value for entry in message.external_data if entry.key == "location"]
    files = set()
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                files.update(_weight_files(part))
    return sorted(files)


def _is_squashed(graph: onnx.GraphProto, output: str) -> bool:
    makers = {name: node for node in graph.node for name in node.output}
    waiting = [output]
    while waiting:
        if node := makers.pop(waiting.pop(), None):
            if node.op_type.removeprefix("QLinear") in _SQUASHERS:
                return True
            if not any(word in node.op_type for word in _LAYERS):
                waiting += node.input
    return False


def _precision(graph: onnx.GraphProto) -> str:
    """The one in which most of the weights are stored."""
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
    return "int8" if quantised else max(by_precision, key=by_precision.__getitem__)


def to_fp16(folder: Path, path: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    with or_else("Cannot convert the model to FP16", "Export it as FP16, or use fp32."):
        model = convert_float_to_float16(onnx.load(path), keep_io_types=True)
        onnx.save(model, folder / MODEL_FILE)


def to_int8(
    folder: Path,
    path: Path,
    summary: Summary,
    recipe: Preprocess,
    images: Sequence[Path],
    tensorrt: bool,
    reduce_range: bool,
) -> None:
    """Static quantisation: the ranges of the activations are measured on `images`."""
    from onnxruntime import quantization

    feeds = _feeds(summary, recipe, images)

    class Reader:
        def get_next(self) -> dict[str, Array] | None:
            return next(feeds, None)

    logging.disable(logging.WARNING)  # advice meant for whoever calls the quantiser
    fused = folder / "fused.onnx"
    with or_else("Cannot quantise the model", "Quantise it yourself, or use fp32."):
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
    summary: Summary, recipe: Preprocess, images: Sequence[Path]
) -> Iterator[dict[str, Array]]:
    batch = [max(1, side) for side in summary.input.shape[:-3]]
    used = 0
    for image in images:
        try:
            tensor = to_tensor(image.read_bytes(), recipe)
        except (OSError, BadImage) as error:
            print(f"Calibration leaves out {image}: {error}", file=sys.stderr)
            continue
        used += 1
        yield summary.feeds(np.broadcast_to(tensor, (*batch, *tensor.shape)).copy())
    if not used:
        raise SetupError("No calibration image can be read. Give JPEG, PNG or WebP files.")
