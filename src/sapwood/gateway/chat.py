"""The one internal chat call, which every wire format is translated to."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass

from sapwood.contracts.episodes import Call, Message
from sapwood.contracts.errors import Refused
from sapwood.contracts.sampling import DEFAULT_ADAPTER, Sampler, SampleRequest, Token
from sapwood.contracts.seeds import derive_seed
from sapwood.trace.capture import Capture, Prompt
from sapwood.trace.template import ChatTemplate

# No token is this long on average, so text past it is refused without the cost of encoding it.
_MOST_CHARACTERS_A_TOKEN = 64


@dataclass(frozen=True)
class ChatSettings:
    """What the run decides for an episode's calls."""

    seed: int
    max_tokens: int
    temperature: float = 1.0
    stop: tuple[str, ...] = ()
    max_turns: int | None = None
    adapter: str | None = DEFAULT_ADAPTER


@dataclass(frozen=True)
class Choice:
    call: Call
    tokens: Sequence[Token]


class Chat:
    """Answers one episode's calls, and keeps their tokens."""

    def __init__(self, sampler: Sampler, template: ChatTemplate, settings: ChatSettings) -> None:
        self.template = template
        self.settings = settings
        self.capture = Capture(template)
        self._sampler = sampler
        self._asked: Counter[int] = Counter()

    async def complete(
        self, messages: Sequence[Message], max_tokens: int | None = None, stop: Sequence[str] = (), n: int = 1
    ) -> list[Choice]:
        """Samples `n` replies. A call that is cancelled leaves nothing to train on."""
        settings, context = self.settings, self._sampler.context
        if settings.max_turns and self._asked.total() >= settings.max_turns:
            message = f"This episode has used its {settings.max_turns} calls (rollout.max_turns)."
            raise Refused(message, "max_turns_exceeded")
        prompt = checked_prompt(self.capture, messages, context)
        # A call is known by its prompt and how often that was asked, not by when it arrived, so that
        # parallel calls get the same seeds in every run.
        call = derive_seed(*prompt.ids)
        self._asked[call] += 1
        stop = (*settings.stop, *stop)
        requests = [
            SampleRequest(
                prompt=prompt.ids,
                max_tokens=min(settings.max_tokens, max_tokens or context, context - len(prompt.ids)),
                temperature=settings.temperature,
                seed=derive_seed(settings.seed, call, self._asked[call], sample),
                stop_ids=self.template.stop_ids,
                stop_strings=stop,
                adapter=settings.adapter,
            )
            for sample in range(n)
        ]
        replies = await asyncio.gather(*map(self._sample, requests))
        return [Choice(self.capture.record(prompt, tokens, stop), tokens) for tokens in replies]

    async def _sample(self, request: SampleRequest) -> list[Token]:
        async with aclosing(self._sampler.stream(request)) as stream:
            return [token async for token in stream]


def checked_prompt(capture: Capture, messages: Sequence[Message], context: int) -> Prompt:
    """The messages' prompt, if it leaves room for a reply."""
    characters = sum(len(message["content"]) for message in messages)
    if characters > context * _MOST_CHARACTERS_A_TOKEN:
        raise _overflow(f"{characters} characters", context)
    prompt = capture.prompt(messages)
    if len(prompt.ids) >= context:
        raise _overflow(f"{len(prompt.ids)} tokens", context)
    return prompt


def _overflow(size: str, context: int) -> Refused:
    message = f"This model's maximum context length is {context} tokens, but the messages have {size}."
    return Refused(message, "context_length_exceeded", "messages")
