"""Building a `Call` from a provider's reply, with the tools and token counts in any API's words."""

from collections.abc import Sequence

from pydantic import AliasChoices, AliasPath, BaseModel, Field

from sapwood.core.episodes import Call
from sapwood.core.messages import Message, ToolCall
from sapwood.data.apis.content import Name, make_tool
from sapwood.data.formats.values import Json, RowFormatError

_AT_TOKEN_LIMIT = ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")
_NO_WHOLE_REPLY = (
    *("content_filter", "refusal", "pause_turn", "error"),
    *("queued", "in_progress", "cancelled", "failed", "incomplete"),
)


class NoReplyError(RowFormatError):
    """Raised for a call that the provider did not answer: an error, a refusal, or a stream that broke off."""


class FunctionTool(BaseModel):
    """A declared function. Options that do not reach the prompt are ignored."""

    name: Name
    description: str | None = None
    parameters: Json | None = Field(None, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool | None = None


class Usage(BaseModel):
    """A response's token counts. Anthropic counts the cached tokens apart from the rest of the prompt."""

    prompt: int | None = Field(None, validation_alias=AliasChoices("prompt_tokens", "input_tokens"))
    reply: int | None = Field(None, validation_alias=AliasChoices("completion_tokens", "output_tokens"))
    reasoning: int | None = Field(
        None,
        validation_alias=AliasChoices(
            AliasPath("completion_tokens_details", "reasoning_tokens"),
            AliasPath("output_tokens_details", "reasoning_tokens"),
        ),
    )
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None


def build_call(
    messages: Sequence[Message],
    tools: Sequence[FunctionTool],
    reply: Sequence[Message],
    stop_reason: str | None,
    usage: Usage | None,
    is_prefilled: bool = False,
) -> Call:
    """Build a call whose reply may have come as several messages.

    If it `is_prefilled`, an assistant's message that ends the prompt is the start of the reply.
    """
    if stop_reason in _NO_WHOLE_REPLY:
        raise NoReplyError(f'the provider gave no whole reply: it ended with "{stop_reason}".')
    prefill = ""
    if is_prefilled and messages and messages[-1]["role"] == "assistant":
        messages, prefill = messages[:-1], messages[-1]["content"]
    if not messages:
        raise RowFormatError("the request has no messages.")
    calls = [call for message in reply for call in message.get("tool_calls", ())]
    usage = usage or Usage.model_validate({})
    prompt_counts = (usage.prompt, usage.cache_creation_input_tokens, usage.cache_read_input_tokens)
    return Call(
        messages=tuple(messages),
        reply=prefill + _joined(reply, "content"),
        finish_reason="length" if stop_reason in _AT_TOKEN_LIMIT else "tool_calls" if calls else "stop",
        prompt_tokens=sum(filter(None, prompt_counts)),
        reply_tokens=usage.reply or 0,
        reasoning=_joined(reply, "reasoning_content"),
        tool_calls=tuple(ToolCall(call["id"], **call["function"]) for call in calls),
        reasoning_tokens=usage.reasoning or 0,
        tools=tuple(make_tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in tools),
    )


def _joined(messages: Sequence[Message], key: str) -> str:
    return "\n\n".join([message[key] for message in messages if message.get(key)])
