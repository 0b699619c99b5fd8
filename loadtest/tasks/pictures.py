"""The pictures of --images, for the tasks that attach them to a request."""

import random
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

from loadtest.config.settings import Settings
from loadtest.runs.records import RowCounts
from loadtest.tasks.task import Body, Inputs, Say
from loadtest.tasks.text import encode_body, read_rows
from loadtest.workload.images import Image, bundled_images, image_file, read_images
from loadtest.workload.new_pixels import Picture
from loadtest.workload.prompts import text_of
from servers.errors import SetupError

T = TypeVar("T")

_IN_ITS_PLACE = msgspec.Raw(b'"\0"')  # JSON never has a zero byte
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


class PictureUrls:
    """Data URLs for chats. One runs to megabytes, so making or copying it would stall every stream.

    So each picture has one URL, and is made new only as a request is encoded: it goes as its start,
    which all requests share, and an end of its own.
    """

    def __init__(self, pictures: Sequence[Picture]) -> None:
        self.urls = [picture.url(np.random.default_rng()) for picture in pictures]
        self._nonce = secrets.randbits(64)
        self._by_id = dict(zip(map(id, self.urls), pictures, strict=True))

    def encode(self, body: Mapping[str, Any], visit: object) -> Body:
        """The visit and its words so far choose the pixels, so only a history has them again."""
        if not (self.urls and "messages" in body):
            return encode_body(body)
        pieces: list[list[str]] = []

        def set_aside(part: dict[str, Any], words: int) -> dict[str, Any]:
            image = part.get("image_url")
            if not (isinstance(image, dict) and (picture := self._by_id.get(id(image.get("url"))))):
                return part
            rng = np.random.default_rng([abs(words), len(pieces), self._nonce])
            pieces.append([picture.url_start, picture.url_end(rng)])
            return {**part, "image_url": {**image, "url": _IN_ITS_PLACE}}

        messages, words = [], hash(visit)
        for message in body["messages"]:
            words = hash((words, text_of([message])))
            if isinstance(parts := message.get("content"), list):
                message = {**message, "content": [set_aside(part, words) for part in parts]}
            messages.append(message)
        first, *after = encode_body(body, {"messages": messages}).split(b"\0")
        whole: list[bytes | str] = [first]
        for url, rest in zip(pieces, after, strict=True):
            whole += [*url, rest]
        return whole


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
