"""Each family, as a tiny random model, against transformers' own."""

import asyncio

import pytest
import torch
from support.naive import assert_matches_reference, naive_logprobs
from support.tiny import make_engine, reference_of, sample, trace_of

HYBRIDS = ["qwen3_5", "nemotron_h", "hybrid"]
HYBRIDS += [
    pytest.param(name, marks=pytest.mark.outside)
    for name in ("qwen3_5_moe", "qwen3_next", "lfm2_moe", "bamba", "granite_hybrid")
]
TREES = [
    "llama",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "gemma3",
    "sliding",
    "phi",
    "phi3",
    "granite",
    "sinks",
    "deepseek_v3",
]


@pytest.mark.parametrize("lora", [{"rank": 4, "alpha": 8}, None], ids=["lora", "full"])
@pytest.mark.parametrize("name", TREES + HYBRIDS)
def test_samples_logprobs_and_gradients_are_the_plain_models(name, lora, models, tmp_path):
    engine = make_engine(models(name), lora=lora, micro_batch_tokens=16)
    reference = reference_of(engine, models(name), tmp_path)
    assert engine.backbone.uses_tree_attention
    prompts = [[5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 20], [30]]

    async def together():
        return await asyncio.gather(
            *(sample(engine.sampler, prompt, 4, seed=len(prompt)) for prompt in prompts)
        )

    for prompt, tokens in zip(prompts, asyncio.run(together()), strict=True):
        with torch.no_grad():
            expected = naive_logprobs(reference, trace_of(prompt, tokens), 1.0)
        assert [token.logprob for token in tokens] == pytest.approx(expected.tolist(), abs=1e-4)
    print(name, assert_matches_reference(engine, reference, [1]))  # the figures in docs/benchmarks.md
