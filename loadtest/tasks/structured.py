"""Whether an answer fits the schema or the tools that its request asked for."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

_ANY_OBJECT = {"type": "object"}


def get_ready() -> None:
    """Import the validator now, since doing so under load would stall every stream."""
    _validator(b"{}")


def is_valid(body: Mapping[str, Any], text: str, tool_calls: Sequence[Any]) -> bool | None:
    """None if nothing was asked that can be checked.

    Where the model may choose, a plain answer in place of a tool call is valid too.
    """
    try:
        tools = {t["function"]["name"]: t["function"] for t in body.get("tools") or ()}
        choice = body.get("tool_choice") or "auto"
        if isinstance(choice, dict) and "function" in choice:
            tools = {n: tool for n, tool in tools.items() if n == choice["function"]["name"]}
        if tool_calls and body.get("tools"):
            return choice != "none" and all(_fits_a_tool(call, tools) for call in tool_calls)
        if body.get("tools") and choice not in ("auto", "none"):
            return False
        if (schema := _schema_of(body)) is not None:
            return _fits(text, schema)
    except Exception:  # the request's own tools or schema cannot be read; the library's errors vary
        return None
    return bool(text.strip()) if tools else None


def _schema_of(body: Mapping[str, Any]) -> Any:
    asked = body.get("response_format") or {}
    if asked.get("type") in ("json_object", "json_schema"):
        return (asked.get("json_schema") or asked).get("schema", _ANY_OBJECT)
    of_vllm = (body.get("structured_outputs") or {}).get("json") or body.get("guided_json")
    schema = of_vllm or body.get("json_schema")
    return msgspec.json.decode(schema) if isinstance(schema, str) else schema


def _fits_a_tool(call: Any, tools: Mapping[str, Any]) -> bool:
    function = call.get("function") or {}
    if (tool := tools.get(function.get("name", ""))) is None:
        return False
    return _fits(function.get("arguments") or "{}", tool.get("parameters") or _ANY_OBJECT)


def _fits(text: str, schema: Any) -> bool:
    try:
        document = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return False
    return bool(_validator(msgspec.json.encode(schema)).is_valid(document))


@functools.lru_cache(maxsize=1024)
def _validator(schema_json: bytes) -> Any:
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    schema = msgspec.json.decode(schema_json)
    # With a registry of its own, a $ref to an address is never fetched.
    return validator_for(schema, Draft202012Validator)(schema, registry=Registry())
