"""Cutting a rank's merged token tree into passes of at most the token budget.

A *trunk* pass computes tokens that later passes continue from, and stores their keys. A *leaf* pass computes
the remainder of some branches. A prefix that is too short to be worth a pass is computed in each leaf.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from sapwood.engine.attention.layout import IntArray, Segment, common_prefix_length
from sapwood.engine.learner.packing import Branch

# What a forward pass costs however few tokens it has, as a share of what a full one costs.
_PASS_OVERHEAD = 1 / 8


@dataclass(eq=False)
class PlannedPass:
    """One pass of a plan. Tokens are named by their numbers in the merged tree."""

    spans: list[tuple[int, int, int]] = field(default_factory=list)
    """Each branch that has tokens in the pass, with the depths at which those start and stop."""
    children: set["PlannedPass"] = field(default_factory=set)
    """The passes that continue from it."""
    exits: set[int] = field(default_factory=set)
    """The tokens that they continue from."""


@dataclass(frozen=True)
class PackedBatch:
    """Parts of branches merged into one flat tree, which is the input of one forward pass."""

    tokens: list[int]
    """The T tokens to compute, and then the ancestors that they inherit from earlier passes."""
    segments: list[Segment]
    parts: Sequence[Branch]
    rows: Sequence[IntArray]
    """For each part, where its inputs are in `tokens`."""
    endings: Sequence[tuple[Branch, IntArray]]
    """Each whole branch that ends in this pass, and where all its inputs are in `tokens`."""
    inherited: Sequence[tuple[PlannedPass, slice]]
    """The passes, and their rows, that the inherited tokens come from."""
    entries: IntArray
    """The inherited tokens that the pass continues from, by where they are in `tokens`."""
    entry_exits: Sequence[tuple[PlannedPass, slice]]
    """For each entry, its pass and its place among that pass's exits."""
    exits: IntArray
    """The rows that later passes continue from."""

    @property
    def num_tokens(self) -> int:
        """T: how many tokens are computed."""
        return sum(segment.num_new for segment in self.segments)

    @property
    def branches(self) -> list[Branch]:
        """The parts that predict some sampled token."""
        return [part for part in self.parts if len(part.targets)]

    @property
    def logits_indices(self) -> IntArray:
        """For each assigned token of each part in turn, the row that predicts it."""
        return np.concatenate(
            [rows[part.positions] for part, rows in zip(self.parts, self.rows, strict=True)]
        )

    @property
    def targets(self) -> IntArray:
        """The assigned tokens of each part in turn."""
        return np.concatenate([part.targets for part in self.parts])


