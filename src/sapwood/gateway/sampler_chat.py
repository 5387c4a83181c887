"""Chat on a `Sampler`: build the prompt, sample, parse the reply, and record its tokens for training."""

import asyncio
import copy
import math
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial

from sapwood.core.episode_clock import EpisodeClock
from sapwood.core.episodes import Call, Trace
from sapwood.core.errors import HttpError, InvalidRequestError, Retry, ServerBusyError, SetupError
from sapwood.core.messages import Message, Tool, image_urls
from sapwood.core.request_limits import process_request
from sapwood.core.sampling import DEFAULT_ADAPTER, Sampler, SampleRequest, Token
from sapwood.core.seeds import derive_seed
from sapwood.data.images.decoding import UNREACHABLE, is_http_url
from sapwood.gateway.detokenizer import IncrementalDetokenizer
from sapwood.gateway.protocol import (
    ChatRequest,
    StreamDelta,
    StreamEnd,
    StreamEvent,
    StreamStart,
    TokenLogprob,
    echo_unsupported,
)
from sapwood.gateway.settings import ChatSettings
from sapwood.gateway.templates.chat_template import ChatTemplate, RenderOptions
from sapwood.gateway.templates.images import load_images_async
from sapwood.gateway.token_tree.prompt_builder import Prompt, PromptBuilder, context_overflow
from sapwood.gateway.token_tree.tree import TraceRecorder
from sapwood.gateway.tool_choice import callable_tools, grammar_cost, request_grammar

MAX_TOOLS = 1024
SERVER_CACHED_TOKENS = 4_000_000
ScorePrompt = Callable[[SampleRequest], Awaitable[Sequence[Token]]]
"""Gives each token of a request's prompt but the first, with its log-prob at temperature 1."""


@dataclass(frozen=True)
class SampledTurn:
    """A reply, with the request and the tokens that it was sampled from."""

    call: Call
    request: SampleRequest
    tokens: Sequence[Token]


