"""The request that is sent to another OpenAI-compatible endpoint, and that endpoint's response."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from sapwood.core.episodes import Call
from sapwood.core.messages import ContentPart, Message, Tool, ToolCall, text_of, with_json_arguments
from sapwood.data.apis.content import Arguments, Text
from sapwood.gateway.apis.openai_types import ANY_OBJECT
from sapwood.gateway.apis.parameters import Json
from sapwood.gateway.protocol import ChatRequest, TokenLogprob

_ARGUMENTS: TypeAdapter[Json] = TypeAdapter(Arguments)


def request_body(request: ChatRequest) -> Json:
    """Build an OpenAI request with only what is asked for, since endpoints differ in what else they take."""
    body: Json = {"n": request.n} if request.n > 1 else {}
    if request.prompts:
        body["prompt"] = request.prompts if len(request.prompts) > 1 else request.prompts[0]
        return body | ({} if request.logprobs is None else {"logprobs": request.logprobs})
    body["messages"] = list(map(with_json_arguments, _move_tool_images(request.messages)))
    if request.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": request.logprobs}
    if request.prefill:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    if request.tools:
        body["tools"] = list(map(_tool_definition, request.tools))
        if not request.parallel_tool_calls:
            body["parallel_tool_calls"] = False
    if (choice := _tool_choice(request)) != "auto" and (request.tools or choice != "none"):
        body["tool_choice"] = choice
    if request.schema == ANY_OBJECT:
        body["response_format"] = {"type": "json_object"}
    elif request.schema is not None:
        named = {"name": "reply", "schema": request.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    options = dict(request.template_options)
    if effort := options.pop("reasoning_effort", "none" if request.thinking is False else None):
        body["reasoning_effort"] = effort
    if request.thinking is not None and effort != "none":
        options["enable_thinking"] = request.thinking
    return body | ({"chat_template_kwargs": options} if options else {})


def _move_tool_images(messages: Sequence[Message]) -> Iterator[Message]:
    """Move images from tool results to a user message after them. OpenAI takes images only from a user."""
    for is_tool, group in groupby(messages, lambda entry: entry["role"] == "tool"):
        images: list[ContentPart] = []
        for message in group:
            if is_tool and isinstance(content := message["content"], list):
                images += [part for part in content if part["type"] == "image_url"]
                message = {**message, "content": text_of(content, "(see the image below)")}
            yield message
        if images:
            yield {"role": "user", "content": images}


def _tool_definition(tool: Tool) -> Json:
    declared = tool.declared()
    declared["function"] |= {"strict": True} if tool.strict else {}
    return declared


def _tool_choice(request: ChatRequest) -> str | Json:
    if request.tool_names is None:
        return request.tool_choice
    named = [{"type": "function", "function": {"name": name}} for name in request.tool_names]
    if request.tool_choice == "required" and len(named) == 1:
        return named[0]
    return {"type": "allowed_tools", "allowed_tools": {"mode": request.tool_choice, "tools": named}}


class _Function(BaseModel):
    """The function of a tool call in a response."""

    name: str
    arguments: str | Json = ""


class _ToolCall(BaseModel):
    """A tool call in a response."""

    id: str | None = None
    function: _Function


class _Message(BaseModel):
    """The message of a choice."""

    content: Text = ""
    refusal: Text = ""
    reasoning_content: Text = ""
    reasoning: Text = ""
    tool_calls: list[_ToolCall] | None = None


class _Token(BaseModel):
    """A token with its log-prob."""

    token: str
    logprob: float
    token_bytes: list[int] | None = Field(None, alias="bytes")
    top_logprobs: list["_Token"] | None = None

    def to_logprobs(self) -> TokenLogprob:
        top = tuple(token.to_logprobs() for token in self.top_logprobs or ())
        return TokenLogprob(bytes(self.token_bytes or self.token.encode()), self.logprob, top)


class _Logprobs(BaseModel):
    """A choice's log-probs. Chat Completions fill in `content`, and Completions the rest."""

    content: list[_Token] | None = None
    tokens: list[str] = []
    token_logprobs: list[float] = []
    top_logprobs: list[Mapping[str, float] | None] | None = None

    def to_logprobs(self, top_count: int) -> tuple[TokenLogprob, ...]:
        if self.content:
            return tuple(token.to_logprobs() for token in self.content)
        tops = self.top_logprobs or [None] * len(self.tokens)
        logprobs = []
        for token, logprob, top in zip(self.tokens, self.token_logprobs, tops, strict=True):
            likeliest = tuple(TokenLogprob(text.encode(), value) for text, value in (top or {}).items())
            logprobs.append(TokenLogprob(token.encode(), logprob, likeliest[:top_count]))
        return tuple(logprobs)


class EndpointChoice(BaseModel):
    """One choice of the endpoint's response."""

    index: int = 0
    message: _Message = _Message()
    text: str = ""
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    """The stop string, or a token's id, in vLLM's words. `matched_stop` is SGLang's."""
    matched_stop: str | int | None = None

    def stop_string(self) -> str | None:
        """Return the stop string that ended the choice, if the endpoint says so."""
        stop = self.stop_reason or self.matched_stop
        return stop if isinstance(stop, str) else None

    def to_call(self, request: ChatRequest, counts: Mapping[str, Any]) -> Call:
        """Convert to a `Call`, with the token counts in `counts`."""
        message, calls = self.message, []
        reply = self.text or message.content or message.refusal
        for call in message.tool_calls or ():
            name, arguments = call.function.name, call.function.arguments
            try:
                id = call.id or f"call_{secrets.token_hex(12)}"
                calls.append(ToolCall(id, name, _ARGUMENTS.validate_python(arguments)))
            except ValidationError:  # a malformed call reaches the agent as text, as a local model's does
                reply += f"{name}({arguments})"
        return Call(
            messages=tuple(request.messages[:-1] if request.prefill else request.messages),
            reply=reply,
            finish_reason="length" if self.finish_reason == "length" else "tool_calls" if calls else "stop",
            reasoning=message.reasoning_content or message.reasoning,
            tool_calls=tuple(calls),
            role=request.role,
            tools=request.tools,
            prefill=request.messages[-1]["content"] if request.prefill else "",
            schema=request.schema,
            **counts,
        )


class _Details(BaseModel):
    """The breakdown of completion tokens."""

    reasoning_tokens: int | None = None


class EndpointUsage(BaseModel):
    """The token counts of the endpoint's response."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    completion_tokens_details: _Details | None = None

    def share(self, index: int, choices: int, n: int) -> dict[str, int]:
        """Return one choice's share of the counts.

        Endpoints count all choices together, and each prompt once.
        """
        reasoning = (self.completion_tokens_details or _Details()).reasoning_tokens or 0
        totals = {"reply_tokens": self.completion_tokens, "reasoning_tokens": reasoning}
        totals["prompt_tokens"] = self.prompt_tokens * n
        return {name: total // choices + (index < total % choices) for name, total in totals.items()}


class EndpointResponse(BaseModel):
    """The endpoint's response to a chat or completion request."""

    choices: list[EndpointChoice] = Field(min_length=1)
    usage: EndpointUsage | None = None
