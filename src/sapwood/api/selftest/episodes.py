"""The self-test's episodes: random prompts, sampling their replies, and the loss that they are trained on."""

import asyncio
import random
from collections.abc import Sequence
from contextlib import aclosing

from sapwood.api.selftest.plan import Workload
from sapwood.core.episodes import Trace
from sapwood.core.learning import Example, LossInput, LossOutput
from sapwood.core.sampling import Sampler, SampleRequest, Token
from sapwood.gateway.token_tree.tree import ROOT, TokenTree

Prompt = tuple[int, ...]


def random_tokens(count: int, length: int, vocab_size: int, seed: int) -> list[Prompt]:
    """Return `count` sequences of random token ids, none of which is the padding."""
    rng = random.Random(seed)
    return [tuple(rng.choices(range(1, vocab_size), k=length)) for _ in range(count)]


def random_prompts(workload: Workload, vocab_size: int, seed: int) -> list[Prompt]:
    """Return the prompt of each of the workload's requests. A group's are neighbours."""
    prompts = random_tokens(workload.prompts, workload.prompt_tokens, vocab_size, seed)
    return [prompt for prompt in prompts for _ in range(workload.group_size)]


async def sample_replies(
    sampler: Sampler, requests: Sequence[SampleRequest], seconds: float | None = None
) -> list[list[Token]]:
    """Sample all requests at once, and return the tokens that have come when they end or the time does."""
    replies: list[list[Token]] = [[] for _ in requests]

    async def stream(request: SampleRequest, reply: list[Token]) -> None:
        async with aclosing(sampler.stream(request)) as tokens:
            async for token in tokens:
                reply.append(token)

    timeout = asyncio.timeout(seconds)
    try:
        async with timeout:
            await asyncio.gather(*map(stream, requests, replies))
    except TimeoutError:
        if not timeout.expired():
            raise
    return replies


def trace_of(prompt: Prompt, reply: Sequence[Token]) -> Trace:
    """Return the token tree of one prompt and its reply."""
    tree = TokenTree()
    node = tree.extend(ROOT, prompt)
    for token in reply:
        node = tree.add_sampled(node, token)
    return tree.trace()


def advantage_of(index: int) -> float:
    """Return an episode's advantage. Every other reply of a group is the better one."""
    return 1.0 if index % 2 else -1.0


def examples_of(traces: Sequence[Trace]) -> list[Example]:
    """Return the traces as examples, weighted so that the loss is a mean over their sampled tokens."""
    weight = 1 / sum(len(trace.sampled) for trace in traces)
    return [Example(trace, advantage_of(index), weight) for index, trace in enumerate(traces)]


def policy_gradient_loss(batch: LossInput) -> LossOutput:
    """Compute the loss whose gradient is the plain policy gradient."""
    return LossOutput(-batch.advantages * batch.logprobs)
