"""What the simulator says: plain text, JSON that fits a schema, or a call of a tool."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from servers.simulator import tokens

_TEXT = tokens.tokenize(" This simulated answer comes from no real model.")
# A schema may ask for any length, and the answer is built in memory.
_LONGEST_VALUE = 1000


class Function(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class Tool(msgspec.Struct):
    function: Function


class _JsonSchema(msgspec.Struct):
    schema: dict[str, Any] = {}


class ResponseFormat(msgspec.Struct):
    type: str
    json_schema: _JsonSchema | None = None


@dataclass(frozen=True)
class Answer:
    """With no `pieces` it is plain text. With a `tool`, the pieces are its arguments."""

    pieces: Sequence[str] = ()
    tool: str | None = None

    def token(self, number: int) -> str:
        """Counting from 1. JSON that is made to run on is padded, so it stays valid."""
        if not self.pieces:
            return _TEXT[(number - 1) % len(_TEXT)]
        return self.pieces[number - 1] if number <= len(self.pieces) else " "


def choose(
    messages: Sequence[tokens.Message],
    tools: Sequence[Tool],
    tool_choice: str | Tool | None,
    wanted: ResponseFormat | None,
) -> Answer:
    """The named tool or else the first is called, unless the last message is a tool's result."""
    named = isinstance(tool_choice, Tool)
    if isinstance(tool_choice, Tool):
        tools = [tool for tool in tools if tool.function.name == tool_choice.function.name]
        if not tools:
            raise ValueError("The tool specified in `tool_choice` does not match any of the tools.")
    forced = named or tool_choice == "required"
    if tools and tool_choice != "none" and (forced or messages[-1].role != "tool"):
        function = tools[0].function
        return Answer(_spell(function.parameters or {}), function.name)
    if wanted and wanted.type != "text":
        return Answer(_spell(wanted.json_schema.schema if wanted.json_schema else {}))
    return Answer()


def _spell(schema: Mapping[str, Any]) -> list[str]:
    try:
        return tokens.tokenize(json.dumps(_example(schema, schema)))
    except (TypeError, LookupError, AttributeError):
        raise ValueError("The JSON schema is not valid.") from None


def _example(schema: Mapping[str, Any], root: Mapping[str, Any]) -> object:
    """The smallest value that fits. Patterns and formats are not followed."""
    if "$ref" in schema:
        target = root
        for name in schema["$ref"].split("/")[1:]:
            target = target[name]
        return _example(target, root)
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return schema["enum"][0]
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return _example(choices[0], root)
    kind = schema.get("type", "object")
    match kind if isinstance(kind, str) else kind[0]:
        case "object":
            fields = schema.get("properties", {})
            return {n: _example(fields.get(n, {}), root) for n in schema.get("required", fields)}
        case "array":
            count = min(schema.get("minItems", 0), _LONGEST_VALUE)
            return [_example(schema.get("items", {}), root)] * count if count else []
        case "string":
            length = max(schema.get("minLength", 0), min(schema.get("maxLength", 9), 9))
            letters = itertools.cycle("simulated")
            return "".join(itertools.islice(letters, min(length, _LONGEST_VALUE)))
        case "integer" | "number":
            lowest = schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1)
            return min(lowest, schema.get("maximum", lowest))
        case "boolean":
            return True
    return None
