"""The LM head in half precision with float32 results, against whole float64 logits."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.naive import episode_level_loss, random_examples
from support.tiny import make_engine, sample, take_gradient, trace_of

from sapwood.engine.model.half_matmul import supports_half_linear
from sapwood.engine.model.lm_head import LMHead

CPU = torch.device("cpu")


@pytest.fixture
def give_cpu():
    """Gives the CPU a kernel for `torch.mm(..., out_dtype=)`, which torch has for GPUs only."""
    library = torch.library.Library("aten", "IMPL")

    def exact(left, right, out_dtype):
        assert left.dtype == right.dtype != out_dtype
        with torch.autocast("cpu", enabled=False):
            return left.to(out_dtype) @ right.to(out_dtype)

    supports_half_linear.cache_clear()
    yield lambda kernel=exact: library.impl("mm.dtype", kernel, "CPU")
    library._destroy()
    supports_half_linear.cache_clear()


def head_of(weight, dtype):
    layer, config = SimpleNamespace(weight=weight), SimpleNamespace(get_text_config=object)
    return LMHead(
        SimpleNamespace(get_output_embeddings=lambda: layer, config=config, base_model=None), False, dtype
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_trained", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("confidence", [0.0, 0.35], ids=["unsure", "sure"])
def test_logprobs_are_exact_and_even_a_sure_tokens_gradient_survives(confidence, is_trained, dtype, give_cpu):
    give_cpu()
    generator, rows = torch.Generator().manual_seed(0), np.arange(12)
    weight = 6 * torch.nn.functional.normalize(torch.randn(50, 32, generator=generator))
    hidden = (0.05 * torch.randn(12, 32, generator=generator) + confidence * weight[:12]).to(dtype)
    weight = weight.requires_grad_() if is_trained else weight.to(dtype)
    head = head_of(weight, dtype)
    assert head.weight is weight
    exact = [part.detach().to(dtype).double().requires_grad_() for part in (hidden, weight)]
    expected = (exact[0] @ exact[1].T).log_softmax(-1).diagonal()
    actual = head.logprobs(hidden.requires_grad_(), rows, rows, 1.0)
    assert (expected.exp().median() > 0.99) == bool(confidence)
    for logprobs in (actual, head.logits(hidden).log_softmax(-1).diagonal()):
        torch.testing.assert_close(logprobs, expected.float(), atol=1e-5, rtol=0)
    torch.autograd.backward([actual.sum(), expected.sum()])
    assert ((hidden.grad - exact[0].grad).norm(dim=1) < 0.02 * exact[0].grad.norm(dim=1)).all()
    assert not is_trained or (weight.grad - exact[1].grad).norm() < 0.005 * exact[1].grad.norm()


@pytest.mark.parametrize("lora", [{"rank": 4, "targets": ["lm_head", "v_proj"]}, None], ids=["lora", "full"])
def test_an_engine_with_a_half_precision_head_agrees_with_its_sampler_and_with_float32(lora, model, give_cpu):
    give_cpu()
    half, exact = engines = [make_engine(model, lora=lora, dtype=dtype) for dtype in ("bfloat16", "float32")]
    assert (
        half.backbone.head.weight is half.backbone.model.lm_head.weight and half.backbone.uses_tree_attention
    )
    trace = trace_of([5, 6, 7], asyncio.run(sample(half.sampler, [5, 6, 7])))
    assert asyncio.run(half.learner.score([trace]))[0] == pytest.approx(trace.logprobs, abs=0.05)
    for engine in engines:
        asyncio.run(engine.learner.accumulate(random_examples(4), episode_level_loss))
    actual, expected = (take_gradient(engine.learner.parameters.items()) for engine in (half, exact))
    assert (actual - expected).norm() < 0.08 * expected.norm()


@pytest.mark.parametrize(
    "kernel", [None, lambda left, right, dtype: (left @ right).to(dtype)], ids=["none", "rounds"]
)
def test_a_product_that_is_missing_or_rounds_its_results_gives_way_to_float32(kernel, give_cpu):
    if kernel:
        give_cpu(kernel)
    assert head_of(torch.ones(5, 8, dtype=torch.bfloat16), torch.bfloat16).weight.dtype == torch.float32
