"""Attention over a token tree, plugged into transformers' own models."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from sapwood.engine.layout import Block, Layout
from sapwood.engine.slots import SlotStore

TREE_ATTENTION = "sapwood_tree"
_Operands = tuple[Block, Tensor, Tensor, Tensor, Tensor]
"""A block with its queries [kv heads, rows, D], keys and values [kv heads, K, D] and mask [rows, K]."""


@dataclass(frozen=True)
class LayerSeen:
    window: int | None
    bytes_per_token: int


@dataclass
class TreePass:
    """One forward pass. Keys go to and come from the store, or without one, are the batch's own."""

    layout: Layout
    store: SlotStore | None = None
    layers: list[LayerSeen] = field(default_factory=list)


@dataclass(frozen=True)
class _Layer:
    layout: Layout
    scale: float
    window: int | None
    softcap: float | None

    def blocks(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[_Operands]:
        """query [T, kv heads, heads in a group, D], key and value [slots, kv heads, D]."""
        for index, block in enumerate(self.layout.blocks):
            mask = self.layout.mask(index, self.window, query.shape[2], query.dtype)
            keys, values = (it.index_select(0, block.keys).transpose(0, 1) for it in (key, value))
            yield block, _fold(query[block.queries]), keys, values, mask

    def attend(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """Returns [T, kv heads, heads in a group, D]."""
        outputs = []
        for _, queries, keys, values, mask in self.blocks(query, key, value):
            if self.softcap is None and sinks is None:
                [output] = scaled_dot_product_attention(
                    queries[None], keys[None], values[None], mask, scale=self.scale
                )
            else:
                output = self.weights(queries, keys, mask, sinks)[0].to(values.dtype) @ values
            outputs.append(_unfold(output, query.shape[2]))
        return torch.cat(outputs)

    def weights(
        self, queries: Tensor, keys: Tensor, mask: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """A block's attention weights [kv heads, rows, K] in float32, and the soft cap's slope at each."""
        scores, slope = ((queries * self.scale) @ keys.mT).float(), None
        if self.softcap:
            squashed = torch.tanh(scores / self.softcap)
            scores, slope = squashed * self.softcap, 1 - squashed**2
        scores += mask
        if sinks is None:
            return scores.softmax(-1), slope
        sinks = sinks.float().view(len(keys), -1, 1)
        sinks = sinks.repeat(1, scores.shape[1] // sinks.shape[1], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1], slope


def _fold(heads: Tensor) -> Tensor:
    """[Q, kv heads, group, D] to [kv heads, Q * group, D]: heads that share their keys read them once."""
    return heads.transpose(0, 1).flatten(1, 2)


def _unfold(rows: Tensor, group: int) -> Tensor:
    return torch.unflatten(rows, 1, (-1, group)).transpose(0, 1)


class _Recomputed(torch.autograd.Function):
    """Autograd would keep every block's keys and mask, which grow with the square of the length."""

    @staticmethod
    def forward(
        ctx: Any, layer: _Layer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(query, key, value, sinks)
        return layer.attend(query, key, value, sinks)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layer, (query, key, value, sinks) = ctx.layer, ctx.saved_tensors
        group, to_query = query.shape[2], torch.empty_like(query)
        to_key, to_value = (torch.zeros_like(it, dtype=torch.float32) for it in (key, value))
        to_sinks = None if sinks is None else torch.zeros_like(sinks)
        for block, queries, keys, values, mask in layer.blocks(query, key, value):
            weights, slope = layer.weights(queries, keys, mask, sinks)
            to_output = _fold(gradient[block.queries])
            to_scores = (to_output @ values.mT).float().mul_(weights)
            mean = to_scores.sum(-1, keepdim=True)
            to_scores.addcmul_(weights, mean, value=-1)
            to_scores = (to_scores if slope is None else to_scores * slope).to(query.dtype)
            to_query[block.queries] = _unfold(to_scores @ keys, group)
            to_key.index_add_(0, block.keys, (to_scores.mT @ queries).transpose(0, 1).float())
            to_value.index_add_(
                0, block.keys, (weights.to(value.dtype).mT @ to_output).transpose(0, 1).float()
            )
            if to_sinks is not None:
                to_sinks -= _unfold((1 - weights.sum(-1, keepdim=True)) * mean, group).sum(0).flatten()
        to_key = to_key.mul_(layer.scale).to(key.dtype)
        return None, to_query.mul_(layer.scale), to_key, to_value.to(value.dtype), to_sinks


def tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_pass: TreePass,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query [1, heads, T, D], key and value [1, kv heads, T, D]. Returns [1, T, heads, D]."""
    if attention_mask is not None:
        raise NotImplementedError("the model makes an attention mask of its own")
    _batch, heads, tokens, width = query.shape
    query = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
    key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)
    number = len(tree_pass.layers)
    tree_pass.layers.append(LayerSeen(sliding_window, (key.nbytes + value.nbytes) // tokens))
    layer = _Layer(tree_pass.layout, scaling or width**-0.5, sliding_window, softcap)
    if store := tree_pass.store:
        key = store.write(("key", number), tree_pass.layout.slots, key)
        value = store.write(("value", number), tree_pass.layout.slots, value)
        output = layer.attend(query, key, value, s_aux)
    else:
        output = _Recomputed.apply(layer, query, key.contiguous(), value.contiguous(), s_aux)
    return output.reshape(1, tokens, heads, -1), None


AttentionInterface.register(TREE_ATTENTION, tree_attention)
