"""The gateway's internal protocol: one chat request for every API, and the events that answer it."""

from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from sapwood.core.episode_clock import EpisodeClock
from sapwood.core.episodes import DEFAULT_ROLE, Call, Trace
from sapwood.core.errors import InvalidRequestError, Retry, ServerBusyError
from sapwood.core.messages import Message, Tool


@dataclass(frozen=True)
class ChatRequest:
    """A chat or completion request, in the one form to which every API is translated."""

    messages: Sequence[Message] = ()
    prompts: tuple[str | tuple[int, ...], ...] = ()
    """In place of messages: texts or ids to continue as they are. Each gets `n` choices in turn."""
    prefill: bool = False
    """Whether the last message is the start of the reply, which the model is to continue."""
    role: str = DEFAULT_ROLE
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_names: tuple[str, ...] | None = None
    """The tools that may be called, if not all."""
    parallel_tool_calls: bool = True
    schema: Mapping[str, Any] | None = None
    """A JSON Schema that the reply's text must fit."""
    thinking: bool | None = None
    """Turns reasoning on or off."""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as `reasoning_effort`."""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    n: int = 1
    logprobs: int | None = None
    """Report each token's log-prob, and this many of the likeliest tokens beside it."""
    echo: bool = False
    """Put each of `prompts` before its replies, with log-probs if asked. `max_tokens` may then be 0."""
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None


@dataclass(frozen=True)
class TokenLogprob:
    """One token's log-probability, with the likeliest alternatives in `top`."""

    token_bytes: bytes
    """Bytes and not text, because a token may be part of a character."""
    logprob: float
    """NaN for the first token of an echoed prompt, which nothing predicts."""
    top: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True)
class StreamStart:
    """The first event of a reply. An invalid request raises before it."""

    prompt_tokens: int


@dataclass(frozen=True)
class StreamDelta:
    """New text of one choice. Joined, a choice's deltas are its call's `reasoning`, then its `reply`."""

    choice: int
    reasoning: str = ""
    content: str = ""
    logprobs: tuple[TokenLogprob, ...] = ()


@dataclass(frozen=True)
class StreamEnd:
    """The last event of a reply. Tool calls come only here, since a partial one may turn out to be text."""

    calls: tuple[Call, ...]
    """One for each choice."""
    stop_strings: tuple[str | None, ...]
    """The stop string that ended each choice, if one did."""
    echoes: tuple[str, ...] = ()
    """The text of each prompt, if the request had `echo`. It came as the first delta of its choices."""


StreamEvent = StreamStart | StreamDelta | StreamEnd


class ChatSession(Protocol):
    """The model behind one API key: that of an episode, or a server's only one."""

    infra_error: Retry | None
    """Why a call failed, if the policy is not to blame for that."""
    busy_error: ServerBusyError | None
    """Set if a call found no sampler running."""
    generation_intervals: list[tuple[float, float]]
    """The start and end time of each generation by the run's own sampler."""
    clock: EpisodeClock
    """The episode's clock, which is paused while the model generates."""

    @property
    def calls(self) -> Sequence[Call]:
        """The model calls that have finished, in order."""

    def traces(self) -> Mapping[str, Trace]:
        """Return the token tree of each role that has had a reply."""

    def stream(self, request: ChatRequest) -> AsyncGenerator[StreamEvent, None]:
        """Stream the reply.

        It is recorded when `StreamEnd` is yielded; closing the stream earlier cancels it.
        """

    async def count_tokens(self, request: ChatRequest) -> int:
        """Count the tokens in the request's prompt."""

    def override_warnings(self, request: ChatRequest) -> Iterator[str]:
        """Yield a warning for each of the request's sampling parameters that the run overrides."""


def echo_unsupported() -> InvalidRequestError:
    """Build the error for `echo` in an episode, whose calls must all be replies to train on or to score."""
    return InvalidRequestError("echo works only under `sapwood serve`.", "unsupported_parameter", "echo")


async def complete(chat: ChatSession, request: ChatRequest) -> tuple[Call, ...]:
    """Generate without streaming, and return one call for each choice."""
    async with aclosing(chat.stream(request)) as events:
        [end] = [event async for event in events if isinstance(event, StreamEnd)]
    return end.calls
