"""Trees that take several passes: the plain gradient, for no more work or memory than they need."""

import asyncio
import weakref

import pytest
import torch
from support.naive import assert_matches_reference, episode_level_loss
from support.second_device import count_waits
from support.tiny import make_engine, reference_of, take_gradient
from support.trees import group, rewritten_conversation

from sapwood.core.learning import Example, LossOutput
from sapwood.engine.attention.pass_boundary import StoredPass
from sapwood.engine.learner import tree_walk
from sapwood.engine.model.activation_checkpointing import decoder_layers
from sapwood.training.algorithms.grpo import GRPO


def watch_passes(engine):
    """Return a list that gets each forward pass's tokens, and whether it has gradients."""
    passes = []
    engine.backbone.decoder.register_forward_hook(
        lambda _, __, output: passes.append((output[0].shape[1], torch.is_grad_enabled()))
    )
    return passes


def accumulate(engine, traces):
    examples = [Example(trace, advantage=number - 2.5) for number, trace in enumerate(traces)]
    return asyncio.run(engine.learner.accumulate(examples, episode_level_loss))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("softcap", {"checkpointing": True}),
        ("sinks", {"lora": None}),
        ("deepseek_v3", {"offload": ["activations"]}),
        ("llama", {"lora": {"rank": 4, "targets": ["layers.0.self_attn.v_proj"]}}),
        ("llama", {"lora": {"rank": 4, "targets": ["lm_head"]}}),
    ],
)
def test_a_tree_that_is_cut_anywhere_has_the_plain_gradient(name, settings, models, tmp_path):
    engine = make_engine(models(name), micro_batch_tokens=5, **settings)
    assert_matches_reference(engine, reference_of(engine, models(name), tmp_path), [1])


def test_a_layer_that_is_called_twice_inherits_the_keys_of_each_call(model):
    gradients = []
    for budget in (7, 1024):
        engine = make_engine(model, micro_batch_tokens=budget, checkpointing=True)
        layers = engine.backbone.decoder.layers
        layers.extend([*layers])
        engine.backbone.decoder.config.num_hidden_layers = 4
        accumulate(engine, group(12, 3, size=3))
        gradients.append(take_gradient(engine.learner.parameters.items()))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_float16_scales_the_gradients_that_cross_between_passes(model):
    gradients = []
    for dtype, budget in (("float16", 8), ("float32", 1024)):
        learner = make_engine(model, dtype=dtype, micro_batch_tokens=budget).learner
        examples = [Example(trace, weight=1e-8) for trace in group(20, 4, size=3)]
        asyncio.run(learner.accumulate(examples, lambda batch: LossOutput(batch.logprobs)))
        gradients.append(take_gradient(learner.parameters.items()))
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()


def test_a_prompt_runs_twice_and_its_replies_once(model):
    engine, traces = make_engine(model, micro_batch_tokens=32), group(80, 17, size=4)
    passes, prompt = watch_passes(engine), [(32, False), (32, False), (16, False)]
    assert accumulate(engine, traces).tokens_computed == 80 + 4 * 16
    assert passes == [*prompt, (32, True), (32, True), (16, True), (32, True), (32, True)]
    passes.clear()
    asyncio.run(engine.learner.score(traces))
    asyncio.run(engine.learner.measure([*map(Example, traces)], episode_level_loss))
    assert passes == [*prompt, (32, False), (32, False)] * 2


def test_only_the_last_branch_of_a_long_episode_runs_once(model):
    engine = make_engine(model, micro_batch_tokens=16)
    passes = watch_passes(engine)
    assert accumulate(engine, [rewritten_conversation(3, 16, 17)]).tokens_computed == 6 * 16
    assert sorted(passes) == [(16, False)] * 5 + [(16, True)] * 6


@pytest.mark.parametrize(("offload", "most"), [([], 48), (["activations"], 0)])
def test_only_one_groups_keys_are_held_at_a_time(offload, most, model, monkeypatch):
    engine, alive, held = make_engine(model, micro_batch_tokens=16, offload=offload), weakref.WeakSet(), []
    monkeypatch.setattr(
        tree_walk, "StoredPass", lambda *args: alive.add(stored := StoredPass(*args)) or stored
    )

    def tokens_on_device(stored):
        return max(map(len, filter(torch.is_tensor, stored._tensors.values())), default=0)

    decoder_layers(engine.backbone.decoder)[-1].register_forward_hook(
        lambda *_: held.append(sum(map(tokens_on_device, alive)))
    )
    accumulate(engine, [trace for seed in range(3) for trace in group(48, 7, size=3, seed=seed)])
    assert max(held) == most and not alive


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_walk_of_many_passes_waits_for_the_device_once(name, models, second_device):
    gradients, examples = [], [*map(Example, [*group(30, 6, size=4), rewritten_conversation(2, 9, 12)])]
    for device, budget in (("cpu", 1024), ("cuda", 12)):
        learner = make_engine(models(name), device=device, dtype="float32", micro_batch_tokens=budget).learner
        with count_waits() as waits:
            asyncio.run(learner.accumulate(examples, GRPO().policy_loss))
        gradients.append(take_gradient(learner.parameters.items()).cpu())
    assert waits.total() == 1, waits
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("prompt", "budget"), [(2000, 256), pytest.param(20_000, 1024, marks=pytest.mark.outside)]
)
def test_a_group_on_a_long_prompt_is_computed_once_with_the_plain_gradient(prompt, budget, models, tmp_path):
    engine, traces = make_engine(models("long"), micro_batch_tokens=budget), group(prompt, 200)
    passes, reference = watch_passes(engine), reference_of(engine, models("long"), tmp_path)
    reference.set_attn_implementation("sdpa")
    for number, trace in enumerate(traces):
        ids = torch.tensor(trace.tokens)
        logits = reference(ids[None, :-1], logits_to_keep=200).logits[0]
        logprobs = logits.log_softmax(-1)[range(200), ids[prompt:]]
        ((2.5 - number) * logprobs * torch.cos(logprobs.sum() / 10)).sum().backward()

    assert accumulate(engine, traces).tokens_computed == prompt + 8 * 199
    actual, expected = map(take_gradient, (engine.learner.parameters.items(), reference.named_parameters()))
    assert (actual - expected).norm() < 1e-3 * expected.norm() and max(passes)[0] <= budget
