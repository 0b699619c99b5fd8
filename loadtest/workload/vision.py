"""Image requests for an Open Inference Protocol server, and the reading of its answers.

`negotiate` settles once what the server takes; each worker then makes its `Payloads` from the plan.
No socket is opened here.
"""

import base64
import random
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from loadtest.workload import labels
from loadtest.workload.images import Image
from loadtest.workload.oip_model import Http, Metadata, call, choose_input, find_model, model_path
from servers.errors import SetupError
from servers.protocols import oip
from servers.vision import classes, formats, pixels
from servers.vision.preprocess import Preprocess, parse

__all__ = ["Answer", "Http", "Payload", "Payloads", "VisionPlan", "negotiate"]

# What one worker may spend on prepared images.
MEMORY_BYTES = 512 * 2**20


class VisionPlan(msgspec.Struct, frozen=True, kw_only=True):
    """How to talk to one model. Workers get a copy."""

    model: str
    client_preprocessing: bool
    warnings: list[str] = []
    input: oip.TensorSpec
    recipe: Preprocess | None
    per_request: int
    binary: bool = True
    sample_size: int  # how many of the dataset's images are sent
    outputs: list[str] = []  # those that every reply must have
    outputs_have_rows: bool = False  # whether each has a row an image
    answer_output: str | None = None  # the one that tells the class
    class_names: list[str] = []
    right_classes: dict[str, list[int]] = {}  # for each label that can be judged


@dataclass(frozen=True)
class Payload:
    path: str
    headers: dict[str, str]
    body: bytes
    images: tuple[Image, ...]


@dataclass(frozen=True)
class Answer:
    """`correct` is None for an image with no label that the model could name."""

    predicted: str
    correct: bool | None


class Payloads:
    """Does the slow work up front, so that a request under load costs one copy of its bytes."""

    def __init__(self, plan: VisionPlan, images: Sequence[Image]) -> None:
        self._plan = plan
        self._classes = labels.Classes(plan.class_names, None)
        self._prepared = []
        for image in _spread(images)[: plan.sample_size]:
            self._prepared.append((image, _prepare(plan, image)))
            time.sleep(0)  # under Locust, lets the worker's heartbeat out
        self._sent = 0

    def next(self, rng: random.Random) -> Payload:
        """Every image is sent once, in random order, before any is sent again."""
        prepared, chosen = self._prepared, []
        for _ in range(self._plan.per_request):
            # One step of a shuffle, because shuffling a large list whole would stall the loop.
            top, pick = self._sent, rng.randrange(self._sent, len(prepared))
            prepared[top], prepared[pick] = prepared[pick], prepared[top]
            chosen.append(prepared[top])
            self._sent = (top + 1) % len(prepared)
        images, parts = zip(*chosen, strict=True)
        return _payload(self._plan, images, parts)

    def read(
        self, payload: Payload, headers: Mapping[str, str], body: bytes
    ) -> list[Answer | None]:
        """One answer an image, from a 200 reply. ValueError means that the request failed."""
        plan, count = self._plan, len(payload.images)
        outputs = oip.decode_response(headers, body)
        for name in plan.outputs:
            if name not in outputs:
                raise ValueError(f"the reply lacks the output {name!r}")
            if plan.outputs_have_rows and outputs[name].shape[:1] != (count,):
                shape = list(outputs[name].shape)
                raise ValueError(f"{count} images were sent, but {name!r} has the shape {shape}")
        if plan.answer_output is None:
            return [None] * count
        array = outputs[plan.answer_output]
        if not classes.is_flat(array, count):
            raise ValueError(f"{count} images were sent, but the answer's shape is {array.shape}")
        rows = array.reshape(count, -1)
        return [self._answer(row, image) for row, image in zip(rows, payload.images, strict=True)]

    def _answer(self, row: oip.Array, image: Image) -> Answer:
        if row.dtype.hasobject:
            predicted = row[0].decode(errors="replace")
            chosen = self._classes.named(predicted)
        elif np.isnan(row).any():
            raise ValueError("the scores in the reply are not numbers")
        else:
            index = int(row.argmax() if row.dtype.kind == "f" else row[0])
            predicted, chosen = self._classes.name(index), {index}
        right = self._plan.right_classes.get(image.label or "")
        return Answer(predicted, None if right is None else not chosen.isdisjoint(right))


