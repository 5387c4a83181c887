"""OpenAI's Chat Completions API: its requests, responses and stream chunks."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from sapwood.core.episodes import DEFAULT_ROLE, Call
from sapwood.core.errors import InvalidRequestError
from sapwood.core.messages import Message, with_json_arguments
from sapwood.data.apis.content import BoundedList, Name
from sapwood.data.apis.openai_chat import ChatMessage
from sapwood.gateway.apis.handler import ApiHandler, RawRequest, sse_event
from sapwood.gateway.apis.openai_types import (
    ANY_OBJECT,
    DONE,
    METADATA_KEYS,
    NO_PENALTIES,
    FunctionDefinition,
    PlainFormat,
    StreamOptions,
    ToolChoiceMode,
    Verbosity,
    logprob_entries,
    usage,
    verbosity_warnings,
)
from sapwood.gateway.apis.parameters import (
    ChoiceCount,
    GenerationRequest,
    Json,
    JsonSchema,
    StopStrings,
    TemplateVariables,
    TokenLimit,
    TopLogprobs,
    check_prefill,
    effort_options,
    tool_choice_kind,
)
from sapwood.gateway.protocol import (
    ChatRequest,
    StreamDelta,
    StreamEnd,
    StreamEvent,
    StreamStart,
    TokenLogprob,
)


class _Tool(BaseModel):
    """A tool's definition, or a `tool_choice` that names it."""

    type: Literal["function"] = "function"
    function: FunctionDefinition


class _Allowed(BaseModel):
    """The tools that may be called, and whether one must be."""

    mode: Literal["auto", "required"]
    tools: BoundedList[_Tool]


class _AllowedTools(BaseModel):
    """A `tool_choice` that allows some of the tools."""

    allowed_tools: _Allowed


class _NamedSchema(BaseModel):
    """The `json_schema` field of a response format."""

    json_schema: JsonSchema = Field(ANY_OBJECT, alias="schema")


class _SchemaFormat(BaseModel):
    """A `response_format` for structured output."""

    type: Literal["json_schema"]
    json_schema: _NamedSchema

    def to_schema(self) -> Json:
        return self.json_schema.json_schema


_ToolChoice = Annotated[
    Annotated[ToolChoiceMode, Tag("mode")]
    | Annotated[_Tool, Tag("function")]
    | Annotated[_AllowedTools, Tag("allowed_tools")],
    Discriminator(tool_choice_kind),
]


