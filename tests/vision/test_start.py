"""Starting the server: what it refuses, what it caches, and how it is launched."""

import dataclasses
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from servers.adapter import Launch
from servers.adapters.onnx import ADAPTER
from servers.errors import SetupError
from servers.vision import cache, model, options, precision, providers, source
from servers.vision.options import Options
from tests.support import free_port, need
from tests.vision.helpers import PHOTOS, ROOT, plain, running, save_model

HAS_GPU = shutil.which("nvidia-smi") is not None
GPU_WHEEL = "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def refusal(*flags, python=sys.executable):
    argv = [python, "-P", "-m", "servers.vision", f"--port={free_port()}", *flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(argv, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2 and "Traceback" not in result.stderr, result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("provider", "extra"), [("cuda", "vision-gpu"), ("tensorrt", "tensorrt")])
def test_the_gpu_wheel_is_not_allowed_to_fall_back_to_the_cpu(colour_file, provider, extra):
    tools = Path(os.environ.get("LOADTEST_TOOLS") or Path.home() / ".cache" / "loadtest-tools")
    need((tools / "ort-gpu" / "installed").exists(), "run .ci/ort-gpu.sh for onnxruntime-gpu")
    python = tools / "ort-gpu" / "bin" / "python"
    message = refusal(f"--model={colour_file}", f"--provider={provider}", python=python)
    assert message.startswith(f"--provider {provider} is not active")
    assert f'pip install ".[{extra}]"' in message


def test_the_cpu_wheel_names_the_extra_for_a_gpu(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(SetupError, match=r"\[vision-gpu\]"):
        model.load(Options(provider="cuda"))


def test_the_runtime_tells_which_providers_got_work(colour_file):
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(colour_file, settings, ["CPUExecutionProvider"])
    assert providers.providers_with_work(session) == {"CPUExecutionProvider"}


def test_a_missing_extra_is_named_before_launching(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SetupError, match=r'pip install "\.\[vision\]"'):
        ADAPTER.command(Launch(port=1, python=sys.executable))


def test_a_taken_port_or_a_bad_flag_ends_in_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refusal(f"--port={taken.getsockname()[1]}")
    assert "--max-batch: 0 is not between" in refusal("--max-batch=0")


def test_files_that_cannot_be_served_are_explained(tmp_path, colour_file):
    (tmp_path / "text.onnx").write_text("not a model")
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    add = [helper.make_node("Add", ["a", "b"], ["sum"])]
    save_model(tmp_path / "two.onnx", add, [1, 3, 8, 8], ["sum"], inputs="ab")
    for settings, message in [
        ({"model": str(tmp_path / "text.onnx")}, "is not an ONNX model"),
        ({"model": str(tmp_path / "two.onnx")}, "has 2 inputs"),
        ({"model": str(tmp_path)}, "several ONNX files: text.onnx, two.onnx"),
        ({"model": "models/missing.onnx"}, "No such file"),
        ({"model": colour_file, "class_names": str(tmp_path / "names.txt")}, "2 names.* 3 classes"),
    ]:
        with pytest.raises(SetupError, match=message):
            model.load(Options(**settings))
    assert not list(cache.folder("any", 0).parent.glob("partial-*"))


def test_a_hugging_face_repository_is_fetched_once(monkeypatch):
    name = "Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"
    found = source.find(name)
    assert (found.name, found.config["model_type"]) == ("all-MiniLM-L6-v2", "bert")
    assert [file.name for file in found.path.parent.iterdir()] == ["model_quantized.onnx"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert source.find(name) == found
    with pytest.raises(SetupError, match=r"Cannot fetch timm/resnet50.*local ONNX file"):
        source.find("timm/resnet50.a1_in1k")


def test_int8_is_calibrated_on_the_users_images_and_kept(tmp_path, colour_file):
    grey = tmp_path / "grey photo.png"
    grey.write_bytes(plain((51, 51, 51)))
    launch = Launch(
        port=9,
        python=sys.executable,
        model=colour_file,
        precision="int8",
        calibration_images=[str(grey)] * 5000,
        args=["--preprocess", "mean=0,std=1"],
    )
    argv = ADAPTER.command(launch).argv
    assert len(argv) < 12
    chosen = options.parse(argv[4:])
    loaded = model.load(chosen)
    constants = {tensor.name: tensor for tensor in onnx.load(loaded.path).graph.initializer}
    assert onnx.numpy_helper.to_array(constants["pixels_scale"]) == pytest.approx(0.2 / 255)
    written = loaded.path.stat().st_mtime_ns
    assert model.load(chosen).path.stat().st_mtime_ns == written
    assert model.load(Options(model=str(loaded.path))).precision == "int8"


@pytest.mark.parametrize("wanted", ["fp16", "int8"])
def test_new_weights_beside_the_same_graph_are_converted_anew(tmp_path, colour_file, wanted):
    path, answers = tmp_path / "model.onnx", []
    graph = onnx.load(colour_file)
    onnx.save(graph, path, save_as_external_data=True, location="weights.bin", size_threshold=30)
    red = np.broadcast_to(np.float32([1, 0, 0]).reshape(3, 1, 1), (3, 8, 8))
    for weights in (np.eye(3), np.eye(3)[::-1]):
        assert (tmp_path / "weights.bin").stat().st_size == weights.size * 4
        (tmp_path / "weights.bin").write_bytes(weights.astype("<f4").tobytes())
        loaded = model.load(Options(model=str(path), precision=wanted, max_batch=1))
        answers.append(loaded.run([red])["logits"].argmax())
    assert answers == [0, 2]


def test_a_model_of_any_size_runs_at_the_one_it_names_or_says_that_it_guessed(tmp_path):
    pool = [helper.make_node("GlobalAveragePool", ["pixels"], ["logits"])]
    path = save_model(tmp_path / "m.onnx", pool, ["n", 3, "h", "w"], ["logits"])
    assert "names none, so it runs at 224x224" in model.load(Options(model=path)).notes[0]
    assert not model.load(Options(model=path, resolution=(32, 32))).notes
    helper.set_model_props(named := onnx.load(path), {"imgsz": "[48, 64]"})
    onnx.save(named, path)
    loaded = model.load(Options(model=path))
    assert (loaded.recipe.size, loaded.notes) == ((48, 64), [])


def test_a_checkpoint_without_the_export_extra_gets_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(SetupError, match=r'pip install "\.\[vision,export\]"'):
        source.find(str(tmp_path))


def test_each_cuda_session_sees_one_batch_size(colour_file):
    sizes_seen = []

    class Session:
        def __init__(self):
            self.real, self.sizes = onnxruntime.InferenceSession(colour_file), set()
            self.get_outputs = self.real.get_outputs
            sizes_seen.append(self.sizes)

        def run(self, names, feeds):
            self.sizes.add(len(feeds["pixels"]))
            return self.real.run(names, feeds)

    sessions = providers.SessionsByBatch(Session, 6)
    for size in range(1, 7):
        images = np.random.default_rng(size).random((size, 3, 8, 8), np.float32)
        [logits] = sessions.run(["logits"], {"pixels": images})
        np.testing.assert_allclose(logits, images.mean(axis=(2, 3)), atol=1e-5)
    assert sizes_seen == [{1}, {2}, {4}, {6}]


@pytest.mark.parametrize(("gpus", "label"), [([9], "tf32"), ([7], "fp32"), ([], "fp32 or tf32")])
def test_fp32_is_called_tf32_on_the_gpus_that_compute_it_so(monkeypatch, gpus, label):
    monkeypatch.setattr(providers, "_of_each_gpu", lambda read: gpus)
    assert providers.precision_in_use("cuda", "fp32") == label
    assert providers.precision_in_use("cuda", "fp16") == "fp16"
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert providers.precision_in_use("cuda", "fp32") == "fp32"


def test_the_int8_graph_for_tensorrt_is_symmetric(colour_file):
    loaded, asked = (
        model.load(Options(model=colour_file)),
        Options(provider="tensorrt", precision="int8"),
    )
    path = precision.choose(loaded.path, loaded.summary, "test", loaded.recipe, asked).path
    zero_points = [t for t in onnx.load(path).graph.initializer if t.name.endswith("zero_point")]
    assert zero_points
    for array in map(onnx.numpy_helper.to_array, zero_points):
        assert array.dtype == np.int8 and not array.any()


@pytest.mark.parametrize("case", [("int8", "fp32", "cpu"), ("fp32", "int8", "cuda")])
def test_a_precision_that_would_be_in_name_only_is_refused(case):
    with pytest.raises(SetupError, match="--precision"):
        precision.check(*case)


def test_tensorrt_gets_a_profile_and_a_cache_for_each_kind_of_engine():
    engine = providers.Engine(
        fingerprint="a",
        precision="fp16",
        input_name="x",
        smallest_shape=(1, 3, 8, 8),
        largest_shape=(4, 3, 8, 8),
    )
    found = providers.tensorrt_options(engine, ("L4", "10.1"))
    assert found["trt_profile_min_shapes"] == "x:1x3x8x8"
    assert found["trt_profile_max_shapes"] == "x:4x3x8x8"
    changes = [{"fingerprint": "b"}, {"precision": "int8"}, {"largest_shape": (8, 3, 8, 8)}]
    others = [(dataclasses.replace(engine, **change), ("L4", "10.1")) for change in changes]
    others += [(engine, ("T4", "10.1")), (engine, ("L4", "10.2")), (engine, ("L4", "10.1"))]
    paths = {providers.tensorrt_options(*other)["trt_engine_cache_path"] for other in others}
    assert len(paths) == 6 and found["trt_engine_cache_path"] in paths


@pytest.mark.gpu
@pytest.mark.skipif(not (HAS_GPU and GPU_WHEEL), reason="needs a GPU and the tensorrt extra")
@pytest.mark.parametrize(
    ("provider", "wanted"),
    [("cuda", "fp32"), ("cuda", "fp16"), *(("tensorrt", p) for p in ("fp32", "fp16", "int8"))],
)
def test_a_gpu_names_the_cat_and_the_coffee(provider, wanted):
    photos = [(PHOTOS / name).read_bytes() for name in ("cat.jpg", "coffee.jpg")]
    with running(f"--provider={provider}", f"--precision={wanted}") as client:
        assert client.labels(*photos) == ["Egyptian cat", "espresso"]
        facts = ADAPTER.describe(client.get, "resnet18")
    assert (facts.provider, facts.precision) in {
        (provider, wanted),
        (provider, wanted.replace("fp32", "tf32")),
    }
