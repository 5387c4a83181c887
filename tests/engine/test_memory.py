"""Each way of saving memory leaves the update as it was."""

import asyncio
import logging

import peft
import pytest
import torch
import transformers
from support.naive import assert_matches_reference, chain, episode_level_loss, random_examples
from support.tiny import make_engine, sample, take_gradient, trace_of

from sapwood import InputError, RunError
from sapwood.core.learning import AdamStep, Example, LossOutput
from sapwood.engine.model.activation_checkpointing import decoder_layers
from sapwood.engine.model.experts import expert_weights, is_fused_experts
from sapwood.engine.model.export import write_export
from sapwood.engine.model.lora import is_linear
from sapwood.engine.offload import OffloadedTensor

LORA = {"rank": 4, "alpha": 8}
DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")],
    ),
]


def gradient(engine, examples=None, loss=episode_level_loss):
    asyncio.run(engine.learner.accumulate(examples or random_examples(4), loss))
    return take_gradient(engine.learner.parameters.items()).cpu()


def trained(engine, folder):
    async def run():
        for seed in range(3):
            await engine.learner.accumulate(random_examples(seed), episode_level_loss)
            await engine.learner.step(AdamStep(0.01, eps=1e-3))
            await engine.learner.save(folder)
            await engine.learner.load(folder)
        await engine.learner.publish(1)
        return [token.logprob for token in await sample(engine.sampler, [5, 6, 7])]

    return asyncio.run(run()), engine.learner.parameters


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "lora", "offload"),
    [
        ("sinks", LORA, ["activations", "optimizer", "parameters"]),
        ("gpt2", None, ["activations", "optimizer"]),
    ],
)
def test_offloading_changes_no_update(name, lora, offload, device, models, tmp_path):
    settings = {"lora": lora, "device": device, "dtype": "float32"}
    plain, saving = (make_engine(models(name), offload=offloaded, **settings) for offloaded in ([], offload))
    torch.testing.assert_close(trained(saving, tmp_path), trained(plain, tmp_path), atol=1e-4, rtol=1e-4)
    assert all(isinstance(moment, OffloadedTensor) for moment in saving.learner._optimizer._moments.values())
    held = [
        parameter.untyped_storage().nbytes()
        for layer in decoder_layers(saving.backbone.decoder)
        for parameter in layer.parameters()
    ]
    assert (max(held) == 4) == ("parameters" in offload)


@pytest.mark.parametrize(
    ("checkpointing", "budget", "again"),
    [("auto", 20, 0), ("auto", 15, 1), ("auto", 14, 2), (True, 20, 2), (False, 1, 0)],
)
def test_the_plain_path_checkpoints_as_many_layers_as_the_budget_needs(checkpointing, budget, again, model):
    settings = {"checkpointing": checkpointing, "micro_batch_tokens": budget, "attention": "plain"}
    engine, calls = make_engine(model, **settings), []
    for layer in decoder_layers(engine.backbone.decoder):
        layer.self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    gradient(engine, [Example(chain(21))])
    assert len(calls) == 2 + again


def with_memory_limit(tokens, engine):
    """A pass of more fails in its backward half, when the last layer has its gradient already."""

    def run_out(grad):
        if grad.shape[1] > tokens:
            torch.empty(1 << 60, dtype=torch.uint8)

    def watch(_module, _inputs, output):
        if output.requires_grad:
            output.register_hook(run_out)

    decoder_layers(engine.backbone.decoder)[0].register_forward_hook(watch)
    return engine


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_a_step_that_runs_out_of_memory_gets_the_same_gradient_in_smaller_micro_batches(lora, model, caplog):
    actual = []
    for limit in (1000, 30):
        engine = with_memory_limit(limit, make_engine(model, lora=lora))
        with caplog.at_level(logging.WARNING):
            asyncio.run(engine.learner.accumulate([Example(chain(9))], episode_level_loss))
            actual.append(gradient(engine, random_examples(4) + random_examples(5)))
        assert ("Memory ran out" in caplog.text) == (limit == 30)
    torch.testing.assert_close(*actual, atol=1e-4, rtol=1e-4)


def test_a_sequence_that_runs_out_of_memory_is_cut_into_passes(model):
    actual, expected = (
        gradient(with_memory_limit(limit, make_engine(model)), [Example(chain(41))]) for limit in (7, 40)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("attention", "limit"), [("plain", 30), ("tree", 0)])
