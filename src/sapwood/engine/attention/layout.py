"""Which keys each token of a flat batch attends to, arranged in blocks that skip all the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sapwood.engine.transfers import to_device

IntArray = NDArray[np.int64]
BLOCK_QUERIES = 192
# Costs, in units of one query meeting one key: of fetching a key, and of having one more block at all.
_KEY_COST = 8
_BLOCK_COST = {"cpu": 2_000}
_ACCELERATOR_BLOCK_COST = 1_000_000
# Masks are the same in every layer, but together they grow with the square of the length.
_MAX_CACHED_MASK_CELLS = 1 << 22


@dataclass(frozen=True)
class Segment:
    """A run of consecutive tokens to compute: the last `num_new` of a path from the root."""

    path: IntArray
    """Where each token of the path has its key and value."""
    num_new: int

    @property
    def positions(self) -> IntArray:
        """The positions of the new tokens in their sequence."""
        return np.arange(len(self.path) - self.num_new, len(self.path))


@dataclass(frozen=True)
class AttentionBlock:
    """Neighbouring queries, with only the keys that at least one of them attends to."""

    queries: slice
    keys: Tensor
    """[K]: where to fetch them."""
    query_index: Tensor
    """[2, Q, 1]: each query's segment and position."""
    key_index: Tensor
    """[3, K]: the first and last segment that a key is on, and its position."""
    num_shared_keys: int
    """How many of the first keys are before every query, on its own path."""

    def visible(self, window: int | None, start: int = 0) -> Tensor:
        """Return which keys from `start` on each query attends to, as [Q, K - start]."""
        (segment, position), (first, last, key_position) = self.query_index, self.key_index[:, start:]
        visible: Tensor = (first <= segment) & (segment <= last) & (key_position <= position)
        return visible & (key_position > position - window) if window else visible


class BatchLayout:
    """The positions, KV slots and attention blocks of a flat batch of segments.

    It is right for segments in any order, and cheapest when they come depth first.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.segments, self.device = segments, device
        positions = [segment.positions for segment in segments]
        slots = [segment.path[-segment.num_new :] for segment in segments]
        self.positions = to_device(np.concatenate(positions), device)
        self.slots = to_device(np.concatenate(slots), device)

    @cached_property
    def blocks(self) -> list[AttentionBlock]:
        """The blocks that together cover every query."""
        block_cost = _BLOCK_COST.get(self.device.type, _ACCELERATOR_BLOCK_COST)
        groups = _group_into_blocks(_split_long(self.segments), block_cost)
        keys, query_index, key_index = zip(*map(_block_arrays, groups), strict=True)
        ends = [0, *accumulate(index.shape[1] for index in query_index)]
        sent = self._to_device(keys, 0), self._to_device(query_index, 1), self._to_device(key_index, 1)
        return [
            AttentionBlock(slice(*span), block_keys, queries, index, _num_shared_keys(group))
            for span, group, block_keys, queries, index in zip(pairwise(ends), groups, *sent, strict=True)
        ]

    def _to_device(self, arrays: Sequence[NDArray[Any]], axis: int) -> Sequence[Tensor]:
        """Move arrays to the device in one copy."""
        joined = to_device(np.concatenate(arrays, axis), self.device)
        return joined.split_with_sizes([array.shape[axis] for array in arrays], axis)

    @cached_property
    def _masks(self) -> dict[Any, Tensor] | None:
        cells = sum(len(block.keys) * block.query_index.shape[1] for block in self.blocks)
        return {} if cells <= _MAX_CACHED_MASK_CELLS else None

    def mask(self, index: int, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        """Return a block's additive mask [Q * repeats, K], with each query's row once for each head."""
        masks = {} if self._masks is None else self._masks
        key = index, window, repeats, dtype
        if key not in masks:
            block = self.blocks[index]
            start = 0 if window else block.num_shared_keys
            hidden = ~block.visible(window, start)
            mask = hidden.new_zeros((len(hidden), repeats, len(block.keys)), dtype=dtype)
            mask[..., start:].masked_fill_(hidden[:, None], -torch.inf)
            masks[key] = mask.flatten(0, 1)
        return masks[key]


def common_prefix_length(left: IntArray, right: IntArray) -> int:
    """Return how many leading elements two arrays share."""
    length = min(len(left), len(right))
    differs = left[:length] != right[:length]
    return int(differs.argmax()) if differs.any() else length


def _split_long(segments: Sequence[Segment]) -> list[Segment]:
    return [
        Segment(segment.path[: start + BLOCK_QUERIES], min(BLOCK_QUERIES, len(segment.path) - start))
        for segment in segments
        for start in range(len(segment.path) - segment.num_new, len(segment.path), BLOCK_QUERIES)
    ]


_Group = list[tuple[Segment, int]]
"""A block's segments, each with the number of keys that it shares with the one before it."""


def _group_into_blocks(segments: Sequence[Segment], block_cost: int) -> list[_Group]:
    """Add segments to a block for as long as that lowers its wasted work for each query."""

    def waste(queries: int, keys: int, needed: int) -> float:
        return (block_cost + keys * (queries + _KEY_COST) - needed) / queries

    groups: list[_Group] = []
    size = (0, 0, 0)
    for segment in segments:
        length = len(segment.path)
        shared = common_prefix_length(groups[-1][-1][0].path, segment.path) if groups else 0
        grown = (size[0] + segment.num_new, size[1] + length - shared, size[2] + segment.num_new * length)
        if groups and grown[0] <= BLOCK_QUERIES and waste(*grown) <= waste(*size):
            groups[-1].append((segment, shared))
            size = grown
        else:
            groups.append([(segment, 0)])
            size = (segment.num_new, length, segment.num_new * length)
    return groups


def _num_shared_keys(group: _Group) -> int:
    starts = [len(segment.path) - segment.num_new for segment, _ in group]
    return min(starts + [shared for _, shared in group[1:]])


def _block_arrays(group: _Group) -> tuple[IntArray, NDArray[np.int32], NDArray[np.int32]]:
    """Build an `AttentionBlock`'s keys, query index and key index."""
    keys = np.concatenate([segment.path[shared:] for segment, shared in group])
    key_index = np.empty((3, len(keys)), dtype=np.int32)
    query_index = np.empty((2, sum(segment.num_new for segment, _ in group), 1), dtype=np.int32)
    columns = np.empty(0, dtype=np.int64)
    key = query = 0
    for number, (segment, shared) in enumerate(group):
        length = len(segment.path)
        added = np.arange(key, key + length - shared)
        columns = np.concatenate([columns[:shared], added])
        key_index[0, added], key_index[2, added] = number, np.arange(shared, length)
        key_index[1, columns] = number
        query_index[0, query : query + segment.num_new] = number
        query_index[1, query : query + segment.num_new, 0] = segment.positions
        key, query = key + len(added), query + segment.num_new
    return keys, query_index, key_index
