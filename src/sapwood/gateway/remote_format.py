"""The internal call as a request to another OpenAI-compatible endpoint, and that endpoint's reply."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from sapwood.contracts.episodes import Call
from sapwood.contracts.messages import Message, Part, Tool, ToolCall, text_of, with_argument_text
from sapwood.gateway.calls import Ask, Logprob
from sapwood.gateway.openai_shapes import ANY_OBJECT
from sapwood.gateway.parameters import Arguments, Json, Text

_ARGUMENTS: TypeAdapter[Json] = TypeAdapter(Arguments)


def request_body(ask: Ask) -> Json:
    """Only what the call asks for, as endpoints differ in what else they take."""
    body: Json = {"n": ask.n} if ask.n > 1 else {}
    if ask.prompts:
        body["prompt"] = ask.prompts if len(ask.prompts) > 1 else ask.prompts[0]
        return body | ({} if ask.logprobs is None else {"logprobs": ask.logprobs})
    body["messages"] = list(map(with_argument_text, _without_tools_images(ask.messages)))
    if ask.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": ask.logprobs}
    if ask.prefill:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    if ask.tools:
        body["tools"] = list(map(_declared, ask.tools))
        if not ask.parallel_tool_calls:
            body["parallel_tool_calls"] = False
    if (choice := _tool_choice(ask)) != "auto" and (ask.tools or choice != "none"):
        body["tool_choice"] = choice
    if ask.schema == ANY_OBJECT:
        body["response_format"] = {"type": "json_object"}
    elif ask.schema is not None:
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "reply", "schema": ask.schema},
        }
    options = dict(ask.template_options)
    if effort := options.pop("reasoning_effort", "none" if ask.thinking is False else None):
        body["reasoning_effort"] = effort
    if ask.thinking is not None and effort != "none":
        options["enable_thinking"] = ask.thinking
    return body | ({"chat_template_kwargs": options} if options else {})


def _without_tools_images(messages: Sequence[Message]) -> Iterator[Message]:
    """OpenAI's chat takes images only from a user, who therefore shows them after the tools' results."""
    for is_tool, run in groupby(messages, lambda it: it["role"] == "tool"):
        images: list[Part] = []
        for message in run:
            if is_tool and isinstance(content := message["content"], list):
                images += [it for it in content if it["type"] == "image_url"]
                message = {**message, "content": text_of(content, "(see the image below)")}
            yield message
        if images:
            yield {"role": "user", "content": images}


def _declared(tool: Tool) -> Json:
    declared = tool.declared()
    declared["function"] |= {"strict": True} if tool.strict else {}
    return declared


def _tool_choice(ask: Ask) -> str | Json:
    if ask.tool_names is None:
        return ask.tool_choice
    named = [{"type": "function", "function": {"name": name}} for name in ask.tool_names]
    if ask.tool_choice == "required" and len(named) == 1:
        return named[0]
    return {"type": "allowed_tools", "allowed_tools": {"mode": ask.tool_choice, "tools": named}}


class _Function(BaseModel):
    name: str
    arguments: str | Json = ""


class _ToolCall(BaseModel):
    id: str | None = None
    function: _Function


class _Message(BaseModel):
    content: Text = ""
    refusal: Text = ""
    reasoning_content: Text = ""
    reasoning: Text = ""
    tool_calls: list[_ToolCall] | None = None


class _Token(BaseModel):
    token: str
    logprob: float
    spelling: list[int] | None = Field(None, alias="bytes")
    top_logprobs: list["_Token"] | None = None

    def plain(self) -> Logprob:
        top = tuple(token.plain() for token in self.top_logprobs or ())
        return Logprob(bytes(self.spelling or self.token.encode()), self.logprob, top)


class _Logprobs(BaseModel):
    """Chat Completions fill in `content`, and Completions the rest."""

    content: list[_Token] | None = None
    tokens: list[str] = []
    token_logprobs: list[float] = []
    top_logprobs: list[Mapping[str, float] | None] | None = None

    def plain(self, most: int) -> tuple[Logprob, ...]:
        if self.content:
            return tuple(token.plain() for token in self.content)
        tops = self.top_logprobs or [None] * len(self.tokens)
        return tuple(
            Logprob(
                token.encode(), value, tuple(Logprob(k.encode(), v) for k, v in (top or {}).items())[:most]
            )
            for token, value, top in zip(self.tokens, self.token_logprobs, tops, strict=True)
        )


class Choice(BaseModel):
    index: int = 0
    message: _Message = _Message()
    text: str = ""
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    """The stop string, or a token's id, in vLLM's words. `matched_stop` is SGLang's."""
    matched_stop: str | int | None = None

    def stop_string(self) -> str | None:
        stop = self.stop_reason or self.matched_stop
        return stop if isinstance(stop, str) else None

    def call(self, ask: Ask, counts: Mapping[str, Any]) -> Call:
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
            messages=tuple(ask.messages[:-1] if ask.prefill else ask.messages),
            reply=reply,
            finish_reason="length" if self.finish_reason == "length" else "tool_calls" if calls else "stop",
            reasoning=message.reasoning_content or message.reasoning,
            tool_calls=tuple(calls),
            role=ask.role,
            **counts,
        )


class _Details(BaseModel):
    reasoning_tokens: int | None = None


class Usage(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    completion_tokens_details: _Details | None = None

    def share(self, index: int, choices: int, n: int) -> dict[str, int]:
        """One choice's fields of a Call. Endpoints count all choices together, and each prompt once."""
        reasoning = (self.completion_tokens_details or _Details()).reasoning_tokens or 0
        totals = {"reply_tokens": self.completion_tokens, "reasoning_tokens": reasoning}
        totals["prompt_tokens"] = self.prompt_tokens * n
        return {name: total // choices + (index < total % choices) for name, total in totals.items()}


class Completion(BaseModel):
    choices: list[Choice] = Field(min_length=1)
    usage: Usage | None = None
