"""Classifiers: which output holds the scores, what the classes are called, and the best few."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from servers.errors import SetupError, or_else
from servers.protocols.oip import Array

TOP_CLASS = "top_class"  # the output in which the bundled server gives its best classes
BACKGROUND = "background"
IMAGENET_WITH_BACKGROUND = 1001  # TensorFlow's models put a background before the 1,000 classes
_EMBEDDING_WORDS = ("embed", "feat", "pool", "hidden")


def is_flat(array: Array, images: int) -> bool:
    """Whether the output is one list of values an image, as against boxes or a mask."""
    if images > 1 and array.shape[:1] != (images,):
        return False
    return sum(side != 1 for side in array.shape[images > 1 :]) <= 1 and array.size > 0


def named_as_embedding(output: str) -> bool:
    return any(word in output.lower() for word in _EMBEDDING_WORDS)


def scores_output(outputs: Mapping[str, Array], images: int) -> str | None:
    """The name of the output with a score a class; None when this is no classifier."""
    rows = [
        name
        for name, array in outputs.items()
        if is_flat(array, images) and array.dtype.kind == "f" and not named_as_embedding(name)
        if array.size > images or len(outputs) == 1
    ]
    if "logits" in rows:
        return "logits"
    all_flat = all(is_flat(array, images) for array in outputs.values())
    return rows[0] if len(rows) == 1 and all_flat else None


def two_scores(scores: Array, *, probability: bool) -> Array:
    """A model with one score an image has two classes, and scores the second."""
    scores = scores.astype(np.float32)
    return np.hstack([1 - scores if probability else np.zeros_like(scores), scores])


def with_negative(names: list[str], count: int | None) -> list[str]:
    """A one-score model's config names only the class that is scored."""
    return [f"not {names[0]}", *names] if (len(names), count) == (1, 2) else names


def starts_with_background(names: Sequence[str], count: int | None) -> bool:
    if names:
        return names[0].strip("_ ").lower() in (BACKGROUND, "bg", "dummy")
    return count == IMAGENET_WITH_BACKGROUND


def names_do_not_fit(names: int, count: int) -> SetupError:
    extra = f' If it has a class for the background, add a line "{BACKGROUND}" in its place.'
    return SetupError(
        f"--class-names has {names:,} names, but the model scores {count:,} classes. "
        f"Give one name a class, in the model's order.{extra if names + 1 == count else ''}"
    )


def top_k(scores: Array, k: int) -> tuple[Array, Array]:
    """The best classes of each row, and their probabilities. Logits go through softmax."""
    scores = scores.astype(np.float32)
    if scores.min() < 0 or not np.allclose(scores.sum(axis=1), 1, atol=0.02):
        scores = np.exp(scores - scores.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
    best = np.argsort(-scores, axis=1, kind="stable")[:, :k].astype(np.int64)
    return best, np.take_along_axis(scores, best, axis=1)


def names_in(document: Any) -> list[str]:
    """Class names from parsed JSON: a list, a table by index, or a model's config."""
    if isinstance(document, dict):
        document = document.get("id2label") or document.get("label_names") or document
    if isinstance(document, dict):
        document = [document.get(str(index), document.get(index)) for index in range(len(document))]
    if not isinstance(document, list) or None in document:
        return []
    return [", ".join(map(str, n)) if isinstance(n, list) else str(n) for n in document]


def _read_utf8(path: str) -> str:
    return Path(path).read_text(encoding="utf-8-sig")


def read_names(path: str, read_text: Callable[[str], str] = _read_utf8) -> list[str]:
    """The file behind `--class-names`: one name a line in the model's order, or JSON."""
    with or_else(f"Cannot read --class-names {path}", "Mend it.", OSError, ValueError):
        text = read_text(path)
        names = names_in(json.loads(text)) if path.endswith(".json") else text.rstrip().splitlines()
    if not names:
        raise SetupError(f"--class-names {path} has no names. Give one a line, in class order.")
    return [name.strip() for name in names]
