"""A model's greedy replies to general prompts, and the KL divergence from the model that gave them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sapwood.core.episodes import Trace
from sapwood.core.learning import Example, LossInput, LossOutput
from sapwood.core.sampling import Sampler, SampleRequest
from sapwood.runs.files import read_record, write_record

TOP_LOGPROBS = 8
_LEAST_PROBABILITY = 1e-5
"""What is left of 1 after the likeliest tokens is not known more finely than this in float32."""


@dataclass(frozen=True)
class Reply:
    """A prompt's ids and a reply's, with the likeliest ids and their log-probs at each of the reply's."""

    prompt: Sequence[int]
    tokens: Sequence[int]
    tops: Sequence[Sequence[tuple[int, float]]]

    def opening(self, count: int) -> "Reply":
        """Return the reply cut to its first tokens."""
        return Reply(self.prompt, self.tokens[:count], self.tops[:count])

    def trace(self) -> Trace:
        """Return the sequence for a learner, with the reply as its sampled tokens."""
        tokens = (*self.prompt, *self.tokens)
        return Trace(
            tokens,
            parents=tuple(range(-1, len(tokens) - 1)),
            sampled=tuple(range(len(self.prompt), len(tokens))),
            logprobs=tuple(top[0][1] for top in self.tops),
            tops=tuple(tuple((id, logprob) for id, logprob in top) for top in self.tops),
        )


async def sample_reply(sampler: Sampler, request: SampleRequest, wanted: Callable[[Reply], int]) -> Reply:
    """Decode greedily, and go on for as many tokens as are `wanted` of the reply so far, unless it ends."""
    ids: list[int] = []
    tops, more = [], request.max_tokens
    while True:
        part = replace(request, prompt=(*request.prompt, *ids), max_tokens=more, temperature=0)
        tokens = [token async for token in sampler.stream(part)]
        for token in tokens:
            ids.append(token.id)
            tops.append([pair for pair in token.top if math.isfinite(pair[1])] or [(token.id, token.logprob)])
        reply = Reply(request.prompt, ids, tops)
        more = min(wanted(reply), sampler.context - len(request.prompt) - len(ids))
        if tokens[-1].finish != "length" or more <= 0:
            return reply


def as_examples(replies: Sequence[Reply], weight: float = 1.0) -> list[Example]:
    """Make replies into examples whose loss is `weight` times the mean over all their tokens."""
    count = sum(len(reply.tokens) for reply in replies)
    return [Example(reply.trace(), weight=weight / count) for reply in replies]


def top_k_kl(batch: LossInput) -> LossOutput:
    """Compute KL(starting model || present model) at each token, with all unlikely tokens as one outcome.

    That is a lower bound of the KL divergence over the whole vocabulary, and needs no reference model.
    """
    assert batch.sampler_top_logprobs is not None and batch.top_logprobs is not None
    is_padding = batch.sampler_top_logprobs.isinf()
    start = batch.sampler_top_logprobs.exp()
    log_ratio = (batch.sampler_top_logprobs - batch.top_logprobs).masked_fill(is_padding, 0)
    start_rest = (1 - start.sum(1)).clamp(min=_LEAST_PROBABILITY)
    rest = (1 - batch.top_logprobs.exp().masked_fill(is_padding, 0).sum(1)).clamp(min=_LEAST_PROBABILITY)
    kl = (start * log_ratio).sum(1) + start_rest * (start_rest / rest).log()
    return LossOutput(kl, {"kl": kl})


def save_replies(file: Path, replies: dict[str, Reply]) -> None:
    """Write replies, by their prompts' keys."""
    write_record(file, {"replies": {key: vars(reply) for key, reply in replies.items()}})


def load_replies(file: Path) -> dict[str, Reply]:
    """Read what `save_replies` wrote, which is nothing if there is no such file."""
    saved = read_record(file)["replies"] if file.exists() else {}
    return {key: Reply(**reply) for key, reply in saved.items()}
