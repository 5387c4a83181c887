"""OpenAI's Chat Completions API: its messages, and the call that a request and its response make."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, Field, model_validator

from sapwood.core.episodes import Call
from sapwood.core.errors import InvalidRequestError
from sapwood.core.messages import Message, ToolCall, assistant_message, text_of
from sapwood.data.apis.calls import FunctionTool, Usage, build_call
from sapwood.data.apis.content import Arguments, BoundedList, MultimodalContent, Name, text_only
from sapwood.data.formats.values import Json


class _FunctionCall(BaseModel):
    """The function of a tool call."""

    name: Name
    arguments: Arguments = {}


class _ToolCall(BaseModel):
    """A tool call in an assistant's message."""

    id: str = ""
    type: Literal["function"] | None = None
    function: _FunctionCall

    def to_tool_call(self) -> ToolCall:
        return ToolCall(self.id, self.function.name, self.function.arguments)


class ChatMessage(BaseModel):
    """One message of the request. Unknown keys are ignored, since clients add their own to replies."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: MultimodalContent = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: BoundedList[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None

    def to_message(self) -> Message:
        """Convert to a chat message."""
        if self.role == "assistant":
            calls = tuple(call.to_tool_call() for call in self.tool_calls or ())
            reasoning = self.reasoning_content or self.reasoning or ""
            text = text_only(self.role, self.content) or self.refusal or ""
            message = assistant_message(text, reasoning, calls)
        elif self.tool_calls:
            raise InvalidRequestError(
                f"A {self.role} message has tool_calls. Only an assistant's may.", param="messages"
            )
        elif self.role in ("system", "developer"):
            message = {"role": "system", "content": text_only("system", self.content)}
        else:
            message = {"role": self.role, "content": self.content}
        if self.name:
            message["name"] = self.name
        if self.role == "tool" and self.tool_call_id:
            message["tool_call_id"] = self.tool_call_id
        return message


class _LoggedMessage(ChatMessage):
    """A message in a provider's own dialect."""

    @model_validator(mode="before")
    @classmethod
    def _as_openai(cls, message: Json) -> Json:
        # Snowflake sends objects of empty values where OpenAI sends null.
        message = message | {key: None for key in ("audio", "function_call") if _is_blank(message.get(key))}
        return _with_reasoning_apart(message)


def _with_reasoning_apart(message: Json) -> Json:
    """Move reasoning out of the parts of a message or a delta, which is where Mistral sends it."""
    parts = message["content"] if isinstance(message.get("content"), list) else []
    if not (thoughts := [text_of(part["thinking"]) for part in parts if "thinking" in part]):
        return message
    rest = [part for part in parts if "thinking" not in part]
    return {**message, "content": rest, "reasoning": "".join(thoughts)}


def _is_blank(value: Json | None) -> bool:
    return not (value and any(value.values()))


class _Tool(BaseModel):
    """A declared tool, which has no function if it is of another kind."""

    function: FunctionTool | None = None


class _Request(BaseModel):
    """The conversation and the tools of a request."""

    messages: BoundedList[_LoggedMessage]
    tools: BoundedList[_Tool] | None = None
    continue_final_message: bool | None = None


class _Choice(BaseModel):
    """One choice of a response."""

    message: _LoggedMessage
    finish_reason: str | None = None


class _Response(BaseModel):
    """The choices and the token counts of a response."""

    choices: BoundedList[_Choice] = Field(min_length=1)
    usage: Usage | None = None


@dataclass
class _StreamedCall:
    """A tool call whose arguments arrive in pieces."""

    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)


def read_call(request: Json, response: Json) -> Call:
    """Convert a request and the first choice of its response to a `Call`."""
    asked, answered = _Request.model_validate(request), _Response.model_validate(response)
    choice = answered.choices[0]
    return build_call(
        [message.to_message() for message in asked.messages],
        [tool.function for tool in asked.tools or () if tool.function],
        [choice.message.to_message()],
        choice.finish_reason,
        answered.usage,
        is_prefilled=bool(asked.continue_final_message),
    )


def assemble_stream(chunks: Iterable[Json]) -> Json | None:
    """Assemble a stream's first choice into the body of a response. Return None if it did not finish."""
    body: Json = {}
    texts: dict[str, list[str]] = {"content": [], "refusal": [], "reasoning_content": [], "reasoning": []}
    calls: list[_StreamedCall] = []
    latest: dict[int | None, _StreamedCall] = {}
    finish_reason = None
    for chunk in chunks:
        body |= {key: chunk[key] for key in ("id", "model", "usage") if chunk.get(key)}
        for choice in chunk.get("choices") or ():
            if choice.get("index"):
                continue
            delta = _with_reasoning_apart(choice.get("delta") or {})
            finish_reason = choice.get("finish_reason") or finish_reason
            for key, pieces in texts.items():
                pieces.append(text_of(delta.get(key) or ""))
            for piece in delta.get("tool_calls") or ():
                function, call = piece.get("function") or {}, latest.get(piece.get("index"))
                # Some providers give every call the same index, or none, and tell them apart by their ids.
                if call is None or (function.get("name") and (piece.get("id") or call.id) != call.id):
                    calls.append(call := _StreamedCall(piece.get("id") or ""))
                    latest[piece.get("index")] = call
                call.name = call.name or function.get("name") or ""
                call.arguments.append(function.get("arguments") or "")
    message = {"role": "assistant", **{key: "".join(pieces) for key, pieces in texts.items()}}
    tool_calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": "".join(call.arguments)}}
        for call in calls
    ]
    choice = {"message": {**message, "tool_calls": tool_calls}, "finish_reason": finish_reason}
    return {**body, "choices": [choice]} if finish_reason else None
