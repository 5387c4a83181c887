"""OpenAI's Responses API: its items, and the call that a request and its response make."""

import json
from collections.abc import Iterable, MutableMapping, Sequence
from typing import Annotated, Any, Literal

import xxhash
from pydantic import BaseModel, Discriminator, Field, Tag, TypeAdapter

from sapwood.core.episodes import Call
from sapwood.core.messages import Message, ToolCall
from sapwood.data.apis.calls import FunctionTool, Usage, build_call
from sapwood.data.apis.content import (
    Arguments,
    BoundedList,
    MessageBuilder,
    MultimodalContent,
    Name,
    Text,
    builder_for,
)
from sapwood.data.formats.values import Json, RowFormatError

LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class _Message(BaseModel):
    """An input item that is a message."""

    role: Literal["system", "developer", "user", "assistant"]
    content: MultimodalContent


class ReasoningItem(BaseModel):
    """An input item that holds the assistant's reasoning."""

    id: str | None = None
    content: Text = ""
    summary: Text = ""


class _FunctionCall(BaseModel):
    """An input item that is a tool call."""

    call_id: str
    name: Name
    arguments: Arguments


class _FunctionOutput(BaseModel):
    """An input item that holds a tool's output."""

    call_id: str
    output: MultimodalContent


class ItemReference(BaseModel):
    """An input item that names an output item of a stored response."""

    id: str = Field(max_length=256)


def _item_kind(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    return str(item.get("type") or ("item_reference" if set(item) <= {"id", "type"} else "message"))


Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[_FunctionCall, Tag("function_call")]
    | Annotated[_FunctionOutput, Tag("function_call_output")]
    | Annotated[ItemReference, Tag("item_reference")],
    Discriminator(_item_kind),
]
ITEM: TypeAdapter[Item] = TypeAdapter(Item)


def items_to_messages(items: Iterable[Item]) -> list[Message]:
    """Convert items to chat messages. The several items of one reply become one message again."""
    builders: list[MessageBuilder] = []
    for item in items:
        follows_text = bool(builders and builders[-1].content)
        match item:
            case _FunctionOutput():
                builders.append(MessageBuilder("tool", [item.output], tool_call_id=item.call_id))
            case _FunctionCall():
                call = ToolCall(item.call_id, item.name, item.arguments)
                builder_for(builders, "assistant").tool_calls.append(call)
            case ReasoningItem() if follows_text:
                builders.append(MessageBuilder("assistant", reasoning=[item.content or item.summary]))
            case ReasoningItem():
                builder_for(builders, "assistant").reasoning.append(item.content or item.summary)
            case _Message(role="assistant") if not follows_text:
                builder_for(builders, "assistant").content.append(item.content)
            case _Message():
                role = "system" if item.role == "developer" else item.role
                builders.append(MessageBuilder(role, [item.content]))
    return [builder.build() for builder in builders]


class _Request(BaseModel):
    """The conversation and the tools of a request."""

    input: BoundedList[Item]
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: BoundedList[Json] | None = None


class _Response(BaseModel):
    """The reply and the token counts of a response."""

    output: BoundedList[Item]
    status: str | None = None
    incomplete_details: dict[str, str | None] | None = None
    usage: Usage | None = None


def read_call(request: Json, response: Json, stored: MutableMapping[str, Any]) -> Call:
    """Convert a request and its response to a `Call`.

    `stored` gives what the request refers to by id, and takes what later requests may refer to.
    """
    for name in ("conversation", "prompt"):
        if request.get(name):
            raise RowFormatError(f'the request has a "{name}", whose messages only the provider holds.')
    given = request.get("input") or []
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    asked = _Request.model_validate({**request, "input": items})
    answered = _Response.model_validate(response)
    earlier = _load_conversation(asked.previous_response_id, stored) if asked.previous_response_id else []
    messages = [*earlier, *items_to_messages(_resolve(item, stored) for item in asked.input)]
    system = [{"role": "system", "content": asked.instructions}] if asked.instructions else []
    call = build_call(
        [*system, *messages],
        [FunctionTool.model_validate(tool) for tool in asked.tools or () if tool.get("type") == "function"],
        items_to_messages(answered.output),
        (answered.incomplete_details or {}).get("reason") or answered.status,
        answered.usage,
    )
    if request.get("store") is not False:
        stored[f"response {response.get('id')}"] = _store_conversation([*messages, call.message], stored)
        stored.update({f"item {item['id']}": item for item in response["output"] if item.get("id")})
    return call


def assemble_stream(events: Sequence[Json]) -> Json | None:
    """Take the body of a response from its stream's last event. Return None if it did not finish."""
    body = next((event["response"] for event in reversed(events) if event.get("type") in LAST_EVENTS), None)
    done = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
    return body and {**body, "output": body.get("output") or done}


def _resolve(item: Item, stored: MutableMapping[str, Any]) -> Item:
    """Look up a reference, or reasoning that a client has sent back without its text."""
    is_reference = isinstance(item, ItemReference) or (isinstance(item, ReasoningItem) and not item.content)
    if is_reference and (found := stored.get(f"item {getattr(item, 'id', '')}")):
        return ITEM.validate_python(found)
    if isinstance(item, ItemReference):
        raise RowFormatError("the request refers to an item of a response that was not recorded.")
    return item


def _store_conversation(messages: Iterable[Message], stored: MutableMapping[str, Any]) -> str:
    """Store a conversation as a linked list, so that those that begin alike share it. Return its last key."""
    key = ""
    for message in messages:
        link = [key, message]
        if (key := xxhash.xxh3_128_hexdigest(json.dumps(link).encode())) not in stored:
            stored[key] = link
    return key


def _load_conversation(response_id: str, stored: MutableMapping[str, Any]) -> list[Message]:
    if not (key := stored.get(f"response {response_id}")):
        raise RowFormatError("previous_response_id names a response that was not recorded.")
    messages = []
    while key:
        key, message = stored[key]
        messages.append(message)
    return messages[::-1]
