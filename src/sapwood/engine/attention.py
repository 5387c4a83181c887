"""Attention over a token tree, plugged into transformers' own models."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from sapwood.engine.layout import Layout
from sapwood.engine.slots import SlotStore

TREE_ATTENTION = "sapwood_tree"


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

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """query [kv heads, Q, heads in a group, D], key and value [K, kv heads, D]. Returns query's shape."""
        heads, queries, group, _ = query.shape
        mask = self.layout.mask(index, self.window, group, query.dtype)
        # Heads that share their keys go in as more queries, so that the keys are read once.
        query, key, value = query.flatten(1, 2), key.transpose(0, 1), value.transpose(0, 1)
        if self.softcap is None and sinks is None:
            output = scaled_dot_product_attention(query[None], key[None], value[None], mask, scale=self.scale)
        else:
            scores = (query @ key.mT).float() * self.scale
            scores = (torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores) + mask
            total = scores.logsumexp(-1, keepdim=True)
            if sinks is not None:
                total = total.logaddexp(sinks.float().view(heads, group, 1).repeat(1, queries, 1))
            output = (scores - total).exp().to(value.dtype) @ value
        return output.reshape(heads, queries, group, -1)

    def attend_all(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        outputs = [
            self.attend(
                index,
                query[:, block.queries],
                key.index_select(0, block.keys),
                value.index_select(0, block.keys),
                sinks,
            ).transpose(0, 1)
            for index, block in enumerate(self.layout.blocks)
        ]
        return torch.cat(outputs)


class _Recomputed(torch.autograd.Function):
    """Autograd would keep every block's keys and mask, which grow with the square of the length."""

    @staticmethod
    def forward(
        ctx: Any, layer: _Layer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(query, key, value, sinks)
        return layer.attend_all(query, key, value, sinks)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = ctx.saved_tensors
        to_query = torch.empty_like(query)
        to_key, to_value = (torch.zeros_like(it, dtype=torch.float32) for it in (key, value))
        to_sinks = None if sinks is None else torch.zeros_like(sinks)
        for index, block in enumerate(ctx.layer.layout.blocks):
            parts = [
                query[:, block.queries],
                key.index_select(0, block.keys),
                value.index_select(0, block.keys),
            ]
            inputs = [part.detach().requires_grad_() for part in (*parts, sinks) if part is not None]
            with torch.enable_grad():
                output = ctx.layer.attend(index, *inputs[:3], None if sinks is None else inputs[3])
            found = torch.autograd.grad(output, inputs, gradient[block.queries].transpose(0, 1))
            to_query[:, block.queries] = found[0]
            to_key.index_add_(0, block.keys, found[1].float())
            to_value.index_add_(0, block.keys, found[2].float())
            if to_sinks is not None:
                to_sinks += found[3]
        return None, to_query, to_key.to(key.dtype), to_value.to(value.dtype), to_sinks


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
    query = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2)
    key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)
    number = len(tree_pass.layers)
    tree_pass.layers.append(LayerSeen(sliding_window, (key.nbytes + value.nbytes) // tokens))
    layer = _Layer(tree_pass.layout, scaling or width**-0.5, sliding_window, softcap)
    if store := tree_pass.store:
        key = store.write(("key", number), tree_pass.layout.slots, key)
        value = store.write(("value", number), tree_pass.layout.slots, value)
        output = layer.attend_all(query, key, value, s_aux)
    else:
        output = _Recomputed.apply(layer, query, key.contiguous(), value.contiguous(), s_aux)
    return output.reshape(1, tokens, heads, -1), None


AttentionInterface.register(TREE_ATTENTION, tree_attention)
