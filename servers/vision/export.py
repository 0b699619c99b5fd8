"""A Transformers or timm model as an ONNX file, made by its makers' own exporter.

The only module that imports torch. It runs through `cache.made`, once a model. An export is kept
only if ONNX Runtime gives the original's outputs, on real photos and at another batch size than
the one that was traced. No code from the repository is run.
"""

import contextlib
import json
import logging
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from msgspec.structs import replace

from servers.errors import SetupError, or_else
from servers.protocols.oip import Array, Outputs
from servers.vision import configs, pixels
from servers.vision.precision import MODEL_FILE, PHOTOS
from servers.vision.preprocess import Preprocess
from servers.vision.source import read_configs

INPUT = "pixel_values"
# Of an output's largest value. Sums in another order differ by about 1e-5; a wrong graph by 1e-1.
TOLERANCE = 2e-3
_TRACED_IMAGES = 2  # torch takes a dimension of 1 to be fixed
_CHECKED_PHOTOS = ("cat.jpg", "coffee.jpg", "rocket.jpg")
_SMALL = (256, 352)  # stands for the sizes of a model that takes any; its own are slow to trace
_OTHER_SIZE_STEP = 32  # keeps a size a multiple of the usual strides

Original = Callable[[Array], Outputs]


def export(folder: Path, model: str, config: dict[str, Any]) -> None:
    """Fill `folder` with the graph and its configs. `model` is a repository or a folder."""
    print(f"Exporting {model} to ONNX; this happens once, and may take minutes.", file=sys.stderr)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # advice meant for whoever calls the exporter
    exporter = _timm if "pretrained_cfg" in config and "architecture" in config else _transformers
    cure = "Export it yourself, and give --model the ONNX file."
    with or_else(f"Cannot export {model}", cure), contextlib.redirect_stdout(sys.stderr):
        original = exporter(folder, model, config)
        recipe = _recipe(folder)
        error = _largest_error(folder, original, recipe)
    if not error <= TOLERANCE:
        raise SetupError(f"The export of {model} differs from it by {error:.2%}. {cure}")
    print(f"The export matches the original to {error:.1e} of its outputs.", file=sys.stderr)
    _settle_size(folder, original, recipe)


def _recipe(folder: Path) -> Preprocess:
    recipe = Preprocess(**configs.from_configs(*read_configs([folder])))
    return replace(recipe, size=_SMALL, fit="crop") if recipe.fit == "aspect" else recipe


def _photos(recipe: Preprocess) -> Array:
    files = [(PHOTOS / name).read_bytes() for name in _CHECKED_PHOTOS]
    return np.stack([pixels.to_tensor(file, recipe) for file in files])


def _timm(folder: Path, name: str, config: dict[str, Any]) -> Original:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset
    from timm.utils.onnx import onnx_export

    where = "local-dir" if Path(name).is_dir() else "hf-hub"
    model = timm.create_model(f"{where}:{name}", pretrained=True, exportable=True).eval()
    if not config.get("label_names") and (subset := infer_imagenet_subset(model)):
        known = ImageNetInfo(subset)
        indices = range(known.num_classes())
        config["label_names"] = [known.index_to_description(index) for index in indices]
    (folder / "config.json").write_text(json.dumps(config))
    output = "logits" if model.num_classes else "embedding"
    onnx_export(
        model,
        str(folder / MODEL_FILE),
        torch.from_numpy(_photos(_recipe(folder))[:_TRACED_IMAGES]),
        dynamic_size=not model.pretrained_cfg.get("fixed_input_size"),
        input_names=[INPUT],
        output_names=[output],
    )
    return lambda images: {output: model(torch.from_numpy(images)).detach().numpy()}


def _transformers(folder: Path, name: str, config: dict[str, Any]) -> Original:
    import transformers
    from transformers.exporters.exporter_onnx import OnnxConfig, OnnxExporter

    transformers.logging.disable_progress_bar()
    architecture = str((config.get("architectures") or [""])[0])
    if "ForImageClassification" in architecture:
        loader, wanted = transformers.AutoModelForImageClassification, ["logits"]
    elif architecture.endswith("ForObjectDetection"):
        loader, wanted = transformers.AutoModelForObjectDetection, ["logits", "pred_boxes"]
    elif architecture.endswith("Model"):
        loader, wanted = transformers.AutoModel, ["pooler_output"]
    else:
        raise SetupError(
            f"{name} is a {architecture or 'model of unknown kind'}. Only image classifiers, "
            "detectors and backbones are exported; for another, give --model an ONNX file."
        )
    # Saved again, the configs hold every default that their classes fill in.
    transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False).save_pretrained(
        folder
    )
    model, loading = loader.from_pretrained(
        name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    model.eval().config.save_pretrained(folder)
    if missing := sorted(loading["missing_keys"]):
        # Many backbones are published without a pooler, and a new one would be random numbers.
        if wanted != ["pooler_output"] or not all(key.startswith("pooler.") for key in missing):
            raise SetupError(f"{name} lacks some weights, such as {missing[0]}. Choose another.")
        wanted = ["last_hidden_state"]

    def original(images: Array) -> Outputs:
        with torch.no_grad():
            return {k: v.numpy() for k, v in model(torch.from_numpy(images)).items() if k in wanted}

    sample = _photos(_recipe(folder))[:_TRACED_IMAGES]
    if not original(sample):
        wanted = ["last_hidden_state"]
    axes = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    settings = OnnxConfig(dynamic_shapes={INPUT: axes})
    exporter = OnnxExporter()
    program = exporter.export(model, {INPUT: torch.from_numpy(sample)}, config=settings).program
    program.graph.outputs[:] = [output for output in program.graph.outputs if output.name in wanted]
    exporter.save_program(program, folder / MODEL_FILE)
    return original


def _largest_error(folder: Path, original: Original, recipe: Preprocess) -> float:
    images = _photos(recipe)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a failure is reported by its exception
    session = onnxruntime.InferenceSession(folder / MODEL_FILE, options, ["CPUExecutionProvider"])
    expected = original(images)
    found = session.run(list(expected), {INPUT: images})
    pairs = zip(expected.values(), found, strict=True)
    return float(np.max([np.abs(new - old).max() / np.abs(old).max() for old, new in pairs]))


def _settle_size(folder: Path, original: Original, recipe: Preprocess) -> None:
    """Leave the input's size free only if the export is also right at another."""
    height, width = recipe.size
    other = replace(recipe, size=(height + 2 * _OTHER_SIZE_STEP, width - _OTHER_SIZE_STEP))
    with contextlib.suppress(Exception):  # torch's and the runtime's share no base class
        if _largest_error(folder, original, other) <= TOLERANCE:
            return
    if recipe.size == _SMALL:
        raise SetupError(
            "The model takes images of any size, but its export is right at only one. "
            "Export it yourself at a fixed size, and give --model the ONNX file."
        )
    model = onnx.load(folder / MODEL_FILE, load_external_data=False)
    for axis, side in enumerate(recipe.shape, 1):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_value = side
    onnx.save(model, folder / MODEL_FILE)
