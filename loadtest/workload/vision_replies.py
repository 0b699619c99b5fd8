"""What a vision server's reply means: a class, an embedding, boxes, or nothing that can be judged.

The protocol does not say, so `learn` works it out once from a trial's reply, as a `Reading`.
`Reader` then applies that to every reply. Where the meaning is in doubt nothing is judged, because
a wrong accuracy is worse than none.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from loadtest.workload import labels
from loadtest.workload.oip_model import Metadata
from servers.errors import SetupError
from servers.protocols.oip import Array, Outputs
from servers.vision import boxes, classes


class Reading(msgspec.Struct, frozen=True, kw_only=True):
    # "raw boxes" are a detector's own outputs, from a server that does no post-processing.
    kind: Literal["classes", "embedding", "boxes", "raw boxes", "tensors"] = "tensors"
    outputs: list[str] = []  # those that every reply must have
    outputs_have_rows: bool = False  # whether each has a row an image
    output: str = ""  # the one with the class or the embedding
    class_count: int | None = None
    class_names: list[str] = []
    right_classes: dict[str, list[int]] = {}  # for each label that can be judged
    threshold: float | None = None  # of a model with one score: above it is the second class
    family: boxes.Family | None = None
    min_score: float = 0  # of the boxes that count as answers


@dataclass(frozen=True)
class Answer:
    """`correct` is None for an image with no label that the model could name."""

    predicted: str  # the class; for other kinds, a few words that change when the answer does
    correct: bool | None = None
    classes: frozenset[int] = field(default=frozenset(), compare=False)  # those `predicted` names
    embedding: Array | None = field(default=None, compare=False)
    found: boxes.Boxes | None = field(default=None, compare=False)


class Reader:
    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.classes = labels.Classes(reading.class_names, reading.class_count)

    def read(self, outputs: Outputs, given: Sequence[str | None]) -> list[Answer | None]:
        """One answer for each image, whose labels are `given`. ValueError if the reply is bad."""
        reading, count = self.reading, len(given)
        for name in reading.outputs:
            if name not in outputs:
                raise ValueError(f"the reply lacks the output {name!r}")
            if reading.outputs_have_rows and outputs[name].shape[:1] != (count,):
                shape = list(outputs[name].shape)
                raise ValueError(f"{count} images were sent, but {name!r} has the shape {shape}")
        if reading.kind == "boxes":
            return [self.of_boxes(boxes.from_outputs(outputs, row)) for row in range(count)]
        if not reading.output:
            return [None] * count
        array = outputs[reading.output]
        if reading.kind == "classes" and not classes.is_flat(array, count):
            raise ValueError(f"{count} images were sent, but the answer's shape is {array.shape}")
        rows = array.reshape(count, -1)
        if not rows.dtype.hasobject and np.isnan(rows).any():
            raise ValueError("the scores in the reply are not numbers")
        if reading.kind == "embedding":
            return [Answer(f"largest at {row.argmax()}", embedding=row) for row in rows]
        return [self._of_class(row, label) for row, label in zip(rows, given, strict=True)]

    def of_boxes(self, found: boxes.Boxes) -> Answer:
        counts = Counter(found.classes[found.scores >= self.reading.min_score].tolist())
        words = [f"{counts[index]} {self.classes.name(index)}" for index in sorted(counts)]
        return Answer(", ".join(words) or "nothing", found=found)

    def _of_class(self, row: Array, label: str | None) -> Answer:
        if row.dtype.hasobject:
            predicted = row[0].decode(errors="replace")
            chosen = self.classes.named(predicted)
        else:
            if self.reading.threshold is not None:
                index = int(row[0] > self.reading.threshold)
            else:
                index = int(row.argmax() if row.dtype.kind == "f" else row[0])
            predicted, chosen = self.classes.name(index), {index}
        right = self.reading.right_classes.get(label or "")
        correct = None if right is None else not chosen.isdisjoint(right)
        return Answer(predicted, correct, frozenset(chosen))


def learn(
    outputs: Outputs,
    count: int,
    metadata: Metadata,
    names: list[str],
    embedding: str | None,
    family: boxes.Family | None,
) -> Reading:
    """From the reply to `count` images. `embedding` is the output that the user says is one."""
    reading = Reading(outputs=list(outputs), class_names=names)
    parameters = metadata.parameters or {}
    # The bundled server says how many classes it has, and 0 when it returns mere tensors.
    declared = parameters["classes"] if isinstance(parameters.get("classes"), int) else None
    if embedding:
        if embedding not in outputs or outputs[embedding].dtype.hasobject:
            raise no_such_output(embedding, list(outputs))
        reading = replace(reading, kind="embedding", output=embedding)
    elif "min_score" in parameters and outputs.keys() >= boxes.OUTPUTS.keys():
        reading = replace(reading, kind="boxes", min_score=float(parameters["min_score"]))
        reading = replace(reading, class_count=declared or None)
    elif family:
        scored = boxes.class_count(family, {name: a.shape for name, a in outputs.items()})
        reading = replace(reading, kind="raw boxes", family=family, class_count=scored or None)
        reading = replace(reading, min_score=boxes.usual_min_score(family))
    elif declared and classes.TOP_CLASS in outputs:
        reading = replace(reading, kind="classes", output=classes.TOP_CLASS, class_count=declared)
    elif declared is None and (found := _class_output(outputs, count)):
        name, scores = found
        reading = replace(reading, kind="classes", output=name, class_count=scores)
        if scores == 1:
            reading = replace(reading, class_count=2, threshold=0.5)
    elif named := [name for name in outputs if classes.named_as_embedding(name)]:
        smallest = min(named, key=lambda name: outputs[name].size)  # pooled, before every token's
        if outputs[smallest].dtype.kind == "f":
            reading = replace(reading, kind="embedding", output=smallest)
    # With one image, an unknown model's trial can have one row by chance.
    has_rows = all(array.shape[:1] == (count,) for array in outputs.values())
    return replace(
        reading,
        outputs_have_rows=has_rows and (count > 1 or reading.kind != "tensors"),
        class_names=classes.with_negative(names, reading.class_count),
    )


def no_such_output(name: str, outputs: Sequence[str]) -> SetupError:
    return SetupError(
        f"--embedding-output: the model has no numeric output {name!r}. "
        f"Name one of these: {', '.join(outputs)}."
    )


def _class_output(outputs: Outputs, images: int) -> tuple[str, int | None] | None:
    """The output that tells the class, and its number of scores where it has them."""
    if any("box" in name.lower() for name in outputs):  # one detection looks like one answer
        return None
    flat = all(classes.is_flat(array, images) for array in outputs.values())
    named = [name for name, array in outputs.items() if array.dtype.kind in "Oiu"]
    scores = classes.scores_output(outputs, images)
    # Beside labels of the same shape, scores are only those of the best few classes.
    if scores and all(outputs[name].shape != outputs[scores].shape for name in named):
        return scores, outputs[scores].size // images
    for name in sorted(named, key=lambda name: outputs[name].dtype.hasobject):
        array = outputs[name]
        # A long row of integers alone may be quantised scores, or a mask.
        if flat and (array.dtype.hasobject or array.size == images or len(outputs) > 1):
            return name, None
    return None
