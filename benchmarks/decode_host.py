"""Measures what a decode step of the GPU path costs the host, on a machine that needs no GPU.

The scheduler, the paged executor, token sampling and the streams are the real ones. The replay of a graph,
which on a GPU is one launch, does nothing here. The vocabulary is tiny, so that an operator of sampling takes
about as long as its launch would.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import Any

import torch
from measuring import machine
from tiny_model import save_tiny_model

from sapwood.config.model import ModelSettings
from sapwood.core.sampling import DEFAULT_ADAPTER, SampleRequest
from sapwood.engine.attention.paged import PagedInputs
from sapwood.engine.inference import decode_path
from sapwood.engine.inference.paged_executor import PagedOptions
from sapwood.engine.inference.sampler import BuiltinSampler
from sapwood.engine.model.backbone import Backbone
from sapwood.engine.model.files import open_model
from sapwood.gateway.apis.openai_chat import parse_request
from sapwood.gateway.garbage_collection import periodic_gc
from sapwood.gateway.sampler_chat import SamplerChat
from sapwood.gateway.settings import ChatSettings
from sapwood.gateway.templates.chat_template import ChatTemplate

PROMPT_TOKENS, GROUP_SIZE, WARM_UP = 200, 8, 32


def no_attention(inputs: PagedInputs) -> torch.Tensor:
    return torch.zeros_like(inputs.query)


def no_replay(run: Callable[[], None]) -> Callable[[], None]:
    run()
    return lambda: None


async def read_tokens(sampler: BuiltinSampler, number: int, tokens: int) -> None:
    prompt = tuple(random.Random(number // GROUP_SIZE).choices(range(3, 40), k=PROMPT_TOKENS))
    async for _ in sampler.stream(SampleRequest(prompt, tokens, seed=number)):
        pass


async def read_text(template: ChatTemplate, sampler: BuiltinSampler, number: int, tokens: int) -> None:
    """Read a reply through the gateway's detokenizer and parser, as an agent's call does."""
    content = "".join(random.Random(number // GROUP_SIZE).choices("abcdefg", k=PROMPT_TOKENS))
    request = parse_request(json.dumps({"messages": [{"role": "user", "content": content}]}).encode())
    async for _ in SamplerChat(sampler, template, ChatSettings(number, tokens)).stream(request):
        pass


async def step_seconds(
    sampler: BuiltinSampler, read: Callable[..., Any], requests: int, tokens: int
) -> list[float]:
    """Return the process's CPU time from the start of each step to that of the next."""
    starts, step = [], sampler._run_step

    def timed(running: list, _overlap: bool) -> list:
        starts.append(time.process_time())
        return step(running, True)

    sampler._run_step = timed
    with periodic_gc():  # as under the gateway
        await asyncio.gather(*(read(sampler, number, tokens) for number in range(requests)))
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
    backbone.published[DEFAULT_ADAPTER], template = backbone.published[None], backbone.files.template
    template.stop_ids = frozenset()  # so that every reply has the whole length
    print(f"{machine()}\n\n| Replies are read | Mean | Median | 95th percentile |\n|---|---|---|---|")
    for name, read in (("As tokens", read_tokens), ("By the gateway", partial(read_text, template))):
        sampler = BuiltinSampler(backbone, cache_bytes=2**30, batch_tokens=8192, keeps_cache=True)
        kv_cache = sampler.model_runner.scheduler.kv_cache
        kv_cache.write("hidden", torch.tensor([0]), torch.zeros(1, backbone.head.weight.shape[1])).normal_()
        seconds = asyncio.run(step_seconds(sampler, read, arguments.requests, arguments.tokens))
        figures = fmean(seconds), median(seconds), quantiles(seconds, n=20)[-1]
        print(f"| {name} | {' | '.join(f'{1e3 * figure:.1f} ms' for figure in figures)} |")


if __name__ == "__main__":
    main()
