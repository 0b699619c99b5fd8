"""The parts of summary.json that say how right the answers were."""

import msgspec

from loadtest.runs.answers import Detection

__all__ = ["Accuracy", "Detection", "Score", "UnderLoad"]


class Score(msgspec.Struct):
    correct: int
    graded: int
    share: float
    interval: tuple[float, float] = (0.0, 1.0)  # exact, at the run's confidence
    # For a class of images only: others taken for it, and its own taken for another.
    false_positives: int | None = None
    false_negatives: int | None = None


class Accuracy(Score):
    by: dict[str, dict[str, Score]] = {}  # "class", "label" or a grouping column, then its values
    left_out: int = 0  # labelled images that could not be judged
    lost_under_load: float = 0.0  # how far the share fell, on the images that the stage sent

    @property
    def misses(self) -> float:
        """What a floor on accuracy counts against `graded`. Load never earns credit."""
        return min(self.graded, self.graded - self.correct + self.lost_under_load * self.graded)


class UnderLoad(msgspec.Struct, kw_only=True):
    """Whether an image's answer in a stage differed from its answer on the idle server."""

    images: int
    changed_images: int
    answers: int
    changed_answers: int
