"""FlexAttention that is compared with the blockwise kernel before its first use, and gives way to it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from sapwood.core.errors import RunError
from sapwood.engine.attention import flex
from sapwood.engine.attention.blockwise import BlockwiseAttention
from sapwood.engine.attention.layout import BatchLayout, Segment
from sapwood.engine.memory import is_out_of_memory
from sapwood.torch_compat import is_compilation_error

log = logging.getLogger(__name__)
# Tokens that are inherited, tokens in each of two branches, and a window. Two lengths make torch compile
# the kernel for any length, which is the one that then runs.
_TRIALS = (300, 150, None), (500, 250, 200)


class FlexGaveWay(RunError):
    """FlexAttention's backward pass could not be compiled. Another attempt will take the blockwise kernel."""


@dataclass(frozen=True)
class Variant:
    """All that makes torch compile another kernel."""

    device: torch.device
    dtype: torch.dtype
    head_shapes: tuple[tuple[int, ...], ...]
    """[heads, width] of the query, the key and the value."""
    scale: float
    softcap: float | None
    has_sinks: bool
    needs_grad: bool


verdicts: dict[Variant, bool] = {}
"""Whether the kernel is used, for each variant that this process has met."""


def attempt(
    layer: BlockwiseAttention, inputs: tuple[Tensor, Tensor, Tensor, Tensor | None], run: Callable[[], Tensor]
) -> Tensor | None:
    """Return `run()`, which calls `flex.attend` for such inputs, or None if the blockwise kernel must run."""
    query, key, value, sinks = inputs
    if not flex.supports(*inputs):
        return None
    shapes, needs_grad = (query.shape[1:], key.shape[1:], value.shape[1:]), flex.needs_grad(*inputs)
    variant = Variant(
        query.device, query.dtype, shapes, layer.scale, layer.softcap, sinks is not None, needs_grad
    )
    if variant not in verdicts:
        _record(variant, _find_fault(variant))
    try:
        return run() if verdicts[variant] else None
    except Exception as error:
        if not is_compilation_error(error):
            raise
        _record(variant, _describe(error))
        return None


def give_way_after(error: Exception) -> None:
    """If the kernel may have raised this error in a backward pass, stop using it and raise `FlexGaveWay`."""
    suspects = [variant for variant, is_used in verdicts.items() if is_used and variant.needs_grad]
    if suspects and is_compilation_error(error):
        for variant in suspects:
            _record(variant, _describe(error))
        raise FlexGaveWay("FlexAttention could not be compiled. model.attention: tree avoids it.") from error


def _record(variant: Variant, fault: str | None) -> None:
    if fault and all(verdicts.values()):
        log.warning("FlexAttention gives way to the slower blockwise kernel, since %s.", fault.rstrip("."))
    verdicts[variant] = fault is None


def _describe(error: Exception) -> str:
    return f"it failed with {type(error).__name__}: {' '.join(str(error).split()):.200}"


def _find_fault(variant: Variant) -> str | None:
    """Return what is wrong with the kernel's outputs or gradients on random inputs, if anything is."""
    tolerance = 5e-3 if variant.dtype == torch.float32 else 3e-2  # float32 products may be TensorFloat-32
    # The caller may be in a checkpointed layer, which must not count the tensors that are saved here.
    with torch.inference_mode(False), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        try:
            errors = [error for trial in _TRIALS for error in _relative_errors(variant, *trial)]
        except Exception as error:  # a compiler can fail in any way
            if is_out_of_memory(error):
                raise
            return _describe(error)
    is_right = all(error <= tolerance for error in errors)
    return None if is_right else f"its results differ by {np.max(errors):.1%} on a trial"


def _relative_errors(variant: Variant, inherited: int, branch: int, window: int | None) -> list[float]:
    own, generator = 2 * branch, torch.Generator().manual_seed(0)
    prefix = np.arange(own, own + inherited)
    paths = np.r_[prefix, :branch], np.r_[prefix[: inherited // 2], branch:own]
    segments = [Segment(path, branch) for path in paths]

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(variant.device, variant.dtype)

    (heads, width), key_shape, value_shape = variant.head_shapes
    query = random(own, heads, width) / (variant.scale * width**0.5)  # scores of about 1
    inputs = [query, random(own + inherited, *key_shape), random(own + inherited, *value_shape)]
    inputs += [random(heads)] if variant.has_sinks else []
    grad_output = random(own, heads, value_shape[1])

    layer = BlockwiseAttention(BatchLayout(segments, variant.device), variant.scale, window, variant.softcap)
    query, key, value, *sinks = (tensor.float() for tensor in inputs)
    groups = key_shape[0], -1
    exact = query.unflatten(1, groups), key, value, sinks[0].view(groups) if sinks else None
    with torch.no_grad():
        expected: list[Tensor | None] = [layer.attend(*exact)]
        if variant.needs_grad:
            expected += layer.backward(grad_output.float().unflatten(1, groups), *exact)

    query, key, value, *sinks = (tensor.requires_grad_(variant.needs_grad) for tensor in inputs)
    mask = flex.tree_mask(segments, window, variant.device)
    with torch.enable_grad():
        actual = [
            flex.attend(query, key, value, sinks[0] if sinks else None, mask, layer.scale, layer.softcap)
        ]
        if variant.needs_grad:
            actual += torch.autograd.grad(actual[0], inputs, grad_output)
    pairs = zip(actual, (tensor for tensor in expected if tensor is not None), strict=True)
    return [float((one.detach().flatten() - other.flatten()).norm() / other.norm()) for one, other in pairs]
