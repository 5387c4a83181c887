"""OpenAI's Chat Completions format, translated to and from the internal call."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from sapwood.contracts.episodes import Message
from sapwood.contracts.errors import Refused
from sapwood.gateway.chat import Chat, Choice

# They label or route a request, and cannot change its reply.
_WITHOUT_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "stream_options", "parallel_tool_calls"),
}
# Not honoured, so accepted only at the value that asks for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "stream": (False,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "top_logprobs": (0,),
    "modalities": (["text"],),
}


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    tool_calls: list[Any] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only text parts are supported")
        return "".join(part["text"] for part in content)

    @field_validator("tool_calls")
    @classmethod
    def _refuse_tool_calls(cls, calls: list[Any] | None) -> None:
        if calls:
            raise ValueError("tool calls are not supported")

    def plain(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content, **({"name": self.name} if self.name else {})}


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str = ""
    messages: list[_Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=64)] | None = None
    n: int | None = Field(None, ge=1, le=128)
    logprobs: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def overridden(self, temperature: float) -> Iterator[str]:
        """A notice for each setting in which the run overrules the agent."""
        if self.temperature not in (None, temperature):
            yield f"The agent's temperature is overridden by the run's, {temperature:g}."
        if self.top_p not in (None, 1) or self.top_k not in (None, 0, -1):
            yield "The agent's top_p and top_k are turned off: the policy samples from the whole vocabulary."
        if self.seed is not None:
            yield "The agent's seed is overridden by the run's, so that a group's episodes differ."


def parse_request(body: bytes | dict[str, Any]) -> ChatRequest:
    try:
        validate = ChatRequest.model_validate_json if isinstance(body, bytes) else ChatRequest.model_validate
        request = validate(body)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"]))
        raise Refused(f"{param or 'The request'}: {first['msg']}.", param=param or None) from None
    for name, value in (request.model_extra or {}).items():
        if value is not None and name not in _WITHOUT_EFFECT and value not in _NEUTRAL.get(name, ()):
            raise Refused(f"Sapwood does not support the parameter {name!r}.", "unsupported_parameter", name)
    return request


def checked_messages(messages: Any) -> list[Message]:
    """Messages that did not come over HTTP, held to the same rules."""
    return [message.plain() for message in parse_request({"messages": messages}).messages]


async def respond(request: ChatRequest, chat: Chat, model: str) -> dict[str, Any]:
    choices = await chat.complete(
        [message.plain() for message in request.messages],
        max_tokens=request.max_completion_tokens or request.max_tokens,
        stop=[stop for stop in request.stop or () if stop],
        n=request.n or 1,
    )
    read, written = choices[0].call.prompt_tokens, sum(choice.call.reply_tokens for choice in choices)
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [
            {
                "index": index,
                "message": {"role": "assistant", "content": choice.call.reply},
                "finish_reason": choice.call.finish_reason,
                "logprobs": {"content": _logprobs(choice, chat)} if request.logprobs else None,
            }
            for index, choice in enumerate(choices)
        ],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def error_body(
    message: str, status: int, code: str | None = None, param: str | None = None
) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _logprobs(choice: Choice, chat: Chat) -> Sequence[dict[str, Any]]:
    return [
        {
            "token": chat.template.decode([token.id]),
            "logprob": token.logprob,
            "bytes": None,
            "top_logprobs": [],
        }
        for token in choice.tokens
        if token.finish != "stop_id"
    ]
