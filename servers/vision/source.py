"""From what `--model` says to an ONNX file on disk and the configs that go with it."""

import importlib.util
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servers.errors import SetupError, or_else
from servers.vision import cache

DEFAULT_MODEL = "timm/resnet18.a1_in1k"
CONFIGS = ("config.json", "preprocessor_config.json")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth")
_EXPORT_EXTRA = ("torch", "torchvision", "transformers", "timm", "onnxscript")
_DEFAULT_GRAPH = 2  # raise it when `resnet.build` changes


@dataclass(frozen=True)
class Source:
    """A model as its author made it."""

    name: str
    path: Path
    config: dict[str, Any]
    processor_config: dict[str, Any]


def find(model: str) -> Source:
    """`model` is a file, a folder, `owner/repository` or `owner/repository/path/file.onnx`."""
    path = Path(model).expanduser().absolute()
    if path.exists():
        name = path.stem if path.is_file() else path.name
        if _is_checkpoint(path):
            path = _exported(path)
    elif model == DEFAULT_MODEL:
        name = "resnet18"
        path = cache.made(
            cache.folder(name, (model, _DEFAULT_GRAPH)), "servers.vision.hub:fetch_default"
        )
    elif match := re.fullmatch(r"(\w[\w.-]*/([\w.-]+)(?<!\.onnx))(?:/(.+\.onnx))?", model):
        repository, name, file = match.groups()
        path = cache.made(cache.folder("hub", model), "servers.vision.hub:fetch", repository, file)
    else:
        raise SetupError(
            f"No such file: {model}. Give --model an ONNX file, a folder that holds one, "
            "or a Hugging Face repository as owner/name."
        )
    if path.is_dir():
        files = [file.relative_to(path).as_posix() for file in path.rglob("*.onnx")]
        root, path = path, path / choose(files, model)
        folders = [path.parent, root]
    else:
        # Exports for Transformers.js keep the graph in onnx/ and the configs above it.
        folders = [path.parent, path.parent.parent] if path.parent.name == "onnx" else [path.parent]
    return Source(re.sub(r"[^\w.-]", "_", name), path, *read_configs(folders))


def exporter(model: str) -> str:
    """The task that exports a model, if this Python can."""
    if not all(map(importlib.util.find_spec, _EXPORT_EXTRA)):
        raise SetupError(
            f"{model} has no ONNX file, and exporting it needs the export extra. "
            'In the loadtest checkout, run: pip install ".[vision,export]"'
        )
    return "servers.vision.export:export"


def read_configs(folders: Sequence[Path]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's config and its image processor's, each from the first folder that has it."""
    return _read_config(folders, CONFIGS[0]), _read_config(folders, CONFIGS[1])


def _is_checkpoint(path: Path) -> bool:
    """Whether it is a folder that Transformers or timm saved."""
    if not (path / CONFIGS[0]).is_file() or any(path.rglob("*.onnx")):
        return False
    return any(file.suffix in _WEIGHT_SUFFIXES for file in path.iterdir())


def _exported(folder: Path) -> Path:
    files = sorted(file for file in folder.iterdir() if file.suffix in (*_WEIGHT_SUFFIXES, ".json"))
    target = cache.folder("export", cache.fingerprint(files))
    if target.is_dir():
        return target
    return cache.made(target, exporter(str(folder)), str(folder), read_configs([folder])[0])


def choose(files: Sequence[str], model: str) -> str:
    """The one ONNX file meant, of those in a folder or repository."""
    usual = [file for file in ("model.onnx", "onnx/model.onnx") if file in files]
    if usual or len(files) == 1:
        return (usual or files)[0]
    if not files:
        raise SetupError(f"{model} has no ONNX file. Export the model to ONNX, and give that file.")
    raise SetupError(
        f"{model} has several ONNX files: {', '.join(sorted(files)[:8])}. "
        f"Name one, as in --model {model}/{min(files)}"
    )


def _read_config(folders: Sequence[Path], name: str) -> dict[str, Any]:
    for path in (folder / name for folder in folders if (folder / name).is_file()):
        with or_else(f"Cannot read {path}", "Mend it or move it away.", OSError, ValueError):
            config = json.loads(path.read_bytes())
        return config if isinstance(config, dict) else {}
    return {}
