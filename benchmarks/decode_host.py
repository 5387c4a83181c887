"""Measures what a decode step of the GPU path costs the host, on a machine that needs no GPU.

The scheduler, the paged executor, token sampling and the streams are the real ones. The replay of a graph,
which on a GPU is one launch, does nothing here. The vocabulary is tiny, so that an operator of sampling takes
about as long as its launch would.
"""

import argparse
import asyncio
import random
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles

import torch
from tiny_model import save_tiny_model

from sapwood.config.model import ModelSettings
from sapwood.config.samplers import BuiltinSamplerSettings
from sapwood.core.sampling import SampleRequest
from sapwood.engine.attention.paged import PagedInputs
from sapwood.engine.inference import decode_path
from sapwood.engine.inference.paged_executor import PagedOptions
from sapwood.engine.inference.sampler import BuiltinSampler
from sapwood.engine.model.backbone import Backbone
from sapwood.engine.model.files import open_model
from sapwood.gateway.garbage_collection import periodic_gc

PROMPT_TOKENS, GROUP_SIZE, WARM_UP = 200, 8, 32


def no_attention(inputs: PagedInputs) -> torch.Tensor:
    return torch.zeros_like(inputs.query)


def no_replay(run: Callable[[], None]) -> Callable[[], None]:
    run()
    return lambda: None


async def step_seconds(sampler: BuiltinSampler, requests: int, tokens: int) -> list[float]:
    """Return the process's CPU time from the start of each step to that of the next."""
    starts, step = [], sampler._run_step

    def timed(running: list, _overlap: bool) -> list:
        starts.append(time.process_time())
        return step(running, True)

    async def read(number: int) -> None:
        prompt = tuple(random.Random(number // GROUP_SIZE).choices(range(3, 40), k=PROMPT_TOKENS))
        async for _ in sampler.stream(SampleRequest(prompt, tokens, seed=number, adapter=None)):
            pass

    sampler._run_step = timed
    with periodic_gc():  # as under the gateway
        await asyncio.gather(*map(read, range(requests)))
    return [later - earlier for earlier, later in pairwise(starts)][WARM_UP:-WARM_UP]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=512)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    decode_path.fastest_options = lambda _: PagedOptions(no_attention, lambda: no_replay)
    decode_path._check = lambda _, options: (options, "")
    with tempfile.TemporaryDirectory() as folder:
        backbone = Backbone(open_model(ModelSettings(name=str(save_tiny_model(Path(folder))), device="cpu")))
        sampler = BuiltinSampler(backbone, BuiltinSamplerSettings(batch_tokens=8192, cache_gb=1))
        executor = sampler.model_runner.scheduler.executor
        executor.kv_cache.write("hidden", torch.tensor([0]), torch.zeros(1, 32)).normal_()
        seconds = asyncio.run(step_seconds(sampler, arguments.requests, arguments.tokens))
    mean, high = sum(seconds) / len(seconds), quantiles(seconds, n=20)[-1]
    figures = (
        f"mean {1e3 * mean:.2f} ms, median {1e3 * median(seconds):.2f}, 95th percentile {1e3 * high:.2f}"
    )
    print(f"A decode step of {arguments.requests} requests costs the host: {figures}")


if __name__ == "__main__":
    main()
