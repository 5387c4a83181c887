"""Fused kernels for recurrent layers on a GPU, each used only if it equals the plain one at start-up."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor

from sapwood.engine.attention.flex import can_compile
from sapwood.engine.recurrent.mixers import MixerShape
from sapwood.engine.recurrent.scan import (
    Convolution,
    RecurrentKernels,
    Scan,
    ScanInputs,
    Sequences,
    Step,
    chunked_scan,
    convolve,
    recurrent_step,
)

log = logging.getLogger(__name__)
Kernel = TypeVar("Kernel")
# More than a chunk, less than one, and a single token.
_PROBE_LENGTHS = (150, 9, 1)
_MAMBA_CHUNK = 128


def fla_scan(inputs: ScanInputs, states: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """Compute `chunked_scan` with flash-linear-attention, to which Mamba-2 is "simple GLA"."""
    query, key, value, dt, rate, beta = inputs
    query, key = (x.repeat_interleave(len(rate) // key.shape[1], 1)[None] for x in (query, key))
    options = {"g": (dt * rate)[None], "initial_state": states, "output_final_state": True}
    options |= {"cu_seqlens": sequences.offsets, "cu_seqlens_cpu": sequences.host_offsets}
    if beta is None:
        kernel = import_module("fla.ops.simple_gla").chunk_simple_gla
        output, final = kernel(
            query, key, (value * dt[..., None]).to(value.dtype)[None], scale=1.0, **options
        )
    else:
        kernel = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        output, final = kernel(
            query, key, value[None], beta=beta[None], use_qk_l2norm_in_kernel=True, **options
        )
    return output[0], final


def mamba_ssm_scan(inputs: ScanInputs, states: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """Compute Mamba-2's `chunked_scan` with mamba-ssm, which takes initial states only in a padded batch."""
    lengths = sequences.lengths
    if len(lengths) * lengths[0] > 2 * sum(lengths) + _MAMBA_CHUNK * len(lengths):
        return chunked_scan(inputs, states, sequences)  # it would be mostly padding
    kernel = import_module("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
    padded = sequences.padded
    query, key, value, dt, rate, _ = inputs.select(padded.tokens)
    c, b, x, dt = (
        part.unflatten(0, (len(lengths), -1)) for part in (query, key, value, dt * padded.is_token)
    )
    output, final = kernel(
        x, dt, rate, b, c, _MAMBA_CHUNK, initial_states=states.mT.contiguous(), return_final_states=True
    )
    return output.flatten(0, 1).index_select(0, padded.places), final.mT.float()


def causal_conv1d(inputs: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool) -> Tensor:
    """Compute `convolve` of inputs [T, C] with causal-conv1d."""
    kernel = import_module("causal_conv1d").causal_conv1d_fn
    output: Tensor = kernel(inputs.T[None], weight, bias, activation="silu" if has_silu else None)
    return output[0].T[weight.shape[1] - 1 :]


def _triton_step(*arguments: Any) -> Tensor:
    from sapwood.engine.recurrent.triton_step import triton_step  # Triton is not always installed

    return triton_step(*arguments)


def select_kernels(shape: MixerShape, dtype: torch.dtype, device: torch.device) -> RecurrentKernels:
    """Return the fastest kernels that are installed and right for layers of this shape."""
    if device.type != "cuda" or not can_compile(device):
        return RecurrentKernels()
    return checked_kernels(shape, dtype, device)


def checked_kernels(shape: MixerShape, dtype: torch.dtype, device: torch.device) -> RecurrentKernels:
    """Compare each installed kernel with the plain one, and return those that agree."""
    tolerance = 1e-4 if dtype == torch.float32 else 5e-2
    choose = partial(_first_that_agrees, tolerance=tolerance)
    convolutions: dict[str, Convolution] = {"causal_conv1d": causal_conv1d}
    convolution = choose(
        "convolution", convolutions, convolve, partial(_probe_convolution, shape, dtype, device)
    )
    if not shape.heads:
        return RecurrentKernels(convolve=convolution)
    scans: dict[str, Scan] = {"fla": fla_scan} | (
        {} if shape.is_delta_rule else {"mamba_ssm": mamba_ssm_scan}
    )
    steps: dict[str, Step] = {"triton": _triton_step}
    return RecurrentKernels(
        choose("scan", scans, chunked_scan, partial(_probe_scan, shape, dtype, device)),
        choose("decoding step", steps, recurrent_step, partial(_probe_step, shape, dtype, device)),
        convolution,
    )


def _first_that_agrees(
    job: str,
    by_package: dict[str, Kernel],
    plain: Kernel,
    probe: Callable[[Kernel], Sequence[Tensor]],
    tolerance: float,
) -> Kernel:
    for package in filter(find_spec, by_package):
        try:
            for actual, expected in zip(probe(by_package[package]), probe(plain), strict=True):
                error = ((actual.float() - expected.float()).norm() / expected.float().norm()).item()
                if actual.shape != expected.shape or not error <= tolerance:
                    raise ArithmeticError(f"it differs from the plain one by {error:.1e}")
        except Exception as error:  # from a library's import, compiler or launch
            log.warning("The recurrent layers' %s does not use %s: %s", job, package, error)
        else:
            log.info("The recurrent layers' %s uses %s.", job, package)
            return by_package[package]
    return plain


def random_inputs(
    shape: MixerShape, lengths: Sequence[int], dtype: torch.dtype, device: torch.device
) -> tuple[ScanInputs, Tensor]:
    """Return seeded inputs and initial states for sequences. Some heads forget quickly, and some hardly."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    tokens, heads = sum(lengths), shape.heads
    query, key = (random(tokens, shape.groups, shape.key_size).to(device, dtype) for _ in range(2))
    inputs = ScanInputs(
        query,
        key,
        random(tokens, heads, shape.value_size).to(device, dtype),
        dt=random(tokens, heads).sigmoid().to(device),
        A=-torch.logspace(-2, 0.5, heads).to(device),
        beta=random(tokens, heads).sigmoid().to(device, dtype) if shape.is_delta_rule else None,
    )
    return inputs, random(len(lengths), *inputs.state_shape).to(device)


def _probe_scan(shape: MixerShape, dtype: torch.dtype, device: torch.device, scan: Scan) -> list[Tensor]:
    inputs, states = random_inputs(shape, _PROBE_LENGTHS, dtype, device)
    # The delta rule's kernels get A only within `dt * A`, and its gradient is a sum that mostly cancels.
    leaves = [*inputs[:4], inputs.A if inputs.beta is None else inputs.beta, states]
    return _with_gradients(partial(scan, inputs, states, Sequences(_PROBE_LENGTHS, device)), leaves)


def _probe_step(shape: MixerShape, dtype: torch.dtype, device: torch.device, step: Step) -> list[Tensor]:
    """Step two sequences that fork from one slot, and one that stays in its own."""
    inputs, _ = random_inputs(shape, [3], dtype, device)
    _, cache = random_inputs(shape, [1] * 4, dtype, device)
    sources, targets = torch.tensor([[2, 2, 1], [3, 0, 1]], device=device)
    return [step(inputs, cache, sources, targets), cache]


def _probe_convolution(
    shape: MixerShape, dtype: torch.dtype, device: torch.device, convolution: Convolution
) -> list[Tensor]:
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    sizes = (sum(_PROBE_LENGTHS), shape.channels), (shape.channels, shape.width), (shape.channels,)
    inputs, weight, bias = leaves = [random(size).to(device, dtype) for size in sizes]
    return _with_gradients(lambda: [convolution(inputs, weight, bias, bool(shape.heads))], leaves)


def _with_gradients(compute: Callable[[], Sequence[Tensor]], leaves: Sequence[Tensor]) -> list[Tensor]:
    """Return the outputs, and the leaves' gradients for seeded gradients of the outputs."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(1))
    with torch.enable_grad():
        for leaf in leaves:
            leaf.requires_grad_()
        outputs = compute()
        upstream = [random(output.shape).to(output) for output in outputs]
        return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]
