"""Settling which answer is right for each label, where that takes some of the model's answers.

Two things cannot be read from a server: whether a single score is a probability or a logit, and
where a class for the background lies. Both are tried on a sample of the images. The evidence must
be one-sided, and a warning says what was chosen.
"""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from loadtest.workload import labels
from loadtest.workload.images import Image
from loadtest.workload.vision_replies import Reader, Reading
from servers.protocols.oip import Outputs
from servers.vision import classes

# Gives the replies to a sample of the images, each with the images that it answers.
Sample = Callable[[], list[tuple[Sequence[Image], Outputs]]]

# The right numbering gets this many times the hits of any other. Names with a line missing from
# their middle fit each numbering in part, and so fit none.
_CLEAR_LEAD = 3


def settle(
    reading: Reading, images: Sequence[Image], trial: Outputs, sample: Sample
) -> tuple[Reading, list[str]]:
    """The reading with its `right_classes`, and warnings."""
    names, count = reading.class_names, reading.class_count
    one_short = reading.kind == "classes" and bool(names) and len(names) + 1 == count
    if names and count not in (None, len(names)) and not one_short:
        raise classes.names_do_not_fit(len(names), count or 0)
    given = {image.label for image in images if image.label}
    objects = {box.label for image in images for box in image.boxes or ()}
    if reading.kind in ("boxes", "raw boxes") and objects:
        right, warnings = labels.match_objects(objects, labels.Classes(names, count))
        return replace(reading, right_classes=right), warnings
    if reading.kind != "classes":
        return reading, [_not_measured(reading)] if given or objects else []
    first = trial[reading.output].flat[0]
    if given and isinstance(first, bytes):
        name = first.decode(errors="replace")
        if not labels.Classes(names, count).named(name):
            return reading, [
                f"The server answers with names such as {name!r}. Accuracy is not measured until "
                "--class-names lists every name that it can give, one a line."
            ]
    warnings = []
    if reading.threshold is not None:
        reading, warning = _with_threshold(reading, sample)
        warnings.append(warning)
    if objects:
        warnings.append("The labels are boxes, but the model is a classifier, so none is judged.")
    reading, more = _with_numbering(reading, given, one_short, sample)
    return reading, warnings + more


def _not_measured(reading: Reading) -> str:
    if reading.kind in ("boxes", "raw boxes"):
        return "The model is not a classifier but a detector. For its mAP, give COCO labels."
    return "The model is not a classifier, so accuracy is not measured."


def _with_threshold(reading: Reading, sample: Sample) -> tuple[Reading, str]:
    scores = [score for _, outputs in sample() for score in outputs[reading.output].flat]
    kind, threshold = ("probability", 0.5) if all(0 <= s <= 1 for s in scores) else ("logit", 0.0)
    second = labels.Classes(reading.class_names, 2).name(1)
    warning = f"The model's one score is read as a {kind}: above {threshold:g} means {second!r}."
    return replace(reading, threshold=threshold), warning


def _numberings(reading: Reading, one_short: bool) -> Iterator[tuple[list[str], int]]:
    """The class names, and what to add to a numeric label. The plainest reading comes first."""
    names = reading.class_names
    first = [classes.BACKGROUND, *names] if one_short else names
    yield first, 0
    if classes.starts_with_background(first, reading.class_count):
        yield first, 1
    if one_short:
        yield [*names, classes.BACKGROUND], 0


def _with_numbering(
    reading: Reading, given: set[str], one_short: bool, sample: Sample
) -> tuple[Reading, list[str]]:
    candidates: list[tuple[Reading, list[str]]] = []
    for names, shift in _numberings(reading, one_short):
        right, warnings = labels.match(given, labels.Classes(names, reading.class_count, shift))
        if not candidates or all(
            len(right) >= len(other.right_classes) and right != other.right_classes
            for other, _ in candidates
        ):
            if one_short:
                where = "first" if names[0] == classes.BACKGROUND else "last"
                warnings.append(
                    "The model has one class more than --class-names. "
                    f"Its {where} is taken for the background."
                )
            candidates.append((replace(reading, class_names=names, right_classes=right), warnings))
    if len(candidates) == 1:
        return candidates[0]
    replies = sample()
    hits = [_hits(candidate, replies) for candidate, _ in candidates]
    *_, second, most = sorted(hits)
    # With one label, a model that is always wrong looks like one that is numbered otherwise.
    if most > _CLEAR_LEAD * second and len(candidates[0][0].right_classes) > 1:
        return candidates[hits.index(most)]
    if one_short:
        raise classes.names_do_not_fit(len(reading.class_names), reading.class_count or 0)
    return candidates[0]


def _hits(reading: Reading, replies: list[tuple[Sequence[Image], Outputs]]) -> int:
    reader = Reader(reading)
    return sum(
        bool(answer and answer.correct)
        for images, outputs in replies
        for answer in reader.read(outputs, [image.label for image in images])
    )
