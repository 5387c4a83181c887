"""Which tokens of the prefix tree have a hybrid's recurrent state, and so can be continued from.

A state is as large as the keys of thousands of tokens, so only a few tokens have one: where a running
sequence stands, where a chunk of a prompt ends, where prompts fork, and where a reply has ended.
"""

from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

from sapwood.engine.attention.kv_cache import PrefixNode
from sapwood.engine.attention.layout import common_prefix_length
from sapwood.engine.attention.state_cache import INITIAL_STATE, NUM_RESERVED_STATES
from sapwood.engine.inference.sequence import Cursor, RunningSequence


class StateSlots:
    """The slots of a `StateCache`, assigned to nodes and evicted least recently used first."""

    def __init__(self, capacity: int) -> None:
        self._unused = iter(range(NUM_RESERVED_STATES, NUM_RESERVED_STATES + capacity))
        self._freed: list[int] = []
        self._slots: OrderedDict[PrefixNode, int] = OrderedDict()
        self._read: set[PrefixNode] = set()
        self._written: set[PrefixNode] = set()
        self._passed: list[PrefixNode] = []

    def begin_pass(self) -> None:
        """Free the states that replies shared in the last pass and have now all left."""
        for node in self._passed:
            if not node.pins:
                self.free(node)
        self._read, self._written, self._passed = set(), set(), []

    def num_resumable(self, nodes: Sequence[PrefixNode]) -> int:
        """Return the length of the longest prefix of these cached tokens that ends in a state."""
        return next((count for count in range(len(nodes), 0, -1) if nodes[count - 1] in self._slots), 0)

    def is_pending(self, node: PrefixNode) -> bool:
        """Return whether this pass computes the node's state, so that nothing can continue from it yet."""
        return node in self._written

    def take(self, cursor: Cursor) -> int | None:
        """Return a slot for the state after the cursor's next tokens, or None if all are in use.

        Within a reply, a state that no other sequence needs is updated in place.
        """
        node = cursor.node
        if _is_in_reply(cursor.sequence, cursor.depth) and node.pins == 1 and node not in self._read:
            return self._slots[node]
        if not self._freed:
            if (slot := next(self._unused, None)) is not None:
                return slot
            idle = next((other for other in self._slots if not (other.pins or other in self._read)), None)
            if idle is None:
                return None
            self.free(idle)
        return self._freed.pop()

    def assign(self, cursor: Cursor, start: PrefixNode, slot: int) -> None:
        """Record that the pass takes a cursor from `start` to its node, whose state goes to the slot."""
        cursor.source_state, cursor.target_state = self._slots.get(start, INITIAL_STATE), slot
        if not cursor.num_new:
            if slot != cursor.source_state:
                self._freed.append(slot)
            return
        if slot == cursor.source_state:
            del self._slots[start]
        elif start.parent:
            self._read.add(start)
            self._slots.move_to_end(start)
            if _is_in_reply(cursor.sequence, cursor.depth - cursor.num_new):
                self._passed.append(start)
        self._slots[cursor.node] = slot
        self._written.add(cursor.node)

    def free(self, node: PrefixNode) -> None:
        """Free a node's state, if it has one."""
        if (slot := self._slots.pop(node, None)) is not None:
            self._freed.append(slot)


def _is_in_reply(sequence: RunningSequence, depth: int) -> bool:
    return depth > len(sequence.request.prompt)


class PromptForks:
    """The depths at which waiting prompts part. A pass stops there, so that each can have the state."""

    def __init__(self, waiting: Sequence[RunningSequence]) -> None:
        self._waiting = waiting

    @cached_property
    def _places(self) -> dict[RunningSequence, int]:
        """The prompts in order. Sorting reads them all, so a pass that only decodes must not ask."""
        ordered = sorted(
            self._waiting, key=lambda each: (each.request.adapter or "", each.prompt_ids.tobytes())
        )
        return {sequence: place for place, sequence in enumerate(ordered)}

    @cached_property
    def _shared(self) -> list[int]:
        """How many tokens each prompt shares with the next."""
        return [
            common_prefix_length(left.prompt_ids, right.prompt_ids)
            if left.request.adapter == right.request.adapter
            else 0
            for left, right in pairwise(self._places)
        ]

    def next_after(self, sequence: RunningSequence, depth: int) -> int:
        """Return the next depth at which another prompt leaves this sequence, or else its length."""
        fork = len(sequence.tokens)
        if depth >= len(sequence.request.prompt) or (place := self._places.get(sequence)) is None:
            return fork
        for neighbours in (range(place - 1, -1, -1), range(place, len(self._shared))):
            for shared in map(self._shared.__getitem__, neighbours):
                if shared <= depth:
                    break
                fork = min(fork, shared)
        return fork