def negotiate(
    http: Http,
    *,
    model: str | None,
    images: Sequence[Image],
    per_request: int,
    preprocess: str | None,
    class_names: str | None,
) -> VisionPlan:
    """Find out what the server takes, and prove it with one request. Failures are SetupError."""
    flag = parse(preprocess)
    own_names = classes.read_names(class_names) if class_names else []
    if per_request < 1 or not images:
        raise SetupError("A request needs an image. Check --dataset and --images-per-request.")
    name, metadata = find_model(http, model)
    spec, recipe = choose_input(metadata, flag)
    _check_batch(spec, per_request)
    plan = VisionPlan(
        model=name,
        client_preprocessing=recipe is not None,
        input=spec,
        recipe=recipe,
        per_request=per_request,
        sample_size=len(images),
    )
    ordered = _spread(images)
    plan, outputs = _probe(http, plan, [ordered[i % len(ordered)] for i in range(per_request)])
    plan = _with_answers(plan, outputs, metadata, own_names, images)
    plan = replace(plan, sample_size=_affordable(plan, ordered))

    warnings = []
    if not plan.binary:
        warnings.append("The server refuses binary tensors, so they go as JSON, which is slower.")
    recipe_is_known = flag.keys() & {"mean", "std"} or "preprocess" in (metadata.parameters or {})
    if recipe and not recipe_is_known:
        warnings.append(
            f"The server does not say how to pre-process, so this is assumed: {recipe}. "
            "If the model was trained otherwise, accuracy will read low; set --preprocess."
        )
    if plan.sample_size < len(images):
        warnings.append(
            f"Only {plan.sample_size:,} of the {len(images):,} images are sent, sampled across "
            f"the classes, to keep within {MEMORY_BYTES >> 20} MiB a worker."
        )
    return replace(plan, warnings=warnings + plan.warnings)


def _has_batch_dimension(spec: oip.TensorSpec) -> bool:
    return len(spec.shape) in (2, 4) or (spec.datatype == "BYTES" and len(spec.shape) == 1)


def _check_batch(spec: oip.TensorSpec, per_request: int) -> None:
    # Files differ in length, so as rows of UINT8 they cannot share a tensor.
    single = not _has_batch_dimension(spec) or (spec.datatype, len(spec.shape)) == ("UINT8", 2)
    fixed = 1 if single else spec.shape[0]
    if fixed not in (-1, per_request):
        raise SetupError(
            f"The model's input ({spec.datatype} {spec.shape}) takes exactly {fixed} a request, "
            f"not {per_request}. Use --images-per-request {fixed}."
        )


def _spread(images: Sequence[Image]) -> list[Image]:
    """An order whose every start has one of each class, then each class's fair share."""
    shuffled = random.Random(0).sample(images, len(images))
    by_label = defaultdict(list)
    for image in shuffled:
        by_label[image.label].append(image)
    ranked = [(i / len(alike), one) for alike in by_label.values() for i, one in enumerate(alike)]
    return [image for _, image in sorted(ranked, key=lambda pair: pair[0])]


def _prepare(plan: VisionPlan, image: Image) -> bytes:
    try:
        data = Path(image.path).read_bytes()
        if plan.recipe:
            array = pixels.to_tensor(data, plan.recipe)
        elif plan.input.datatype == "UINT8":
            array = np.frombuffer(data, np.uint8)
        else:
            array = np.array([data if plan.binary else base64.b64encode(data)], object)
    except (OSError, formats.BadImage) as error:
        raise SetupError(f"Cannot use {image.path}: {error}. Take it out of --dataset.") from None
    return oip.encode_data(array, binary=plan.binary)


