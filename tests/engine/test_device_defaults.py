"""The sizes that a run chooses for itself, on published models' shapes and real devices' memory."""

import asyncio
import gc
import logging
import weakref

import numpy as np
import pytest
import torch
import transformers
from support import tiny
from support.naive import episode_level_loss, random_examples
from support.tiny import make_engine, sample, take_gradient

from sapwood.backends.validation import backend_problems
from sapwood.config.loading import load_manifest
from sapwood.engine import device_defaults
from sapwood.engine.attention.layout import Segment
from sapwood.engine.device_defaults import plan_memory
from sapwood.engine.memory_estimate import MemoryEstimate, MemoryPlan
from sapwood.engine.model.adapter import spans_for_all_rows
from sapwood.engine.model.forward_context import ForwardContext

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
QWEN3 = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}
TIED = {**QWEN3, "tie_word_embeddings": True}
MODELS = {
    "0.6B": ("qwen3", (1024, 3072, 28, 16, 8), TIED),
    "1.7B": ("qwen3", (2048, 6144, 28, 16, 8), TIED),
    "8B": ("qwen3", (4096, 12288, 36, 32, 8), QWEN3),
    "32B": ("qwen3", (5120, 25600, 64, 64, 8), QWEN3),
    "30B-A3B": (
        "qwen3_moe",
        (2048, 6144, 48, 32, 4),
        {**QWEN3, "num_experts": 128, "moe_intermediate_size": 768},
    ),
    "3.5-9B": ("qwen3_5_text", (4096, 12288, 32, 16, 4), {"max_position_embeddings": 262144}),
}
DEVICES = {"T4": ("cuda", 15.8e9), "4090": ("cuda", 25.3e9), "H100": ("cuda", 85e9), "Mac": ("mps", 22.9e9)}
FULL, NF4 = {"model": {"lora": None}}, {"model": {"quantize": "nf4"}}
RUNS = [
    *((name, device, {}) for name in ("0.6B", "1.7B") for device in DEVICES),
    *((name, "H100", {}) for name in ("8B", "32B", "3.5-9B")),
    *[
        ("8B", "4090", {}),
        ("8B", "T4", NF4),
        ("3.5-9B", "4090", {}),
        ("0.6B", "4090", FULL),
        ("1.7B", "H100", FULL),
    ],
    ("30B-A3B", "H100", {}),
    ("8B", "H100", {"train": {"max_staleness": 1}}),
    ("8B", "H100", {"model": {"context": 32768}}),
    ("8B", "H100", {**FULL, "parallel": {"name": "fsdp", "ranks": 8}}),
    ("32B", "H100", {"parallel": {"name": "fsdp", "ranks": 4}}),
]


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    """planned("8B", "H100", settings) is a run's estimate with its plan."""
    root = tmp_path_factory.mktemp("configs")
    for name, (kind, sizes, rest) in MODELS.items():
        config = transformers.AutoConfig.for_model(kind, **dict(zip(KEYS, sizes, strict=True)), **rest)
        config.save_pretrained(root / name)

    def plan(name, device, settings=(), **options):
        settings = dict(settings)
        model = {"name": str(root / name), **settings.pop("model", {})}
        manifest = load_manifest({"model": model, "tasks": {}, "reward": "", **settings})
        ranks = manifest.parallel.ranks if manifest.parallel else 1
        run = MemoryEstimate(manifest, manifest.model.context or 2048, *DEVICES[device], ranks, **options)
        return run, plan_memory(run, run.free_bytes())

    return plan


@pytest.mark.parametrize(("name", "device", "settings"), RUNS)
def test_the_defaults_fit_and_use_the_device(name, device, settings, planned):
    run, plan = planned(name, device, settings)
    assert run.fits(plan) and plan.cache_bytes >= run.cache_for(run.tokens, 2)
    assert min(plan.batch_tokens, plan.micro_batch_tokens) >= 512
    assert device == "Mac" or sum(run.parts(plan).values()) > 0.85 * run.device_bytes


def test_a_small_model_keeps_its_cache_and_a_large_one_takes_turns_and_checkpoints(planned):
    (_, small), (run, large), (_, tight) = (
        planned("1.7B", "H100"),
        planned("32B", "H100"),
        planned("8B", "4090"),
    )
    assert small.keeps_cache and small.micro_batch_tokens >= 8192 and small.stored_fraction == 1
    assert not large.keeps_cache and large.cache_bytes > run.cache_for(30_000, 0)
    assert not tight.keeps_cache and 0 < tight.stored_fraction < 1


def test_a_cache_that_is_always_in_use_stays_and_one_with_no_learner_takes_its_room(planned):
    _, asynchronous = planned("32B", "H100", {"train": {"max_staleness": 1}})
    _, served = planned("32B", "H100", training=False, serving=True)
    _, evaluated = planned("32B", "H100", training=False)
    assert asynchronous.keeps_cache and served.keeps_cache
    assert max(asynchronous.cache_bytes, served.cache_bytes) < 0.6 * evaluated.cache_bytes


@pytest.mark.parametrize(("name", "device", "settings"), RUNS)
def test_a_supervised_run_measures_its_drift_in_less_than_its_learner_takes(name, device, settings, planned):
    run, plan = planned(name, device, {**settings, "algorithm": "sft", "train": {}})
    learning = run.activations(plan.micro_batch_tokens, plan.stored_fraction)
    assert not plan.gathers_layers and run.cache_for(2048, 2) < plan.cache_bytes < learning / 2


