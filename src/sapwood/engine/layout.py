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

Ints = NDArray[np.int64]
BLOCK_QUERIES = 192
# Costs, in units of one query meeting one key: of fetching a key, and of having one more block at all.
_KEY_COST = 8
_BLOCK_COST = {"cpu": 2_000}
_ACCELERATOR_BLOCK_COST = 1_000_000
# Masks are the same in every layer, but together they grow with the square of the length.
_MOST_KEPT_MASK_CELLS = 1 << 22


@dataclass(frozen=True)
class Chain:
    """Consecutive tokens to compute: the last `new` of a path from the root."""

    path: Ints
    """Where each token of the path has its key and value."""
    new: int

    @property
    def depths(self) -> Ints:
        """Of the new tokens."""
        return np.arange(len(self.path) - self.new, len(self.path))


@dataclass(frozen=True)
class Block:
    queries: slice
    keys: Tensor
    """[K]: where to fetch them."""
    query_places: Tensor
    """[2, Q, 1]: each query's chain and position."""
    key_places: Tensor
    """[3, K]: the first and last chain that a key is on, and its position."""
    common: int
    """How many of the first keys are before every query, on its own path."""

    def visible(self, window: int | None, start: int = 0) -> Tensor:
        """[Q, K - start]."""
        (chain, position), (first, last, key_position) = self.query_places, self.key_places[:, start:]
        visible: Tensor = (first <= chain) & (chain <= last) & (key_position <= position)
        return visible & (key_position > position - window) if window else visible


class Layout:
    """Right for chains in any order, and cheapest when they come depth first."""

    def __init__(self, chains: Sequence[Chain], device: torch.device) -> None:
        self.chains, self.device = chains, device
        depths = [chain.depths for chain in chains]
        slots = [chain.path[depth] for chain, depth in zip(chains, depths, strict=True)]
        self.positions = torch.from_numpy(np.concatenate(depths)).to(device)
        self.slots = torch.from_numpy(np.concatenate(slots)).to(device)

    @cached_property
    def blocks(self) -> list[Block]:
        groups = _group(_cut(self.chains), _BLOCK_COST.get(self.device.type, _ACCELERATOR_BLOCK_COST))
        keys, query_places, key_places = zip(*map(_block, groups), strict=True)
        ends = [0, *accumulate(places.shape[1] for places in query_places)]
        sent = self._send(keys, 0), self._send(query_places, 1), self._send(key_places, 1)
        return [
            Block(slice(*span), own_keys, queries, places, _common(group))
            for span, group, own_keys, queries, places in zip(pairwise(ends), groups, *sent, strict=True)
        ]

    def _send(self, arrays: Sequence[NDArray[Any]], axis: int) -> Sequence[Tensor]:
        """In one copy, since each makes the host wait for an accelerator."""
        joined = torch.from_numpy(np.concatenate(arrays, axis)).to(self.device)
        return joined.split_with_sizes([array.shape[axis] for array in arrays], axis)

    @cached_property
    def _masks(self) -> dict[Any, Tensor] | None:
        cells = sum(len(block.keys) * block.query_places.shape[1] for block in self.blocks)
        return {} if cells <= _MOST_KEPT_MASK_CELLS else None

    def mask(self, index: int, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        """[Q * repeats, K], to add to a block's scores: a row for each query and each head of a group."""
        masks, key = {} if self._masks is None else self._masks, (index, window, repeats, dtype)
        if key not in masks:
            block = self.blocks[index]
            hidden = ~block.visible(window, start := 0 if window else block.common)
            mask = hidden.new_zeros((len(hidden), repeats, len(block.keys)), dtype=dtype)
            mask[..., start:].masked_fill_(hidden[:, None], -torch.inf)
            masks[key] = mask.flatten(0, 1)
        return masks[key]


def common_prefix(left: Ints, right: Ints) -> int:
    length = min(len(left), len(right))
    differs = left[:length] != right[:length]
    return int(differs.argmax()) if differs.any() else length


def _cut(chains: Sequence[Chain]) -> list[Chain]:
    return [
        Chain(chain.path[: start + BLOCK_QUERIES], min(BLOCK_QUERIES, len(chain.path) - start))
        for chain in chains
        for start in range(len(chain.path) - chain.new, len(chain.path), BLOCK_QUERIES)
    ]


def _group(chains: Sequence[Chain], block_cost: int) -> list[list[tuple[Chain, int]]]:
    """Adds chains to a block for as long as that lowers its wasted work for each query.

    Each chain comes with the number of keys that it shares with the one before it.
    """

    def waste(queries: int, keys: int, needed: int) -> float:
        return (block_cost + keys * (queries + _KEY_COST) - needed) / queries

    groups: list[list[tuple[Chain, int]]] = []
    size = (0, 0, 0)
    for chain in chains:
        length = len(chain.path)
        shared = common_prefix(groups[-1][-1][0].path, chain.path) if groups else 0
        grown = (size[0] + chain.new, size[1] + length - shared, size[2] + chain.new * length)
        if groups and grown[0] <= BLOCK_QUERIES and waste(*grown) <= waste(*size):
            groups[-1].append((chain, shared))
            size = grown
        else:
            groups.append([(chain, 0)])
            size = (chain.new, length, chain.new * length)
    return groups


def _common(group: Sequence[tuple[Chain, int]]) -> int:
    return min([len(chain.path) - chain.new for chain, _ in group] + [shared for _, shared in group[1:]])


def _block(group: Sequence[tuple[Chain, int]]) -> tuple[Ints, NDArray[np.int32], NDArray[np.int32]]:
    """A `Block`'s keys, query places and key places."""
    keys = np.concatenate([chain.path[shared:] for chain, shared in group])
    key_places = np.empty((3, len(keys)), dtype=np.int32)
    query_places = np.empty((2, sum(chain.new for chain, _ in group), 1), dtype=np.int32)
    columns = np.empty(0, dtype=np.int64)
    key = query = 0
    for number, (chain, shared) in enumerate(group):
        length = len(chain.path)
        added = np.arange(key, key + length - shared)
        columns = np.concatenate([columns[:shared], added])
        key_places[0, added], key_places[2, added] = number, np.arange(shared, length)
        key_places[1, columns] = number
        query_places[0, query : query + chain.new] = number
        query_places[1, query : query + chain.new, 0] = chain.depths
        key, query = key + len(added), query + chain.new
    return keys, query_places, key_places
