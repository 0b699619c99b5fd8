"""The task "vision": images to a server of the Open Inference Protocol.

Its check also scores the images once each, so accuracy is known before any load.
"""

import dataclasses
import functools
import random
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import msgspec

from loadtest.config.measures import Measure
from loadtest.config.settings import Settings
from loadtest.runs import answers
from loadtest.runs.records import Grade, Request
from loadtest.tasks.pictures import read_pictures
from loadtest.tasks.task import Call, Checked, Inputs, Job, Task, Trials
from loadtest.workload import coco_scoring
from loadtest.workload.images import groups_of, item_names
from loadtest.workload.oip_model import Http
from loadtest.workload.prompts import Writer
from loadtest.workload.vision import BUSY_STATUSES, Payload, Payloads, VisionPlan, negotiate, spread
from loadtest.workload.vision_scoring import score
from servers.adapter import Facts
from servers.protocols.http import Response
from servers.protocols.oip import error_message
from servers.vision.formats import content_digest

_FLAGS = ("provider", "precision", "preprocess", "class-names", "embedding-output")
_ONE_CALIBRATES_IN = 4  # of a dataset's images, for INT8. The rest are left to score it
_IMAGES_FOR_ACCURACY = 50  # with fewer, even a perfect score's interval reaches below 93%


class _Reply(Response):
    """Judged by its tensors."""


def _read_inputs(settings: Settings) -> Inputs:
    inputs = read_pictures(settings.dataset)
    if any(image.boxes for image in inputs.images):
        coco_scoring.require_library()
    if not settings.dataset:
        return msgspec.structs.replace(inputs, row_counts=None)
    held_out = spread(inputs.images)[: len(inputs.images) // _ONE_CALIBRATES_IN]
    return msgspec.structs.replace(inputs, calibration_images=[one.path for one in held_out])


def _plan(job: Job) -> VisionPlan:
    return msgspec.msgpack.decode(job.checked.details, type=VisionPlan)


def _calls(job: Job) -> Callable[[random.Random], Call]:
    payloads, names = Payloads(_plan(job), job.inputs.images), item_names(job.inputs.images)
    unscored = set(_plan(job).unscored)

    def read(payload: Payload, reply: Response, record: Request) -> None:
        def naming_the_files(cause: str) -> str:
            return f"{', '.join(names[image.path] for image in payload.images)}: {cause}"

        if reply.status > 299:
            cause = error_message(bytes(reply.body))
            cause = cause if reply.status in BUSY_STATUSES else naming_the_files(cause)
            reply.fault = f"http_{reply.status}", cause
            return
        try:
            found = payloads.read(payload, reply.headers, bytes(reply.body))
        except ValueError as error:
            reply.fault = "protocol", naming_the_files(str(error))
            return
        record.images = len(payload.images)
        record.grades = [
            Grade(answer.correct, names[image.path], answer.predicted, groups_of(image))
            for image, answer in zip(payload.images, found, strict=True)
            if answer and image.path not in unscored
        ]

    def make(rng: random.Random) -> Call:
        again, payload, reply = payloads.going_round_again, payloads.next(rng), _Reply()
        return Call(
            path=payload.path,
            headers=payload.headers,
            body=payload.body,
            response=reply,
            read=functools.partial(read, payload, reply),
            again=again,
        )

    return make


def _small_call(job: Job, writer: Writer) -> Call:
    inputs = Inputs(images=[_plan(job).trial_image])
    return _calls(dataclasses.replace(job, inputs=inputs))(random.Random(0))


def _check(trials: Trials) -> Checked:
    """Agree on the request's form, time a warm request, and score the images."""
    settings, inputs = trials.settings, trials.inputs
    first_ms: list[float] = []

    def http(
        method: str, path: str, headers: Mapping[str, str], body: bytes
    ) -> tuple[int, dict[str, str], bytes]:
        began = time.monotonic()
        reply = trials.fetch(method, path, headers, body)
        if not first_ms and path.endswith("/infer") and reply.status == 200:
            first_ms.append((reply.at - began) * 1000)
        return reply.status, reply.headers, bytes(reply.body)

    plan = negotiate(
        http,
        model=settings.model,
        images=inputs.images,
        per_request=settings.images_per_request or 1,
        preprocess=settings.preprocess,
        class_names=settings.class_names,
        embedding=settings.embedding_output,
    )
    facts = trials.adapter.describe(trials.get, plan.model)
    # A run has one accuracy, and another model's answers are no change in the first one's.
    unscored = [image.path for image in inputs.images if not trials.first_of_its_task]
    plan = msgspec.structs.replace(plan, unscored=unscored or _among(inputs, facts.calibrated_on))
    checked = Checked(model=plan.model, details=msgspec.msgpack.encode(plan))
    job = Job(settings=settings, inputs=inputs, checked=checked)
    warm = trials.must_succeed(trials.send(lambda: _small_call(job, trials.writer)))
    sent = {"resolution": plan.recipe.resolution} if plan.recipe else {}
    return msgspec.structs.replace(
        checked,
        server=dataclasses.replace(facts, settings={**sent, **facts.settings}),
        request_s=warm.e2e_ms / 1000,
        first_request_ms=first_ms[0],
        rows=inputs.row_counts,
        warnings=[*_precision_warnings(facts), *plan.warnings, *_score(http, plan, trials)],
    )


def _among(inputs: Inputs, digests: Collection[str]) -> list[str]:
    paths = dict.fromkeys(image.path for image in inputs.images) if digests else ()
    return [path for path in paths if content_digest(Path(path)) in digests]


def _score(http: Http, plan: VisionPlan, trials: Trials) -> list[str]:
    """Writes the answers to the run's folder, unless it is being resumed. Returns warnings."""
    if (trials.folder / answers.ANSWERS).exists() or not trials.first_of_its_task:
        return []
    unscored = set(plan.unscored)
    images = [image for image in trials.inputs.images if image.path not in unscored]
    held_out = [f"INT8 was calibrated on {len(unscored):,} of the images, so they are not scored."]
    if not (scores := images and score(http, plan, images, trials.say)):
        return held_out * bool(unscored)
    scores.warnings.extend(held_out * bool(unscored))
    answers.write_answers(trials.folder, scores.answers, scores.detection)
    judged = sum(one.correct is not None or one.box_errors is not None for one in scores.answers)
    few = (
        f"Accuracy rests on only {judged} labelled image(s), too few to show how good the model "
        "is. Give more with --dataset."
    )
    return [*scores.warnings, few] if 0 < judged < _IMAGES_FOR_ACCURACY else scores.warnings


def _precision_warnings(facts: Facts) -> list[str]:
    if "bundled" in facts.settings.get("calibration set", ""):
        return ["INT8 was calibrated on the few bundled photos. Give your own with --dataset."]
    if (facts.precision, facts.provider) == ("fp16", "cpu"):
        return ["FP16 on a CPU shows its answers, but not the speed that it has on a GPU."]
    return []


TASK = Task(
    name="vision",
    calls=_calls,
    flags=frozenset(_FLAGS) | {"images-per-request"},
    protocol="oip",
    bundled_server="onnx",
    times_a_warm_start=True,
    first_path="/v2",
    read_inputs=_read_inputs,
    check=_check,
    small_call=_small_call,
    text_of=lambda call: "",  # the reply may be binary
    work=("images",),
    quality=(Measure("accuracy", title="Accuracy"),),
)
