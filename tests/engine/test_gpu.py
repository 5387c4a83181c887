"""The engine on a GPU, or on the second device. The plain path in float32 on the CPU is the reference."""

import asyncio
from importlib.util import find_spec

import pytest
import torch
import transformers
from support.naive import episode_level_loss, random_examples
from support.tiny import ARCHITECTURES, make_engine, sample, take_gradient, trace_of

import sapwood

outside = pytest.mark.outside


def with_heads_of(size, name, source, folder):
    """Save a tiny model again, with attention heads of a real model's size, which the fused kernels need."""
    config = transformers.AutoConfig.from_pretrained(source)
    sizes = ARCHITECTURES[name][1] | {"head_dim": size}
    if name == "deepseek_v3":
        sizes |= {"head_dim": size // 2, "qk_rope_head_dim": size // 2}
        sizes |= {"qk_nope_head_dim": size, "v_head_dim": size}
    shared = {key: getattr(config, key) for key in ("vocab_size", "bos_token_id", "eos_token_id")}
    config = type(config)(initializer_range=0.05, pad_token_id=None, **shared, **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


def gradient_of(engine):
    asyncio.run(engine.learner.accumulate(random_examples(1), episode_level_loss))
    return take_gradient(engine.learner.parameters.items()).cpu()


def sampler_gap(engine):
    """The largest difference between the log-probs of the sampler and of the learner."""
    prompts = [[5, 6, 7], [5, 6, 7], [5, 6, 8, 9, 10, 11, 12]]

    async def gaps():
        replies = await asyncio.gather(
            *(sample(engine.sampler, prompt, seed=seed, routing=True) for seed, prompt in enumerate(prompts))
        )
        traces = [*map(trace_of, prompts, replies)]
        scores = torch.tensor(await engine.learner.score(traces))
        return scores - torch.tensor([trace.logprobs for trace in traces])

    return float(asyncio.run(gaps()).abs().max())


@pytest.mark.parametrize(
    ("name", "head_size", "dtype"),
    [
        ("llama", 128, "bfloat16"),
        pytest.param("llama", 128, "float32", marks=outside),
        pytest.param("llama", 64, "float16", marks=outside),
        pytest.param("softcap", 256, "bfloat16", marks=outside),
        pytest.param("qwen3_moe", 128, "bfloat16", marks=outside),
        pytest.param("sinks", 64, "bfloat16", marks=outside),
        pytest.param("deepseek_v3", 128, "bfloat16", marks=outside),
        pytest.param("qwen3_5", 256, "bfloat16", marks=outside),
        pytest.param("nemotron_h", 128, "bfloat16", marks=outside),
        pytest.param("sinks", 8, "float32", marks=outside),
        pytest.param("qwen3_5", 8, "float32", marks=outside),
    ],
)
def test_gradients_are_the_cpus_and_the_sampler_agrees(name, head_size, dtype, accelerator, models, tmp_path):
    model = with_heads_of(head_size, name, models(name), tmp_path)
    expected = gradient_of(make_engine(model, dtype="float32", attention="plain"))
    engine = make_engine(model, device=accelerator, dtype=dtype)
    # bfloat16 rounds each product by up to 0.4%, and a few dozen of those errors add up.
    tolerance = 1e-3 if dtype == "float32" else 0.05
    assert (gradient_of(engine) - expected).norm() < tolerance * expected.norm()
    assert sampler_gap(engine) < tolerance


@pytest.mark.gpu
@pytest.mark.skipif(
    not (torch.cuda.is_available() and find_spec("bitsandbytes")), reason="no CUDA or bitsandbytes"
)
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_quantized_model_has_the_cpus_gradients(name, models):
    settings = {"dtype": "float32", "quantize": "nf4"}
    expected = gradient_of(make_engine(models(name), **settings))
    engine = make_engine(models(name), device="cuda", **settings)
    assert (gradient_of(engine) - expected).norm() < 0.02 * expected.norm()
    assert sampler_gap(engine) < 0.01


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("kind", ["data", "fsdp"])
def test_two_gpus_take_the_steps_of_one(kind, project):
    model = {"device": "cuda", "dtype": "float32", "lora": None}
    one, two = (
        sapwood.train(project, quiet=True, model=model, parallel=parallel, train={"steps": 1})
        for parallel in (None, {"name": kind, "ranks": 2})
    )
    assert two.metrics[0]["grad_norm"] == pytest.approx(one.metrics[0]["grad_norm"], rel=1e-3)
