"""The task "embeddings": a text, or a row's list of them, to an OpenAI-style embeddings route."""

from dataclasses import replace

from loadtest.tasks import text
from loadtest.tasks.task import Call, Job
from loadtest.workload.prompts import Prompt, text_of
from servers.protocols.openai import Embeddings


def _call(job: Job, prompt: Prompt, model: str | None = None) -> Call:
    texts = _texts(prompt)
    reply, model = Embeddings(max(len(texts), 1)), text.model_for(job, prompt, model)
    ours = {"model": model, "input": texts if len(texts) > 1 else text_of(prompt.messages)}
    return text.input_call(job, "/v1/embeddings", ours, prompt, reply)


def _texts(prompt: Prompt) -> list[str]:
    """A row's list of inputs is one message, with a part for each."""
    parts = prompt.messages[0].get("content") if len(prompt.messages) == 1 else None
    return [part["text"] for part in parts if "text" in part] if isinstance(parts, list) else []


TASK = replace(
    text.task("embeddings", _call, trial=_call),
    text_of=lambda call: "",  # decoding every vector would cost more than the rest of the request
    work=("input_tokens",),
)
