"""A learner that reuses the sampler's work, against transformers and PEFT, which compute everything."""

import asyncio
import logging

import pytest
import torch
from support.naive import episode_level_loss, naive_logprobs
from support.tiny import make_engine, reference_of, sample, shake, take_gradient

from sapwood.core.learning import Example
from sapwood.engine.cpu import matmul
from sapwood.engine.cpu.projection import Projection
from sapwood.gateway.token_tree.tree import ROOT, TokenTree

pytestmark = pytest.mark.skipif(not matmul.can_prepack(torch.zeros(1)), reason="needs oneDNN on x86")


@pytest.fixture
def products(monkeypatch):
    """The width of the output of each forward product with a packed weight, in oneDNN or in a C kernel."""
    seen, product, project = [], matmul.onednn_linear, Projection.forward

    def counted(rows, weight, *rest):
        seen.extend([weight.shape[0]] * weight.is_mkldnn)
        return product(rows, weight, *rest)

    def projected(projection, *args):
        is_qkv = "self_attn.q_proj" in projection._parts[0][0]  # which a fused layer always computes
        seen.extend([] if is_qkv else [projection.outputs])
        return project(projection, *args)

    monkeypatch.setattr(matmul, "onednn_linear", counted)
    monkeypatch.setattr(Projection, "forward", projected)
    return seen


def rollout(engine, cache_activations=True):
    """Two-turn episodes that share an opening."""

    async def episode(seed):
        tree, prompt = TokenTree(), []
        node = ROOT
        for message in ([5, 6, 7, 8 + seed % 2], [11, 12]):
            node, prompt = tree.extend(node, message), prompt + message
            for token in await sample(
                engine.sampler, prompt, 4, seed=seed, cache_activations=cache_activations
            ):
                node, prompt = tree.add_sampled(node, token), [*prompt, token.id]
        return Example(tree.trace(), advantage=seed - 2.5)

    async def group():
        return await asyncio.gather(*map(episode, range(6)))

    examples = asyncio.run(group())
    engine.sampler.free_kv_cache()
    return examples


def reuses_activations(engine, model, folder, examples, products):
    """Whether it computed no layer's product. Its gradient must be right either way."""
    reference = reference_of(engine, model, folder)
    for example in examples:
        logprobs = naive_logprobs(reference, example.trace, 1.0)
        (-example.advantage * logprobs * torch.cos(logprobs.sum() / 10)).sum().backward()
    products.clear()
    asyncio.run(engine.learner.accumulate(examples, episode_level_loss))
    actual, expected = map(take_gradient, (engine.learner.parameters.items(), reference.named_parameters()))
    assert (actual - expected).norm() < 1e-4 * expected.norm()
    return set(products) <= {engine.backbone.head.vocab_size}


@pytest.mark.parametrize(
    ("name", "budget"), [("llama", 1024), ("gpt2", 1024), ("softcap", 5), ("sliding", 3), ("qwen3_5", 5)]
)
def test_each_step_reuses_its_own_sampling_for_the_same_gradient(name, budget, models, tmp_path, products):
    engine = make_engine(models(name), micro_batch_tokens=budget)
    for step in (1, 2):
        rollout(engine, cache_activations=False)
        assert reuses_activations(engine, models(name), tmp_path, rollout(engine), products)
        shake(engine.learner.adapter, step)
        asyncio.run(engine.learner.publish(step))


@pytest.mark.parametrize("is_reused", [True, False])
def test_products_that_are_large_enough_for_onednn_give_the_same_gradient(
    is_reused, model, tmp_path, products, monkeypatch, without_c_kernels
):
    monkeypatch.setattr(matmul, "_LARGE_CELLS", 0)
    engine = make_engine(model)
    assert reuses_activations(engine, model, tmp_path, rollout(engine, is_reused), products) == is_reused


def test_layers_below_the_first_adapted_one_are_not_differentiated(model, tmp_path, products):
    engine = make_engine(model, lora={"rank": 4, "targets": ["layers.1.mlp.down_proj"]})
    examples, seen = rollout(engine), []
    for layer in engine.backbone.decoder.layers:
        layer.register_forward_hook(lambda *call: seen.append(call[2].requires_grad))
    assert reuses_activations(engine, model, tmp_path, examples, products)
    assert seen == [False, True]


def test_without_checkpointing_what_was_evicted_is_computed_within_the_budget(model, monkeypatch):
    engine = make_engine(model, sampler={"cache_gb": 2e-5}, micro_batch_tokens=16, checkpointing=False)
    examples, sizes, hidden = rollout(engine), [], engine.backbone.hidden_states
    monkeypatch.setattr(
        engine.backbone, "hidden_states", lambda *args: sizes.append(len(states := hidden(*args))) or states
    )
    asyncio.run(engine.learner.accumulate(examples, episode_level_loss))
    assert 0 < max(sizes) <= 16


def test_nothing_is_reused_once_the_weights_have_moved(model, tmp_path, products):
    engine = make_engine(model)
    examples = rollout(engine)
    shake(engine.learner.adapter, 1)
    assert not reuses_activations(engine, model, tmp_path, examples, products)


@pytest.mark.parametrize("sampler", [{"keep_gb": 0}, {"cache_gb": 2e-5}], ids=["off", "evicted"])
def test_what_was_not_cached_is_computed(sampler, model, tmp_path, products):
    engine = make_engine(model, sampler=sampler)
    assert not reuses_activations(engine, model, tmp_path, rollout(engine), products)


def test_a_step_that_does_not_fit_frees_the_cache_and_says_so(model, tmp_path, products, caplog):
    engine = make_engine(model, sampler={"keep_gb": 5e-5})
    with caplog.at_level(logging.INFO, "sapwood"):
        assert not reuses_activations(engine, model, tmp_path, rollout(engine), products)
    assert "sampler.keep_gb" in caplog.text and not engine.backbone.activation_cache.tables


def test_only_the_packed_copy_of_a_layers_weight_stays_in_memory(model):
    weight = make_engine(model).backbone.decoder.layers[0].mlp.up_proj.weight
    assert weight.untyped_storage().nbytes() == 4
