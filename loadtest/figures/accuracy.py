"""Accuracy, in which each image counts once.

A load sends some images many times and others never, so counting its requests would weigh images
by chance and narrow the intervals falsely. Accuracy therefore comes from the pass over the whole
set on the idle server (`Scored`), and is the same in every stage. A stage's own answers (`Grades`)
tell only whether load changed them. Without that pass, an item's first answer in the stage counts.
"""

import functools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from loadtest.figures.binomial import at_most
from loadtest.figures.schema import Accuracy, Score, UnderLoad
from loadtest.runs.answers import ANSWERS, Detection, read_answers, read_detection
from loadtest.runs.records import Grade

CLASS = "class"  # the group that holds an image's label
_STEPS = 100_000  # an interval's ends are found to one part in this many
# With fewer images even a good model cannot be told from chance, so only a share at or under it is
# remarked on.
_ENOUGH_TO_BEAT_CHANCE = 20

Outcome = tuple[str | None, bool | None]  # what was predicted, and whether it is right


class _Counts:
    """Right and wrong answers, overall and by group."""

    def __init__(self) -> None:
        self.overall: Counter[bool] = Counter()
        self.groups: dict[tuple[str, str], Counter[bool]] = defaultdict(Counter)

    def add(self, correct: bool | None, groups: Mapping[str, str]) -> None:
        if correct is not None:
            self.overall[correct] += 1
            for group in groups.items():
                self.groups[group][correct] += 1

    def accuracy(self, confidence: float) -> Accuracy | None:
        if not self.overall:
            return None
        by: dict[str, dict[str, Score]] = {}
        for dimension, value in sorted(self.groups, key=in_reading_order):
            seen = self.groups[dimension, value]
            by.setdefault(dimension, {})[value] = score(seen[True], seen.total(), confidence)
        whole = score(self.overall[True], self.overall.total(), confidence)
        return Accuracy(whole.correct, whole.graded, whole.share, whole.interval, by=by)


@dataclass(frozen=True)
class Scored:
    """The pass over the whole set."""

    accuracy: Accuracy | None
    detection: Detection | None
    outcomes: dict[str, Outcome]  # by item
    remarks: list[str]


class Grades:
    """The graded answers of one stage."""

    def __init__(self) -> None:
        self._first = _Counts()
        self._seen: dict[str, Counter[Outcome]] = defaultdict(Counter)

    def add(self, grades: Iterable[Grade]) -> None:
        for grade in grades:
            if grade.item not in self._seen:
                self._first.add(grade.correct, grade.groups)
            if grade.item is not None:
                self._seen[grade.item][grade.predicted, grade.correct] += 1

    def figures(
        self, scored: Scored | None, confidence: float
    ) -> tuple[Accuracy | None, UnderLoad | None]:
        accuracy = scored.accuracy if scored else self._first.accuracy(confidence)
        first = {item: next(iter(outcomes)) for item, outcomes in self._seen.items()}
        idle = scored.outcomes if scored else first
        pairs = [(idle[item], seen) for item, seen in self._seen.items() if item in idle]
        losses = [was - _share_right(seen) for (_, was), seen in pairs if was is not None]
        if accuracy and losses:
            accuracy = replace(accuracy, lost_under_load=max(0.0, sum(losses) / len(losses)))
        return accuracy, _under_load([pair for pair in pairs if pair[0][0] is not None])


def read_scored(folder: Path, confidence: float) -> Scored | None:
    """None for a run that made no pass over its images."""
    counts, outcomes = _Counts(), {}
    mistaken_for: Counter[str] = Counter()
    unjudged = damaged = 0
    for answer in read_answers(folder):
        if answer is None:
            damaged += 1
            continue
        outcomes[answer.item] = answer.predicted, answer.correct
        counts.add(answer.correct, answer.groups)
        unjudged += answer.correct is None and CLASS in answer.groups
        if answer.mistaken_for is not None:
            mistaken_for[answer.mistaken_for] += 1
    if not outcomes and not damaged:
        return None
    remarks = [f"{ANSWERS} has {damaged:,} damaged line(s), which were left out."] * bool(damaged)
    if accuracy := counts.accuracy(confidence):
        accuracy.left_out = unjudged + damaged
        for label, one in accuracy.by.get(CLASS, {}).items():
            one.false_positives, one.false_negatives = mistaken_for[label], one.graded - one.correct
        remarks += _chance_remark(accuracy, confidence)
    return Scored(accuracy, read_detection(folder), outcomes, remarks)


@functools.lru_cache(maxsize=4096)  # a thousand classes have few different counts
def share_interval(hits: int, count: int, confidence: float) -> tuple[float, float]:
    """Clopper and Pearson's exact interval, rounded outwards."""

    def upper(seen: int) -> int:
        def ruled_out(step: int) -> bool:
            return at_most(seen, count, step / _STEPS) <= (1 - confidence) / 2

        return bisect_left(range(_STEPS), True, lo=1, key=ruled_out)

    return (_STEPS - upper(count - hits)) / _STEPS, upper(hits) / _STEPS


def score(correct: int, graded: int, confidence: float) -> Score:
    return Score(correct, graded, correct / graded, share_interval(correct, graded, confidence))


def in_reading_order(group: tuple[str, str]) -> tuple[str, int, str]:
    dimension, value = group
    return dimension, len(value) if value.isdigit() else 0, value


def _share_right(seen: Counter[Outcome]) -> float:
    return sum(times for (_, correct), times in seen.items() if correct) / seen.total()


def _under_load(pairs: list[tuple[Outcome, Counter[Outcome]]]) -> UnderLoad | None:
    changes = [
        sum(times for (predicted, _), times in seen.items() if predicted != expected)
        for (expected, _), seen in pairs
    ]
    if not changes:
        return None
    return UnderLoad(
        images=len(changes),
        changed_images=sum(map(bool, changes)),
        answers=sum(seen.total() for _, seen in pairs),
        changed_answers=sum(changes),
    )


def _chance_remark(accuracy: Accuracy, confidence: float) -> Iterator[str]:
    """Chance is what the same answers would score if they were dealt to the images at random."""
    classes = accuracy.by.get(CLASS, {}).values()
    if accuracy.share == 1 or (len(classes) < 2 and accuracy.correct):
        return
    lucky = sum(one.graded * (one.correct + (one.false_positives or 0)) for one in classes)
    chance = lucky / accuracy.graded**2
    at_chance = accuracy.share <= chance or (
        accuracy.graded >= _ENOUGH_TO_BEAT_CHANCE
        and chance > 0
        and at_most(accuracy.correct - 1, accuracy.graded, chance) < confidence
    )
    if at_chance:
        yield (
            f"Accuracy, {accuracy.share:.1%}, is no better than chance ({chance:.1%}). That is "
            "seldom the model's fault: check the order of --class-names, whether the labels count "
            "from 0, and the pre-processing."
        )
