"""Mixtures of experts: their adapters, the sampler's routing in the learner, and their balance."""

import asyncio
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from support.naive import assert_matches_reference, chain, random_examples
from support.tiny import make_engine, reference_of, sample, shake, take_gradient, trace_of
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from sapwood import InputError
from sapwood.core.learning import Example, LossOutput
from sapwood.engine.learner.learner import BuiltinLearner
from sapwood.engine.model.adapter import spans_for_all_rows
from sapwood.engine.model.experts import passes_check
from sapwood.engine.model.export import write_export
from sapwood.engine.model.forward_context import ForwardContext
from sapwood.torch_compat import grouped_mm_kernel
from sapwood.training.algorithms.sft import SFT

MIXTURES = ["qwen3_moe", "sinks", "deepseek_v3", "nemotron_h"]
PROMPT = [5, 6, 7, 8, 9, 10]


def test_no_tensor_of_an_experts_size_is_made_in_either_direction(models):
    backbone = (engine := make_engine(models("qwen3_moe"), attention="plain")).backbone
    weights = {parameter.untyped_storage().data_ptr() for parameter in backbone.model.parameters()}
    shapes = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            made = function(*args, **kwargs or {})
            if isinstance(made, torch.Tensor) and made.untyped_storage().data_ptr() not in weights:
                shapes.add(tuple(made.shape[-2:]))
            return made

    with Watch():
        backbone.hidden_states(
            PROMPT, [], ForwardContext(spans_for_all_rows(engine.learner.adapter))
        ).sum().backward()
    assert (4, 16) in shapes and not {(32, 32), (32, 16), (16, 32)} & shapes
    assert all(
        parameter.grad.any() for name, parameter in engine.learner.parameters.items() if "experts" in name
    )


@pytest.mark.parametrize(
    ("name", "lora"), [("qwen3_moe", {"rank": 4}), ("sinks", {"rank": 4}), ("qwen3_moe", None)]
)
def test_the_grouped_kernel_gives_the_same(name, lora, models, tmp_path, monkeypatch):
    kernel = grouped_mm_kernel(torch.device("cpu"))
    monkeypatch.setattr("sapwood.engine.model.experts.choose_kernel", lambda *_: kernel)
    engine = make_engine(models(name), lora=lora)
    assert "forward" in vars(engine.backbone.decoder.layers[0].mlp.experts)
    assert_matches_reference(engine, reference_of(engine, models(name), tmp_path), [2])


def test_a_grouped_kernel_that_is_wrong_only_in_its_gradient_or_that_fails_is_refused(caplog):
    kernel = grouped_mm_kernel(cpu := torch.device("cpu"))

    def wrong_gradient(rows, weights, offs):
        return kernel(rows, 2 * weights - weights.detach(), offs=offs)

    with torch.inference_mode():
        assert [passes_check(each, cpu, torch.float32) for each in (kernel, wrong_gradient, None)] == [
            True,
            False,
            False,
        ]
    assert caplog.text.count("is not used") == 2


def test_adapters_in_one_batch_keep_to_their_own_rows(models):
    backbone = (engine := make_engine(models("qwen3_moe"))).backbone
    other = backbone.lora_layers.new_adapter(backbone.files.settings.lora, 1)
    shake(other, 1)
    asyncio.run(BuiltinLearner(backbone, other, 64, "other").publish(0))

    async def sampled(*names):
        actual = await asyncio.gather(*(sample(engine.sampler, PROMPT, 4, adapter=name) for name in names))
        engine.sampler.free_kv_cache()
        return [[token.logprob for token in tokens] for tokens in actual]

    names = ("policy", "other", None)
    alone = np.array([asyncio.run(sampled(name))[0] for name in names])
    assert (
        np.array(asyncio.run(sampled(*names))) == pytest.approx(alone, abs=1e-5) and len({*alone[:, 0]}) == 3
    )


