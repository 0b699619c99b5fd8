"""The many ways in which OpenAI-style servers spell an error."""

import json
import re
from typing import Any

_TEXT_FIELDS = ("error", "errors", "message", "error_message", "detail", "msg", "title")


def load_json(data: bytes | bytearray) -> Any:
    """Forgiving, as servers send half characters and NaN. None if it is not JSON at all."""
    try:
        return json.loads(data.decode("utf-8-sig", errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return None


def error_message(body: bytes | bytearray) -> str:
    """The server's own words, from JSON, HTML or plain text."""
    if (document := load_json(body)) is not None:
        return describe(document)
    text = body[:8192].decode(errors="replace")
    return _tidy(re.sub(r"<[^>]*>", " ", text) if text.lstrip().startswith("<") else text)


def describe(value: Any) -> str:
    for _ in range(8):
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        elif isinstance(value, dict) and "loc" not in value:  # `loc` names the refused field
            texts = [value.get(name) for name in _TEXT_FIELDS]
            value = next((t for t in texts if t and isinstance(t, str | dict | list)), value)
    return _tidy(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def error_in(document: Any) -> str | None:
    """The message, if this JSON from a 200 reply reports an error."""
    if isinstance(document, list):
        return next(filter(None, (error_in(x) for x in document if isinstance(x, dict))), None)
    if not isinstance(document, dict):
        return None
    labels = [str(document.get(name)).lower() for name in ("object", "type", "event", "status")]
    codes = [document.get(name) for name in ("code", "status", "status_code", "statusCode")]
    bare = not document.get("choices") and not document.get("data") and not document.get("usage")
    if (
        any(document.get(name) for name in ("error", "errors", "error_message", "error_type"))
        or any(label.endswith(("error", "failed")) for label in labels)
        or (bare and document.get("detail"))
        or (bare and any(isinstance(code, int) and code >= 400 for code in codes))
    ):
        return describe(document)
    return None


def _tidy(text: str) -> str:
    # Cutting is left to the caller, who first hides any key that the server echoed.
    return "".join(c for c in " ".join(text[:8192].split()) if c.isprintable())
