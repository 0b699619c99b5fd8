"""Which image files are read, and how large they may be.

The server, the client and `inspect` all open images here, so they accept the same files.
Pillow recognises a file by its content; a name's suffix is never trusted.
"""

import functools
import hashlib
import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from PIL import Image, UnidentifiedImageError

MAX_PIXELS = 64_000_000  # a decoded image of this size takes 256 MB
MAX_BODY_BYTES = 64 * 2**20  # of one request to the server, as in Triton
# A file named so is meant as an image, and is reported rather than ignored if it cannot be read.
SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".heic", ".heif",
    ".bmp", ".gif", ".tif", ".tiff", ".avif",
)  # fmt: skip


class BadImage(ValueError):
    """The bytes are not an image that can be decoded."""


class OversizedImage(BadImage):
    """Decoding the image would take too much memory."""


@functools.cache
def readable() -> tuple[str, ...]:
    """Pillow's names of the formats. HEIC, which iPhones save, needs pillow-heif."""
    if not importlib.util.find_spec("pillow_heif"):
        return ("JPEG", "PNG", "WEBP")
    importlib.import_module("pillow_heif").register_heif_opener()
    return ("JPEG", "PNG", "WEBP", "HEIF")


@contextmanager
def opened(file: Path | IO[bytes]) -> Iterator[Image.Image]:
    """The image, not yet decoded. Whatever goes wrong with it inside the block is BadImage."""
    try:
        with Image.open(file, formats=readable()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise OversizedImage(f"it has over {MAX_PIXELS // 10**6} megapixels") from None
    except UnidentifiedImageError:
        heic = " or HEIC" if "HEIF" in readable() else " (HEIC needs: pip install pillow-heif)"
        raise BadImage(f"it is not a JPEG, PNG or WebP image{heic}") from None
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
        raise BadImage(f"it is damaged: {error}") from None


def media_type(file: Path | IO[bytes]) -> str | None:
    """Such as image/png; None for a file that is not a readable image."""
    try:
        with opened(file) as image:
            # Phones save JPEGs with a second picture inside, which Pillow calls MPO.
            return Image.MIME["JPEG" if image.format == "MPO" else str(image.format)]
    except BadImage:
        return None


def content_digest(file: Path) -> str:
    """By which a client knows the images that a server was calibrated on."""
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]
