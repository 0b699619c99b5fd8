"""The classes that scenarios build on. Their methods without an underscore are public."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import gevent
from locust import User

from loadtest.config.lengths import parse_length
from loadtest.swarm import calls
from loadtest.workload.prompts import Prompt, user_says

if TYPE_CHECKING:
    from loadtest.swarm.driver import Visit

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Reply:
    ok: bool
    text: str = ""


class BaseUser(User):
    abstract = True

    defaults: ClassVar[Mapping[str, object]] = {}
    """Values for flags that the command line leaves out, by name without the dashes."""
    pattern: ClassVar[str] = "steady"
    """How the load runs and what is reported: "steady", "spike", "soak" or "replay"."""

    _kind: ClassVar[str]
    _visit: "Visit"

    def visit(self) -> None:
        """What one user does. A closed loop repeats it; an open loop starts one an arrival."""
        raise NotImplementedError(f"{type(self).__name__} needs a visit() method")

    def think(self) -> None:
        """Pause for a random time whose mean is --think-time."""
        mean_s = self._visit.kit.settings.think_time
        gevent.sleep(self._visit.rng.uniform(0.5, 1.5) * mean_s)


class _TextUser(BaseUser):
    abstract = True

    def prompt(
        self, *, input_tokens: int | str | None = None, output_tokens: int | str | None = None
    ) -> Prompt:
        """The next prompt: a row of --dataset or --trace, or else random words.

        The lengths take the same forms as their flags, and replace them for this prompt.
        """
        visit = self._visit
        settings, row = visit.kit.settings, visit.trace_row
        if row and not (input_tokens or output_tokens):
            inputs = max(row.input_tokens, 1)
            text = visit.writer.text_of_blocks(inputs, row.blocks, row.block_tokens)
            return Prompt(user_says(text), row.output_tokens, inputs)
        length = parse_length(str(output_tokens)) if output_tokens else visit.output_length
        outputs = length.draw(visit.rng)
        if visit.kit.deck:
            return visit.kit.deck.deal(
                outputs, bool(output_tokens) or "output-tokens" in settings.flags
            )
        length = parse_length(str(input_tokens)) if input_tokens else visit.input_length
        inputs = length.draw(visit.rng)
        return Prompt(user_says(visit.writer.text(inputs, settings.shared_prefix)), outputs, inputs)

    def _as_prompt(self, given: Prompt | str | Messages) -> Prompt:
        if isinstance(given, Prompt):
            return given
        messages = user_says(given) if isinstance(given, str) else [dict(m) for m in given]
        return Prompt(messages, self._visit.output_length.draw(self._visit.rng))


class LlmUser(_TextUser):
    """A user of a chat or completions route."""

    abstract = True
    _kind = "llm"

    @property
    def turns(self) -> range:
        """The turn numbers of a conversation, from 1 to --turns."""
        return range(1, self._visit.kit.settings.turns + 1)

    def images(self) -> list[str]:
        """--images-per-request pictures from --images, as data URLs."""
        if not self._visit.kit.image_urls:
            raise ValueError('images() needs --images, or defaults = {"images-per-request": 1}')
        return self._visit.kit.pick_images(self._visit.rng)

    def chat(
        self,
        prompt: Prompt | str | Messages,
        *,
        history: list[dict[str, Any]] | None = None,
        images: Sequence[str] = (),
        labels: Mapping[str, object] | None = None,
    ) -> Reply:
        """Stream one answer. `history` is sent before the prompt, and the exchange is added to it.

        The figures are broken down by `labels`, such as {"turn": 2}.
        """
        sent = prompt = self._as_prompt(prompt)
        if history:
            sent = replace(prompt, messages=[*history, *prompt.messages], input_tokens=None)
        kit = self._visit.kit
        call = calls.chat_call(kit.client, kit.job, kit.settings, sent, images)
        if not self._visit.send(call, labels):
            return Reply(ok=False)
        text = call.response.text  # type: ignore[attr-defined]
        if history is not None:
            history += [*prompt.messages, {"role": "assistant", "content": text}]
        return Reply(ok=True, text=text)


class EmbeddingUser(_TextUser):
    """A user of an embeddings route."""

    abstract = True
    _kind = "embeddings"

    def embed(self, prompt: Prompt | str, *, labels: Mapping[str, object] | None = None) -> Reply:
        kit = self._visit.kit
        call = calls.embedding_call(kit.client, kit.job, kit.settings, self._as_prompt(prompt))
        return Reply(self._visit.send(call, labels))


class VisionUser(BaseUser):
    """A user of an Open Inference Protocol server."""

    abstract = True
    _kind = "vision"

    def infer(self, *, labels: Mapping[str, object] | None = None) -> Reply:
        """Send the next --images-per-request images of --dataset."""
        assert self._visit.kit.vision_call
        return Reply(self._visit.send(self._visit.kit.vision_call(self._visit.rng), labels))
