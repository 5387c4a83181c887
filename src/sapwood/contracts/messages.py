"""Conversations as every part holds them, whichever API they came through."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
"""A message as chat templates take it: `role` (system, user, assistant or tool) and `content` (text).

Any may have `name`, an assistant's `reasoning_content` and `tool_calls`, and a tool's `tool_call_id`.
A key with nothing to say is left out.
"""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    """A JSON Schema."""
    strict: bool = False
    """Every call must fit `parameters`."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Mapping[str, Any]


def assistant_message(content: str, reasoning: str = "", tool_calls: tuple[ToolCall, ...] = ()) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if tool_calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in tool_calls
        ]
    return message
