"""What must be known of an ONNX file before it is converted or loaded.

Reading a graph takes as much memory as its weights, so `graph.py` does it in a child process, and
the result is cached by the file's content.
"""

from pathlib import Path

import msgspec
import numpy as np

from servers.errors import SetupError
from servers.protocols.oip import DTYPES, Array, TensorSpec
from servers.vision import cache

SUMMARY_FILE, SHAPES_FILE = "summary.json", "shapes.json"
MASK_INPUT = "pixel_mask"  # DETR's second input, which says where a padded image is real
_TRIAL_SIDE = 320  # small, and a multiple of every detector's stride


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    input: TensorSpec
    mask: TensorSpec | None
    precision: str
    metadata: dict[str, str]
    weight_files: list[str]  # kept outside the graph, relative to it
    may_detect: bool  # whether an output has the rank of a list of boxes
    squashed: list[str]  # outputs that pass through a sigmoid or softmax after the last weights

    def feeds(self, images: Array) -> dict[str, Array]:
        """The model's inputs for a batch."""
        if not self.mask:
            return {self.input.name: images}
        whole = (len(images), *images.shape[-2:])
        shape = [own if own > 0 else side for own, side in zip(self.mask.shape, whole, strict=True)]
        return {self.input.name: images, self.mask.name: np.ones(shape, DTYPES[self.mask.datatype])}


def summarise(path: Path) -> tuple[Summary, str]:
    """The summary, and a fingerprint of the graph and of every file of weights that it names."""
    graph = cache.fingerprint([path])
    folder = cache.folder("summary", (graph, Summary.__struct_fields__))
    kept = cache.made(folder, "servers.vision.graph:summarise", path)
    summary = msgspec.json.decode((kept / SUMMARY_FILE).read_bytes(), type=Summary)
    weights = [path.parent / name for name in summary.weight_files]
    if missing := [file for file in weights if not file.is_file()]:
        raise SetupError(f"{path} keeps weights in {missing[0]}, which is missing. Put it there.")
    return summary, graph + cache.fingerprint(weights)


def output_shapes(
    path: Path, summary: Summary, fingerprint: str
) -> tuple[dict[str, list[int]], tuple[int, int]]:
    """The shapes of a trial's outputs, which a graph seldom declares, and the trial's size."""
    shape = summary.input.shape
    channels_last = shape[-1] in (1, 3)
    free = (1, _TRIAL_SIDE, _TRIAL_SIDE, 3) if channels_last else (1, 3, _TRIAL_SIDE, _TRIAL_SIDE)
    shape = [own if own > 0 else side for own, side in zip(shape, free, strict=True)]
    task = "servers.vision.graph:try_shapes"
    kept = cache.made(cache.folder("shapes", fingerprint), task, path, summary, shape)
    shapes = msgspec.json.decode((kept / SHAPES_FILE).read_bytes(), type=dict[str, list[int]])
    return shapes, (shape[1], shape[2]) if channels_last else (shape[2], shape[3])
