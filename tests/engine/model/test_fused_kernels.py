"""Which modules get a fused kernel, with stand-ins for Liger's on a CPU."""

import copy
from collections import Counter
from importlib.util import find_spec

import pytest
import torch
import transformers
from support.tiny import SIZES
from torch.nn.functional import silu

from sapwood.engine.model.fused_kernels import (
    FusedKernels,
    apply_gpu_kernels,
    apply_kernels,
    torch_rms_norm,
)

CPU = torch.device("cpu")
TOKENS = torch.arange(12)[None]


def make_decoder(kind, **settings):
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, vocab_size=16, **ids, **SIZES, **settings)
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(config).eval()


def replace_weights(decoder):
    generator = torch.Generator().manual_seed(1)
    weights = {
        name: torch.randn(tensor.shape, generator=generator) / 4
        for name, tensor in decoder.state_dict().items()
    }
    decoder.load_state_dict(weights, assign=True)
    return decoder


def stand_ins(calls):
    """Liger's formulas."""

    def rms_norm(inputs, weight, epsilon, offset, rounding, in_place):
        calls[offset, rounding] += 1
        normed = inputs.float() * torch.rsqrt(inputs.float().pow(2).mean(-1, keepdim=True) + epsilon)
        if rounding == "llama":
            return normed.to(inputs.dtype) * (offset + weight)
        return (normed * (offset + weight.float())).to(inputs.dtype)

    def silu_times(gate, up):
        calls["swiglu"] += 1
        return silu(gate) * up

    return FusedKernels(rms_norm, silu_times)


@pytest.mark.parametrize(
    ("kind", "names", "used"),
    [
        ("qwen3", ["Qwen3MLP", "Qwen3RMSNorm"], {(0, "llama"): 9, "swiglu": 2}),
        ("olmo2", ["Olmo2MLP", "Olmo2RMSNorm"], {(0, "gemma"): 9, "swiglu": 2}),
        ("gemma2", ["Gemma2RMSNorm"], {(1, "gemma"): 9}),
    ],
)
def test_a_fused_model_computes_the_same_with_weights_and_layers_replaced_later(kind, names, used):
    plain, calls = make_decoder(kind), Counter()
    fused = copy.deepcopy(plain)
    assert apply_kernels(stand_ins(calls), fused, CPU) == names
    assert [*fused.state_dict()] == [*plain.state_dict()]
    assert all(map(torch.equal, fused.parameters(), plain.parameters()))
    for decoder in (plain, fused):
        layer = replace_weights(decoder).layers[0].mlp.up_proj
        layer.forward = lambda inputs, layer=layer: 3 * inputs @ layer.weight.T
    calls.clear()
    torch.testing.assert_close(fused(TOKENS)[0], plain(TOKENS)[0])
    assert calls == used


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["qwen3", "olmo2", "gemma2"])
def test_torchs_own_norm_gives_the_plain_outputs_and_gradients(kind, dtype):
    plain = replace_weights(make_decoder(kind)).norm.to(dtype)
    fused, results = copy.deepcopy(plain), []
    assert apply_kernels(FusedKernels(torch_rms_norm), fused, CPU)
    inputs = torch.randn(5, SIZES["hidden_size"]).to(dtype).requires_grad_()
    for norm in (fused, plain):
        results.append(
            [output := norm(inputs), *torch.autograd.grad(output.sin().sum(), [inputs, norm.weight])]
        )
    torch.testing.assert_close(*results)


def test_modules_with_another_formula_are_left_alone():
    decoder = make_decoder("llama")
    first, second = decoder.layers
    first.mlp.act_fn.forward = lambda gate: silu(gate.clamp(max=7))

    class OtherRMSNorm(type(decoder.norm)):
        def forward(self, inputs):
            return (
                self.weight * inputs / (inputs.pow(2).mean(-1, keepdim=True).sqrt() + self.variance_epsilon)
            )

    decoder.norm = OtherRMSNorm(SIZES["hidden_size"])
    assert apply_kernels(stand_ins(Counter()), decoder, CPU) == ["LlamaMLP", "LlamaRMSNorm"]
    assert ["forward" in vars(module) for module in (first.mlp, decoder.norm, second.mlp)] == [
        False,
        False,
        True,
    ]


def test_a_kernel_that_fails_is_reported_and_not_used(caplog):
    def broken(*_):
        raise RuntimeError("too wide")

    kernels = FusedKernels(stand_ins(Counter()).rms_norm, broken)
    assert apply_kernels(kernels, make_decoder("llama"), CPU) == ["LlamaRMSNorm"]
    assert "LlamaMLP is not fused: too wide" in caplog.text


def test_a_norm_keeps_its_dtype_for_half_inputs_on_float32_weights():
    norm, calls = make_decoder("llama").norm, Counter()
    assert apply_kernels(stand_ins(calls), norm, CPU)
    calls.clear()
    assert norm(torch.ones(2, SIZES["hidden_size"], dtype=torch.bfloat16)).dtype == torch.float32
    assert not calls


def test_nothing_is_fused_on_the_cpu():
    assert apply_gpu_kernels(make_decoder("llama")) == []


@pytest.mark.gpu
@pytest.mark.skipif(not (torch.cuda.is_available() and find_spec("liger_kernel")), reason="no CUDA or Liger")
@pytest.mark.parametrize(
    ("kind", "names"), [("qwen3", ["Qwen3MLP", "Qwen3RMSNorm"]), ("gemma2", ["Gemma2RMSNorm"])]
)
def test_ligers_kernels_give_the_plain_outputs_and_gradients(kind, names):
    plain = replace_weights(make_decoder(kind)).cuda()
    fused = copy.deepcopy(plain)
    assert apply_gpu_kernels(fused) == names
    results = []
    for decoder in (fused, plain):
        hidden = decoder(TOKENS.cuda())[0]
        results.append([hidden, *torch.autograd.grad(hidden.sin().sum(), [*decoder.parameters()])])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
