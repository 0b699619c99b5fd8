"""The pictures of --images, for the tasks that attach them to a request."""

import random
import time
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from loadtest.config.settings import Settings
from loadtest.runs.records import RowCounts
from loadtest.tasks.task import Inputs, Say
from loadtest.tasks.text import read_rows
from loadtest.workload.images import Image, bundled_images, image_file, read_images
from loadtest.workload.new_pixels import Picture
from servers.errors import SetupError

T = TypeVar("T")

FLAGS = frozenset({"images", "images-per-request"})
_MOST_BYTES = 256 << 20  # every worker holds them all
_UNREADABLE_LISTED = 20


def read_pictures(path: str | None, say: Say) -> Inputs:
    """The bundled photos, if there is no path."""
    found = read_images(path) if path else bundled_images()
    warnings = list(found.warnings)
    for problem in found.unreadable:
        say(f"Unreadable, and left out: {problem}")
    if found.unreadable:
        listed = "; ".join(found.unreadable[:_UNREADABLE_LISTED])
        warnings.append(f"{len(found.unreadable):,} unreadable images were left out: {listed}")
    counts = RowCounts(len(found.images) + len(found.unreadable), left_out=len(found.unreadable))
    return Inputs(images=found.images, row_counts=counts, warnings=warnings)


def read_rows_and_pictures(settings: Settings, say: Say) -> Inputs:
    inputs = read_rows(settings, say)
    if not (settings.images or settings.images_per_request):
        return inputs
    pictures = read_pictures(settings.images, say)
    warnings = [*inputs.warnings, *pictures.warnings]
    return msgspec.structs.replace(inputs, images=pictures.images, warnings=warnings)


def load(images: Sequence[Image]) -> list[Picture]:
    """Made ready before the load starts."""
    pictures, size = [], 0
    for image in images:
        data, media_type = image_file(image)
        if (size := size + len(data)) > _MOST_BYTES:
            raise SetupError(
                f"--images holds more than {_MOST_BYTES >> 20} MiB. Give a sample of it."
            )
        pictures.append(Picture(data, media_type))
        time.sleep(0)  # under Locust, lets the worker's heartbeat out
    return pictures


def pick(pictures: Sequence[T], count: int, rng: random.Random) -> list[T]:
    """All different, if there are enough."""
    if not pictures:
        raise ValueError('pictures need --images, or defaults = {"images-per-request": 1}')
    return rng.sample(pictures, count) if count <= len(pictures) else rng.choices(pictures, k=count)
