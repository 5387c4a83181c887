"""Anthropic's Messages API: its requests, responses, stream events and errors."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import BaseModel, Field

from sapwood.core.episodes import Call
from sapwood.core.errors import InvalidRequestError
from sapwood.core.messages import ToolCall
from sapwood.data.apis.anthropic_messages import Turn, turns_to_messages
from sapwood.data.apis.content import BoundedList, Name, Text, make_tool
from sapwood.gateway.apis.handler import ApiHandler, RawRequest, arguments_json, named_sse_event
from sapwood.gateway.apis.parameters import (
    GenerationRequest,
    Json,
    JsonSchema,
    RequestModel,
    StopStrings,
    TokenLimit,
    check_prefill,
    effort_options,
)
from sapwood.gateway.protocol import ChatRequest, StreamDelta, StreamEnd, StreamEvent, StreamStart

_THINKING = {"enabled": True, "disabled": False, "adaptive": None}
_KEEP_ALL = [
    {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]} for keep in ("all", {"type": "all"})
]
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}
_SIGNATURE = "unsigned"  # clients drop a thinking block whose signature is empty


class _Tool(RequestModel):
    """A tool's definition."""

    without_effect = frozenset({"cache_control", "eager_input_streaming"})
    neutral: ClassVar = {"defer_loading": (False,), "allowed_callers": (["direct"],), "input_examples": ([],)}

    type: Literal["custom"] | None = None
    name: Name
    description: str | None = None
    input_schema: JsonSchema
    strict: bool | None = None