class SamplerChat:
    """A `ChatSession` that samples token ids, and in training records every token that reached the agent."""

    def __init__(
        self,
        sampler: Sampler,
        template: ChatTemplate,
        settings: ChatSettings,
        score_prompt: ScorePrompt | None = None,
    ) -> None:
        """Without `score_prompt`, a request for `echo` is refused."""
        self.settings = settings
        self.calls: list[Call] = []
        self.generation_intervals: list[tuple[float, float]] = []
        self.clock = EpisodeClock()
        self.infra_error: Retry | None = None
        self.busy_error: ServerBusyError | None = None
        self._sampler, self._template, self._score_prompt = sampler, template, score_prompt
        max_cached_tokens = SERVER_CACHED_TOKENS if settings.serving else None
        self._prompt_builder = PromptBuilder(template, sampler.context, settings.history, max_cached_tokens)
        self._recorders: dict[str, TraceRecorder] = defaultdict(TraceRecorder)
        self._last_tokens: Sequence[Token] = ()
        self._prompt_counts: Counter[int] = Counter()
        self._on_reply: Callable[[SampledTurn], None] | None = None

    def with_reply_callback(self, callback: Callable[[SampledTurn], None]) -> "SamplerChat":
        """Return a view of this session that passes each reply to `callback` before its end is sent."""
        chat = copy.copy(self)
        chat._on_reply = callback
        return chat

    def traces(self) -> dict[str, Trace]:
        return {
            role: recorder.trace(self.settings.top_logprobs) for role, recorder in self._recorders.items()
        }

    def decode_last_reply(self) -> str:
        """Return the latest reply exactly as it was sampled, without special tokens."""
        ids = [token.id for token in self._last_tokens]
        return str(self._template.vocabulary.tokenizer.decode(ids, skip_special_tokens=True))

    async def count_tokens(self, request: ChatRequest) -> int:
        return sum(len(prompt.ids) for prompt in await self._build_prompts(request))

    def override_warnings(self, request: ChatRequest) -> Iterator[str]:
        return iter(()) if self.settings.serving else self.settings.override_warnings(request)

    async def stream(self, request: ChatRequest) -> AsyncGenerator[StreamEvent, None]:
        started = time.perf_counter()
        self.settings.check_role(request.role)
        if request.echo and not self._score_prompt:
            raise echo_unsupported()
        with self.clock.paused():  # a large request waits for a thread
            tools, prompts = callable_tools(request), await self._build_prompts(request)
            for prompt in prompts:
                _check_length(prompt, self._sampler.context)
            build = partial(request_grammar, self._template, request, prompts[0], tools)
            grammar = await process_request(build, grammar_cost(request, tools))
            sample_requests: list[SampleRequest] = []
            for prompt in prompts:
                sample_requests += self._sample_requests(request, prompt, grammar)
        stop = sample_requests[0].stop_strings
        choices = [
            IncrementalDetokenizer(self._template, prompt, tools, stop)
            for prompt in prompts
            for _ in range(request.n)
        ]
        yield StreamStart(sum(len(prompt.ids) for prompt in prompts))
        echoes: tuple[str, ...] = ()
        if request.echo:
            echoes = tuple(
                each if isinstance(each, str) else self._template.decode(each) for each in request.prompts
            )
            for number, prompt in enumerate(prompts):
                scored = await self._prompt_logprobs(
                    prompt, sample_requests[number * request.n], request.logprobs
                )
                for index in range(number * request.n, (number + 1) * request.n):
                    yield StreamDelta(index, content=echoes[number], logprobs=scored)
        if request.max_tokens == 0:
            empty = tuple(Call((), "", "length", len(choice.prompt.ids), 0) for choice in choices)
            yield StreamEnd(empty, (None,) * len(empty), echoes)
            return
        try:
            async with aclosing(_merge_streams([*map(self._sample, sample_requests)])) as tokens:
                async for index, token in tokens:
                    text = choices[index].add(token)
                    logprobs: tuple[TokenLogprob, ...] = ()
                    # Clients that score text drop an echo's last log-prob, even if it is a stop token's.
                    if request.logprobs is not None and (request.echo or token.finish != "stop_id"):
                        logprobs = (self._logprob(token, request.logprobs),)
                    if text.reasoning or text.content or logprobs:
                        yield StreamDelta(index, text.reasoning, text.content, logprobs)
        finally:  # a call that a deadline cuts short was a wait for the model too
            if not self.settings.serving:
                self.generation_intervals.append((started, time.perf_counter()))
        calls = tuple(self._record(request, choice, grammar) for choice in choices)
        if self._on_reply:
            for call, sample_request, choice in zip(calls, sample_requests, choices, strict=True):
                self._on_reply(SampledTurn(call, sample_request, choice.tokens))
        yield StreamEnd(calls, tuple(choice.stop_string for choice in choices), echoes)

    async def _prompt_logprobs(
        self, prompt: Prompt, request: SampleRequest, count: int | None
    ) -> tuple[TokenLogprob, ...]:
        """Score a prompt's tokens, each with `count` alternatives, unless that is None."""
        if count is None or not self._score_prompt:
            return ()
        # A BOS that the tokenizer added is no part of the text, so it must not move the offsets.
        is_added = prompt.segments[0].ids and not prompt.segments[0].text
        first = b"" if is_added else self._template.grammar_compiler.token_bytes(prompt.ids[0])
        rest = await self._score_prompt(request)
        return (TokenLogprob(first, math.nan), *(self._logprob(token, count) for token in rest))

    async def _sample(self, request: SampleRequest) -> AsyncGenerator[Token, None]:
        try:
            # A crowded sampler is slow for every token, so none of its time is the episode's.
            with self.clock.paused():
                async with aclosing(self._sampler.stream(request)) as tokens:
                    async for token in tokens:
                        yield token
        except ServerBusyError as error:
            self.busy_error = error
            raise HttpError(503, str(error)) from None

    async def _build_prompts(self, request: ChatRequest) -> list[Prompt]:
        if request.prompts:
            return await self._prompt_builder.build_completions_async(request.prompts)
        if len(request.tools) > MAX_TOOLS:
            raise InvalidRequestError(f"A request may have {MAX_TOOLS} tools at most.", param="tools")
        variables = self._template.check_variables(request.template_options, request.thinking)
        options = RenderOptions(request.tools, variables)
        try:
            messages = await load_images_async(self._template.load_images, request.messages)
        except InvalidRequestError as error:
            if error.code == UNREACHABLE:
                self.infra_error = SetupError(error)
            raise
        return [await self._prompt_builder.build_chat_async(messages, options, request.prefill)]

    def _sample_requests(
        self, request: ChatRequest, prompt: Prompt, grammar: str | None
    ) -> list[SampleRequest]:
        """Build the sampler's request for each of a prompt's `n` choices."""
        settings, tokens_left = self.settings, self._sampler.context - len(prompt.ids)
        adapter = DEFAULT_ADAPTER if settings.adapters is None else settings.adapters[request.role]
        sample_request = SampleRequest(
            prompt=prompt.ids,
            max_tokens=min(settings.max_reply_tokens(request), tokens_left),
            temperature=settings.temperature,
            stop_ids=self._template.stop_ids,
            stop_strings=tuple(filter(None, (*settings.stop, *request.stop))),
            adapter=settings.adapter_name_map.get(adapter, adapter),
            grammar=grammar,
            top_logprobs=max(request.logprobs or 0, settings.top_logprobs),
            images=prompt.images,
            routing=settings.routing,
            cache_activations=settings.cache_activations,
            episode=settings.seed,
        )
        if settings.serving:
            seed = secrets.randbits(63) if request.seed is None else request.seed
            sample_request = replace(
                sample_request,
                temperature=settings.temperature if request.temperature is None else request.temperature,
                top_p=1.0 if request.top_p is None else request.top_p,
                top_k=request.top_k if request.top_k and request.top_k > 0 else None,
            )
        else:
            settings.check_turns(self._prompt_counts.total())
            # A call is known by its prompt and how often that was asked, not by when it arrived, so that
            # parallel calls get the same seeds in every run.
            call = derive_seed(request.role, prompt.fingerprint)
            self._prompt_counts[call] += 1
            seed = derive_seed(settings.seed, call, self._prompt_counts[call])
        return [replace(sample_request, seed=derive_seed(seed, sample)) for sample in range(request.n)]

    def _record(self, request: ChatRequest, choice: IncrementalDetokenizer, grammar: str | None) -> Call:
        """Remember a finished choice for later prompts and, in a run, add it to the token tree."""
        prompt, role = choice.prompt, request.role
        self._prompt_builder.remember(prompt, choice.reply())
        is_truncated = choice.tokens[-1].finish == "length" and choice.stop_string is None
        call = Call(
            messages=prompt.messages,
            reply=choice.parser.content,
            finish_reason="length" if is_truncated else "tool_calls" if choice.tool_calls else "stop",
            prompt_tokens=len(prompt.ids),
            reply_tokens=len(choice.tokens),
            reasoning=choice.parser.reasoning,
            tool_calls=choice.tool_calls,
            role=role,
            reasoning_tokens=choice.reasoning_tokens,
            tools=prompt.options.tools if prompt.options else (),
            prefill=prompt.prefill,
            schema=request.schema,
        )
        if not self.settings.serving:
            self._recorders[role].record(prompt, choice.tokens, grammar, len(self.calls))
            self.calls.append(call)
            self._last_tokens = choice.tokens
        return call

    def _logprob(self, token: Token, count: int) -> TokenLogprob:
        token_bytes = self._template.grammar_compiler.token_bytes
        top = tuple(TokenLogprob(token_bytes(id), logprob) for id, logprob in token.top[:count])
        return TokenLogprob(token_bytes(token.id), token.logprob, top)


