"""Each kind of request: the bytes to send, and what its reply adds to the record."""

import base64
import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from loadtest.config.settings import Settings
from loadtest.runs.records import Grade, Request
from loadtest.swarm.messages import Job
from loadtest.transport.client import Client
from loadtest.workload.dataset import matches
from loadtest.workload.images import Image
from loadtest.workload.prompts import Prompt, estimate_tokens, text_of
from servers.errors import SetupError
from servers.protocols.http import Response
from servers.protocols.openai import ChatStream, Embeddings, Usage

_JSON = {"content-type": "application/json"}
_MOST_CHAT_IMAGE_BYTES = 256 << 20


@dataclass(frozen=True)
class Call:
    request: bytes
    response: Response
    read: Callable[[Request], None]  # fills in the record of a reply that had no fault
    labels: dict[str, str]


def chat_call(
    client: Client, job: Job, settings: Settings, prompt: Prompt, images: Sequence[str] = ()
) -> Call:
    """`images` are data URLs, added to the last message."""
    messages = prompt.messages
    if images:
        content = messages[-1]["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        pictures = [{"type": "image_url", "image_url": {"url": url}} for url in images]
        messages = [*messages[:-1], {**messages[-1], "content": [*parts, *pictures]}]
    chat = settings.endpoint == "chat"
    body: dict[str, Any] = {
        "model": job.model,
        **({"messages": messages} if chat else {"prompt": text_of(messages)}),
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_completion_tokens" if "max_tokens" in job.refused else "max_tokens": (
            prompt.output_tokens
        ),
    }
    # The user's own prompts get their natural answers; synthetic ones a length that is known.
    if not job.rows:
        body["ignore_eos"] = True
    for name in job.refused:
        body.pop(name, None)
    stream = ChatStream()

    def read(record: Request) -> None:
        _count_input(record, stream, prompt, exact=not images)
        record.output_tokens = stream.output_tokens or len(stream.times)
        record.estimated |= stream.output_tokens is None
        record.asked_output_tokens = None if job.rows else prompt.output_tokens
        record.images = len(images)
        if prompt.expected is not None:
            correct = matches(prompt.expected, stream.text)
            record.grades = [Grade(correct, groups=prompt.labels)]
        if settings.save_text:
            record.prompt, record.answer = prompt.messages, stream.text

    path = "/v1/chat/completions" if chat else "/v1/completions"
    request = client.encode("POST", path, _JSON, _with_extras(body, settings))
    return Call(request, stream, read, prompt.labels)


def embedding_call(client: Client, job: Job, settings: Settings, prompt: Prompt) -> Call:
    body = _with_extras({"model": job.model, "input": text_of(prompt.messages)}, settings)
    reply = Embeddings()

    def read(record: Request) -> None:
        _count_input(record, reply, prompt, exact=True)
        if settings.save_text:
            record.prompt = prompt.messages

    request = client.encode("POST", "/v1/embeddings", _JSON, body)
    return Call(request, reply, read, prompt.labels)


def _with_extras(body: dict[str, Any], settings: Settings) -> bytes:
    merged = {**body, **settings.extra_body}
    return msgspec.json.encode({name: v for name, v in merged.items() if v is not None})


def _count_input(record: Request, usage: Usage, prompt: Prompt, exact: bool) -> None:
    record.estimated = usage.input_tokens is None
    record.input_tokens = (
        usage.input_tokens or prompt.input_tokens or estimate_tokens(prompt.messages)
    )
    record.cached_tokens = usage.cached_tokens
    record.asked_input_tokens = prompt.input_tokens if exact else None
    record.repeat = prompt.repeat


def data_urls(images: Sequence[Image]) -> list[str]:
    """The images for vision-language chat, encoded before the load starts."""
    urls, size = [], 0
    for image in images:
        try:
            data = Path(image.path).read_bytes()
        except OSError as error:
            raise SetupError(f"Cannot read {image.path}: {error.strerror}.") from None
        if (size := size + len(data)) > _MOST_CHAT_IMAGE_BYTES:
            raise SetupError(
                f"--images holds more than {_MOST_CHAT_IMAGE_BYTES >> 20} MiB. Give a sample of it."
            )
        kind = {b"\x89P": "png", b"RI": "webp", b"GI": "gif"}.get(data[:2], "jpeg")
        urls.append(f"data:image/{kind};base64,{base64.b64encode(data).decode()}")
    return urls


def vision_calls(client: Client, job: Job) -> Callable[[random.Random], Call]:
    """Prepares the images, and gives a maker of calls."""
    from loadtest.workload.vision import Payload, Payloads, VisionPlan
    from servers.protocols.oip import error_message

    payloads = Payloads(msgspec.msgpack.decode(job.vision_plan, type=VisionPlan), job.images)

    def read(payload: Payload, reply: Response, record: Request) -> None:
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
        request = client.encode("POST", payload.path, payload.headers, payload.body)
        return Call(request, reply, functools.partial(read, payload, reply), {})

    return make


def _short_name(image: Image) -> str:
    """Enough to match an image across runs and machines."""
    return "/".join(image.path.rsplit("/", 2)[1:])


def _groups(image: Image) -> dict[str, str]:
    return {"class": image.label, **image.groups} if image.label else image.groups
