"""Serve an ONNX classifier with MLServer on loopback; its metrics are on the next port.

    PYTHON run_mlserver.py MODEL.onnx PORT

PYTHON has `mlserver` and `onnxruntime`.
"""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Classifier(MLModel):
    async def load(self):
        self.session = onnxruntime.InferenceSession(sys.argv[1])
        return True

    async def predict(self, payload):
        [logits] = self.session.run(None, {"input": NumpyCodec.decode_input(payload.inputs[0])})
        outputs = [NumpyCodec.encode_output("logits", logits)]
        return InferenceResponse(model_name=self.name, outputs=outputs)


async def serve(port, scratch):
    settings = Settings(
        host="127.0.0.1",
        http_port=port,
        metrics_port=port + 1,
        grpc_port=0,
        metrics_dir=scratch,
        environments_dir=scratch,
        model_repository_root=scratch,
        debug=False,
        parallel_workers=0,  # a worker process would cost another copy of every tensor
    )
    model = ModelSettings(
        name="resnet18",
        platform="onnx",
        implementation=Classifier,
        inputs=[{"name": "input", "datatype": "FP32", "shape": [-1, 3, 224, 224]}],
        outputs=[{"name": "logits", "datatype": "FP32", "shape": [-1, 1000]}],
    )
    # The repository index lists only models that have a settings file.
    Path(scratch, "model-settings.json").write_text(model.model_dump_json(by_alias=True))
    await MLServer(settings).start([model])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(serve(int(sys.argv[2]), folder))
