"""Calculates the episodes a second that each part of a cluster could carry: the table of docs/sizing.md.

Usage: python benchmarks/sizing.py [measure]

`measure` finds the driver's processor time for each token of an episode, which the table takes as given.
"""

import asyncio
import json
import pickle
import random
import sys
import tempfile
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

FLOPS, BANDWIDTH, MEMORY = 989e12 * 0.35, 3.35e12 * 0.7, 80e9 * 0.9
"""An H100's, in bfloat16, times the share that is assumed to be of use."""
WEIGHTS, ADAPTER_WEIGHTS, CACHE_BYTES = 8.2e9, 87e6, 36 * 8 * 128 * 2 * 2
"""Qwen3-8B, with LoRA of rank 32; a token's keys and values in 36 layers of 8 heads."""
GROUP, EPISODES_A_GPU, MOST_IN_FLIGHT = 8, 64, 10_000
SECONDS_AN_EPISODE, SECONDS_A_TOKEN, BYTES_A_SECOND = 1 / 100, 25e-6, 1e9
"""The driver's fixed work for two turns, its work for a sampled token, and how fast it sends weights."""


@dataclass(frozen=True)
class Episode:
    name: str
    prompt: int
    """Shared by its group."""
    sampled: int
    between: int = 200


EPISODES = (Episode("Short", 1000, 200), Episode("Long", 1000, 8000))

LONG_REPLIES = {"sampling": {"max_tokens": 8192}}


def rates(episode: Episode, gpus: int) -> dict[str, float]:
    replicas = ranks = gpus // 2
    given = episode.prompt / GROUP + episode.between
    distinct, step = given + episode.sampled, EPISODES_A_GPU * gpus
    held = (given + episode.sampled / 2) * CACHE_BYTES  # by a running episode, on average
    batch = min((MEMORY - 2 * WEIGHTS) / held, min(2 * step, MOST_IN_FLIGHT) / replicas)
    read = 2 * WEIGHTS + batch * (episode.prompt + episode.between + episode.sampled / 2) * CACHE_BYTES
    a_pass = max(read / BANDWIDTH, 2 * WEIGHTS * batch / FLOPS)
    return {
        "Samplers": replicas / (episode.sampled * a_pass / batch + 2 * WEIGHTS * given / FLOPS),
        "Learners": ranks * FLOPS / (6 * WEIGHTS * distinct),
        "Driver": 1 / (SECONDS_AN_EPISODE + SECONDS_A_TOKEN * episode.sampled),
        "Sending adapters": step * BYTES_A_SECOND / (4 * ADAPTER_WEIGHTS * replicas),
    }


def table() -> str:
    names = [*rates(EPISODES[0], 8)]
    lines = [
        f"| Episodes | GPUs | {' | '.join(names)} | GPUs' time in use |",
        "|---" * (len(names) + 3) + "|",
    ]
    for episode in EPISODES:
        for gpus in (8, 64, 512):
            found = rates(episode, gpus)
            least = min(found.values())
            shown = [f"{value:,.{0 if value >= 10 else 1}f}" for value in found.values()]
            cells = [
                f"**{cell}**" if value == least else cell
                for cell, value in zip(shown, found.values(), strict=True)
            ]
            busy = (least / found["Samplers"] + least / found["Learners"]) / 2
            lines.append(f"| {episode.name} | {gpus} | {' | '.join(cells)} | {busy:.0%} |")
    return "\n".join(lines)


def driver_seconds(tokens: int, episodes: int) -> float:
    """driver.py's run with longer replies, which are read from JSON, and dealt out to ranks in the end."""
    import driver

    from sapwood.config.loading import load_manifest
    from sapwood.core.sampling import SampleRequest, Token
    from sapwood.engine.learner.packing import divide_among_ranks, split_into_branches
    from sapwood.training.batches import make_batch

    class Talkative:
        context = 32_768

        def __init__(self, template: Any) -> None:
            rng, words = random.Random(0), template.vocabulary.encode(__doc__.replace("\n", " "))
            ending = template.vocabulary.encode(" 7")
            self._replies = [
                json.dumps([(word, -rng.random()) for word in (*rng.choices(words, k=tokens), *ending[:1])])
                for _ in range(64)
            ]
            self._digits = template.vocabulary.encode("0123456789")

        async def stream(self, request: SampleRequest) -> AsyncGenerator[Token, None]:
            for id, logprob in json.loads(self._replies[request.seed % 64]):
                yield Token(id, logprob, 0)
            yield Token(self._digits[request.seed % 10], -0.5, 0)
            yield Token(min(request.stop_ids), -0.5, 0, "stop_id")

    def dealt(*arguments: Any) -> Any:
        examples = (batch := make_batch(*arguments)).examples["policy"]
        shares = divide_among_ranks(
            [split_into_branches(example.trace, number) for number, example in enumerate(examples)], 4
        )
        for rank_batch in shares:
            pickle.dumps((rank_batch, [examples[item.trace_index] for item in rank_batch]))
        return batch

    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.multiple(driver, Scripted=Talkative, IN_FLIGHT=episodes, STEPS=1),
        patch("sapwood.training.batches.make_batch", dealt),
        patch("sapwood.config.loading.load_manifest", lambda source: load_manifest(source, LONG_REPLIES)),
    ):
        began = time.process_time()
        asyncio.run(driver.drive("async", Path(scratch)))
        return (time.process_time() - began) / episodes


if __name__ == "__main__" and sys.argv[1:]:
    driver_seconds(10, 8)  # imports
    short, long = (driver_seconds(tokens, 128) for tokens in (100, 4000))
    print(f"{(long - short) / (2 * 3900) * 1e6:.1f} µs of the driver's processor time for a sampled token")
elif __name__ == "__main__":
    print(table())