class _ToolChoice(RequestModel):
    """The `tool_choice` parameter."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingOptions(RequestModel):
    """The `thinking` parameter."""

    without_effect = frozenset({"display"})  # reasoning comes back whole

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None


class _Format(BaseModel):
    """A JSON Schema for structured output."""

    type: Literal["json_schema"]
    json_schema: JsonSchema = Field(alias="schema")


class _OutputConfig(RequestModel):
    """The `output_config` parameter."""

    effort: Name | None = None
    format: _Format | None = None


class MessagesRequest(GenerationRequest):
    """The body of `POST /v1/messages`."""

    without_effect = frozenset(
        {
            *("metadata", "cache_control", "service_tier", "speed", "inference_geo"),
            *("diagnostics", "user_profile_id", "workspace_id"),
        }
    )
    neutral: ClassVar = {"mcp_servers": ([],), "context_management": ({}, {"edits": []}, *_KEEP_ALL)}

    messages: BoundedList[Turn] = Field(min_length=1)
    system: Text = ""
    tools: BoundedList[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingOptions | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None
    max_tokens: TokenLimit | None = None
    stop_sequences: StopStrings

    def to_chat_request(self, role: str) -> ChatRequest:
        """Translate to a `ChatRequest` for this role."""
        messages = turns_to_messages(self.system, self.messages)
        if prefill := messages[-1]["role"] == "assistant":
            check_prefill(messages[-1])
        choice, output = self.tool_choice or _ToolChoice(), self.output_config or _OutputConfig()
        if (choice.type == "tool") != bool(choice.name):
            raise InvalidRequestError(
                'tool_choice takes a name with the type "tool", and only then.', param="tool_choice"
            )
        format, options = output.format or self.output_format, effort_options(output.effort)
        if self.thinking:
            options["thinking"] = _THINKING[self.thinking.type]
        return ChatRequest(
            messages=messages,
            prefill=prefill,
            role=role,
            tools=tuple(make_tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools or ()),
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            tool_names=(choice.name,) if choice.name else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            schema=format.json_schema if format else None,
            max_tokens=self.max_tokens,
            stop=tuple(filter(None, self.stop_sequences)),
            **options,
            **self.sampling_params(),
        )


class MessagesHandler(ApiHandler):
    """The handler of one request to Anthropic's Messages API."""

    def __init__(self, raw: RawRequest) -> None:
        request = MessagesRequest.parse(raw.body)
        super().__init__(request.to_chat_request(raw.role), bool(request.stream), raw.model)
        if request.thinking and request.thinking.budget_tokens:
            self.warnings = ("The agent's thinking budget has no effect: max_tokens bounds the whole reply.",)
        self._block_types: list[str] = []
        """The kinds of the blocks that the stream has begun. Only the last is unfinished."""

    def response_body(self, end: StreamEnd) -> Json:
        [call] = end.calls
        message = self._message(call.prompt_tokens, call.reply_tokens)
        return message | {"content": _content_blocks(call)} | self._stop_fields(end)

    def stream_events(self, event: StreamEvent) -> Iterator[str]:
        if isinstance(event, StreamStart):
            yield named_sse_event({"type": "message_start", "message": self._message(event.prompt_tokens, 0)})
        elif isinstance(event, StreamDelta):
            yield from self._text_events("thinking", event.reasoning)
            yield from self._text_events("text", event.content)
        else:
            [call] = event.calls
            for tool_call in call.tool_calls:
                yield from self._start_block({**_tool_use(tool_call), "input": {}})
                yield self._delta("input_json", partial_json=arguments_json(tool_call))
            if not call.reply and not call.tool_calls:
                yield from self._start_block({"type": "text", "text": ""})
            yield from self._stop_block()
            usage = {"input_tokens": call.prompt_tokens, "output_tokens": call.reply_tokens}
            yield named_sse_event(
                {"type": "message_delta", "delta": self._stop_fields(event), "usage": usage}
            )
            yield named_sse_event({"type": "message_stop"})

    def error_event(self, error: InvalidRequestError) -> str:
        return named_sse_event(error_body(error))

    def _message(self, input_tokens: int, output_tokens: int) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": input_tokens, "output_tokens": output_tokens},
        }

    def _stop_fields(self, end: StreamEnd) -> Json:
        """Return the stop reason. To the agent, a stop string that the run set is the end of the turn."""
        [call], [stop] = end.calls, end.stop_strings
        if call.finish_reason == "stop" and stop in self.request.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": _STOP_REASONS[call.finish_reason], "stop_sequence": None}

    def _text_events(self, kind: str, text: str) -> Iterator[str]:
        if text:
            if self._block_types[-1:] != [kind]:
                unsigned = {"signature": ""} if kind == "thinking" else {}
                yield from self._start_block({"type": kind, kind: "", **unsigned})
            yield self._delta(kind, **{kind: text})

    def _start_block(self, block: Json) -> Iterator[str]:
        yield from self._stop_block()
        self._block_types.append(block["type"])
        yield self._block_event("start", content_block=block)

    def _stop_block(self) -> Iterator[str]:
        if self._block_types[-1:] == ["thinking"]:
            yield self._delta("signature", signature=_SIGNATURE)
        if self._block_types:
            yield self._block_event("stop")

    def _delta(self, kind: str, **fields: str) -> str:
        return self._block_event("delta", delta={"type": f"{kind}_delta", **fields})

    def _block_event(self, kind: str, **fields: Json) -> str:
        return named_sse_event(
            {"type": f"content_block_{kind}", "index": len(self._block_types) - 1, **fields}
        )


def _content_blocks(call: Call) -> list[Json]:
    blocks: list[Json] = []
    if call.reasoning:
        blocks.append({"type": "thinking", "thinking": call.reasoning, "signature": _SIGNATURE})
    if call.reply or not call.tool_calls:
        blocks.append({"type": "text", "text": call.reply})
    return [*blocks, *map(_tool_use, call.tool_calls)]


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def error_body(error: InvalidRequestError) -> Json:
    """Format an error as Anthropic's API does."""
    status, message = error.status, str(error)
    if error.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # this API has no codes, so clients go by these words
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def model_entry(model: str) -> Json:
    """Describe a model as Anthropic's `GET /v1/models/ID` does."""
    entry = {"type": "model", "id": model, "display_name": model, "lifecycle": "active"}
    return {**entry, "created_at": "1970-01-01T00:00:00Z"}


def model_list(model: str) -> Json:
    """List the one model as Anthropic's `GET /v1/models` does."""
    return {"data": [model_entry(model)], "has_more": False, "first_id": model, "last_id": model}
