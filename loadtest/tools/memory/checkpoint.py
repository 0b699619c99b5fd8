"""A model's shape and the sizes of its tensors, from a folder or from Hugging Face.

No weights are read or downloaded: a safetensors file opens with a table of its tensors.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from loadtest.files import read_text
from loadtest.tools.memory.architecture import Architecture, read_architecture
from servers.errors import SetupError

_T = TypeVar("_T")
_INDEX = "model.safetensors.index.json"
_REPOSITORY = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_LARGEST_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_CURE = "Give a Hugging Face name, or a folder with config.json and safetensors or their index."


class Tensor(msgspec.Struct, frozen=True):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


class _Totals(msgspec.Struct):
    total_size: float = 0
    total_parameters: float = 0


class Index(msgspec.Struct):
    """All that is known when the safetensors themselves are not there."""

    weight_map: dict[str, str] = {}
    metadata: _Totals = msgspec.field(default_factory=_Totals)


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    weights: dict[str, Tensor] | Index


def read_model(model: str) -> Model:
    path = Path(model).expanduser()
    if path.name == "config.json" and path.is_file():
        path = path.parent
    if path.is_dir():
        return _from_folder(path)
    if path.exists() or path.suffix == ".gguf" or not _REPOSITORY.fullmatch(model):
        raise SetupError(f"{model} is not a model's folder. {_CURE}")
    return _from_hub(model)


def _from_folder(folder: Path) -> Model:
    if not (folder / "config.json").is_file():
        raise SetupError(f"{folder} has no config.json. {_CURE}")
    config = _read_json(folder / "config.json", dict[str, Any])
    weights = _indexed(folder) if (folder / _INDEX).is_file() else _unindexed(folder)
    return Model(read_architecture(config), weights)


def _indexed(folder: Path) -> dict[str, Tensor] | Index:
    index = _read_json(folder / _INDEX, Index)
    headers = [_header(folder / name) for name in set(index.weight_map.values())]
    if headers and None not in headers:
        return _joined(headers)
    if index.metadata.total_size <= 0:
        raise SetupError(f"{folder / _INDEX} gives no total_size. Add the files that it lists.")
    return index


def _unindexed(folder: Path) -> dict[str, Tensor]:
    # Other files beside the model's own may be a second copy of it, or an adapter.
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))
    if not files:
        raise SetupError(f"{folder} has no safetensors, and no {_INDEX}. {_CURE}")
    if (of := re.search(r"-of-(\d+)", files[0].name)) and int(of[1]) != len(files):
        raise SetupError(f"{folder} has {len(files)} of its {int(of[1])} shards. Add {_INDEX}.")
    headers = [_header(file) for file in files]
    if None in headers:
        raise SetupError(
            f"{files[headers.index(None)]} is not a safetensors file. If it is a Git LFS pointer, "
            "give the model's Hugging Face name instead."
        )
    return _joined(headers)


def _joined(headers: list[dict[str, Tensor] | None]) -> dict[str, Tensor]:
    return {name: tensor for header in headers for name, tensor in (header or {}).items()}


def _header(path: Path) -> dict[str, Tensor] | None:
    """The safetensors library wants the whole file, and here a download may have only begun."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            text = file.read(length) if length <= _LARGEST_HEADER_BYTES else b""
        table = msgspec.json.decode(text, type=dict[str, Any])
        table.pop("__metadata__", None)
        return msgspec.convert(table, dict[str, Tensor])
    except (OSError, msgspec.DecodeError):
        return None


def _read_json(path: Path, shape: type[_T]) -> _T:
    try:
        # Some configs hold Infinity, which Python writes and only Python's own reader takes.
        return msgspec.convert(json.loads(read_text(str(path))), shape, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise SetupError(f"{path} cannot be read: {error}. Download it again.") from None


def _from_hub(name: str) -> Model:
    import huggingface_hub as hub  # a quarter of a second, which a folder need not pay

    try:
        config = hub.hf_hub_download(name, "config.json")
        files = hub.get_safetensors_metadata(name).files_metadata.values()
    except Exception as error:  # the kinds differ with the hub's version and its HTTP library
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(
            f"{name} is not a folder here, and Hugging Face did not give its config and "
            f"safetensors headers ({cause}). Check the name and the network, and set HF_TOKEN for "
            "a gated or private model."
        ) from None
    tensors = {
        key: Tensor(tensor.dtype, tensor.shape, tensor.data_offsets)
        for file in files
        for key, tensor in file.tensors.items()
    }
    return Model(read_architecture(_read_json(Path(config), dict[str, Any])), tensors)
