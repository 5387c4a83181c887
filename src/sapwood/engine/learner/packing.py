"""Sequence packing: splitting episodes' token trees into branches, and dividing the episodes among ranks."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np

from sapwood.core.episodes import Trace
from sapwood.engine.attention.layout import IntArray, common_prefix_length

# Ranks that split a group each compute its prompt, which must pay off by at least this factor in time.
_MIN_SPEEDUP_OF_SPLITTING = 1.1


@dataclass(frozen=True)
class Branch:
    """A path from the root to a sampled token, with the sampled tokens whose loss is assigned to it.

    A token that several of a trace's branches share is assigned to just one, so that it is trained on once.
    """

    trace_index: int
    inputs: IntArray
    """All but the path's last token, from which nothing is predicted."""
    positions: IntArray
    """For each assigned token, the position in `inputs` that predicts it."""
    targets: IntArray
    sampled_indices: IntArray
    """For each assigned token, its index in the trace's `sampled`."""
    nodes: IntArray
    """For each of `inputs`, its index in the trace."""

    @property
    def sort_key(self) -> bytes:
        """A key by which branches sort depth first."""
        return self.inputs.astype(">u8").tobytes()

    def part(self, start: int, stop: int) -> "Branch":
        """Return the inputs from `start` to `stop`, with the assigned tokens that they predict."""
        assigned = slice(*np.searchsorted(self.positions, [start, stop]))
        return replace(
            self,
            inputs=self.inputs[start:stop],
            positions=self.positions[assigned] - start,
            targets=self.targets[assigned],
            sampled_indices=self.sampled_indices[assigned],
            nodes=self.nodes[start:stop],
        )


Episode = Sequence[Branch]
"""One trace's branches, in depth-first order."""


def split_into_branches(trace: Trace, trace_index: int) -> list[Branch]:
    """Split a trace into branches, in depth-first order.

    Tokens that no sampled token comes after are on no branch, and are never computed.
    """
    tokens, parents = np.array(trace.tokens, np.int64), np.array(trace.parents, np.int64)
    numbers = np.arange(len(tokens))
    # Most nodes follow their parent, so a path is a few runs of consecutive nodes.
    run_starts = np.maximum.accumulate(np.where(parents == numbers - 1, 0, numbers))
    unassigned = np.full(len(tokens), -1)
    unassigned[[*trace.sampled]] = np.arange(len(trace.sampled))
    branches = []
    for node in sorted(trace.sampled, reverse=True):
        if unassigned[node] < 0:
            continue
        runs = []
        while node >= 0:
            runs.append(numbers[run_starts[node] : node + 1])
            node = parents[run_starts[node]]
        path = np.concatenate(runs[::-1])
        ids, indices = tokens[path], unassigned[path]
        depths = np.flatnonzero(indices >= 0)
        if depths[0] == 0:
            raise ValueError("A trace's first token cannot be a sampled one: nothing predicts it.")
        unassigned[path[depths]] = -1
        branches.append(Branch(trace_index, ids[:-1], depths - 1, ids[depths], indices[depths], path[:-1]))
    return sorted(branches, key=lambda branch: branch.sort_key)


def split_at_length(branches: Episode, length: int) -> list[Branch]:
    """Move the tokens that are predicted from at most `length` inputs to branches that are no longer."""
    split = []
    for branch in branches:
        if not 0 < (count := int(np.searchsorted(branch.positions, length))) < len(branch.positions):
            split.append(branch)
            continue
        later = {name: getattr(branch, name)[count:] for name in ("positions", "targets", "sampled_indices")}
        split += branch.part(0, branch.positions[count - 1] + 1), replace(branch, **later)
    return sorted(split, key=lambda branch: branch.sort_key)


def count_distinct_tokens(branches: Sequence[Branch]) -> int:
    """Count the branches' tokens, with shared prefixes counted once."""
    ordered = sorted(branches, key=lambda branch: branch.sort_key)
    shared = sum(common_prefix_length(left.inputs, right.inputs) for left, right in pairwise(ordered))
    return sum(len(branch.inputs) for branch in branches) - shared


def divide_among_ranks(
    episodes: Sequence[Episode], world_size: int, shares_prefixes: bool = True
) -> list[list[Branch]]:
    """Give each rank whole episodes, about equal in the tokens to compute, with similar episodes adjacent.

    The result does not depend on the order in which the episodes finished.
    """
    ordered = sorted(filter(None, episodes), key=lambda episode: episode[0].sort_key)
    starts = _balanced_starts(ordered, world_size, shares_prefixes) if world_size > 1 and ordered else [0]
    shares = [[*chain(*ordered[start:stop])] for start, stop in pairwise([*starts, len(ordered)])]
    return shares + [[] for _ in range(world_size - len(shares))]


def _balanced_starts(episodes: Sequence[Episode], world_size: int, shares_prefixes: bool) -> list[int]:
    """Return the first episode of each rank, such that the busiest rank has the fewest tokens."""
    sizes = added = [sum(len(branch.inputs) for branch in episode) for episode in episodes]
    if shares_prefixes:  # counting against only the episode before can only overestimate
        sizes = [*map(count_distinct_tokens, episodes)]
        pairs = (count_distinct_tokens([*left, *right]) for left, right in pairwise(episodes))
        added = [sizes[0], *(both - size for both, size in zip(pairs, sizes, strict=False))]

    def divide(cuts: Sequence[int]) -> tuple[int, list[int]]:
        """Return the least load that is possible if ranks start only at these episodes, and the starts."""
        units = [(start, sum(added[start + 1 : stop])) for start, stop in pairwise([*cuts, len(sizes)])]

        def fill(limit: int) -> list[int]:
            starts, load = [], limit + 1
            for start, rest in units:
                if (load := load + added[start] + rest) > limit:
                    starts.append(start)
                    load = sizes[start] + rest
            return starts

        least = max(sizes[start] + rest for start, rest in units)
        limit = bisect_left(range(sum(sizes)), True, least, key=lambda limit: len(fill(limit)) <= world_size)
        return limit, fill(limit)

    split_load, split = divide(range(len(sizes)))
    whole_load, whole = divide([index for index, size in enumerate(sizes) if 2 * added[index] >= size])
    return split if whole_load > _MIN_SPEEDUP_OF_SPLITTING * split_load else whole
