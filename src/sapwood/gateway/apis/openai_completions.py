"""OpenAI's Completions API, which continues text or token ids with no chat template."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Discriminator, Field, NonNegativeInt, StrictInt, Tag, field_validator

from sapwood.core.errors import InvalidRequestError
from sapwood.data.apis.content import BoundedList
from sapwood.gateway.apis.handler import ApiHandler, RawRequest, sse_event
from sapwood.gateway.apis.openai_types import (
    DONE,
    METADATA_KEYS,
    NO_PENALTIES,
    StreamOptions,
    token_entry,
    usage,
)
from sapwood.gateway.apis.parameters import (
    MAX_CHOICES,
    ChoiceCount,
    GenerationRequest,
    Json,
    StopStrings,
    TopLogprobs,
)
from sapwood.gateway.protocol import ChatRequest, StreamDelta, StreamEnd, StreamEvent, TokenLogprob

_Ids = Annotated[list[Annotated[StrictInt, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]
_Prompt = Annotated[
    Annotated[str, Tag("text"), Field(min_length=1)] | Annotated[_Ids, Tag("ids"), Field(min_length=1)],
    Discriminator(lambda prompt: "text" if isinstance(prompt, str) else "ids"),
]


class CompletionRequest(GenerationRequest):
    """The body of `POST /v1/completions`."""

    without_effect = METADATA_KEYS
    neutral: ClassVar = {**NO_PENALTIES, "suffix": ("",)}

    prompt: BoundedList[_Prompt] = Field(max_length=MAX_CHOICES)
    max_tokens: NonNegativeInt | None = None
    echo: bool | None = None
    stop: StopStrings
    n: ChoiceCount | None = None
    best_of: int | None = None
    logprobs: TopLogprobs | None = None
    stream_options: StreamOptions | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_list(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if several else [prompt]


class CompletionHandler(ApiHandler):
    """The handler of one request to OpenAI's Completions API."""

    def __init__(self, raw: RawRequest) -> None:
        request = CompletionRequest.parse(raw.body)
        n = request.n or 1
        if request.best_of not in (None, 1, n):
            raise InvalidRequestError(
                "Sapwood supports best_of only where it is n.", "unsupported_parameter", "best_of"
            )
        if n * len(request.prompt) > MAX_CHOICES:
            raise InvalidRequestError(
                f"n times the number of prompts may be {MAX_CHOICES} at most.", param="n"
            )
        if request.max_tokens == 0 and not request.echo:
            raise InvalidRequestError("max_tokens may be 0 only with echo.", param="max_tokens")
        chat_request = ChatRequest(
            prompts=tuple(prompt if isinstance(prompt, str) else tuple(prompt) for prompt in request.prompt),
            role=raw.role,
            max_tokens=request.max_tokens,
            stop=tuple(filter(None, request.stop)),
            n=n,
            logprobs=request.logprobs,
            echo=bool(request.echo),
            **request.sampling_params(),
        )
        super().__init__(chat_request, bool(request.stream), raw.model)
        self._with_usage = request.stream_options and request.stream_options.include_usage
        self._offsets: Counter[int] = Counter()

    def response_body(self, end: StreamEnd) -> Json:
        choices = []
        for index, call in enumerate(end.calls):
            text = end.echoes[index // self.request.n] + call.reply if end.echoes else call.reply
            choices.append(self._choice(index, text, self.logprobs[index]) | _finish_fields(end, index))
        return self._completion(choices) | {"usage": self._usage(end)}

    def stream_events(self, event: StreamEvent) -> Iterator[str]:
        if isinstance(event, StreamDelta) and (event.content or event.logprobs):
            yield sse_event(self._completion([self._choice(event.choice, event.content, event.logprobs)]))
        elif isinstance(event, StreamEnd):
            for index in range(len(event.calls)):
                choice = self._choice(index, "", ()) | _finish_fields(event, index)
                yield sse_event(self._completion([choice]))
            if self._with_usage:
                yield sse_event(self._completion([]) | {"usage": self._usage(event)})
            yield DONE

    def _completion(self, choices: list[Json]) -> Json:
        head = {"id": f"cmpl-{self.id}", "object": "text_completion", "created": self.created}
        return {**head, "model": self.model, "choices": choices}

    def _choice(self, index: int, text: str, tokens: Sequence[TokenLogprob]) -> Json:
        logprobs = None if self.request.logprobs is None else self._logprobs(index, tokens)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": None}

    def _logprobs(self, index: int, tokens: Sequence[TokenLogprob]) -> Json:
        entries, offsets = list(map(token_entry, tokens)), []
        for token in tokens:
            offsets.append(self._offsets[index])
            # A character counts at its first byte, as a token may hold only a part of one.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in token.token_bytes)
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [
                None if math.isnan(entry["logprob"]) else entry["logprob"] for entry in entries
            ],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in map(token_entry, token.top)}
                if not math.isnan(token.logprob)
                else None
                for token in tokens
            ],
            "text_offset": offsets,
        }

    def _usage(self, end: StreamEnd) -> Json:
        prompt_tokens = sum(call.prompt_tokens for call in end.calls[:: self.request.n])
        return usage(prompt_tokens, sum(call.reply_tokens for call in end.calls))


def _finish_fields(end: StreamEnd, index: int) -> Json:
    return {"finish_reason": end.calls[index].finish_reason, "stop_reason": end.stop_strings[index]}
