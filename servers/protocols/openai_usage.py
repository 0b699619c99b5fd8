"""Token counts, from the many ways in which OpenAI-style servers spell and split their usage."""

from typing import Any

from servers.protocols.http import Response
from servers.protocols.openai_errors import error_message

_CACHED = (
    "cached_tokens",  # OpenAI and vLLM in the details; Moonshot and Together at the top
    "prompt_cache_hit_tokens",  # DeepSeek
    "cache_read_input_tokens",  # Anthropic, and gateways to it
    "cache_read_tokens",
    "num_cached_tokens",
    "cached_content_token_count",
    "cachedContentTokenCount",
)
_REASONING = ("reasoning_tokens", "thoughts_token_count", "thoughtsTokenCount")
_DETAILS = (
    "prompt_tokens_details",
    "input_tokens_details",
    "completion_tokens_details",
    "output_tokens_details",
)


class Usage(Response):
    """A reply that carries token counts.

    However the server splits them, `input_tokens` includes `cached_tokens`, and `output_tokens`
    includes `reasoning_tokens`.
    """

    model: str | None = None  # as the reply names it
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None

    def _count(self, usage: Any) -> None:
        """Later counts replace earlier ones. Zeros are placeholders, except for the cache."""
        if not isinstance(usage, dict):
            return
        counts = _counts(usage)
        prompt = counts.get("prompt_tokens") or counts.get("input_tokens", 0)
        output = counts.get("completion_tokens") or counts.get("output_tokens", 0)
        cached = max((counts[name] for name in _CACHED if name in counts), default=None)
        reasoning = max((counts[name] for name in _REASONING if name in counts), default=None)
        unlisted = counts.get("total_tokens", 0) - prompt - output if prompt else 0

        # Anthropic leaves what it read from its cache, or wrote to it, out of the prompt.
        read, written = (counts.get(f"cache_{x}_input_tokens", 0) for x in ("read", "creation"))
        if "prompt_tokens" not in counts or read > prompt or unlisted >= read + written:
            prompt, unlisted = prompt + read + written, unlisted - read - written
        # xAI and Gemini leave reasoning out of the completion, and Gemini may not name it at all.
        if reasoning is None and unlisted > 0:
            reasoning = unlisted
        if reasoning and (unlisted >= reasoning or reasoning > output):
            output += reasoning

        self.input_tokens = prompt or self.input_tokens
        self.output_tokens = output or self.output_tokens
        self.reasoning_tokens = reasoning or self.reasoning_tokens
        if cached is not None:
            self.cached_tokens = cached

    def _failed_by_status(self) -> bool:
        if self.status > 299:
            self.fail(f"http_{self.status}", error_message(self.body))
        return self.status > 299


def _counts(usage: dict[str, Any]) -> dict[str, int]:
    """Every plausible count by its name, with those in the details brought to the top."""
    counts: dict[str, int] = {}
    for fields in (usage, *map(usage.get, _DETAILS)):
        if isinstance(fields, dict):
            for name, value in fields.items():
                if type(value) in (int, float) and counts.get(name, 0) <= value < 10**9:
                    counts[name] = int(value)
    return counts