def _affordable(plan: VisionPlan, ordered: Sequence[Image]) -> int:
    """How many images, from the start, fit in the memory allowed."""
    first = len(_prepare(plan, ordered[0]))
    if plan.recipe:
        return max(1, min(len(ordered), MEMORY_BYTES // first))
    file_bytes = np.cumsum([Path(image.path).stat().st_size for image in ordered])
    return max(1, int((file_bytes * (first / file_bytes[0]) <= MEMORY_BYTES).sum()))


def _payload(plan: VisionPlan, images: Sequence[Image], parts: Sequence[bytes]) -> Payload:
    spec = plan.input
    if plan.recipe:
        shape = list(plan.recipe.shape)
    elif spec.datatype == "UINT8":
        shape = [len(parts[0]) if plan.binary else parts[0].count(b",") + 1]
    else:
        shape = [1] * (len(spec.shape) - 1)
    shape = [len(images), *shape] if _has_batch_dimension(spec) else shape
    headers, body = oip.encode_request(replace(spec, shape=shape), parts, binary=plan.binary)
    return Payload(f"{model_path(plan.model)}/infer", headers, body, tuple(images))


def _probe(http: Http, plan: VisionPlan, images: Sequence[Image]) -> tuple[VisionPlan, oip.Outputs]:
    """Servers refuse binary with any of several statuses, so JSON is tried after all of them."""
    refusals: dict[str, str] = {}
    for attempt in (plan, replace(plan, binary=False)):
        payload = _payload(attempt, images, [_prepare(attempt, image) for image in images])
        status, headers, body = call(http, "POST", payload.path, payload.headers, payload.body)
        form = "binary" if attempt.binary else "JSON"
        if status in (429, 502, 503, 504):  # says nothing of binary; JSON would spoil the run
            raise SetupError(
                f"The server is too busy for a trial request (HTTP {status}: "
                f"{oip.error_message(body)}). Try again when it is idle."
            )
        try:
            if status == 200:
                return attempt, oip.decode_response(headers, body)
            refusals.setdefault(f"HTTP {status}: {oip.error_message(body)}", form)
        except ValueError as error:
            refusals.setdefault(str(error), form)
    causes = "; ".join(f"as {form}, {cause}" for cause, form in refusals.items())
    cure = "Lower --images-per-request, or check" if plan.per_request > 1 else "Check"
    raise SetupError(
        f"A trial request with {images[0].path} failed ({causes}). "
        f"{cure} --preprocess against the model's input."
    )


def _answer_output(outputs: oip.Outputs, images: int) -> tuple[str | None, int | None]:
    """The output that tells the class, and the number of classes where it shows."""
    if any("box" in name.lower() for name in outputs):  # one detection looks like one answer
        return None, None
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
    return None, None


def _with_answers(
    plan: VisionPlan,
    outputs: oip.Outputs,
    metadata: Metadata,
    own_names: list[str],
    images: Sequence[Image],
) -> VisionPlan:
    """Learn from the trial's reply how answers are read, and which labels can be judged."""
    count = plan.per_request
    name, class_count = _answer_output(outputs, count)
    if isinstance(declared := (metadata.parameters or {}).get("classes"), int):
        name, class_count = classes.TOP_CLASS if classes.TOP_CLASS in outputs else None, declared
    # With one image, a detector's trial can have one row by chance.
    has_rows = all(array.shape[:1] == (count,) for array in outputs.values())
    plan = replace(
        plan, outputs=list(outputs), outputs_have_rows=has_rows and (count > 1 or name is not None)
    )
    given = {image.label for image in images if image.label}
    if name is None:
        warning = "The model is not a classifier, so accuracy is not measured."
        return replace(plan, warnings=[warning] if given else [])
    if own_names and class_count not in (None, len(own_names)):
        raise SetupError(
            f"--class-names has {len(own_names):,} names, but the model scores {class_count:,} "
            "classes. Give one name a class, in the model's order."
        )
    names = own_names or metadata.class_names
    known = labels.Classes(names, class_count)
    right, warnings = labels.match(given, known)
    first = outputs[name].flat[0]
    if given and isinstance(first, bytes) and not known.named(first.decode(errors="replace")):
        right = {}
        warnings = [
            f"The server answers with names such as {first.decode(errors='replace')!r}. Accuracy "
            "is not measured until --class-names lists every name that it can give, one a line."
        ]
    return replace(
        plan, answer_output=name, class_names=names, right_classes=right, warnings=warnings
    )