def test_what_the_user_sets_wins_and_the_rest_makes_way(planned):
    given = {"sampler": {"cache_gb": 3, "batch_tokens": 100}, "train": {"micro_batch_tokens": 1500}}
    run, plan = planned("8B", "4090", given)
    assert (plan.cache_bytes, plan.batch_tokens, plan.micro_batch_tokens) == (3 << 30, 100, 1500)
    assert plan.stored_fraction < 0.2 and run.fits(plan)
    run, plan = planned("8B", "4090", {"model": {"checkpointing": False}})
    assert plan.stored_fraction == 1 and run.fits(plan)


@pytest.mark.parametrize(("tokens", "refused"), [(1024, 0), (512, 2)])
def test_the_old_default_that_stored_runs_wrote_out_is_no_setting_to_another_backend(tokens, refused):
    sizes = {"sampler": {"batch_tokens": tokens}, "train": {"micro_batch_tokens": tokens}}
    manifest = load_manifest({"model": "any", "tasks": {}, "reward": "", "backend": "tinker", **sizes})
    assert sum("batch_tokens" in str(problem) for problem in backend_problems(manifest, "train")) == refused


@pytest.mark.parametrize(("name", "device", "settings"), [("8B", "T4", {}), ("8B", "H100", FULL)])
def test_what_cannot_fit_gets_the_least_and_is_said_not_to(name, device, settings, planned):
    run, plan = planned(name, device, settings)
    assert not run.fits(plan) and plan.cache_bytes > 0 and plan.stored_fraction == 0


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "qwen3_5"])
def test_the_estimate_of_activations_is_near_what_autograd_saves(name, tmp_path, monkeypatch):
    wide = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 2, "num_key_value_heads": 1}
    wide |= {
        "head_dim": 128,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "moe_intermediate_size": 96,
    }
    kind, sizes = tiny.ARCHITECTURES[name]
    monkeypatch.setitem(
        tiny.ARCHITECTURES, name, (kind, {key: wide.get(key, size) for key, size in sizes.items()})
    )
    engine = make_engine(tiny.save_model(name, tmp_path), dtype="bfloat16")
    backbone, context = engine.backbone, ForwardContext(spans_for_all_rows(engine.learner.adapter))

    def saved(tokens):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            backbone.hidden_states([5] * tokens, [Segment(np.arange(tokens), tokens)], context)
        return sum(sizes.values())

    run = MemoryEstimate(engine.manifest, 64, "cpu", 1e9)
    assert 0.9 < (run.activations(64, 1) - run.activations(64, 0)) / (saved(128) - saved(64)) < 1.3
    assert (
        run.sizes.state_bytes == backbone.state_bytes
        and 2 * run.sizes.kv_cache_width == backbone.kv_bytes_per_token
    )


def cached_tensor(engine):
    asyncio.run(sample(engine.sampler, [5, 6, 7]))
    return weakref.ref(next(iter(engine.sampler.model_runner.scheduler.executor.kv_cache._tensors.values())))


def test_a_device_that_is_too_small_gets_checkpointing_and_the_same_gradient(models, monkeypatch, caplog):
    model = models("gpt2")
    engines, calls = [make_engine(model, micro_batch_tokens=None)], []
    for query in ("accelerator_memory", "available_memory"):
        monkeypatch.setattr(device_defaults, query, lambda _: 1 << 20)
    with caplog.at_level(logging.INFO, "sapwood"):
        engines.append(make_engine(model, micro_batch_tokens=None))
    assert (
        engines[0].plan.micro_batch_tokens == 1024
        and "128 with 100% of the layers checkpointed" in caplog.text
    )
    for engine in engines:
        engine.backbone.decoder.h[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
        calls.clear()
        asyncio.run(engine.learner.accumulate(random_examples(0)[:1], episode_level_loss))
    assert len(calls) == 2
    torch.testing.assert_close(
        *(take_gradient(each.learner.parameters.items()) for each in engines), atol=1e-4, rtol=1e-4
    )


def test_a_kept_cache_is_freed_when_memory_runs_out_before_micro_batches_shrink(models, monkeypatch, caplog):
    monkeypatch.setattr(
        device_defaults, "plan_memory", lambda *_: MemoryPlan(1 << 20, 64, 64, keeps_cache=True)
    )
    engine = make_engine(models("gpt2"))
    tensor = cached_tensor(engine)

    def run_out_beside_the_cache(*_):
        if torch.is_grad_enabled() and tensor() is not None:
            raise torch.OutOfMemoryError

    asyncio.run(engine.free_kv_cache())
    asyncio.run(engine.learner.accumulate(random_examples(0), episode_level_loss))
    assert tensor() is not None
    engine.backbone.decoder.h[0].register_forward_hook(run_out_beside_the_cache)
    gc.disable()  # the memory must come back at once
    try:
        asyncio.run(engine.learner.accumulate(random_examples(0), episode_level_loss))
    finally:
        gc.enable()
    assert "KV cache is now freed" in caplog.text and "micro-batches now" not in caplog.text


def test_on_an_accelerator_a_cache_that_takes_turns_is_freed_for_any_work_of_the_learner(
    model, accelerator, monkeypatch
):
    monkeypatch.setattr(device_defaults, "plan_memory", lambda *_: MemoryPlan(1 << 24, 64, 64))
    engine = make_engine(model, device=accelerator)
    tensor = cached_tensor(engine)
    asyncio.run(engine.learner.score([example.trace for example in random_examples(0)]))
    assert tensor() is None
