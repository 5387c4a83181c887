"""Anthropic's Messages API: its messages, and the call that a request and its response make."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, field_validator, model_validator

from sapwood.core.episodes import Call
from sapwood.core.errors import InvalidRequestError
from sapwood.core.messages import Message, ToolCall, text_of
from sapwood.data.apis.calls import FunctionTool, Usage, build_call
from sapwood.data.apis.content import (
    ArgumentObject,
    BoundedList,
    MessageBuilder,
    MultimodalContent,
    Name,
    Text,
    builder_for,
)
from sapwood.data.formats.values import Json

_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


class _Text(BaseModel):
    """A text block."""

    type: Literal["text"]
    text: str


class _Image(BaseModel):
    """An image block."""

    type: Literal["image"]
    content: MultimodalContent

    @model_validator(mode="before")
    @classmethod
    def _as_content(cls, block: Json) -> Json:
        return {"type": "image", "content": [block]}


class _Thinking(BaseModel):
    """A block of the assistant's reasoning."""

    type: Literal["thinking"]
    thinking: str


class _ToolUse(BaseModel):
    """A block that holds a tool call."""

    type: Literal["tool_use"]
    id: str
    name: Name
    input: ArgumentObject


class _ToolResult(BaseModel):
    """A block that holds a tool's output."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: MultimodalContent = ""
    is_error: bool | None = None

    def to_builder(self) -> MessageBuilder:
        # Templates have no place for the flag, so the text has to say it.
        mark = "Error: " if self.is_error and "error" not in text_of(self.content)[:40].lower() else ""
        return MessageBuilder("tool", [mark, self.content], tool_call_id=self.tool_use_id)


class Turn(BaseModel):
    """One message of the request, as a list of blocks."""

    role: Literal["user", "assistant", "system"]
    content: BoundedList[
        Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Discriminator("type")]
    ]

    @field_validator("content", mode="before")
    @classmethod
    def _as_blocks(cls, content: Any) -> Any:
        is_text = isinstance(content, str) or content == []
        return [{"type": "text", "text": content or ""}] if is_text else content


def turns_to_messages(system: str, turns: Sequence[Turn]) -> list[Message]:
    """Convert Anthropic's messages to chat messages. Neighbours of one role are joined, as Anthropic does."""
    builders = [MessageBuilder("system", [system])] if system else []
    for number, turn in enumerate(turns):
        for position, block in enumerate(turn.content):
            match turn.role, block:
                case _, _Text():
                    content = builder_for(builders, turn.role).content
                    content.append(f"\n\n{block.text}" if content and not position else block.text)
                case "user", _Image():
                    builder_for(builders, turn.role).content.append(block.content)
                case "assistant", _Thinking():
                    builder_for(builders, turn.role).reasoning.append(block.thinking)
                case "assistant", _ToolUse():
                    call = ToolCall(block.id, block.name, block.input)
                    builder_for(builders, turn.role).tool_calls.append(call)
                case "user", _ToolResult():
                    builders.append(block.to_builder())
                case _:
                    param = f"messages.{number}.content.{position}"
                    raise InvalidRequestError(
                        f"{param}: the {turn.role} cannot send a {block.type} block.", param=param
                    )
    return [builder.build() for builder in builders]


class _LoggedTurn(Turn):
    """A message of a real model's, whose encrypted reasoning is left out."""

    @model_validator(mode="before")
    @classmethod
    def _drop_redacted_thinking(cls, turn: Json) -> Json:
        if not isinstance(turn["content"], list):
            return turn
        return {
            **turn,
            "content": [block for block in turn["content"] if block["type"] != "redacted_thinking"],
        }


class _Request(BaseModel):
    """The conversation and the tools of a request."""

    messages: BoundedList[_LoggedTurn]
    system: Text = ""
    tools: BoundedList[Json] | None = None


class _Response(_LoggedTurn):
    """The reply and the token counts of a response."""

    stop_reason: str | None = None
    usage: Usage | None = None


def read_call(request: Json, response: Json) -> Call:
    """Convert a request and its response to a `Call`."""
    asked, answered = _Request.model_validate(request), _Response.model_validate(response)
    return build_call(
        turns_to_messages(asked.system, asked.messages),
        [FunctionTool.model_validate(tool) for tool in asked.tools or () if "input_schema" in tool],
        turns_to_messages("", [answered]),
        answered.stop_reason,
        answered.usage,
        is_prefilled=True,
    )


def assemble_stream(events: Iterable[Json]) -> Json | None:
    """Assemble a stream's events into the body of a response. Return None if it did not finish."""
    body: Json = {}
    blocks: dict[int, Json] = {}
    pieces: dict[tuple[int, str], list[str]] = {}
    for event in events:
        match event:
            case {"type": "message_start", "message": message}:
                body = {"role": "assistant", **message}
            case {"type": "content_block_start", "index": index, "content_block": block}:
                blocks[index] = dict(block)
            case {"type": "content_block_delta", "index": index, "delta": delta}:
                if name := _DELTA_FIELDS.get(delta["type"]):
                    pieces.setdefault((index, name), []).append(delta[name])
            case {"type": "message_delta", "delta": delta}:
                counts = {
                    key: count for key, count in (event.get("usage") or {}).items() if count is not None
                }
                body |= {**delta, "usage": (body.get("usage") or {}) | counts}
    if not body.get("stop_reason"):
        return None
    for (index, name), texts in pieces.items():
        if name != "partial_json":
            blocks[index][name] = blocks[index].get(name, "") + "".join(texts)
        elif any(texts):
            blocks[index]["input"] = json.loads("".join(texts))
    return {**body, "content": list(blocks.values())}
