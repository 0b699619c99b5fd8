"""ResNet-18 as an ONNX graph, from timm's weights, so that the default model needs no torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from servers.protocols.oip import Array

BATCH_NORM_EPSILON = 1e-5


def build(weights: Mapping[str, Array]) -> ModelProto:
    nodes: list[NodeProto] = []
    constants: list[TensorProto] = []

    def node(operator: str, *inputs: str | Array, **attributes: Any) -> str:
        name = f"{operator.lower()}{len(nodes)}"
        names = []
        for position, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{name}.{position}")
            if not isinstance(value, str):
                constants.append(numpy_helper.from_array(value.astype(np.float32), names[-1]))
        nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def convolve(x: str, conv: str, norm: str, stride: int = 1) -> str:
        """A convolution with the batch normalisation after it folded in."""
        deviation = np.sqrt(weights[f"{norm}.running_var"] + BATCH_NORM_EPSILON)
        gain = weights[f"{norm}.weight"] / deviation
        kernel = weights[f"{conv}.weight"] * gain.reshape(-1, 1, 1, 1)
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
        return node("Conv", x, kernel, bias, strides=[stride] * 2, pads=[kernel.shape[2] // 2] * 4)

    x = node("Relu", convolve("input", "conv1", "bn1", stride=2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{index}" for layer in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = node("Relu", convolve(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = convolve(y, f"{block}.conv2", f"{block}.bn2")
        if stride == 2:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = node("Relu", node("Add", x, y))
    x = node("Flatten", node("GlobalAveragePool", x))
    node("Gemm", x, weights["fc.weight"], weights["fc.bias"], transB=1)
    nodes[-1].output[0] = "logits"

    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", 3, "h", "w"])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
        constants,
    )
    # Pinned, because the newest versions that `onnx` writes are ahead of what the runtime reads.
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
