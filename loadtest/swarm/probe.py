"""Real requests before any load: is the set-up right, and how does the server count tokens?"""

import random
import re
import time
from collections.abc import Callable
from typing import Any

import gevent
import msgspec

from loadtest.config.credentials import public_url
from loadtest.runs.records import SETUP_STAGE, Request
from loadtest.swarm import calls
from loadtest.swarm.kit import Kit
from loadtest.transport.sender import Sender
from loadtest.workload.prompts import Calibration, Prompt, Writer, calibrate, user_says
from servers.errors import SetupError
from servers.protocols.http import Response
from servers.protocols.openai_errors import load_json

_SHORT_WORDS = _SHORT_ANSWER = 8
_LONGEST_CALIBRATION_WORDS = 1024
_PAGE_TIMEOUT_S = 5
# A slow answer is not waited out: this much of it shows its pace.
_ENOUGH_STREAM_S = 1.5
_UNREACHABLE = ("connect", "connect_timeout", "tls", "generator_limit")
_TOO_LONG = re.compile(r"context|too long|too large|max_model_len|maximum.*(length|tokens)", re.I)
_WITHOUT = {
    "ignore_eos": "The server refuses ignore_eos, so requests go without it, and answers may be "
    "shorter than --output-tokens.",
    "stream_options": "The server refuses stream_options, so requests go without it.",
}


