"""The task "route": any HTTP request to the user's own service."""

import dataclasses
import functools
import io
import mimetypes
from collections.abc import Mapping
from typing import Any

from loadtest.config.credentials import header_secrets
from loadtest.config.withholding import without_keys
from loadtest.runs.records import Request
from loadtest.tasks import pictures, text
from loadtest.tasks.task import Call, Job, Task, no_check
from servers.protocols.route import RouteReply
from servers.vision.formats import media_type


def _call(
    job: Job,
    method: str,
    path: str,
    json: Any,
    data: Any,
    files: Any,
    headers: Mapping[str, str],
    images: int | None,
    any_body: bool,
) -> Call:
    """`json`, `data` and `files` mean what they do in `requests`."""
    import requests  # here, since only workers need it, and Locust has loaded it there

    if hasattr(data, "read"):
        data = data.read()
    request = requests.PreparedRequest()
    request.prepare_method(method)
    request.prepare_headers({name: str(value) for name, value in headers.items()})
    request.prepare_body(data, files, json)
    body = request.body.encode() if isinstance(request.body, str) else request.body or b""
    if not isinstance(body, bytes):
        raise TypeError("data= takes a dict, text, bytes or an open file")
    reply = RouteReply(method, any_body)
    if images is None:
        images = sum(map(_is_image, _files_of(files) if files else [data]))

    def read(record: Request) -> None:
        record.images, opened_at = images, reply.times[0] if reply.times else 0
        record.reply_characters = reply.keep_the_answer()
        if record.ttft_ms is not None:
            record.ttft_ms = round(record.ttft_ms + (reply.times[0] - opened_at) * 1000, 3)
        if job.settings.save_text:
            record.prompt = without_keys(json)
            record.answer = reply.body.decode(errors="replace")

    return Call(
        method=method,
        path=path,
        exact_path=True,
        headers={name: str(value) for name, value in request.headers.items()},
        body=body,
        response=reply,
        read=read,
        secrets=header_secrets(headers),
    )


def _files_of(files: Any) -> list[Any]:
    return list(files.values()) if isinstance(files, Mapping) else [file for _, file in files]


def _is_image(file: Any) -> bool:
    """By its declared type, or else by its name or its first bytes."""
    name, content, declared = (*file, None)[:3] if isinstance(file, tuple) else (None, file, None)
    kind = declared or mimetypes.guess_type(str(name or getattr(content, "name", "")))[0]
    if (kind or "").startswith("image/"):
        return True
    return isinstance(content, bytes) and media_type(io.BytesIO(content)) is not None


TASK = Task(
    name="route",
    calls=lambda job: functools.partial(_call, job),
    flags=text.FLAGS | pictures.FLAGS | {"output-tokens", "trace", "speed-up", "turns"},
    bundled_server="simulator",
    read_inputs=pictures.read_rows_and_pictures,
    check=lambda trials: text.with_replay(no_check(trials), trials),
    latencies=("ttft", "itl"),  # of a streamed reply's events
)


def with_prompts(task: Task) -> Task:
    """A plug-in's task that reads no files itself gets prompts and pictures as a route does."""
    if (task.read_inputs, task.check) != (Task.read_inputs, Task.check):
        return task
    return dataclasses.replace(task, read_inputs=TASK.read_inputs, check=TASK.check)
