"""The classes that scenarios build on. Their methods without an underscore are public."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import gevent
from locust import User
from locust.env import Environment

from loadtest.config.lengths import parse_length
from loadtest.engine.briefing import Briefing
from loadtest.swarm.visit import Visit
from loadtest.tasks import chat, embeddings, pictures, rerank, route, vision
from loadtest.tasks.task import Task
from loadtest.workload.prompts import Prompt, join_history, user_says
from servers.errors import SetupError

T = TypeVar("T")
Messages = Sequence[Mapping[str, Any]]
Labels = Mapping[str, object] | None


@dataclass(frozen=True)
class Reply:
    """`status` is 0 if no reply came. For a chat, `text` is the answer without its reasoning."""

    ok: bool
    text: str = ""
    status: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)
    tool_calls: Sequence[Mapping[str, Any]] = ()

    def json(self) -> Any:
        return json.loads(self.text)


class BaseUser(User):
    abstract = True

    defaults: ClassVar[Mapping[str, object]] = {}
    """Values for flags that the command line leaves out, by name without the dashes."""
    pattern: ClassVar[str] = "steady"
    """How the load runs and what is reported: steady, spike, soak, replay or cameras."""
    sends: ClassVar[Task]
    """The kind of request that it makes. A class with several parents makes the kinds of all."""

    _visit: Visit

    def visit(self) -> None:
        """What one user does. A closed loop repeats it; an open loop starts one an arrival."""
        raise NotImplementedError(f"{type(self).__name__} needs a visit() method")

    def think(self) -> None:
        """Pause for a random time whose mean is --think-time."""
        visit = self._visit
        visit.think(visit.rng.uniform(0.5, 1.5) * visit.own.settings.think_time)

    def parallel(self, *calls: Callable[[], T]) -> list[T]:
        """Run these side by side, and give their results in order."""

        def outcome(call: Callable[[], T]) -> tuple[T] | BaseException:
            try:
                return (call(),)
            except BaseException as error:  # raised again below, in the visit's own greenlet
                return error

        branches = [gevent.spawn(outcome, call) for call in calls]
        try:
            outcomes = [branch.get() for branch in branches]
        finally:
            gevent.killall(branches)
        for error in outcomes:
            if isinstance(error, BaseException):
                raise error
        return [found[0] for found in outcomes if isinstance(found, tuple)]

    def request(
        self,
        method: str,
        path: str,
        *,
        json: Any = None,
        data: Any = None,
        files: Any = None,
        headers: Mapping[str, str] | None = None,
        labels: Labels = None,
        images: int | None = None,
    ) -> Reply:
        """Any route of --host. `json`, `data` and `files` are as in the `requests` library.

        Uploaded images are counted for the cost. `images` gives the count where they are in JSON.
        """
        arguments = method, path, json, data, files, headers or {}, images
        return self._send(route.TASK, *arguments, labels=labels)

    def send(self, task: Task, *arguments: Any, labels: Labels = None) -> Reply:
        """One request of a plug-in's task. The arguments go to the task's own function."""
        return self._send(task, *arguments, labels=labels)

    # Scenarios are free to use the public names for their own ends, so nothing here calls those.
    def _send(self, task: Task, *arguments: Any, labels: Labels) -> Reply:
        call = self._visit.own.calls[task.name](*arguments)
        ok, response = self._visit.send(task.name, call, labels), call.response
        tool_calls = getattr(response, "tool_calls", ()) if ok else ()
        return Reply(ok, task.text_of(call), response.status, response.headers, tool_calls)

    def _pick(self, choices: Sequence[T]) -> list[T]:
        count = self._visit.own.settings.images_per_request or 1
        return pictures.pick(choices, count, self._visit.rng)


class _TextUser(BaseUser):
    abstract = True

    def prompt(
        self, *, input_tokens: int | str | None = None, output_tokens: int | str | None = None
    ) -> Prompt:
        """The next prompt: a row of --dataset or --trace, or else random words.

        The lengths take the same forms as their flags, and replace them for this prompt.
        """
        visit = self._visit
        settings, row = visit.own.settings, visit.trace_row
        if prompt := visit.next_turn:
            visit.next_turn = None
            return prompt
        if row and not (input_tokens or output_tokens):
            inputs = max(row.input_tokens, 1)
            text = visit.writer.text_of_blocks(inputs, row.blocks, row.block_tokens)
            return Prompt(user_says(text), row.output_tokens, inputs)
        length = parse_length(str(output_tokens)) if output_tokens else visit.output_length
        outputs = length.draw(visit.rng)
        if deck := visit.supplies.deck:
            return deck.deal(outputs, bool(output_tokens) or "output-tokens" in settings.flags)
        length = parse_length(str(input_tokens)) if input_tokens else visit.input_length
        inputs = length.draw(visit.rng)
        return Prompt(user_says(visit.writer.text(inputs, settings.shared_prefix)), outputs, inputs)

    @property
    def turns(self) -> range:
        """The turn numbers of a conversation, from 1 to --turns."""
        return range(1, self._visit.own.settings.turns + 1)

    def _as_prompt(self, given: Prompt | str | Messages) -> Prompt:
        if isinstance(given, Prompt):
            return given
        messages = user_says(given) if isinstance(given, str) else [dict(m) for m in given]
        return Prompt(messages, self._visit.output_length.draw(self._visit.rng))


class LlmUser(_TextUser):
    """A user of a chat or completions route."""

    abstract = True
    sends = chat.TASK

    def images(self) -> list[str]:
        """--images-per-request pictures from --images, as data URLs."""
        calls = self._visit.own.calls[chat.TASK.name]
        assert isinstance(calls, chat.ChatCalls)
        return self._pick(calls.image_urls)

    def chat(
        self,
        prompt: Prompt | str | Messages,
        *,
        history: list[dict[str, Any]] | None = None,
        images: Sequence[str] = (),
        labels: Labels = None,
        model: str | None = None,
        stream: bool = True,
        body: Mapping[str, Any] | None = None,
    ) -> Reply:
        """One answer. `history` is sent before the prompt, and the exchange is added to it.

        The figures are broken down by `labels`, such as {"turn": 2}. `body` adds fields to this
        request, such as `tools`; a None takes one out.
        """
        prompt = self._as_prompt(prompt)
        if history:
            messages = join_history(chat.answerable(history, prompt.messages), prompt.messages)
            prompt = replace(prompt, messages=messages, input_tokens=None)
        reply = self._send(chat.TASK, prompt, images, model, stream, body, labels=labels)
        if not reply.ok:
            return replace(reply, text="")
        if history is not None:
            called = {"tool_calls": list(reply.tool_calls)} if reply.tool_calls else {}
            history[:] = [*prompt.messages, {"role": "assistant", "content": reply.text, **called}]
            self._visit.next_turn = prompt.next_turn
        return reply


class EmbeddingUser(_TextUser):
    """A user of an embeddings route."""

    abstract = True
    sends = embeddings.TASK

    def embed(
        self, prompt: Prompt | str, *, labels: Labels = None, model: str | None = None
    ) -> Reply:
        return self._send(embeddings.TASK, self._as_prompt(prompt), model, labels=labels)


class RerankUser(_TextUser):
    """A user of a rerank route."""

    abstract = True
    sends = rerank.TASK

    def rerank(
        self,
        query: Prompt | str,
        documents: Sequence[Prompt | str],
        *,
        top_n: int | None = None,
        labels: Labels = None,
        model: str | None = None,
    ) -> Reply:
        prompts = self._as_prompt(query), [self._as_prompt(each) for each in documents]
        return self._send(rerank.TASK, *prompts, top_n, model, labels=labels)


class VisionUser(BaseUser):
    """A user of an Open Inference Protocol server."""

    abstract = True
    sends = vision.TASK

    def infer(self, *, labels: Labels = None) -> Reply:
        """Send the next --images-per-request images of --dataset."""
        return self._send(vision.TASK, self._visit.rng, labels=labels)


class ServiceUser(_TextUser):
    """A user of a service that speaks no model protocol, through `request()`."""

    abstract = True
    sends = route.TASK

    def image_files(self) -> list[route.File]:
        """--images-per-request pictures from --images, each as `files=` takes it."""
        calls = self._visit.own.calls[route.TASK.name]
        assert isinstance(calls, route.RouteCalls)
        return self._pick(calls.files)


def our_classes(environment: Environment) -> list[type[BaseUser]]:
    return [kind for kind in environment.user_classes if issubclass(kind, BaseUser)]


def briefed_classes(environment: Environment, briefing: Briefing) -> list[type[BaseUser]]:
    """On a worker, those that the master runs: it may have been told to run only some."""
    by_name = {kind.__name__: kind for kind in our_classes(environment)}
    if lacking := sorted(briefing.own_flags.keys() - by_name.keys()):
        raise SetupError(
            f"The class {lacking[0]} is missing. Give every worker the master's locustfile."
        )
    return [by_name[name] for name in briefing.own_flags]


def tasks_of(kind: type[BaseUser]) -> list[Task]:
    named = (vars(parent).get("sends") for parent in kind.__mro__)
    return [task for task in named if isinstance(task, Task)]