class PassPlan:
    """The passes over some branches, in an order in which each comes after those that it continues from."""

    def __init__(self, branches: Sequence[Branch], budget: int | None) -> None:
        """Plan for branches in which each episode's are adjacent. With no budget, each has its own pass."""
        self.branches = branches
        keys = [branch.sort_key for branch in branches]
        depth_first = sorted(range(len(branches)), key=keys.__getitem__)
        self._depth_first_rank = np.argsort(depth_first)
        self._tokens, self._paths = _merge(branches, depth_first)
        self._trunks: list[PlannedPass] = []
        self._trunk_of = np.full(len(self._tokens), -1)
        self._row = np.full(len(self._tokens), -1)
        """For each token of a trunk that has been packed, its row there."""
        self._slot = np.full(len(self._tokens), -1)
        """Scratch space for `pack`."""
        if budget is None:
            self.passes = [PlannedPass([(number, 0, len(path))]) for number, path in enumerate(self._paths)]
            return
        depths = _trunk_depths(self._paths, len(self._tokens), budget)
        self._plan_trunks(depths, budget)
        leaves = self._plan_leaves(depths, budget)
        # A trunk comes just before the first leaf that needs it, so that its keys are held briefly.
        places = [(trunk.spans[0][0], trunk) for trunk in self._trunks]
        places += [(leaf.spans[-1][0], leaf) for leaf in leaves]
        self.passes = [planned for _, planned in sorted(places, key=lambda place: place[0])]
        for planned in self.passes:
            for token in self._entries(planned):
                parent = self._trunks[self._trunk_of[token]]
                parent.children.add(planned)
                parent.exits.add(token)

    def pack(self, planned: PlannedPass) -> PackedBatch:
        """Lay out one pass, after all those that it continues from."""
        spans = sorted(planned.spans, key=lambda span: self._depth_first_rank[span[0]])
        slot, size, runs = self._slot, 0, []
        for number, start, stop in spans:
            span = self._paths[number][start:stop]
            new = span[slot[span] < 0]
            slot[new], size = np.arange(size, size + len(new)), size + len(new)
            if len(new):
                runs.append((self._paths[number][:stop], new))
        own = np.concatenate([new for _, new in runs])
        inherited = self._inherit([path for path, _ in runs], size)
        entries = sorted(self._entries(planned), key=lambda token: slot[token])
        packed = PackedBatch(
            tokens=self._tokens[np.concatenate([own, inherited])].tolist(),
            segments=[Segment(slot[path], len(new)) for path, new in runs],
            parts=[self.branches[number].part(start, stop) for number, start, stop in spans],
            rows=[slot[self._paths[number][start:stop]] for number, start, stop in spans],
            endings=[
                (self.branches[number], slot[self._paths[number]])
                for number, _, stop in spans
                if stop == len(self._paths[number])
            ],
            inherited=self._stored_rows(inherited),
            entries=slot[entries],
            entry_exits=[*map(self._place_among_exits, entries)],
            exits=np.sort(slot[[*planned.exits]]),
        )
        self._row[own], slot[own], slot[inherited] = np.arange(size), -1, -1
        return packed

    def _plan_trunks(self, depths: Sequence[int], budget: int) -> None:
        """Fill trunks in the order of need. Each is one subtree, so that unrelated ones are freed apart."""
        trunk_of, room = self._trunk_of, 0
        for number, (path, depth) in enumerate(zip(self._paths, depths, strict=True)):
            start = int(np.count_nonzero(trunk_of[path[:depth]] >= 0))
            while start < depth:
                if not (room and start and trunk_of[path[start - 1]] == len(self._trunks) - 1):
                    self._trunks.append(PlannedPass())
                    room = budget
                new = path[start : min(start + room, depth)]
                trunk_of[new], start, room = len(self._trunks) - 1, start + len(new), room - len(new)
            for start, stop in _runs(trunk_of[path[:depth]]):
                self._trunks[trunk_of[path[start]]].spans.append((number, start, stop))

    def _plan_leaves(self, depths: Sequence[int], budget: int) -> list[PlannedPass]:
        """Fill leaves with the branches' remainders, and end each where that wastes the least work."""
        paths, leaves = self._paths, list[PlannedPass]()
        spans = [(number, depths[number], len(path)) for number, path in enumerate(paths)]
        spans = [span for span in spans if span[1] < span[2]]
        leaf_of, first = np.full(len(self._tokens), -1), 0
        while first < len(spans):
            size, cuts = 0, []
            for index in range(first, len(spans)):
                number, start, stop = spans[index]
                shared = int(np.count_nonzero(leaf_of[paths[number][start:]] == first))
                if index > first:
                    previous, previous_start, _ = spans[index - 1]
                    waste = shared + (budget - size) * _PASS_OVERHEAD
                    if self.branches[previous].trace_index == self.branches[number].trace_index:
                        waste += size / 2  # the leaf's loss must wait, so it takes a second forward pass
                    cuts.append((waste, -index))
                    left_behind = previous_start - common_prefix_length(
                        paths[previous], paths[number][:start]
                    )
                    if size + stop - start - shared > budget or left_behind > budget:
                        end = -min(cuts)[1]
                        break
                leaf_of[paths[number][start:]], size = first, size + stop - start - shared
            else:
                end = len(spans)
            leaves.append(PlannedPass(spans[first:end]))
            first = end
        return leaves

    def _entries(self, planned: PlannedPass) -> set[int]:
        return {int(self._paths[number][start - 1]) for number, start, _ in planned.spans if start}

    def _inherit(self, paths: Sequence[IntArray], first_slot: int) -> IntArray:
        """Give slots to the paths' tokens that have none, in the order of their storage, and return those."""
        found = []
        for path in paths:
            found.append(path[self._slot[path] < 0])
            self._slot[found[-1]] = first_slot
        tokens = np.concatenate(found)
        tokens = tokens[np.argsort(self._storage_places(tokens), kind="stable")]
        self._slot[tokens] = first_slot + np.arange(len(tokens))
        return tokens

    def _storage_places(self, tokens: IntArray) -> IntArray:
        """Number the trunks' rows, such that only neighbours within a trunk have consecutive numbers."""
        places: IntArray = self._trunk_of[tokens] * (len(self._tokens) + 1) + self._row[tokens]
        return places

    def _stored_rows(self, tokens: IntArray) -> list[tuple[PlannedPass, slice]]:
        runs = _runs(self._storage_places(tokens) - np.arange(len(tokens)))
        ends = [(tokens[start], tokens[stop - 1]) for start, stop in runs]
        return [
            (self._trunks[self._trunk_of[first]], slice(int(self._row[first]), int(self._row[last]) + 1))
            for first, last in ends
        ]

    def _place_among_exits(self, token: int) -> tuple[PlannedPass, slice]:
        trunk = self._trunks[self._trunk_of[token]]
        place = int(np.count_nonzero(self._row[[*trunk.exits]] < self._row[token]))
        return trunk, slice(place, place + 1)