class Probe:
    """Fills in the kit's job as it learns. Its requests are recorded, and are in no figure."""

    def __init__(self, kit: Kit, emit: Callable[[Request], None]) -> None:
        self._kit, self._job, self._settings = kit, kit.job, kit.settings
        self._writer = Writer(kit.job.seed, SETUP_STAGE, 0, Calibration())
        self._sender = Sender(
            kit.client,
            kit.clock,
            kit.credentials,
            stage=SETUP_STAGE,
            began=time.monotonic(),
            emit=emit,
        )
        self._pages: dict[str, Response] = {}
        self._models: list[str] = []
        self.warnings: list[str] = []
        self.first_request_ms: float | None = None

    def get(self, path: str) -> Any:
        """The JSON of a 200 reply, for adapters."""
        page = self._page(path)
        return load_json(page.body) if page.status == 200 and not page.fault else None

    def reach(self, path: str) -> None:
        """Fail now if nothing answers, so that no later step has to."""
        if (fault := self._page(path).fault) and not self._page(path).status:
            cure = "" if fault[0] == "tls" else " Check that it is running, and check --host."
            cause = f"No reply in {_PAGE_TIMEOUT_S} s." if "_timeout" in fault[0] else fault[1]
            raise SetupError(
                f"Cannot reach the server at {public_url(self._job.url)}. {cause}{cure}"
            )

    def choose_model(self, launched: bool) -> None:
        """Checked against the list, because llama.cpp answers to any name."""
        listing = self.get("/v1/models")
        cards = listing.get("data") if isinstance(listing, dict) else listing
        cards = [c for c in cards if isinstance(c, dict)] if isinstance(cards, list) else []
        models = self._models = [str(card["id"]) for card in cards if "id" in card]
        aliases = [a for c in cards if isinstance(c.get("aliases"), list) for a in c["aliases"]]
        wanted = self._settings.model
        known = {name.removeprefix("models/").removesuffix(":latest") for name in models}
        if wanted and (not models or wanted in [*models, *known, *aliases]):
            self._job.model = wanted
        elif len(models) == 1 and (launched or not wanted):
            self._job.model = models[0]
        elif wanted:
            raise SetupError(f"The server has no model '{wanted}'. {self._served()}")
        elif models:
            raise SetupError(f"The server has several models. {self._served()}")
        elif (status := self._page("/v1/models").status) in (401, 403):
            raise SetupError(self._key_refused(status))
        else:
            raise SetupError(
                f"The server lists no model (HTTP {status} from /v1/models). Check the path in "
                "--host, or name the model with --model."
            )

    def check_text(self, context_tokens: int | None) -> float:
        """Calibrate, try the largest request, and return a typical one's time in seconds."""
        job, settings = self._job, self._settings
        first = self._negotiate()
        self.first_request_ms = first.e2e_ms
        self._check_keep_alive()
        outputs = settings.output_tokens.largest if job.kind == "llm" else 0
        if self._kit.deck:
            sample = self._try(self._kit.deck.deal(outputs, False), cut=True)
            return sample.e2e_ms / 1000
        inputs = max(length.largest for length in settings.input_tokens)
        if job.replay:
            inputs, outputs = min(job.replay.longest_input, _LONGEST_CALIBRATION_WORDS), 1
        if context_tokens and inputs + outputs > context_tokens:
            raise SetupError(
                f"The prompt is too long: up to {inputs:,} input and {outputs:,} output tokens "
                f"exceed the model's context of {context_tokens:,}. Lower --input-tokens or "
                "--output-tokens."
            )
        # Half the words, in case each is two tokens and the context is tight.
        words = min(max(inputs // 2, 3 * _SHORT_WORDS), _LONGEST_CALIBRATION_WORDS)
        counted = [(_SHORT_WORDS, first), (words, self._try(self._prompt(words, _SHORT_ANSWER)))]
        job.calibration = _calibration(counted, extra_tokens=bool(self._kit.image_urls))
        words = job.calibration.words_for(inputs)
        largest = self._try(self._prompt(words, outputs), cut=True)
        job.calibration = _calibration([*counted, (words, largest)], bool(self._kit.image_urls))
        typical = settings.output_tokens.mean / settings.output_tokens.largest
        first_ms = largest.ttft_ms or largest.e2e_ms
        return (first_ms + (largest.e2e_ms - first_ms) * typical) / 1000

    def check_vision(self) -> float:
        """Agree on the request's form, and return a warm request's time in seconds."""
        from loadtest.workload.vision import negotiate

        def http(method: str, path: str, headers: Any, body: bytes) -> tuple[int, Any, bytes]:
            began = time.monotonic()
            reply = self._kit.client.fetch(method, path, headers, body)
            self._kit.client.close()  # whether connections last is not known yet
            if reply.fault:
                raise SetupError(f"A trial request failed. {reply.fault[1]}")
            if path.endswith("/infer") and reply.status == 200:
                self.first_request_ms = self.first_request_ms or (reply.at - began) * 1000
            return reply.status, reply.headers, bytes(reply.body)

        settings = self._settings
        plan = negotiate(
            http,
            model=settings.model,
            images=self._job.images,
            per_request=settings.images_per_request or 1,
            preprocess=settings.preprocess,
            class_names=settings.class_names,
        )
        self._job.model, self._job.vision_plan = plan.model, msgspec.msgpack.encode(plan)
        self.warnings += plan.warnings
        if plan.client_preprocessing:
            self.warnings.append(
                "Decoding and pre-processing happened in the client, before the load, so their "
                "time and cost are outside these figures."
            )
        one_image = msgspec.structs.replace(self._job, images=self._job.images[:1])
        self._kit.vision_call = calls.vision_calls(self._kit.client, one_image)
        self._check_keep_alive()
        return self._checked(self.small_request()).e2e_ms / 1000

    def small_request(self) -> Request:
        if self._kit.vision_call:
            return self._send(self._kit.vision_call(random.Random(0)))
        return self._send(self._call(self._prompt(_SHORT_WORDS, _SHORT_ANSWER)))

    def _page(self, path: str) -> Response:
        if path not in self._pages:
            self._pages[path] = self._kit.client.fetch("GET", path, timeout_s=_PAGE_TIMEOUT_S)
            self._kit.client.close()  # whether connections last is not known yet
        return self._pages[path]

    def _negotiate(self) -> Request:
        """Leave out, one by one, the fields that the server refuses."""
        refused = self._job.refused
        while (record := self.small_request()).error in ("http_400", "http_422"):
            self._kit.client.close()
            message = record.message or ""
            named = [name for name in _WITHOUT if name in message]
            named += ["max_tokens"] if "max_completion_tokens" in message else []
            # A gateway that names nothing is most likely refusing what is not OpenAI's.
            untried = [name for name in [*named, *_WITHOUT] if name not in refused]
            if self._job.kind != "llm" or not untried:
                break
            refused.append(untried[0])
        self._checked(record)
        self.warnings += [_WITHOUT[name] for name in refused if name in _WITHOUT]
        return record

    def _check_keep_alive(self) -> None:
        """Some servers close after a reply without saying so, which would fail the next request."""
        client = self._kit.client
        gevent.sleep(0.05)
        if client.offered and not client.offered.open:
            self._job.keep_alive = client.keep_alive = False

    def _prompt(self, words: int, output_tokens: int) -> Prompt:
        return Prompt(user_says(self._writer.words(words)[:-1]), output_tokens)

    def _call(self, prompt: Prompt) -> calls.Call:
        kit = self._kit
        if self._job.kind == "embeddings":
            return calls.embedding_call(kit.client, self._job, self._settings, prompt)
        images = kit.image_urls[:1] * (self._settings.images_per_request or 1)
        return calls.chat_call(kit.client, self._job, self._settings, prompt, images)

    def _send(self, call: calls.Call) -> Request:
        record = self._sender.send(call)
        assert record
        return record

    def _try(self, prompt: Prompt, cut: bool = False) -> Request:
        """With `cut`, a slow answer is dropped, and its whole time worked out from its pace."""
        call = self._call(prompt)
        began, times = time.monotonic(), call.response.times
        sending = gevent.spawn(self._send, call)
        try:
            while not gevent.wait([sending], timeout=0.05):
                if cut and len(times) > 4 and times[-1] - times[0] > _ENOUGH_STREAM_S:
                    pace_s = (times[-1] - times[0]) / (len(times) - 1)
                    ttft_ms = (times[0] - began) * 1000
                    e2e_ms = ttft_ms + pace_s * max(prompt.output_tokens or 0, len(times)) * 1000
                    return Request(SETUP_STAGE, 0, "cancelled", e2e_ms, ttft_ms=ttft_ms)
        finally:
            sending.kill()
        return self._checked(sending.get())

    def _checked(self, record: Request) -> Request:
        kind, said = record.error, record.message or "no message"
        if not kind:
            return record
        if kind in ("http_401", "http_403"):
            raise SetupError(f"{self._key_refused(int(kind[5:]))} It said: {said}")
        cause = kind.replace("http_", "HTTP ")
        if kind in _UNREACHABLE:
            cure = "Check that the server is running."
        elif _TOO_LONG.search(said) or kind == "http_413":
            cure = "The prompt is too long. Lower --input-tokens or --output-tokens."
        elif kind in ("http_404", "http_405"):
            cure = f"Check the path in --host, --endpoint and --model. {self._served()}"
        elif "template" in said:
            cure = "For a model with no chat template, use --endpoint completions."
        elif kind.startswith("http_3"):
            cure = "Redirects are not followed. Give the final address as --host."
        else:
            cure = "Check the server's log."
        raise SetupError(f"A trial request failed ({cause}: {said}). {cure}".strip())

    def _key_refused(self, status: int) -> str:
        name = self._settings.api_key_env or "OPENAI_API_KEY"
        what = (
            "refused the key" if "authorization" in self._kit.credentials.headers else "needs a key"
        )
        return f"The server {what} (HTTP {status}). Put the right one in the variable {name}."

    def _served(self) -> str:
        if not self._models:
            return ""
        more = ", ..." if len(self._models) > 20 else ""
        return f"Give --model one of: {', '.join(self._models[:20])}{more}."


def _calibration(counted: list[tuple[int, Request]], extra_tokens: bool) -> Calibration:
    """With `extra_tokens`, the counts include images, and --input-tokens is for the text alone."""
    found = calibrate(
        [(n, r.input_tokens) for n, r in counted if r.input_tokens and not r.estimated]
    )
    return Calibration(0, found.tokens_a_word) if extra_tokens else found