def test_a_sequence_that_can_never_fit_is_named_and_leaves_no_gradient(attention, limit, model):
    engine = with_memory_limit(limit, make_engine(model, attention=attention))
    with pytest.raises(RunError, match=r"40 tokens ran out of memory.*sapwood estimate"):
        gradient(engine, [Example(chain(41))])
    assert all(parameter.grad is None for parameter in engine.learner.parameters.values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
@pytest.mark.parametrize(("dtype", "error"), [("bfloat16", 0.08), ("float16", 0.01)])
def test_half_precision_is_near_the_exact_gradient_and_agrees_with_its_sampler(
    dtype, error, lora, device, model
):
    engine = make_engine(model, lora=lora, dtype=dtype, device=device)
    actual, exact = gradient(engine), gradient(make_engine(model, lora=lora))
    assert 0 < (actual - exact).norm() < error * exact.norm() and actual.dtype == torch.float32
    trace = trace_of([5, 6, 7], asyncio.run(sample(engine.sampler, [5, 6, 7])))
    assert asyncio.run(engine.learner.score([trace]))[0] == pytest.approx(trace.logprobs, abs=error)


@pytest.mark.parametrize("size", [1e-8, 1e4])
def test_float16_neither_loses_a_small_gradient_nor_overflows_on_a_large_one(size, model):
    def loss(batch):
        return LossOutput(batch.logprobs * size)

    actual, exact = (gradient(make_engine(model, dtype=dtype), loss=loss) for dtype in ("float16", "float32"))
    assert (actual - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("size", [torch.nan, 1e7])
def test_float16_keeps_learning_after_an_extreme_gradient(size, model):
    engine = make_engine(model, dtype="float16")
    before = gradient(engine, loss=lambda batch: LossOutput(batch.logprobs * 1e-6))
    wild = gradient(engine, loss=lambda batch: LossOutput(batch.logprobs * size))
    after = gradient(engine, loss=lambda batch: LossOutput(batch.logprobs * 1e-6))
    assert wild.isfinite().all() == (size > 0) and (after - before).norm() < 0.01 * before.norm()


def test_a_model_that_is_published_in_4_bits_merges_and_refuses_full_tuning(model, tmp_path):
    backbone = make_engine(model, quantize="nf4").backbone
    backbone.model.save_pretrained(tmp_path / "small")
    backbone.files.save(tmp_path / "small")
    engine = make_engine(tmp_path / "small")
    asyncio.run(engine.learner.save(tmp_path))
    write_export(engine.manifest.model, tmp_path, tmp_path / "merged", merge=True)
    merged = make_engine(tmp_path / "merged", lora=None)
    actual, expected_scores = (
        asyncio.run(variant.learner.score([chain(9)]))[0] for variant in (merged, engine)
    )
    assert actual == pytest.approx(expected_scores, abs=1e-4)
    with pytest.raises(InputError, match="only an adapter"):
        make_engine(tmp_path / "small", lora=None)


def test_qlora_equals_peft_on_bitsandbytes(model, tmp_path):
    engine = make_engine(model, quantize="nf4", micro_batch_tokens=8)
    quantization_config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        model, quantization_config=quantization_config, device_map="cpu"
    )
    asyncio.run(engine.learner.save(tmp_path))
    assert_matches_reference(
        engine, peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True).train(), [0]
    )
    assert (
        engine.backbone.uses_tree_attention
        and engine.backbone.decoder.layers[0].mlp.up_proj.weight.nbytes == 48 * 32 / 2
    )


@pytest.mark.parametrize("name", ["qwen3_moe", "sinks"])
def test_quantized_experts_equal_their_rounded_weights(name, models, tmp_path):
    from bitsandbytes import functional

    engine = make_engine(models(name), quantize="nf4")
    reference = transformers.AutoModelForCausalLM.from_pretrained(models(name), attn_implementation="eager")
    modules = [*reference.model.modules()]
    stacked = [
        weights for module in filter(is_fused_experts, modules) for weights in expert_weights(module).values()
    ]
    for weight in [module.weight for module in modules if is_linear(module)] + [
        weight for own in stacked for weight in own
    ]:
        packed = functional.quantize_4bit(
            weight.data.contiguous(), quant_type="nf4", compress_statistics=True
        )
        weight.data.copy_(functional.dequantize_4bit(*packed))
    asyncio.run(engine.learner.save(tmp_path))
    assert_matches_reference(
        engine, peft.PeftModel.from_pretrained(reference, tmp_path, is_trainable=True), [0]
    )
    assert engine.backbone.decoder.layers[0].mlp.experts.down_proj.untyped_storage().nbytes() == 4


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"quantize": "nf4", "lora": None}, "only frozen weights"),
        ({"offload": ["parameters"], "quantize": "nf4"}, "cannot be offloaded"),
        ({"offload": ["activations"], "checkpointing": False}, "needs checkpointing"),
        ({"quantize": "nf4", "parallel": "fsdp"}, "cannot shard quantized"),
    ],
)
def test_settings_that_cannot_hold_together_are_refused(settings, said, model):
    with pytest.raises(InputError, match=said):
        make_engine(model, **settings)
