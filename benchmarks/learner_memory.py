"""The learner's peak memory for one episode of 1k to 8k tokens, each length in a process of its own."""

import asyncio
import json
import random
import sys

import psutil
from measuring import machine, measure
from workloads import MODEL

from sapwood.contracts.episodes import Trace
from sapwood.contracts.learning import Example
from sapwood.manifest.loading import load_manifest


async def train_once(length: int) -> float:
    """Returns the gigabytes in use before the episode. All its tokens but the first are trained on."""
    from sapwood.engine.assembly import start_engine
    from sapwood.engine.loading import open_model
    from sapwood.objectives.surrogates import grpo_loss

    manifest = load_manifest(
        {"model": {"name": MODEL, "device": "cpu"}, "tasks": {}, "reward": "unused:unused"}
    )
    engine = await start_engine(manifest, open_model(manifest.model))
    before = psutil.Process().memory_info().rss / 1e9
    tokens, count = tuple(random.Random(0).choices(range(100, 40_000), k=length)), length - 1
    trace = Trace(tokens, tuple(range(-1, count)), tuple(range(1, length)), (0.0,) * count, (0,) * count)
    await engine.learner.accumulate([Example(trace)], grpo_loss)
    return before


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(asyncio.run(train_once(int(sys.argv[1])))))
    else:
        print(f"{machine()}\n\n| Tokens | Peak above the loaded model | For each token |\n|---|---|---|")
        for length in (1024, 2048, 4096, 8192):
            done = measure(__file__, length)
            added = done.gigabytes - done.result
            print(f"| {length:,} | {added:.1f} GB | {added / length * 1000:.2f} MB |", flush=True)
