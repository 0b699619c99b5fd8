"""Downloads from Hugging Face. Run through `cache.made`, once a model."""

import json
import pkgutil
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath

import onnx
from huggingface_hub import hf_hub_download, list_repo_files
from safetensors.numpy import load_file

from servers.errors import SetupError, or_else
from servers.vision import graph, resnet
from servers.vision.source import CONFIGS, DEFAULT_MODEL, choose, exporter, read_configs

# timm's repositories leave out ImageNet's class names; this one has them, in the same order.
CLASS_NAMES_FROM = "microsoft/resnet-50"


def fetch_default(folder: Path) -> None:
    """Build the default classifier from its published weights."""
    print(f"Fetching {DEFAULT_MODEL} from Hugging Face; this happens once.", file=sys.stderr)
    with _downloading(DEFAULT_MODEL):
        weights = hf_hub_download(DEFAULT_MODEL, "model.safetensors")
        config = json.loads(Path(hf_hub_download(DEFAULT_MODEL, "config.json")).read_bytes())
        names = json.loads(Path(hf_hub_download(CLASS_NAMES_FROM, "config.json")).read_bytes())
    onnx.save(resnet.build(load_file(weights)), folder / "model.onnx")
    (folder / "config.json").write_text(json.dumps(config | {"id2label": names["id2label"]}))


def fetch(folder: Path, repository: str, file: str | None) -> None:
    """Download one ONNX file with its weights and configs; export one if there is none."""
    print(f"Fetching {repository} from Hugging Face; this happens once.", file=sys.stderr)
    with _downloading(repository):
        files = list_repo_files(repository)

    def download(names: Iterable[str]) -> None:
        with _downloading(repository):
            for name in sorted(set(names) & set(files)):
                hf_hub_download(repository, name, local_dir=folder)

    graphs = [name for name in files if name.endswith(".onnx")]
    if not file and not graphs and "config.json" in files:
        download(["config.json"])
        export_task = pkgutil.resolve_name(exporter(repository))
        export_task(folder, repository, read_configs([folder])[0])
        return
    file = file or choose(graphs, repository)
    if file not in files:
        raise SetupError(f"{repository} has no file {file}. Check the path in --model.")
    beside = PurePosixPath(file).parent
    download([file, *CONFIGS, *(str(beside / name) for name in CONFIGS)])
    download(str(beside / name) for name in graph.weight_files(folder / file))


def _downloading(repository: str) -> AbstractContextManager[None]:
    return or_else(
        f"Cannot fetch {repository} from Hugging Face",
        "Check the name and the network, set HF_TOKEN for a private repository, or give --model a "
        "local ONNX file.",
    )