class ChatCompletionRequest(GenerationRequest):
    """The body of `POST /v1/chat/completions`."""

    without_effect = METADATA_KEYS | {"prediction"}
    neutral: ClassVar = {
        **NO_PENALTIES,
        "modalities": (["text"],),
        "functions": ([],),
        "function_call": ("none", "auto"),
    }

    messages: BoundedList[ChatMessage] = Field(min_length=1)
    tools: BoundedList[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: Annotated[PlainFormat | _SchemaFormat, Discriminator("type")] | None = None
    verbosity: Verbosity | None = None
    reasoning_effort: Name | None = None
    chat_template_kwargs: TemplateVariables | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    stop: StopStrings
    n: ChoiceCount | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    stream_options: StreamOptions | None = None

    def to_chat_request(self, role: str = DEFAULT_ROLE) -> ChatRequest:
        """Translate to a `ChatRequest` for this role."""
        messages, (choice, names) = [message.to_message() for message in self.messages], self._tool_choice()
        prefill = bool(self.continue_final_message)
        if self.add_generation_prompt is prefill:
            problem = "add_generation_prompt must be false with continue_final_message, and true without."
            raise InvalidRequestError(problem, param="add_generation_prompt")
        if prefill:
            check_prefill(messages[-1])
        return ChatRequest(
            messages=messages,
            prefill=prefill,
            role=role,
            tools=tuple(tool.function.to_tool() for tool in self.tools or ()),
            tool_choice=choice,
            tool_names=names,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            schema=self.response_format.to_schema() if self.response_format else None,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=tuple(filter(None, self.stop)),
            n=self.n or 1,
            logprobs=self.top_logprobs or (0 if self.logprobs else None),
            **effort_options(self.reasoning_effort, self.chat_template_kwargs),
            **self.sampling_params(),
        )

    def _tool_choice(self) -> tuple[ToolChoiceMode, tuple[str, ...] | None]:
        choice = self.tool_choice
        if isinstance(choice, _Tool):
            return "required", (choice.function.name,)
        if isinstance(choice, _AllowedTools):
            return choice.allowed_tools.mode, tuple(tool.function.name for tool in choice.allowed_tools.tools)
        return choice or "auto", None


def parse_request(body: bytes | Json) -> ChatRequest:
    """Validate a Chat Completions body, and translate it to a `ChatRequest`."""
    return ChatCompletionRequest.parse(body).to_chat_request()


def validate_messages(messages: Any) -> list[Message]:
    """Validate and normalize messages that did not come over HTTP, by the same rules."""
    return list(parse_request({"messages": messages}).messages)


class ChatCompletionHandler(ApiHandler):
    """The handler of one request to OpenAI's Chat Completions API."""

    def __init__(self, raw: RawRequest) -> None:
        request = ChatCompletionRequest.parse(raw.body)
        super().__init__(request.to_chat_request(raw.role), bool(request.stream), raw.model)
        self.warnings = verbosity_warnings(request.verbosity)
        self._with_usage = request.stream_options and request.stream_options.include_usage

    def response_body(self, end: StreamEnd) -> Json:
        choices = [
            {
                "index": index,
                "message": _format_message(call),
                "logprobs": None if self.request.logprobs is None else _format_logprobs(self.logprobs[index]),
                "finish_reason": call.finish_reason,
                "stop_reason": end.stop_strings[index],
            }
            for index, call in enumerate(end.calls)
        ]
        return {**self._envelope("chat.completion"), "choices": choices, "usage": _format_usage(end)}

    def stream_events(self, event: StreamEvent) -> Iterator[str]:
        if isinstance(event, StreamStart):
            yield from (self._chunk(index, {"role": "assistant"}) for index in range(self.request.n))
        elif isinstance(event, StreamDelta):
            parts = {"reasoning_content": event.reasoning, "content": event.content}
            if (delta := {key: text for key, text in parts.items() if text}) or event.logprobs:
                logprobs = _format_logprobs(event.logprobs) if event.logprobs else None
                yield self._chunk(event.choice, delta, logprobs=logprobs)
        else:
            for index, call in enumerate(event.calls):
                for position, tool_call in enumerate(_format_message(call).get("tool_calls", ())):
                    yield self._chunk(index, {"tool_calls": [{"index": position, **tool_call}]})
                delta = {} if call.reply or call.tool_calls else {"content": ""}
                stop = event.stop_strings[index]
                yield self._chunk(index, delta, finish_reason=call.finish_reason, stop_reason=stop)
            if self._with_usage:
                fields: Json = {"choices": [], "usage": _format_usage(event)}
                yield sse_event({**self._envelope("chat.completion.chunk"), **fields})
            yield DONE

    def _envelope(self, kind: str) -> Json:
        return {"id": f"chatcmpl-{self.id}", "object": kind, "created": self.created, "model": self.model}

    def _chunk(self, index: int, delta: Json, **fields: object) -> str:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **fields}
        return sse_event({**self._envelope("chat.completion.chunk"), "choices": [choice]})


def _format_message(call: Call) -> Json:
    return with_json_arguments(call.message) | ({"content": call.reply or None} if call.tool_calls else {})


def _format_logprobs(tokens: Sequence[TokenLogprob]) -> Json:
    return {"content": logprob_entries(tokens), "refusal": None}


def _format_usage(end: StreamEnd) -> Json:
    totals = usage(end.calls[0].prompt_tokens, sum(call.reply_tokens for call in end.calls))
    reasoning_tokens = sum(call.reasoning_tokens for call in end.calls)
    return {**totals, "completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}
