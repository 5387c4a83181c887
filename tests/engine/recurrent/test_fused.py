"""Fused kernels for recurrent layers: how they are called, and how they give way."""

import os
import subprocess
import sys
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from sapwood.engine.recurrent import fused
from sapwood.engine.recurrent.mixers import MixerShape
from sapwood.engine.recurrent.scan import RecurrentKernels

CPU = torch.device("cpu")
DELTA, MAMBA = (MixerShape(16, 4, 2, 4, 8, 6, is_delta_rule) for is_delta_rule in (True, False))


def delta_rule(q, k, v, *, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu, **options):
    """Stand in for flash-linear-attention, with transformers' version of it on each sequence."""
    results = [
        qwen.torch_chunk_gated_delta_rule(
            *(x[:, start:stop] for x in (q, k, v, g, beta)), initial_state=state[None], **options
        )
        for state, (start, stop) in zip(initial_state, pairwise(cu_seqlens.tolist()), strict=True)
    ]
    return torch.cat([output for output, _ in results], 1), torch.cat([state for _, state in results])


@pytest.fixture
def install(monkeypatch):
    """Return a function that installs a stand-in for a library's function. The real ones need a GPU."""
    monkeypatch.setattr(fused, "_triton_step", RecurrentKernels().step)

    def install(module, **functions):
        for name in (module.partition(".")[0], module):
            monkeypatch.setitem(
                sys.modules, name, SimpleNamespace(__spec__=ModuleSpec(name, None), **functions)
            )

    return install


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_kernels_that_agree_are_used(dtype, install):
    install("causal_conv1d", causal_conv1d_fn=qwen.causal_conv1d_fn)
    install("mamba_ssm.ops.triton.ssd_combined", mamba_chunk_scan_combined=nemotron.mamba2_chunk_scan)
    install("fla.ops.gated_delta_rule", chunk_gated_delta_rule=delta_rule)
    kernels = fused.checked_kernels(DELTA, dtype, CPU)
    assert (kernels.scan, kernels.convolve) == (fused.fla_scan, fused.causal_conv1d)
    # This flash-linear-attention has no kernel for Mamba-2, so the next library is tried.
    assert fused.checked_kernels(MAMBA, dtype, CPU).scan is fused.mamba_ssm_scan


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state * 0,
        lambda state: state.detach() + state * 0,
        lambda state: state.mT,
    ],
    ids=["no initial state", "no gradient for it", "an error"],
)
def test_a_kernel_that_differs_or_fails_gives_way(spoil, install, caplog):
    def kernel(*inputs, initial_state, **options):
        return delta_rule(*inputs, initial_state=spoil(initial_state), **options)

    install("fla.ops.gated_delta_rule", chunk_gated_delta_rule=kernel)
    assert fused.checked_kernels(DELTA, torch.bfloat16, CPU) == RecurrentKernels()
    assert caplog.text.count("scan does not use fla") == 1


INTERPRETED = """
import torch
from sapwood.engine.recurrent import fused
from sapwood.engine.recurrent.mixers import MixerShape

for sizes in ((2, 4, 6, 5, True), (1, 3, 8, 16, False), (1, 2, 128, 128, True), (1, 2, 128, 80, False)):
    for dtype in (torch.float32, torch.float16):
        kernels = fused.checked_kernels(MixerShape(8, 4, *sizes), dtype, torch.device("cpu"))
        assert kernels.step is fused._triton_step, (sizes, dtype)
"""


@pytest.mark.outside
def test_the_decoding_kernel_equals_the_plain_step_under_tritons_interpreter():
    pytest.importorskip("triton")
    subprocess.run(
        [sys.executable, "-c", INTERPRETED], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True
    )


@pytest.mark.outside
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "sizes", [(16, 32, 128, 128, True), (8, 128, 128, 80, False)], ids=["qwen3_5", "nemotron_h"]
)
def test_the_decoding_kernel_compiles_for_real_shapes(sizes, capability):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from sapwood.engine.recurrent.triton_step import kernel_constants, step_kernel

    constants = kernel_constants(fused.random_inputs(MixerShape(0, 0, *sizes), [1], torch.bfloat16, CPU)[0])
    types = ["*bf16"] * 3 + ["*fp32"] * 3 + ["*i64"] * 2 + ["*bf16"] + ["constexpr"] * len(constants)
    source = triton.compiler.ASTSource(
        step_kernel, dict(zip(step_kernel.arg_names, types, strict=True)), constants
    )
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert compiled.asm["cubin"] and compiled.metadata.shared <= 48 * 1024
