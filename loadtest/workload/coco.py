"""Labels for detectors in COCO's format: one JSON file of images, categories and annotations."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import msgspec

from loadtest.files.text import TextFile
from servers.errors import SetupError

_PEEK_BYTES = 2**16
_LISTS = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')
Id = int | str


class LabelledBox(msgspec.Struct, frozen=True, array_like=True):
    label: str
    box: tuple[float, float, float, float]  # left, top, width, height, in pixels
    crowd: bool = False  # many objects at once, which a detector may find or miss


@dataclass(frozen=True)
class LabelledImage:
    file_name: str
    size: tuple[int, int] | None  # the width and height that the boxes were drawn on
    boxes: list[LabelledBox]


class _Image(msgspec.Struct):
    id: Id
    file_name: str
    width: int | None = None
    height: int | None = None


class _Category(msgspec.Struct):
    id: Id
    name: str


class _Annotation(msgspec.Struct):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    iscrowd: bool | float | None = None


class _Document(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def is_coco(file: Path) -> bool:
    """A table's row may have a list of images too, but it is one of many values in its file."""
    if file.suffix.lower() != ".json" or not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(_PEEK_BYTES).replace(b"\0", b"")  # so that UTF-16 is searched too
    if not _LISTS.search(start):
        return False
    try:
        keys = msgspec.json.decode(_text(file), type=dict[str, msgspec.Raw]).keys()
    except (ValueError, RecursionError):
        return b'"file_name"' in start or b'"bbox"' in start  # damaged, and reading it says how
    return keys >= {"images", "annotations"}


def _text(file: Path) -> str:
    return "".join(TextFile(str(file)).chunks())  # COCO's own files are 20 MB and more


def read_coco(file: Path) -> list[LabelledImage]:
    try:
        # Not strict, since some tools write numbers as text and true as 1.
        document = msgspec.json.decode(_text(file), type=_Document, strict=False)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{file} is not in COCO's format for boxes: {error}") from None
    names = {str(category.id): category.name for category in document.categories}
    ids = {str(image.id) for image in document.images}
    if len(ids) < len(document.images):
        raise SetupError(f"{file}: two images have the same id; give each its own")
    boxes = defaultdict(list)
    for number, entry in enumerate(document.annotations, 1):
        if str(entry.category_id) not in names or str(entry.image_id) not in ids:
            raise SetupError(
                f"{file}: annotation {number} names a category or an image that the file does "
                "not list; add that, or remove the annotation"
            )
        box = LabelledBox(names[str(entry.category_id)], entry.bbox, bool(entry.iscrowd))
        boxes[str(entry.image_id)].append(box)
    if boxes and all(max(one.box) <= 1 for found in boxes.values() for one in found):
        raise SetupError(
            f"{file}: no box is larger than a pixel; give left, top, width and height in pixels"
        )
    return [
        LabelledImage(
            image.file_name,
            (image.width, image.height) if image.width and image.height else None,
            boxes[str(image.id)],
        )
        for image in document.images
    ]


def image_folders(file: Path) -> list[Path]:
    """Where tools put the images: COCO's annotations/instances_val2017.json has ../val2017."""
    beside, split = file.parent, file.stem.rpartition("_")[2]
    return [
        base / inner
        for base in (beside, beside.parent)
        for inner in (".", split, "images", f"images/{split}", "data")
    ]