def check_fits(
    template: ChatTemplate, messages: Sequence[Message], context: int, tools: tuple[Tool, ...] = ()
) -> None:
    """Raise an error if the messages overflow the context window.

    Images at a URL are not fetched for this, so messages that have one are not checked.
    """
    encoder = template.image_encoder
    if encoder and encoder.loader.fetches_urls and any(map(is_http_url, image_urls(messages))):
        return
    builder = PromptBuilder(template, context, "template")
    _check_length(builder.build_chat(template.load_images(messages), RenderOptions(tools)), context)


def _check_length(prompt: Prompt, context: int) -> None:
    if not prompt.ids:
        raise InvalidRequestError("The prompt is empty.", param="prompt")
    if len(prompt.ids) >= context:
        raise context_overflow(f"{len(prompt.ids)} tokens", context)


async def _merge_streams(
    streams: Sequence[AsyncGenerator[Token, None]],
) -> AsyncGenerator[tuple[int, Token], None]:
    """Yield the streams' tokens as they arrive, each with its stream's index. All are closed at the end."""
    arrived: asyncio.Queue[tuple[int, Token] | Exception] = asyncio.Queue()

    async def relay(index: int) -> None:
        try:
            async with aclosing(streams[index]) as stream:
                async for token in stream:
                    arrived.put_nowait((index, token))
        except Exception as error:
            arrived.put_nowait(error)

    relays = [asyncio.create_task(relay(index)) for index in range(len(streams))]
    try:
        running = len(streams)
        while running:
            if isinstance(item := await arrived.get(), Exception):
                raise item
            if item[1].finish is not None:
                running -= 1
            yield item
    finally:
        for task in relays:
            task.cancel()
