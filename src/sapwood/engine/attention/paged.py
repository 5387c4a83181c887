"""Paged attention for the sampler on a GPU: the layout of a pass, with all of its indices on the device.

A page is one token, as in SGLang. Each running sequence has a row in a table on the device, which lists the
slots of its path. So a pass is described by a few numbers for each new token, whatever the lengths.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.engine.attention.kv_cache import KVCache
from sapwood.engine.attention.layout import BatchLayout

TILE_TOKENS = 64


class PagedInputs(NamedTuple):
    """The inputs of the paged attention kernel, for a batch of T tokens. All are contiguous."""

    query: Tensor
    """[T, heads, D]."""
    key: Tensor
    """[slots, kv heads, D]."""
    value: Tensor
    """[slots, kv heads, E]."""
    table: Tensor
    """[sequences, context], int32: the slot of each position."""
    slot_map: Tensor | None
    """[slots], int32: where this layer keeps the token of each slot, if not in that slot."""
    rows: Tensor
    positions: Tensor
    """[T], int64: each token's row of the table, and its position."""
    num_decodes: int
    """How many of the first tokens attend one by one."""
    tiles: Tensor | None
    """[tiles, 2], int64: for the others, the first token and the length of each run of one sequence."""
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    """[heads]."""
    tile_tokens: int = TILE_TOKENS


PagedKernel = Callable[[PagedInputs], Tensor]


@dataclass(frozen=True)
class PagedMemory:
    """What every pass on one KV cache shares."""

    kernel: PagedKernel
    table: Tensor
    slot_maps: Tensor | None = None
    """[groups, slots], int32: each token's slots for the groups of sliding-window layers."""
    layer_places: Sequence[tuple[int, int | None]] = ()
    """With such groups, each attention layer's tensor in the KV cache and, if it has one, its group."""


class PagedLayout(BatchLayout):
    """The layout of a pass for paged attention. The host holds nothing of it, so it has no segments."""

    def __init__(
        self, memory: PagedMemory, indices: Tensor, num_decodes: int, tiles: Tensor | None = None
    ) -> None:
        """Enter the new tokens in the device's tables.

        indices [3 + groups, T] has their rows, their positions, their slots, and their slots in each group.
        """
        self.segments, self.device = (), indices.device
        self._memory, self._num_decodes, self._tiles = memory, num_decodes, tiles
        self._rows, self.positions, self.slots = indices[:3]
        self._window_slots = indices[3:]
        memory.table[self._rows, self.positions] = self.slots.int()
        if memory.slot_maps is not None:
            memory.slot_maps.index_copy_(1, self.slots, self._window_slots.int())

    def attend(
        self,
        kv_cache: KVCache,
        layer_index: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Store a layer's new keys and values [T, kv heads, D or E], and compute attention [T, heads, E]."""
        memory, slots, slot_map = self._memory, self.slots, None
        if memory.slot_maps is not None:
            layer_index, group = memory.layer_places[layer_index]
            if group is not None:
                slots, slot_map = self._window_slots[group], memory.slot_maps[group]
        keys = kv_cache.write(("key", layer_index), slots, key)
        values = kv_cache.write(("value", layer_index), slots, value)
        batch = self._rows, self.positions, self._num_decodes, self._tiles
        options = scale, window, softcap, sinks
        return memory.kernel(
            PagedInputs(query.contiguous(), keys, values, memory.table, slot_map, *batch, *options)
        )


def gathered_attention(inputs: PagedInputs) -> Tensor:
    """Compute what the kernel should, in float32, by copying out a whole row of keys for each token."""
    slots = inputs.table[inputs.rows].long()
    slots = slots if inputs.slot_map is None else inputs.slot_map[slots].long()
    distances = inputs.positions[:, None] - torch.arange(slots.shape[1], device=slots.device)
    is_hidden = (distances < 0) | (distances >= (inputs.window or slots.shape[1]))
    query = torch.unflatten(inputs.query.float(), 1, (inputs.key.shape[1], -1))
    scores = torch.einsum("thgd,tkhd->thgk", query, inputs.key[slots].float()) * inputs.scale
    scores = torch.tanh(scores / inputs.softcap) * inputs.softcap if inputs.softcap else scores
    scores = scores.masked_fill(is_hidden[:, None, None], -torch.inf)
    log_totals = scores.logsumexp(-1, keepdim=True)
    if inputs.sinks is not None:
        log_totals = torch.logaddexp(log_totals, inputs.sinks.float().view(*query.shape[1:3], 1))
    values = inputs.value[slots].float().masked_fill(is_hidden[..., None, None], 0)
    output = torch.einsum("thgk,tkhe->thge", (scores - log_totals).exp(), values)
    return output.flatten(1, 2).to(inputs.value.dtype)