@pytest.mark.parametrize("name", ["qwen3_moe", "sinks"])
def test_an_adapter_goes_to_peft_and_back_and_merges(name, models, tmp_path):
    config = peft.LoraConfig(
        r=4,
        lora_alpha=8,
        target_modules=[],
        target_parameters=["experts.gate_up_proj"],
        init_lora_weights=False,
    )
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(models(name)), config)
    theirs.save_pretrained(tmp_path / "theirs")
    engine, trace = make_engine(models(name)), chain(9)
    shake(engine.learner.adapter, 0, 0)
    asyncio.run(engine.learner.init_weights_from(tmp_path / "theirs"))
    asyncio.run(engine.learner.save(tmp_path))
    write_export(engine.manifest.model, tmp_path, tmp_path / "merged", merge=True)
    [scores], ids = asyncio.run(engine.learner.score([trace])), torch.tensor([trace.tokens])
    for model in (theirs, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        expected = model(ids).logits[0].log_softmax(-1)[range(8), ids[0, 1:]]
        assert scores == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", MIXTURES)
def test_the_learner_replays_the_samplers_routing_though_its_routers_changed(name, models):
    engine = make_engine(models(name), checkpointing=True)
    asyncio.run(sample(engine.sampler, PROMPT[:4]))  # so that some of the routing comes from the cache
    trace = trace_of(PROMPT, asyncio.run(sample(engine.sampler, PROMPT, 6, routing=True)))
    assert all(trace.routing[:-1]) and not trace.routing[-1]
    assert asyncio.run(engine.learner.score([trace]))[0] == pytest.approx(trace.logprobs, abs=1e-4)
    given = []
    for name, module in engine.backbone.model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, args: given.append(args[1].numpy()))
        elif name.endswith((".gate", ".router")):
            module.weight.neg_()
    recorded = np.frombuffer(b"".join(trace.routing), np.int16).reshape(11, *engine.backbone.routers.shape)
    asyncio.run(engine.learner.accumulate([Example(trace)], SFT().compute_loss))
    by_layer = [*recorded.swapaxes(0, 1)]
    assert np.array_equal(given, by_layer + by_layer[::-1])  # each is computed again, going back
    given.clear()
    asyncio.run(engine.learner.score([replace(trace, routing=())]))
    assert not np.array_equal(given, by_layer)
    given.clear()
    asyncio.run(BuiltinLearner(engine.backbone, engine.learner.adapter, 4).score([trace]))
    assert np.array_equal([np.vstack(given[at :: len(by_layer)]) for at in range(len(by_layer))], by_layer)


def test_replaying_the_routers_own_choice_changes_no_gradient(models):
    engine, gradients = make_engine(models("deepseek_v3"), lora=None), []
    trace = trace_of(PROMPT, asyncio.run(sample(engine.sampler, PROMPT, 6, routing=True)))
    for variant in (trace, replace(trace, routing=())):
        asyncio.run(engine.learner.accumulate([Example(variant)], SFT().compute_loss))
        gradients.append(take_gradient(engine.learner.parameters.items()))
    torch.testing.assert_close(*gradients)


def zero_loss(batch):
    return LossOutput(batch.logprobs * 0)


def test_the_load_balancing_loss_equals_transformers_for_each_sequence_and_layer(models):
    engine, trace = make_engine(models("qwen3_moe"), lora=None, experts={"balance": 0.3}), chain(12)
    reference = reference_of(engine, models("qwen3_moe"), None)
    logits = reference(torch.tensor([trace.tokens[:-1]]), output_router_logits=True).router_logits
    expected = sum(load_balancing_loss_func((logit,), 5, 2) for logit in logits) / len(logits)
    (0.3 * expected + 0 * sum(parameter.sum() for parameter in reference.parameters())).backward()
    report = asyncio.run(engine.learner.accumulate([Example(trace, weight=1 / 11)], zero_loss))
    assert report.metrics["expert_balance"] == pytest.approx(expected.item())
    torch.testing.assert_close(
        take_gradient(engine.learner.parameters.items()), take_gradient(reference.named_parameters())
    )


def test_the_load_balancing_loss_does_not_depend_on_the_micro_batches(models):
    actual = []
    for budget in (4, 1024):
        learner = make_engine(models("sinks"), micro_batch_tokens=budget, experts={"balance": 1}).learner
        report = asyncio.run(learner.accumulate(random_examples(3), zero_loss))
        actual.append((report.metrics, take_gradient(learner.parameters.items())))
    torch.testing.assert_close(*actual, atol=1e-5, rtol=1e-4)
    assert actual[0][1].any()


def test_a_dense_model_has_nothing_to_balance(model):
    with pytest.raises(InputError, match=r"model\.experts\.balance: .* has no experts"):
        make_engine(model, experts={"balance": 0.01})
