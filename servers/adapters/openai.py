"""Any OpenAI-compatible endpoint, and the reading of `/v1/models` that other adapters share."""

from collections.abc import Callable
from typing import Any

from servers.adapter import Adapter, Facts, Get


def model_card(get: Get, model: str) -> dict[str, Any]:
    """The model's entry in `/v1/models`; empty if it has none."""
    return next((card for card in _cards(get) if card.get("id") == model), {})


def owned_by(owner: str) -> Callable[[Get], bool]:
    """Recognises a server by the owner it gives its models."""
    return lambda get: any(card.get("owned_by") == owner for card in _cards(get))


def text_at(reply: Any, key: str) -> str | None:
    """A text field of a JSON reply that may have any shape."""
    value = reply.get(key) if isinstance(reply, dict) else None
    return value if isinstance(value, str) else None


def count_at(reply: Any, key: str) -> int | None:
    """A positive whole-number field of a JSON reply that may have any shape."""
    value = reply.get(key) if isinstance(reply, dict) else None
    return value if type(value) is int and value > 0 else None


def context_tokens(get: Get, model: str) -> int | None:
    """The context length, where the server states it as vLLM does. A LoRA has its parent's."""
    card = model_card(get, model)
    if own := count_at(card, "max_model_len"):
        return own
    parent = text_at(card, "parent")
    # A LoRA's parent may be named by its path, which is the `root` of the base model's card.
    bases = (base for base in _cards(get) if parent in (base.get("id"), base.get("root")))
    return count_at(next(bases, None), "max_model_len") if parent else None


def _cards(get: Get) -> list[dict[str, Any]]:
    reply = get("/v1/models")
    cards = reply.get("data") if isinstance(reply, dict) else None
    return [card for card in cards if isinstance(card, dict)] if isinstance(cards, list) else []


ADAPTER = Adapter(
    name="openai", describe=lambda get, model: Facts(context_tokens=context_tokens(get, model))
)
