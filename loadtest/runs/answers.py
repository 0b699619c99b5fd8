"""What the idle server answered for each image, before any load: answers.jsonl and detection.json.

These records are a released format. Add fields with defaults; never rename or reuse one.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from loadtest.runs.folder import replacing, write_json
from servers.errors import SetupError, or_else

ANSWERS, DETECTION = "answers.jsonl", "detection.json"
EMBEDDING_DTYPE = "<f4"


class Box(msgspec.Struct, frozen=True, array_like=True):
    """An object, and its corners in the pixels of the upright image: left, top, right, bottom."""

    label: str
    score: float
    corners: tuple[float, float, float, float]


class Answer(msgspec.Struct, omit_defaults=True):
    """One image's answer. Each image has one line, however often the dataset lists it."""

    item: str  # as in a request's grades
    digest: str = ""  # of the file, to find the same image in another run
    groups: dict[str, str] = {}  # its label, as "class", and the dataset's other columns
    predicted: str | None = None  # as in a request's grades
    correct: bool | None = None  # None without a label that the model can name
    mistaken_for: str | None = None  # a wrong answer, in the dataset's words where it has them
    embedding: bytes = b""  # little-endian 32-bit floats
    boxes: list[Box] | None = None
    box_errors: int | None = None  # labelled objects that were missed, plus boxes around nothing
    error: str | None = None  # why the server gave no answer


class ClassDetection(msgspec.Struct, kw_only=True):
    objects: int
    average_precision: float | None
    false_positives: int
    false_negatives: int


class Detection(msgspec.Struct, kw_only=True):
    """A detector against COCO labels. It is kept, so that reading a run needs no pycocotools."""

    images: int
    map: float  # mean average precision, over overlaps from 0.5 to 0.95
    map50: float
    min_score: float  # false positives and negatives count the boxes that score this or more
    by_class: dict[str, ClassDetection]


def write_answers(folder: Path, answers: Iterable[Answer], detection: Detection | None) -> None:
    """The answers appear last and whole, so a folder that has them has everything."""
    with or_else(f"Cannot write to {folder}", "Free some space.", OSError):
        if detection:
            write_json(folder / DETECTION, detection)
        with replacing(folder / ANSWERS) as draft, draft.open("wb") as file:
            file.writelines(msgspec.json.encode(answer) + b"\n" for answer in answers)


def read_answers(folder: Path) -> Iterator[Answer | None]:
    """None stands for a damaged line. A run that scored no images has no lines."""
    decode = msgspec.json.Decoder(Answer).decode
    try:
        with (folder / ANSWERS).open("rb") as file:
            for line in filter(bytes.strip, file):
                try:
                    yield decode(line)
                except (ValueError, RecursionError):
                    yield None
    except FileNotFoundError:
        return
    except OSError as error:
        raise SetupError(f"Cannot read {folder / ANSWERS}: {error.strerror}.") from None


def read_detection(folder: Path) -> Detection | None:
    try:
        return msgspec.json.decode((folder / DETECTION).read_bytes(), type=Detection)
    except (OSError, ValueError, RecursionError):
        return None
