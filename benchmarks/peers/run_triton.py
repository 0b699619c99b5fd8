"""Serve an ONNX classifier with Triton on loopback; its metrics are on the next port.

    PYTHON run_triton.py MODEL.onnx PORT

PYTHON is a conda-forge Python 3.12 with `nvidia-pytriton` and `onnxruntime`.
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Triton's Python backend needs this environment's libpython.
os.environ["LD_LIBRARY_PATH"] = f"{sys.prefix}/lib"

import numpy as np
import onnxruntime
from pytriton.decorators import batch
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

session = onnxruntime.InferenceSession(sys.argv[1])
port = int(sys.argv[2])


@batch
def classify(**inputs):
    return {"logits": session.run(None, inputs)[0]}


config = TritonConfig(
    http_address="127.0.0.1",
    http_port=port,
    metrics_address="127.0.0.1",
    metrics_port=port + 1,
    allow_grpc=False,
)
with Triton(config=config) as triton:
    triton.bind(
        model_name="resnet18",
        infer_func=classify,
        inputs=[Tensor(name="input", dtype=np.float32, shape=(3, 224, 224))],
        outputs=[Tensor(name="logits", dtype=np.float32, shape=(1000,))],
        config=ModelConfig(max_batch_size=8),
    )
    triton.serve()
