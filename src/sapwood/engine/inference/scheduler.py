"""Continuous batching: which tokens of the running sequences each forward pass computes."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from sapwood.engine.attention.kv_cache import KVCache, PrefixCache, PrefixNode
from sapwood.engine.attention.layout import IntArray
from sapwood.engine.attention.state_cache import StateCache
from sapwood.engine.inference.sequence import Cursor, ForwardOutput, ReadySequence, RunningSequence
from sapwood.engine.inference.state_slots import PromptForks, StateSlots
from sapwood.engine.inference.window_slots import WindowSlots
from sapwood.engine.model.backbone import Backbone, PublishedWeights
from sapwood.engine.transfers import to_device

# Trimming sliding windows walks every running sequence, so it is done this seldom while leaves can go.
_PASSES_BETWEEN_TRIMS = 64


class Scheduler(Protocol):
    """Decides which tokens of the running sequences a forward pass computes, and runs that pass."""

    tokens_computed: int

    def step(self, running: Sequence[RunningSequence]) -> ForwardOutput:
        """Run one forward pass for sequences that are listed oldest first.

        The memory of any sequence that is no longer listed is freed.
        """


class Executor(Protocol):
    """Runs the forward passes that a `TreeScheduler` plans, and holds the memory that they write."""

    kv_cache: KVCache
    state_cache: StateCache | None
    windows: WindowSlots | None
    max_sequences: int

    def execute(self, cursors: Sequence[Cursor]) -> None:
        """Compute each cursor's new tokens. Their last hidden states and routing go into the KV cache too."""


