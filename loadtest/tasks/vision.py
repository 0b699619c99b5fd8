"""The task "vision": images to a server of the Open Inference Protocol."""

import functools
import random
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import msgspec

from loadtest.config.settings import Settings
from loadtest.runs.records import Grade, Request
from loadtest.tasks.pictures import read_pictures
from loadtest.tasks.task import Call, Checked, Inputs, Job, Say, Task, Trials
from loadtest.workload.images import Image
from loadtest.workload.prompts import Writer
from loadtest.workload.trace import Trace
from servers.adapter import Facts
from servers.protocols.http import Response

if TYPE_CHECKING:
    from loadtest.workload.vision import Payload

_IMAGES_FOR_ACCURACY = 50


def _read_inputs(settings: Settings, say: Say) -> Inputs:
    inputs = read_pictures(settings.dataset, say)
    warnings = list(inputs.warnings)
    if 0 < (labelled := sum(i.label is not None for i in inputs.images)) < _IMAGES_FOR_ACCURACY:
        warnings.append(
            f"Accuracy rests on {labelled} labelled images, sent again and again. It shows "
            "that answers hold under load, not how good the model is; give more with --dataset."
        )
    calibration = [image.path for image in inputs.images] if settings.dataset else []
    return Inputs(images=inputs.images, calibration_images=calibration, warnings=warnings)


def _calls(job: Job) -> Callable[[random.Random], Call]:
    from loadtest.workload.vision import Payloads, VisionPlan
    from servers.protocols.oip import error_message

    plan = msgspec.msgpack.decode(job.checked.details, type=VisionPlan)
    payloads = Payloads(plan, job.inputs.images)

    def read(payload: "Payload", reply: Response, record: Request) -> None:
        try:
            if reply.status > 299:
                reply.fault = f"http_{reply.status}", error_message(bytes(reply.body))
                return
            answers = payloads.read(payload, reply.headers, bytes(reply.body))
        except ValueError as error:
            reply.fault = "protocol", str(error)
            return
        record.images = len(payload.images)
        record.grades = [
            Grade(answer.correct, _short_name(image), answer.predicted, _groups(image))
            for image, answer in zip(payload.images, answers, strict=True)
            if answer
        ]

    def make(rng: random.Random) -> Call:
        payload, reply = payloads.next(rng), Response()
        return Call(
            path=payload.path,
            headers=payload.headers,
            body=payload.body,
            response=reply,
            read=functools.partial(read, payload, reply),
        )

    return make


def _small_call(job: Job, writer: Writer) -> Call:
    inputs = Inputs(images=job.inputs.images[:1])
    return _calls(Job(settings=job.settings, inputs=inputs, checked=job.checked))(random.Random(0))


def _check(trials: Trials, settings: Settings, inputs: Inputs, trace: Trace | None) -> Checked:
    """Agree on the request's form, and time a warm request."""
    from loadtest.workload.vision import negotiate

    inferences_ms = []

    def http(
        method: str, path: str, headers: Mapping[str, str], body: bytes
    ) -> tuple[int, dict[str, str], bytes]:
        began = time.monotonic()
        reply = trials.fetch(method, path, headers, body)
        if path.endswith("/infer") and reply.status == 200:
            inferences_ms.append((reply.at - began) * 1000)
        return reply.status, reply.headers, bytes(reply.body)

    plan = negotiate(
        http,
        model=settings.model,
        images=inputs.images,
        per_request=settings.images_per_request or 1,
        preprocess=settings.preprocess,
        class_names=settings.class_names,
    )
    facts = trials.describe(plan.model)
    warnings = [*_precision_warnings(facts, settings), *plan.warnings]
    if plan.client_preprocessing:
        warnings.append(
            "Decoding and pre-processing happened in the client, before the load, so their "
            "time and cost are outside these figures."
        )
    checked = Checked(
        model=plan.model,
        server=facts,
        first_request_ms=inferences_ms[0] if inferences_ms else None,
        details=msgspec.msgpack.encode(plan),
        warnings=warnings,
    )
    job = Job(settings=settings, inputs=inputs, checked=checked)
    warm = trials.must_succeed(trials.send(lambda: _small_call(job, trials.writer)))
    return msgspec.structs.replace(checked, request_s=warm.e2e_ms / 1000)


def _precision_warnings(facts: Facts, settings: Settings) -> list[str]:
    if settings.precision == "int8" and not settings.dataset:
        return ["INT8 was calibrated on the few bundled photos. Give your own with --dataset."]
    if (facts.precision, facts.provider) == ("fp16", "cpu"):
        return ["FP16 on a CPU shows its answers, but not the speed that it has on a GPU."]
    return []


def _short_name(image: Image) -> str:
    """Enough to match an image across runs and machines."""
    return "/".join(image.path.rsplit("/", 2)[1:])


def _groups(image: Image) -> dict[str, str]:
    return {"class": image.label, **image.groups} if image.label else image.groups


TASK = Task(
    name="vision",
    calls=_calls,
    flags=frozenset(
        {
            "provider",
            "precision",
            "preprocess",
            "class-names",
            "embedding-output",
            "images-per-request",
        }
    ),
    protocol="oip",
    bundled_server="onnx",
    times_a_warm_start=True,
    first_path="/v2",
    read_inputs=_read_inputs,
    check=_check,
    small_call=_small_call,
    text_of=lambda call: "",  # the reply may be binary
    work=("images",),
    unit_cost="per_thousand_images",
    quality="Accuracy",
)
