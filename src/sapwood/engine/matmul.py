"""Multiplying by a weight that never changes."""

import platform
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

_TYPICAL_ROWS, _FEW_ROWS = 32, 4


def can_pack(weight: Tensor) -> bool:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


class FrozenLinear:
    """With `pack`, keeps a second copy in oneDNN's layout, which is much faster for small batches."""

    def __init__(self, weight: Tensor, bias: Tensor | None, pack: bool) -> None:
        """weight [out, in], bias [out]."""
        self.weight, self.bias = weight, bias
        self._packed = None
        if pack and can_pack(weight):
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)

    def __call__(self, rows: Tensor) -> Tensor:
        """[T, in] to [T, out]."""
        if self._packed is None:
            return linear(rows, self.weight, self.bias)
        if rows.requires_grad and torch.is_grad_enabled():
            return _PackedForward.apply(rows, self)  # type: ignore[no-any-return]
        return torch.ops.mkldnn._linear_pointwise(rows, self._packed, self.bias, "none", [], "")  # type: ignore[no-any-return]


class _PackedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.weight = layer.weight
        return layer(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.weight, None


def is_slow(weight: Tensor) -> bool:
    """Without instructions for a half precision, a CPU is up to 40 times as quick in float32."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(weight.dtype)
    if not (name and weight.is_cpu):
        return False
    return not (
        torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    )


class Widened(torch.autograd.Function):
    """A frozen linear layer in float32, which keeps only its narrow weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        if len(rows) < _FEW_ROWS:  # widening the weight would take longer than the product
            return linear(rows, weight, bias)
        return linear(rows.float(), weight.float(), None if bias is None else bias.float()).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return (gradient.float() @ ctx.saved_tensors[0].float()).to(gradient.dtype), None, None