class TreeScheduler:
    """Continuous batching with chunked prefill, prefix caching and preemption.

    A distinct token is computed once, whichever sequences contain it. Memory goes to the oldest sequences
    first, and half of each pass is reserved for those that have the fewest tokens to compute.
    """

    def __init__(self, backbone: Backbone, executor: Executor, batch_tokens: int) -> None:
        self.tokens_computed = 0
        self.executor, self.kv_cache = executor, executor.kv_cache
        self._backbone, self._batch_tokens = backbone, batch_tokens
        self._windows = executor.windows
        self._states = StateSlots(executor.state_cache.capacity) if executor.state_cache else None
        self._slots_per_token = 1 + (self._windows.num_groups if self._windows else 0)
        on_remove = [slots.free for slots in (self._windows, self._states) if slots]
        self._prefix_cache = PrefixCache(self.kv_cache, on_remove)
        self._roots: dict[tuple[PublishedWeights, bool], PrefixNode] = {}
        self._cursors: dict[RunningSequence, Cursor] = {}
        self._free_rows = [*reversed(range(executor.max_sequences))]
        self._unscheduled: deque[RunningSequence] = deque()
        self._is_full = False
        """Whether memory has run out since a sequence last ended. Another would only be preempted."""
        self._passes_since_trim, self._has_trimmed_prompts = 0, False

    def step(self, running: Sequence[RunningSequence]) -> ForwardOutput:
        """Schedule up to the token budget, and run the forward pass."""
        running = running[: self.executor.max_sequences]
        for ended in self._cursors.keys() - running:
            self._release(ended)
            self._is_full = False
        for replaced in [root for root in self._roots if root[0] not in self._backbone.published.values()]:
            self._prefix_cache.retire(self._roots.pop(replaced))
        scheduled, ready = self._schedule(running)
        if scheduled:
            self.executor.execute(scheduled)
            self.tokens_computed += sum(cursor.num_new for cursor in scheduled)
            for cursor in scheduled:
                cursor.num_new = 0
        routing = None
        if self._backbone.routers and (slots := self._unreported_routing(ready)):
            index = to_device(np.concatenate(slots), self._backbone.device)
            routing = self.kv_cache.read("routing")[index]
        return ForwardOutput(ready, self.kv_cache.read("hidden"), routing)

    def _schedule(self, running: Sequence[RunningSequence]) -> tuple[list[Cursor], list[ReadySequence]]:
        """Return the cursors that have new tokens in this pass, and the sequences that are ready after it."""
        self._passes_since_trim, self._has_trimmed_prompts = self._passes_since_trim + 1, False
        cursors, published, states = self._cursors, self._backbone.published, self._states
        depths = [cursor.depth if (cursor := cursors.get(sequence)) else 0 for sequence in running]
        reserved = self._reserve(running, depths)
        budget, forks = self._batch_tokens - sum(reserved.values()), None
        if states:
            states.begin_pass()
            pairs = zip(running, depths, strict=True)
            forks = PromptForks(
                [sequence for sequence, depth in pairs if depth < len(sequence.request.prompt)]
            )
        scheduled, ready = [], []
        self._unscheduled = unscheduled = deque(running)
        while unscheduled:
            sequence = unscheduled.popleft()
            if not (cursor := cursors.get(sequence) or self._admit(sequence)):
                continue  # one that was left out of a pass may come before others that have memory
            cursor.weights, length = published[sequence.request.adapter], len(sequence.tokens)
            cached_depth = self._match_prefix(cursor) if cursor.node.children else cursor.depth
            if reserved:
                budget += reserved.get(sequence, 0)
            end = min(cursor.depth + budget, length)
            if states and forks:
                self._advance_hybrid(cursor, end, cached_depth, states, forks)
            else:
                self._advance(cursor, end)
            if cursor.num_new:
                budget -= cursor.num_new
                scheduled.append(cursor)
            if cursor.depth == length:
                ready.append(ReadySequence(sequence, cursor.node.slot, cursor.node.version))
        return scheduled, ready

    def _reserve(self, running: Sequence[RunningSequence], depths: list[int]) -> dict[RunningSequence, int]:
        """Share out half of the budget, shortest first, so that nothing short waits for a long prefill."""
        remaining = [len(sequence.tokens) - depth for sequence, depth in zip(running, depths, strict=True)]
        if sum(remaining) <= self._batch_tokens:
            return {}
        reserved, left = {}, self._batch_tokens // 2
        for index in sorted(range(len(running)), key=remaining.__getitem__):
            if not left:
                break
            if running[index] in self._cursors or not self._is_full:
                reserved[running[index]] = share = min(remaining[index], left)
                left -= share
        return reserved

    def _admit(self, sequence: RunningSequence) -> Cursor | None:
        """Give a sequence a cursor at the root of its prefix tree, unless memory is full.

        Tokens whose activations are cached for the learner have a tree of their own, so that a path is cached
        whole.
        """
        if self._is_full:
            return None
        request, activation_cache = sequence.request, self._backbone.activation_cache
        weights = self._backbone.published[request.adapter]
        caches_activations = bool(activation_cache and request.cache_activations)
        if not (root := self._roots.get((weights, caches_activations))):
            root = self._roots[weights, caches_activations] = PrefixNode()
            if activation_cache and caches_activations and weights.adapter:
                published = [other.adapter for other in self._backbone.published.values()]
                activation_cache.begin(weights.adapter, root, published)
        self._prefix_cache.pin(root)
        slots = np.empty(len(request.prompt) + request.max_tokens, dtype=np.int64)
        cursor = self._cursors[sequence] = Cursor(sequence, root, slots, self._free_rows.pop(), weights)
        return cursor

    def _release(self, sequence: RunningSequence) -> None:
        cursor = self._cursors.pop(sequence)
        self._prefix_cache.unpin(cursor.node)
        self._free_rows.append(cursor.row)

    def _match_prefix(self, cursor: Cursor) -> int:
        """Advance the cursor along what is cached, or is about to be computed for another request.

        It stops at the last token that can be continued from. Returns the depth to which the tree matches.
        """
        tokens, start, node = cursor.sequence.tokens, cursor.depth, cursor.node
        nodes = []
        for depth in range(start, len(tokens)):
            if not (child := node.children.get(tokens[depth])):
                break
            nodes.append(node := child)
        if not nodes:
            return start
        end, count = start + len(nodes), len(nodes)
        cursor.slots[start:end] = [node.slot for node in nodes]
        if self._states:
            count = self._states.num_resumable(nodes)
        elif self._windows:
            count = self._windows.resumable_depth(cursor.slots[:end], start) - start
        if count:
            self._prefix_cache.pin(nodes[count - 1])
            self._prefix_cache.unpin(cursor.node)
            cursor.node, cursor.depth = nodes[count - 1], start + count
        return end

    def _advance(self, cursor: Cursor, end: int) -> None:
        """Allocate slots for the cursor's tokens up to depth `end`, or for as many as memory allows."""
        tokens, version = cursor.sequence.tokens, cursor.weights.version
        for depth in range(cursor.depth, end):
            while self.kv_cache.num_free < self._slots_per_token:
                if not self._make_room():
                    return
            cursor.node = node = self._prefix_cache.append(cursor.node, tokens[depth], version)
            cursor.slots[depth], cursor.depth = node.slot, depth + 1
            cursor.num_new += 1
            if self._windows:
                self._windows.allocate(node.slot)

    def _advance_hybrid(
        self, cursor: Cursor, end: int, cached_depth: int, states: StateSlots, forks: PromptForks
    ) -> None:
        """Advance a cursor from one recurrent state to the next, which is at the first fork on its way."""
        start = cursor.node
        if cursor.depth == end or states.is_pending(start):
            return
        if end > cursor.depth + 1:
            end = min(end, forks.next_after(cursor.sequence, cursor.depth))
            if cursor.depth < cached_depth < len(cursor.sequence.request.prompt):
                end = min(end, cached_depth)
        while (slot := states.take(cursor)) is None:
            if not self._preempt():
                return
        self._advance(cursor, end)
        states.assign(cursor, start, slot)

    def _make_room(self) -> bool:
        """Free some memory in the way that loses least, and return False if there is no way left."""
        if self._windows and self._passes_since_trim >= _PASSES_BETWEEN_TRIMS:
            self._windows.trim(self._cursors.values(), keeps_prompts=True)
            self._passes_since_trim = 0
            return True
        if self._prefix_cache.evict():
            return True
        if self._windows and not self._has_trimmed_prompts:
            self._windows.trim(self._cursors.values(), keeps_prompts=False)
            self._has_trimmed_prompts = True
            return True
        return self._preempt()

    def _preempt(self) -> bool:
        """Release the youngest sequence that is still unscheduled, and return whether there was one."""
        self._is_full = True
        while self._unscheduled:
            if (youngest := self._unscheduled.pop()) in self._cursors:
                self._release(youngest)
                return True
        return False

    def _unreported_routing(self, ready: Sequence[ReadySequence]) -> list[IntArray]:
        """Return the slots of the tokens whose expert choices the ready sequences have yet to report."""
        cursors = (self._cursors[entry.sequence] for entry in ready if entry.sequence.request.routing)
        return [
            each.slots[each.depth - each.sequence.num_unreported_routing : each.depth] for each in cursors
        ]
