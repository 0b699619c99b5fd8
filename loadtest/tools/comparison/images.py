"""Two runs' answers, set side by side image by image.

Two accuracies cannot be subtracted unless they count the same images, and even then most of their
noise is shared. So only images that both runs answered count, and the test is on those that one
run got right and the other wrong (McNemar's exact test).
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from loadtest.figures.accuracy import CLASS, share_interval
from loadtest.figures.binomial import at_most
from loadtest.runs.answers import EMBEDDING_DTYPE, Answer, Box, read_answers
from loadtest.runs.folder import Reader
from servers.vision.boxes import SAME_OBJECT_OVERLAP, overlaps

Pair = tuple[Answer, Answer]  # the baseline's, and the other run's


class ImageComparison(msgspec.Struct, kw_only=True):
    items: int  # images that both runs answered
    # The share with the same top class, the mean cosine of embeddings, or the share of both runs'
    # boxes that the other also has. None when the answers are of different kinds or sizes.
    agreement: float | None = None
    agreement_of: Literal["top class", "cosine", "boxes"] = "top class"
    lowest_cosine: float | None = None
    # The rest is over the images that have the same label in both.
    graded: int = 0
    baseline_share: float | None = None  # None for a detector
    share: float | None = None
    worse: int = 0  # right became wrong; for a detector, the image has more errors
    better: int = 0
    change_interval: tuple[float, float] | None = None  # of `share` minus `baseline_share`
    shown_worse: bool = False
    shown_better: bool = False


def compare_images(
    baseline_folder: Path, run_folder: Path, confidence: float = 0.95
) -> ImageComparison | None:
    """None when the runs have no image in common."""
    pairs = _pairs(_answers(baseline_folder), _answers(run_folder))
    if not pairs:
        return None
    found = ImageComparison(items=len(pairs))
    if any(one.embedding for pair in pairs for one in pair):
        found.agreement_of = "cosine"
        if cosines := _cosines(pairs):
            found.agreement, found.lowest_cosine = float(np.mean(cosines)), min(cosines)
    elif any(one.boxes is not None for pair in pairs for one in pair):
        found.agreement_of, found.agreement = "boxes", _box_agreement(pairs)
    else:
        found.agreement = sum(map(_same_class, pairs)) / len(pairs)
    _add_paired_test(found, pairs, confidence)
    return found


def _answers(folder: Path) -> list[Answer]:
    """A run that made no pass over its images gives each one's most frequent answer under load."""
    if answers := [answer for answer in read_answers(folder) if answer]:
        return answers
    seen: dict[str, Counter[tuple[str, bool | None, str | None]]] = defaultdict(Counter)
    for request in Reader(folder).requests():
        for grade in request.grades:
            if grade.item is not None and grade.predicted is not None:
                seen[grade.item][grade.predicted, grade.correct, grade.groups.get(CLASS)] += 1
    for item, counts in seen.items():
        [((predicted, correct, label), _)] = counts.most_common(1)
        groups = {CLASS: label} if label else {}
        answers.append(Answer(item, groups=groups, predicted=predicted, correct=correct))
    return answers


def _pairs(baseline: Sequence[Answer], other: Sequence[Answer]) -> list[Pair]:
    """By content, since names such as 0.jpg recur in every dataset; by name for older runs."""
    by_content = all(answer.digest for answer in (*baseline, *other))

    def key(answer: Answer) -> str:
        return answer.digest if by_content else answer.item

    waiting = defaultdict(list)
    for answer in reversed(other):
        waiting[key(answer)].append(answer)
    return [(answer, waiting[key(answer)].pop()) for answer in baseline if waiting[key(answer)]]


def _same_class(pair: Pair) -> bool:
    """Two models may have different names for the class that they both get right."""
    old, new = pair
    same_label = old.groups.get(CLASS) == new.groups.get(CLASS)
    both_right = bool(old.correct and new.correct and same_label)
    return both_right or (old.predicted is not None and old.predicted == new.predicted)


def _cosines(pairs: Sequence[Pair]) -> list[float]:
    cosines = []
    for pair in pairs:
        if pair[0].embedding and len(pair[0].embedding) == len(pair[1].embedding):
            old, new = (np.frombuffer(a.embedding, EMBEDDING_DTYPE).astype(float) for a in pair)
            lengths = np.linalg.norm(old) * np.linalg.norm(new)
            cosines.append(float(old @ new / lengths if lengths else np.array_equal(old, new)))
    return cosines


def _box_agreement(pairs: Sequence[Pair]) -> float | None:
    """None when neither run found anything, which shows nothing about their boxes."""
    boxes = sum(len(one.boxes or ()) for pair in pairs for one in pair)
    matched = sum(_matches(old.boxes or [], new.boxes or []) for old, new in pairs)
    return 2 * matched / boxes if boxes else None


def _matches(old: Sequence[Box], new: Sequence[Box]) -> int:
    """Each box is matched at most once, to the box of its class that overlaps it most."""
    free = list(new)
    for box in sorted(old, key=lambda box: -box.score):
        if alike := [other for other in free if other.label == box.label]:
            shared = overlaps(np.array(box.corners), np.array([other.corners for other in alike]))
            if shared.max() >= SAME_OBJECT_OVERLAP:
                free.remove(alike[int(shared.argmax())])
    return len(new) - len(free)


def _errors(answer: Answer) -> int | None:
    return answer.box_errors if answer.correct is None else int(not answer.correct)


def _add_paired_test(found: ImageComparison, pairs: Sequence[Pair], confidence: float) -> None:
    graded = []
    for old, new in pairs:
        before, after = _errors(old), _errors(new)
        if None not in (before, after) and old.groups.get(CLASS) == new.groups.get(CLASS):
            graded.append((before or 0, after or 0))
    if not graded:
        return
    count = found.graded = len(graded)
    found.worse = sum(after > before for before, after in graded)
    found.better = sum(after < before for before, after in graded)
    changed = found.worse + found.better
    found.shown_worse = at_most(found.better, changed, 0.5) <= 1 - confidence
    found.shown_better = at_most(found.worse, changed, 0.5) <= 1 - confidence
    if found.agreement_of == "top class":
        found.baseline_share = sum(not before for before, _ in graded) / count
        found.share = sum(not after for _, after in graded) / count
        gained = share_interval(found.better, count, confidence)
        lost = share_interval(found.worse, count, confidence)
        found.change_interval = gained[0] - lost[1], gained[1] - lost[0]
