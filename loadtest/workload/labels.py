"""Matching a dataset's labels to a model's classes.

A label that the model cannot name is left unjudged: counting it wrong would report the
difference between two vocabularies as the model's accuracy.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

_WORDNET_ID = re.compile(r"^(n\d{8})\s+")


def _plain(text: str) -> str:
    return " ".join(re.split(r"[\s_,-]+", unicodedata.normalize("NFKC", text).casefold())).strip()


class Classes:
    """A model's classes. `count` is None when the server does not tell it.

    `shift` is added to a numeric label, for labels that do not count the model's background class.
    """

    def __init__(self, names: Sequence[str], count: int | None, shift: int = 0) -> None:
        self.names, self.count, self.shift = names, len(names) or count, shift
        self._by_name: dict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(names):
            # ImageNet's synset file has lines such as "n02123045 tabby, tabby cat".
            synonyms = _WORDNET_ID.sub(r"\1,", name).split(",")
            for spelling in (name, _WORDNET_ID.sub("", name), *synonyms):
                self._by_name[_plain(spelling)].add(index)

    def name(self, index: int) -> str:
        return self.names[index] if 0 <= index < len(self.names) else str(index)

    def named(self, text: str) -> set[int]:
        """Several classes can share a name: ImageNet has two cranes."""
        return self._by_name.get(_plain(text), set())

    def find(self, label: str) -> set[int]:
        """The classes that a label means, by name or else by index."""
        if found := self.named(label):
            return found
        # A spreadsheet or pandas may have saved 1 as 1.0.
        if not (number := re.fullmatch(r"(\d{1,9})(\.0+)?", label.strip())):
            return set()
        index = int(number[1]) + self.shift
        return {index} if index < (self.count or 10**10) else set()


def match(labels: Iterable[str], classes: Classes) -> tuple[dict[str, list[int]], list[str]]:
    """The right classes for each label that can be judged, and warnings about the others."""
    found = {label: sorted(classes.find(label)) for label in sorted(set(labels))}
    judged = {label: indices for label, indices in found.items() if indices}
    unknown = [label for label in found if label not in judged]
    # A few matches among many misses are accidents: ImageNet's "plane" is a carpenter's.
    if len(judged) < len(unknown):
        judged = {}
    warnings = []
    if unknown:
        examples = ", ".join(map(repr, unknown[:3]))
        outcome = "Accuracy leaves their images out" if judged else "Accuracy is not measured"
        if classes.names:
            cause = f"are not among the model's classes (such as {classes.names[0]!r})"
            cure = "Use the model's names or indices as labels, or give its classes in your words"
        else:
            cause = "cannot be matched, as the server does not name its classes"
            cure = "Use class indices as labels, or give the names"
        warnings.append(
            f"{len(unknown):,} of {len(found):,} labels ({examples}) {cause}. {outcome}. "
            f"{cure} with --class-names, one a line."
        )
    numeric = next((label for label in judged if not classes.named(label)), None)
    if numeric and (classes.names or classes.shift):
        start = "the class after its background" if classes.shift else "0"
        warnings.append(
            f"Numeric labels are read as the model's class indices, counted from {start}: "
            f"{numeric} is {classes.name(judged[numeric][0])!r}."
        )
    return judged, warnings


def match_objects(
    labels: Iterable[str], classes: Classes
) -> tuple[dict[str, list[int]], list[str]]:
    """As `match`, for a detector. Only names count, since every dataset has its own numbers."""
    found = {label: sorted(classes.named(label)) for label in sorted(set(labels))}
    judged = {label: indices for label, indices in found.items() if indices}
    unknown = [label for label in found if label not in judged]
    if not unknown:
        return judged, []
    outcome = "mAP leaves their objects out" if judged else "mAP is not measured"
    return judged, [
        f"{len(unknown):,} of {len(found):,} categories ({', '.join(map(repr, unknown[:3]))}) are "
        f"not among the model's class names. {outcome}. Give its classes in your words with "
        "--class-names, one a line."
    ]
