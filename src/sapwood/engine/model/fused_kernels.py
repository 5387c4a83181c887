"""Fused kernels on a GPU, for the modules that a probe shows they equal: Liger's, or else torch's own."""

import copy
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.engine.attention.flex import can_compile
from sapwood.engine.model.patching import Patch, patch_forward

log = logging.getLogger(__name__)
_Forward = Callable[[nn.Module, Tensor], Tensor]
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# What a norm adds to its weight, and whether it rounds before multiplying by that ("llama") or after.
_NORM_STYLES = ((0.0, "llama"), (0.0, "gemma"), (1.0, "gemma"))
_PROBE_WIDTH = 64


@dataclass(frozen=True)
class FusedKernels:
    """The fused RMSNorm and SwiGLU kernels."""

    rms_norm: Callable[[Tensor, Tensor, float, float, str, bool], Tensor]
    """Takes inputs, weight, epsilon, a norm's style, and whether backward may overwrite its gradient."""
    silu_mul: Callable[[Tensor, Tensor], Tensor] | None = None


def apply_gpu_kernels(decoder: nn.Module, device: torch.device | None = None) -> list[str]:
    """Use fused kernels where they apply, and return the fused classes' names.

    `device` defaults to the weights'.
    """
    device = device or next(decoder.parameters()).device
    if device.type != "cuda":
        return []
    if not (find_spec("liger_kernel") and can_compile(device)):
        return apply_kernels(FusedKernels(torch_rms_norm), decoder, device)
    norm = import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction
    swiglu = import_module("liger_kernel.ops.swiglu").LigerSiLUMulFunction
    return apply_kernels(FusedKernels(norm.apply, swiglu.apply), decoder, device)


def torch_rms_norm(
    inputs: Tensor, weight: Tensor, epsilon: float, offset: float, rounding: str, _: bool
) -> Tensor:
    """Compute RMSNorm with torch's fused kernel, where transformers' own takes eight, mostly in float32."""
    if rounding == "llama":
        return weight * nn.functional.rms_norm(inputs, weight.shape, eps=epsilon)
    if not offset:
        return nn.functional.rms_norm(inputs, weight.shape, weight, epsilon)
    return nn.functional.rms_norm(inputs.float(), weight.shape, weight.float() + offset, epsilon).to(
        inputs.dtype
    )


@torch.no_grad()
def apply_kernels(kernels: FusedKernels, decoder: nn.Module, device: torch.device) -> list[str]:
    """Give each module the kernel that computes the same as it does, and return the fused classes' names."""
    fused = set()
    for module in decoder.modules():
        if "forward" in vars(module) or len(inspect.signature(module.forward).parameters) != 1:
            continue
        try:
            forward = _best_match(module, _candidates(kernels, module), device)
        except Exception as error:  # from a model's code or the library's, on inputs that neither foresaw
            log.warning("%s is not fused: %s", type(module).__name__, error)
            continue
        if forward:
            patch_forward(module, Patch.FUSED_KERNEL, partial(forward, module))
            fused.add(type(module).__name__)
    return sorted(fused)


def _candidates(kernels: FusedKernels, module: nn.Module) -> list[_Forward]:
    shapes = {name: weight.dim() for name, weight in module.named_parameters(recurse=False)}
    children = {name for name, _ in module.named_children()}
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if "RMSNorm" in type(module).__name__ and shapes == {"weight": 1} and not children and epsilon:
        return [partial(_norm, kernels, epsilon, *style) for style in _NORM_STYLES]
    if kernels.silu_mul and not shapes and children - {"act_fn"} == set(_PROJECTIONS):
        return [partial(_swiglu, kernels.silu_mul)]
    return []


def _norm(
    kernels: FusedKernels, epsilon: float, offset: float, rounding: str, module: nn.Module, inputs: Tensor
) -> Tensor:
    weight: Tensor = module.weight  # type: ignore[assignment]
    if inputs.dtype != weight.dtype:  # under autocast, where the kernel would return another dtype
        return type(module).forward(module, inputs)  # type: ignore[no-any-return]
    return kernels.rms_norm(inputs, weight, epsilon, offset, rounding, False)


def _swiglu(silu_mul: Callable[[Tensor, Tensor], Tensor], module: nn.Module, inputs: Tensor) -> Tensor:
    gate, up, down = map(module.get_submodule, _PROJECTIONS)
    return down(silu_mul(gate(inputs), up(inputs)))  # type: ignore[no-any-return]


def _best_match(module: nn.Module, candidates: list[_Forward], device: torch.device) -> _Forward | None:
    """Return, of the candidates with the module's formula, the one that rounds most as it does."""
    error = partial(_relative_error, module, device=device)
    same = [candidate for candidate in candidates if error(candidate, dtype=torch.float32) < 1e-4]
    if len(same) > 1:
        same.sort(key=partial(error, dtype=torch.float16))
    return same[0] if same else None


def _relative_error(module: nn.Module, forward: _Forward, device: torch.device, dtype: torch.dtype) -> float:
    """Return a candidate's relative error, on a copy of the module with random weights.

    The real weights may be all ones, quantized, sharded or offloaded.
    """
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    stand_ins: dict[int, Any] = {}
    if (weight := getattr(module, "weight", None)) is not None:
        width = len(weight)
        stand_ins[id(weight)] = nn.Parameter(random(width).to(device, dtype))
    else:
        width = _PROBE_WIDTH
        for name in _PROJECTIONS:
            layer = nn.Linear(width, width, bias=False, device="meta")
            layer.weight = nn.Parameter((random(width, width) / width**0.5).to(device, dtype))
            stand_ins[id(module.get_submodule(name))] = layer
    twin = copy.deepcopy(module, memo=stand_ins)  # which takes the stand-ins for copies already made
    # Small rows show an epsilon, and large ones a clamp.
    inputs = (random(1, 7, width) * torch.logspace(-3, 3, 7)[:, None]).to(device, dtype)
    expected, actual = type(module).forward(twin, inputs).float(), forward(twin, inputs).float()
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
