"""The task "embeddings": a text, or a row's list of them, to an OpenAI-style embeddings route."""

import functools

from loadtest.tasks import text
from loadtest.tasks.models import LIST_PATH
from loadtest.tasks.task import Call, Job, Task
from loadtest.workload.prompts import Prompt, text_of
from servers.protocols.openai import Embeddings


def _call(job: Job, prompt: Prompt, model: str | None = None) -> Call:
    texts = _texts(prompt)
    reply, model = Embeddings(max(len(texts), 1)), text.model_for(job, prompt, model)
    ours = {"model": model, "input": texts if len(texts) > 1 else text_of(prompt.messages)}
    return Call(
        path="/v1/embeddings",
        body=text.encode_body(ours, text.row_fields(prompt), job.settings.extra_body),
        response=reply,
        read=text.reads_input(job, prompt, model, reply),
        labels=prompt.labels,
        model=model,
        again=prompt.again,
    )


def _texts(prompt: Prompt) -> list[str]:
    """A row's list of inputs is one message, with a part for each."""
    parts = prompt.messages[0].get("content") if len(prompt.messages) == 1 else None
    return [part["text"] for part in parts if "text" in part] if isinstance(parts, list) else []


TASK = Task(
    name="embeddings",
    calls=lambda job: functools.partial(_call, job),
    flags=text.FLAGS,
    protocol="openai",
    bundled_server="simulator",
    first_path=LIST_PATH,
    read_inputs=text.read_rows,
    check=text.plain_check(_call),
    small_call=lambda job, writer: _call(job, text.short_prompt(writer)),
    text_of=lambda call: "",  # decoding every vector would cost more than the rest of the request
    work=("input_tokens",),
)
