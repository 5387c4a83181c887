"""Multiplying by a weight that never changes."""

import os
import platform
from collections.abc import Callable
from operator import call
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

Through = Callable[[Callable[[], Tensor]], Tensor]
_TYPICAL_ROWS, _FEW_ROWS = 32, 4

# oneDNN and torch each keep a kernel of up to 7 MB for each size of batch and layer: by default, 1,024.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


def can_pack(weight: Tensor) -> bool:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


class Packed:
    """A frozen linear layer in oneDNN's layout, which is up to twice as fast for small batches."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """weight [out, in], bias [out]."""
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
        self._bias = bias
        self.weight: Tensor | None = weight
        """Without it, each backward pass unpacks its own."""

    def __call__(self, rows: Tensor, through: Through = call) -> Tensor:
        """[T, in] to [T, out]. `through` may know the product, and not compute it."""
        if rows.requires_grad and torch.is_grad_enabled():
            return _Differentiated.apply(rows, self, through)  # type: ignore[no-any-return]
        return through(lambda: _product(rows, self._packed, self._bias))

    def unpacked(self) -> Tensor:
        return self._packed.to_dense() if self.weight is None else self.weight


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")  # type: ignore[no-any-return]


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: Packed, through: Through) -> Tensor:
        ctx.layer = layer
        return layer(rows, through)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient, ctx.layer.unpacked().T, None), None, None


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
