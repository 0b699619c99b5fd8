"""Fingerprints of a run's inputs, by which a later command knows them again."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

FILE_FLAGS = ("dataset", "trace", "images", "class-names", "model")

# A model's weights can be many gigabytes, so a file's size and its start stand for all of it.
_MOST_BYTES, _PIECE_BYTES = 256 << 20, 1 << 20
# scrypt's usual cost, some 50 ms, so that a short password cannot be found by trying them all.
_SCRYPT = {"n": 2**14, "r": 8, "p": 1, "dklen": 16}


def digests(
    scenario: str, flags: Mapping[str, str], images: Iterable[str], pieces: Iterable[bytes] = ()
) -> dict[str, str]:
    """By flag, and "scenario". "contents" covers the images and the `pieces` of what was read."""
    named = {"scenario": scenario} | {name: flags[name] for name in FILE_FLAGS if name in flags}
    paths = {name: Path(text).expanduser() for name, text in named.items()}
    found = {name: of_file(path) for name, path in paths.items() if path.is_file()}
    source = next((name for name in ("images", "dataset") if name in flags), None)
    files = [Path(image) for image in images]
    if source and (listed := sorted((file.name, file.stat().st_size) for file in files)):
        found[source] = hashlib.sha256(repr([found.get(source), listed]).encode()).hexdigest()
    contents = hashlib.sha256("".join(map(of_file, files)).encode())
    for piece in pieces:
        contents.update(piece)
    return found | {"contents": contents.hexdigest()}


def of_file(path: Path) -> str:
    """Empty for one that is gone."""
    if not path.is_file():
        return ""
    digest = hashlib.sha256(b"%d " % path.stat().st_size)
    with path.open("rb") as file:
        while file.tell() < _MOST_BYTES and (piece := file.read(_PIECE_BYTES)):
            digest.update(piece)
    return digest.hexdigest()


def of_withheld(flags: Mapping[str, str], salt: object) -> dict[str, str]:
    """For flags whose texts may be keys."""
    salted = str(salt).encode()
    return {n: hashlib.scrypt(t.encode(), salt=salted, **_SCRYPT).hex() for n, t in flags.items()}
