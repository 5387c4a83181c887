"""Tree attention in a C kernel, which reads keys in place by slot and never stores a matrix of scores."""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sapwood.engine.cpu import native
from sapwood.engine.cpu.heap import empty_reusable
from sapwood.engine.cpu.native import address

if TYPE_CHECKING:
    from sapwood.engine.attention.pass_boundary import Link
    from sapwood.engine.attention.tree_attention import LayerCache

_ATTENTION = struct.Struct("9P7l2d")
_MAX_PARTS = 4  # each part of a head has its own copy of the keys' gradients


class TreePaths:
    """A pass's segments as the kernel reads them, which all layers share."""

    def __init__(self, paths: Sequence[NDArray[np.int64]], num_new: Sequence[int]) -> None:
        """Take the slots along each segment's path, and how many of the last are the pass's tokens."""
        lengths, counts = np.array([*map(len, paths)]), np.array(num_new)
        slots, starts = np.concatenate(paths), np.repeat(lengths.cumsum() - lengths, counts)
        positions = np.arange(len(starts)) + np.repeat(lengths - counts.cumsum(), counts)
        self.tokens, self.longest, self.highest_slot = len(starts), int(lengths.max()), int(slots.max())
        self._arrays = [np.ascontiguousarray(array, np.int64) for array in (slots, starts, positions)]
        self.addresses = [array.ctypes.data for array in self._arrays]


@dataclass(frozen=True)
class NativeAttention:
    """One layer's attention over a tree, with its scale, sliding window and soft cap.

    query is [T, kv heads, heads in a group, D], key [slots, kv heads, D], value [slots, kv heads, E], and any
    sinks [kv heads, heads in a group].
    """

    paths: TreePaths
    scale: float
    window: int | None
    softcap: float | None

    def __call__(
        self, links: list[Link], layer_cache: LayerCache | None, name: Hashable, *inputs: Any
    ) -> Tensor:
        """Compute the output under autograd, from query, key, value and sinks.

        `links` bring in the keys and values of earlier passes. A layer cache knows the layer by `name`.
        """

        def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> list[Tensor]:
            results: list[Tensor] = []

            def result(index: int) -> Tensor:
                if not results:
                    results.extend(self.attend(query, links[0].join(key), links[1].join(value), sinks))
                return results[index]

            if layer_cache is None:
                return [result(0), result(1)]
            return [layer_cache.layer_output((name, index), partial(result, index)) for index in (0, 1)]

        query, key, value, sinks = inputs
        inputs = (
            query.contiguous(),
            key.contiguous(),
            value.contiguous(),
            sinks if sinks is None else sinks.float(),
        )
        return _Attend.apply(attend, self, links, *inputs) if torch.is_grad_enabled() else attend(*inputs)[0]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> list[Tensor]:
        """Compute the output [T, heads * E], and the log-sum-exp [T, heads] of the scores."""
        tokens, kv_heads, group, _ = query.shape
        results = [empty_reusable(tokens, kv_heads * group * width) for width in (value.shape[2], 1)]
        native.call("attend", self.struct(query.shape, query, key, value, sinks, *results))
        return results

    def backward(self, grad_output: Tensor, *tensors: Any) -> tuple[Tensor | None, ...]:
        """Compute the gradients of `attend`'s four inputs, from those inputs and its two results."""
        query, key, value, sinks, output, logsumexp = tensors
        threads = torch.get_num_threads()
        parts = min(threads // math.gcd(threads, key.shape[1]), _MAX_PARTS)
        grad_query, grad_sinks = empty_reusable(*query.shape), None
        grad_key, grad_value = (empty_reusable(parts, *x.shape).zero_() for x in (key, value))
        gradients = grad_output.contiguous(), grad_query, grad_key, grad_value
        native.call("attend_backward", self.struct(query.shape, *tensors), *gradients, parts, len(key))
        if sinks is not None:
            means = (grad_output * output).view(*query.shape[:3], -1).sum(-1)
            grad_sinks = -((sinks - logsumexp.view_as(means)).exp() * means).sum(0)
        return grad_query, reduce(Tensor.add_, grad_key), reduce(Tensor.add_, grad_value), grad_sinks

    def struct(self, shape: tuple[int, ...], *tensors: Any) -> bytes:
        """Pack the kernel's `Attention` struct, from the query's shape, the inputs and the results."""
        paths, keys, values = self.paths, tensors[1].shape, tensors[2].shape
        fits = shape[0] == paths.tokens and keys[1:] == shape[1::2] and keys[:2] == values[:2]
        if not (fits and paths.highest_slot < keys[0]):
            raise ValueError("The queries, keys and values do not fit one another or the batch's layout.")
        addresses = *map(address, tensors), *paths.addresses
        sizes = *shape, values[2], paths.longest, self.window or 0
        return _ATTENTION.pack(*addresses, *sizes, self.scale, self.softcap or 0)


class _Attend(torch.autograd.Function):
    """`NativeAttention` under autograd, where `attend` computes its results or looks them up.

    It saves no copy of the keys and values that the pass inherits.
    """

    @staticmethod
    def forward(ctx: Any, attend: Any, layer: NativeAttention, links: list[Link], *inputs: Any) -> Tensor:
        ctx.layer, ctx.links = layer, links
        results: list[Tensor] = attend(*inputs)
        ctx.save_for_backward(*inputs, *results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, *others), (keys, values) = ctx.saved_tensors, ctx.links
        grad_query, grad_key, grad_value, grad_sinks = ctx.layer.backward(
            grad_output, query, keys.join(key), values.join(value), *others
        )
        grad_key, grad_value = keys.split_gradient(grad_key), values.split_gradient(grad_value)
        return None, None, None, grad_query, grad_key, grad_value, grad_sinks


def supports_native(query: Tensor) -> bool:
    """Return whether the kernel takes this query's device and dtype, and has passed its check."""
    return native.takes(query) and _passes_check()


@cache
def _passes_check() -> bool:
    def results() -> Iterator[tuple[Tensor, Tensor]]:
        tokens, generator = 150, torch.Generator().manual_seed(0)
        shapes = (tokens, 2, 3, 20), (tokens, 2, 20), (tokens, 2, 20), (tokens, 120)
        *inputs, grad_output = (torch.randn(shape, generator=generator) for shape in shapes)
        query, key, value = (tensor.requires_grad_() for tensor in inputs)
        scores = torch.einsum("qhgd,khd->hgqk", query, key) + torch.full((tokens, tokens), -math.inf).triu(1)
        expected = torch.einsum("hgqk,khe->qhge", scores.softmax(-1), value).flatten(1)
        layer = NativeAttention(TreePaths([np.arange(tokens)], [tokens]), 1.0, None, None)
        output, logsumexp = layer.attend(query, key, value, None)
        actual: Any = output, *layer.backward(grad_output, *inputs, None, output, logsumexp)[:3]
        return zip(actual, (expected, *torch.autograd.grad(expected, inputs, grad_output)), strict=True)

    return native.passes_check("attention", results)