def _merge(branches: Sequence[Branch], depth_first: Sequence[int]) -> tuple[IntArray, list[IntArray]]:
    """Merge branches into one tree. Return its distinct tokens, and where each branch's are among them."""
    previous = path = np.empty(0, np.int64)
    tokens, paths, size = [previous], [path] * len(branches), 0
    for number in depth_first:
        inputs = branches[number].inputs
        shared = common_prefix_length(previous, inputs)
        tokens.append(inputs[shared:])
        paths[number] = path = np.concatenate([path[:shared], size + np.arange(len(tokens[-1]))])
        previous, size = inputs, size + len(tokens[-1])
    return np.concatenate(tokens), paths


def _trunk_depths(paths: Sequence[IntArray], num_tokens: int, budget: int) -> list[int]:
    """Return how many of each path's first tokens go into trunks, where they cost a second forward pass."""
    num_paths, last_path, num_new = np.zeros(num_tokens, np.int64), np.zeros(num_tokens, np.int64), []
    for number, path in enumerate(paths):
        num_new.append(int(np.count_nonzero(num_paths[path] == 0)))
        num_paths[path] += 1
        last_path[path] = number
    tokens_so_far, in_trunk = np.cumsum(num_new), np.zeros(num_tokens, np.bool_)
    for number, path in enumerate(paths):
        depth, first_new = int(np.count_nonzero(in_trunk[path])), len(path) - num_new[number]
        for _, stop in _runs(num_paths[path[first_new:]]):
            # From the trunks down to this fork is a prefix that all the paths through the fork need.
            fork, prefix = path[first_new + stop - 1], first_new + stop - depth
            below = int(tokens_so_far[last_path[fork]] - tokens_so_far[number]) + num_new[number] - stop
            if prefix + below <= budget:
                break
            moved = prefix if below >= budget else prefix + below - budget
            num_leaves = min(num_paths[fork], math.ceil(below / max(budget - prefix, 1)))
            # In forward passes of one token: a leaf would also take the prefix through its backward pass.
            saved = 2 * prefix * (num_leaves - 1) - moved
            if prefix >= budget or saved > 2 * _PASS_OVERHEAD * budget:
                depth += moved
        in_trunk[path[: max(depth, len(path) - budget)]] = True
    return [int(np.count_nonzero(in_trunk[path])) for path in paths]


def _runs(values: IntArray) -> list[tuple[int, int]]:
    """Return where each run of equal values starts and stops."""
    changes = np.flatnonzero(np.diff(values)) + 1
    return [*pairwise([0, *changes.tolist(), len(values)])] if len(values) else []
