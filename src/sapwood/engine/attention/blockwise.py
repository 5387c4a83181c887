"""Tree attention and its backward pass in plain torch, one block of queries at a time."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from sapwood.engine.attention.layout import AttentionBlock, BatchLayout
from sapwood.engine.cpu.heap import trim_heap_if_grown
from sapwood.engine.cpu.matmul import is_worth_onednn, matmul

_ALL_HEADS, _MANY_ROWS, _MANY_SCORES = slice(None), 64, 1 << 20
# Not cuDNN, which torch prefers on Hopper: it plans each new shape, and nearly every block has one.
_SDPA_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_Operands = tuple[AttentionBlock, slice, Tensor, Tensor, Tensor, Tensor]
"""A block and some kv heads, with queries [heads, rows, D], keys and values [heads, K, D], mask [rows, K]."""


@dataclass(frozen=True)
class BlockwiseAttention:
    """One layer's attention over a layout, with its scale, sliding window and soft cap."""

    layout: BatchLayout
    scale: float
    window: int | None
    softcap: float | None

    def blocks(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[_Operands]:
        """Yield the operands of each block.

        query is [T, kv heads, heads in a group, D], key [slots, kv heads, D] and value [slots, kv heads, E].
        """
        # Later blocks mostly have more keys, and in this order each fits in the memory that the last left.
        for index, block in reversed([*enumerate(self.layout.blocks)]):
            mask = self.layout.mask(index, self.window, query.shape[2], query.dtype)
            keys, values = (tensor.index_select(0, block.keys).transpose(0, 1) for tensor in (key, value))
            queries = _fold(query[block.queries])
            if len(mask) < _MANY_ROWS or not is_worth_onednn(query, mask.numel() * query.shape[-1]):
                yield block, _ALL_HEADS, queries, keys, values, mask
                continue
            if mask.numel() > _MANY_SCORES:  # oneDNN's kernels land in the holes that these leave
                trim_heap_if_grown()
            for head in range(len(keys)):  # oneDNN takes one head at a time
                heads = slice(head, head + 1)
                yield block, heads, queries[heads], keys[heads], values[heads], mask

    def attend(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """Compute the output [T, kv heads, heads in a group, E]. sinks is [kv heads, heads in a group]."""
        outputs = value.new_empty(*query.shape[:-1], value.shape[-1])
        for block, heads, queries, keys, values, mask in self.blocks(query, key, value):
            if self.softcap is None and sinks is None and heads is _ALL_HEADS:
                with sdpa_kernel(_SDPA_BACKENDS) if query.is_cuda else nullcontext():
                    [output] = scaled_dot_product_attention(
                        queries[None], keys[None], values[None], mask, scale=self.scale
                    )
            else:
                weights, _ = self.weights(queries, keys, mask, None if sinks is None else sinks[heads])
                output = matmul(weights.to(values.dtype), values)
            outputs[block.queries, heads] = _unfold(output, query.shape[2])
        return outputs

    def weights(
        self, queries: Tensor, keys: Tensor, mask: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Compute a block's weights [kv heads, rows, K] in float32, and the soft cap's derivative."""
        # Some models' scores are in the thousands, where half precision is off by whole units.
        queries, keys, softcap_grad = queries.float() * self.scale, keys.float().mT, None
        if self.softcap:
            squashed = torch.tanh(matmul(queries, keys) / self.softcap)
            scores, softcap_grad = squashed * self.softcap + mask, 1 - squashed**2
        else:
            scores = matmul(queries, keys, mask.float())
        if sinks is None:
            return scores.softmax(-1), softcap_grad
        sinks = sinks.float()[..., None].repeat(1, scores.shape[1] // sinks.shape[1], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1], softcap_grad

    def backward(
        self, grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """Compute the gradients of query, key, value and sinks from the output's. All are float32."""
        group, grad_query = query.shape[2], torch.empty_like(query)
        grad_key, grad_value = torch.zeros_like(key), torch.zeros_like(value)
        grad_sinks = None if sinks is None else torch.zeros_like(sinks)
        for block, heads, queries, keys, values, mask in self.blocks(query, key, value):
            weights, softcap_grad = self.weights(queries, keys, mask, None if sinks is None else sinks[heads])
            grad_block = _fold(grad_output[block.queries, heads])
            grad_scores = matmul(grad_block, values.mT).mul_(weights)
            mean = grad_scores.sum(-1, keepdim=True)
            grad_scores.addcmul_(weights, mean, value=-1)
            grad_scores = grad_scores if softcap_grad is None else grad_scores * softcap_grad
            grad_query[block.queries, heads] = _unfold(matmul(grad_scores, keys), group)
            grad_key[:, heads].index_add_(0, block.keys, matmul(queries.mT, grad_scores).permute(2, 0, 1))
            grad_value[:, heads].index_add_(0, block.keys, matmul(grad_block.mT, weights).permute(2, 0, 1))
            if grad_sinks is not None:
                grad_sinks[heads] -= _unfold((1 - weights.sum(-1, keepdim=True)) * mean, group).sum((0, 3))
        return grad_query.mul_(self.scale), grad_key.mul_(self.scale), grad_value, grad_sinks


def _fold(heads: Tensor) -> Tensor:
    """Reshape [Q, kv heads, group, D] to [kv heads, Q * group, D], so that a group reads its keys once."""
    return heads.transpose(0, 1).flatten(1, 2)


def _unfold(rows: Tensor, group: int) -> Tensor:
    """Undo `_fold`."""
    return torch.unflatten(rows, 1, (-1, group)).transpose(0, 1)
