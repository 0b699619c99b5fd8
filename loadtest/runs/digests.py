"""Fingerprints of the files that a run read, by which a later command knows them again."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

FILE_FLAGS = ("dataset", "trace", "images", "class-names", "model")
# A model's weights can be many gigabytes, so a file's size and its start stand for all of it.
_MOST_BYTES, _PIECE_BYTES = 256 << 20, 1 << 20


def digests(scenario: str, flags: Mapping[str, str], images: Iterable[str]) -> dict[str, str]:
    """By flag, and "scenario". Images count by name and size, under the flag they came by."""
    named = {"scenario": scenario} | {name: flags[name] for name in FILE_FLAGS if name in flags}
    paths = {name: Path(text).expanduser() for name, text in named.items()}
    found = {name: _of_file(path) for name, path in paths.items() if path.is_file()}
    source = next((name for name in ("images", "dataset") if name in flags), None)
    if source and (listed := sorted(_listing(Path(image)) for image in images)):
        found[source] = hashlib.sha256(repr([found.get(source), listed]).encode()).hexdigest()
    return found


def _of_file(path: Path) -> str:
    digest = hashlib.sha256(b"%d " % path.stat().st_size)
    with path.open("rb") as file:
        while file.tell() < _MOST_BYTES and (piece := file.read(_PIECE_BYTES)):
            digest.update(piece)
    return digest.hexdigest()


def _listing(image: Path) -> tuple[str, int]:
    return image.name, image.stat().st_size
