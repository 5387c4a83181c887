"""The C kernels of a decoder layer: merged projections with LoRA, and the split into rotated heads."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from sapwood.engine.cpu import native
from sapwood.engine.cpu.heap import empty_on_huge_pages, empty_reusable
from sapwood.engine.cpu.native import address

if TYPE_CHECKING:
    from sapwood.engine.model.adapter import AdapterSpan

_PROJECTION, _UPDATE, _HEADS = struct.Struct("2P2lPdl"), struct.Struct("4P5ld"), struct.Struct("4lPdPd")


class Norm(NamedTuple):
    """An RMSNorm, or with no weight, none."""

    weight: Tensor | None = None
    epsilon: float = 0.0


NO_NORM = Norm()


class Update(NamedTuple):
    """One adapter's update to some rows and columns of a projection's output."""

    a: Tensor
    b: Tensor
    rows: slice
    first_column: int
    scale: float


class Projection:
    """Frozen linear layers that read the same input, merged, with the RMSNorm or SwiGLU that comes first."""

    def __init__(self, layers: Mapping[str, nn.Linear], norm: Norm = NO_NORM, swiglu: bool = False) -> None:
        """Pack the layers, which are given by the names that adapters know them by."""
        weight, lanes = torch.cat([layer.weight.data for layer in layers.values()]), native.lanes()
        self.outputs, self._inputs = weight.shape
        self._width = 2 * self._inputs if swiglu else self._inputs
        sizes = [layer.out_features for layer in layers.values()]
        self._parts = [*zip(layers, accumulate(sizes, initial=0), sizes, strict=False)]
        padded = pad(weight, (0, -self._inputs % lanes, 0, -self.outputs % lanes))
        strips = padded.view(-1, lanes, padded.shape[1]).mT
        self._weight, self._bias, self._norm = empty_on_huge_pages(strips.shape).copy_(strips), None, norm
        if any(layer.bias is not None for layer in layers.values()):
            biases: list[Tensor] = [
                weight.new_zeros(x.out_features) if x.bias is None else x.bias for x in layers.values()
            ]
            self._bias = torch.cat(biases).detach()
        fields = address(self._weight), address(self._bias), self._inputs, self.outputs
        self.struct = _PROJECTION.pack(*fields, address(norm.weight), norm.epsilon, swiglu)

    def updates(self, spans: Sequence[AdapterSpan]) -> list[Update]:
        """List what the adapters of a batch's spans add to these layers."""
        updates = []
        for span, adapter in spans:
            for name, first_column, columns in self._parts:
                if pair := adapter.layers.get(name):
                    a, b = pair
                    if a.shape[1] != self._inputs or b.shape != (columns, a.shape[0]):
                        raise ValueError(f"An adapter's matrices do not fit {name}.")
                    updates.append(Update(a, b, span, first_column, adapter.scale))
        return updates

    def forward(
        self, inputs: Tensor, updates: Sequence[Update], residual: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        """Compute [T, outputs] from inputs [T, width] and add any residual, without gradients."""
        rows = inputs.shape[0]
        out = empty_reusable(rows, self.outputs) if out is None else out
        if inputs.shape[1] != self._width or (residual is not None and residual.shape != out.shape):
            raise ValueError(f"Inputs {[*inputs.shape]} do not fit {self._parts[0][0]}.")
        packed = b"".join([pack_update(update) for update in updates])
        native.call("project", self.struct, packed, inputs, residual, out, len(updates), rows)
        return out

    def backward(
        self, inputs: Tensor, index: Tensor | None, updates: Sequence[Update], grad_output: Tensor
    ) -> list[Tensor]:
        """Compute the gradients of the inputs, or of inputs[index], and of each update's A and B."""
        rows = len(grad_output)
        assert all(len(range(rows)[update.rows]) == rows for update in updates), (
            "a learner's pass has one adapter"
        )
        grad_inputs = empty_reusable(rows, self._width)
        pairs = [(torch.empty_like(update.a), torch.empty_like(update.b)) for update in updates]
        packed = b"".join([pack_update(update, *pair) for update, pair in zip(updates, pairs, strict=True)])
        tensors = inputs, address(index, torch.int64), grad_output.contiguous(), grad_inputs
        native.call("project_backward", self.struct, packed, *tensors, len(updates), rows)
        return [grad_inputs, *(grad for pair in pairs for grad in pair)]


def pack_update(update: Update, grad_a: Tensor | None = None, grad_b: Tensor | None = None) -> bytes:
    """Return the kernels' `Update` struct."""
    a, b, rows, first_column, scale = update
    columns, rank = b.shape
    addresses = address(a), address(b), address(grad_a), address(grad_b)
    start, stop, _ = rows.indices(sys.maxsize)
    return _UPDATE.pack(*addresses, rank, start, stop, first_column, columns, scale)


class ProjectionFunction(torch.autograd.Function):
    """A `Projection` under autograd, where `outputs()` computes its result or looks it up.

    `stored` is a table and an index that hold the values of `inputs`. Each update's A and B come last.
    """

    @staticmethod
    def forward(
        ctx: Any,
        outputs: Callable[[], Tensor],
        projection: Projection,
        updates: Sequence[Update],
        stored: tuple[Tensor, Tensor] | None,
        inputs: Tensor,
        residual: Tensor | None,
        *matrices: Tensor,
    ) -> Tensor:
        ctx.projection, ctx.updates, ctx.stored = projection, updates, stored
        ctx.has_residual = residual is not None
        ctx.save_for_backward(None if stored else inputs)
        return outputs()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, index = ctx.stored or (*ctx.saved_tensors, None)
        grad_inputs, *grads = ctx.projection.backward(inputs, index, ctx.updates, grad_output)
        return None, None, None, None, grad_inputs, grad_output if ctx.has_residual else None, *grads


class Heads:
    """The split of a merged projection into queries, keys and values, with RoPE and any per-head norms."""

    def __init__(self, heads: int, kv_heads: int, dim: int, query_norm: Norm, key_norm: Norm) -> None:
        self._counts, self._dim, self._norms = (heads, kv_heads, kv_heads), dim, (query_norm, key_norm)
        norms = (field for weight, epsilon in self._norms for field in (address(weight), epsilon))
        self.struct = _HEADS.pack(*self._counts, dim, *norms)

    def split(self, merged: Tensor, cos: Tensor | None, sin: Tensor | None) -> Sequence[Tensor]:
        """Turn merged [T, all heads * D] into three of [1, heads, T, D], given cos and sin [1, T, <= D]."""
        if merged.requires_grad:
            return _SplitHeads.apply(self, merged, cos, sin)  # type: ignore[no-any-return]
        return self.forward(merged, cos, sin)

    def forward(self, merged: Tensor, cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, ...]:
        """Compute `split` without gradients."""
        rows, dim = merged.shape[0], self._dim
        parts = [empty_reusable(1, rows, count, dim) for count in self._counts]
        self._call(merged, cos, sin, parts, None)
        return tuple(part.transpose(1, 2) for part in parts)

    def backward(self, merged: Tensor, cos: Tensor | None, sin: Tensor | None, *grads: Tensor) -> Tensor:
        """Compute the gradient of `merged` from those of the three parts."""
        grad_merged = empty_reusable(*merged.shape)
        self._call(merged, cos, sin, [grad.transpose(1, 2).contiguous() for grad in grads], grad_merged)
        return grad_merged

    def rotary_dim(self, cos: Any, sin: Any, rows: int) -> int:
        """Return how much of a head cos and sin rotate, and raise ValueError if they do not fit."""
        if cos is None:
            return 0
        if not (cos.shape == sin.shape == (1, rows, rotary := cos.shape[-1]) and rotary <= self._dim):
            raise ValueError(f"Rotary embeddings {[*cos.shape]} do not fit {rows} tokens.")
        return int(rotary)

    def _call(self, merged: Tensor, cos: Any, sin: Any, parts: Sequence[Any], grad: Tensor | None) -> None:
        rows = merged.shape[0]
        rotary = self.rotary_dim(cos, sin, rows)
        native.call("split_heads", self.struct, merged, cos, sin, None, *parts, grad, rotary, rows)


class _SplitHeads(torch.autograd.Function):
    """`Heads.split` under autograd."""

    @staticmethod
    def forward(ctx: Any, heads: Heads, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.heads = heads
        ctx.save_for_backward(*inputs)
        return heads.forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.heads.backward(*ctx.saved_tensors, *grads), None, None
