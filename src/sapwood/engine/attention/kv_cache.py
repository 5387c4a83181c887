"""The KV cache: tensors with a slot for each token, and the prefix tree that shares and evicts the slots."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

PADDING_SLOT = 0
"""The slot that no token has, which a batch's padding writes to."""


class KVCache:
    """Tensor memory for cached tokens, in `capacity` slots. A slot is one row of every tensor.

    A tensor is allocated whole when it is first written, and never moves. On a CPU, the operating system
    gives its pages memory only as they come into use.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = self.num_free = capacity
        self._highest = PADDING_SLOT
        self._freed: list[int] = []
        self._tensors: dict[Hashable, Tensor] = {}

    @property
    def nbytes(self) -> int:
        """The size of its tensors."""
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def allocate(self) -> int:
        """Take a slot. The caller sees to it that one is free."""
        self.num_free -= 1
        if self._freed:
            return self._freed.pop()
        self._highest += 1
        return self._highest

    def free(self, slots: Sequence[int]) -> None:
        """Make slots available again."""
        self.num_free += len(slots)
        self._freed += slots

    def read(self, name: Hashable) -> Tensor:
        """Return a whole tensor [slots, ...]."""
        return self._tensors[name]

    def write(self, name: Hashable, slots: Tensor, rows: Tensor) -> Tensor:
        """Put rows [T, ...] into slots [T], and return the whole tensor."""
        if name not in self._tensors:
            self._tensors[name] = rows.new_empty((1 + self.capacity, *rows.shape[1:]))
        return self._tensors[name].index_copy_(0, slots, rows)


class PrefixNode:
    """A cached token, or with no parent, the root of one version of the weights."""

    __slots__ = ("children", "parent", "pins", "retired", "root", "row", "slot", "token", "version")

    def __init__(
        self, parent: PrefixNode | None = None, token: int = -1, slot: int = -1, version: int = 0
    ) -> None:
        self.parent, self.token, self.slot, self.version = parent, token, slot, version
        self.root: PrefixNode = parent.root if parent else self
        self.children: dict[int, PrefixNode] = {}
        self.pins = 0
        self.retired = False
        self.row = -1
        """Its row in the activation cache, if it has one."""

    def last(self, count: int) -> list[PrefixNode]:
        """Return the last `count` nodes of its path, ending with itself."""
        nodes = [self]
        while len(nodes) < count and nodes[-1].parent:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]


class PrefixCache:
    """A prefix tree over the KV cache's slots, with least-recently-used eviction.

    Only leaves are evicted, so a pin on a node keeps its whole path.
    """

    def __init__(self, kv_cache: KVCache, on_remove: Sequence[Callable[[PrefixNode], None]] = ()) -> None:
        """`on_remove` frees whatever else a node holds."""
        self._kv_cache, self._on_remove = kv_cache, on_remove
        self._evictable: OrderedDict[PrefixNode, None] = OrderedDict()

    def pin(self, node: PrefixNode) -> None:
        """Protect a node and its ancestors from eviction."""
        node.pins += 1
        self._evictable.pop(node, None)

    def unpin(self, node: PrefixNode) -> None:
        """Undo one `pin`."""
        node.pins -= 1
        if _is_evictable(node):
            self._evictable[node] = None
            if node.root.retired:
                self._remove_branch(node)

    def append(self, node: PrefixNode, token: int, version: int) -> PrefixNode:
        """Move a node's pin to its child, which is about to be computed. A new child takes a free slot."""
        if child := node.children.get(token):
            child.version = version
            self.pin(child)
        else:
            child = node.children[token] = PrefixNode(node, token, self._kv_cache.allocate(), version)
            child.pins = 1
        node.pins -= 1
        return child

    def evict(self) -> bool:
        """Remove the least recently used leaf that is not pinned, and return whether there was one."""
        if not self._evictable:
            return False
        self._remove(next(iter(self._evictable)))
        return True

    def retire(self, root: PrefixNode) -> None:
        """Free a tree that no new request will use: now, or as running requests let go of it."""
        root.retired = True
        for leaf in [leaf for leaf in self._evictable if leaf.root is root]:
            self._remove_branch(leaf)

    def _remove_branch(self, node: PrefixNode) -> None:
        while _is_evictable(node):
            node = self._remove(node)

    def _remove(self, leaf: PrefixNode) -> PrefixNode:
        parent = leaf.parent
        assert parent
        del self._evictable[leaf], parent.children[leaf.token]
        self._kv_cache.free([leaf.slot])
        for free in self._on_remove:
            free(leaf)
        if _is_evictable(parent):
            self._evictable[parent] = None
            self._evictable.move_to_end(parent, last=False)
        return parent


def _is_evictable(node: PrefixNode) -> bool:
    return not (node.pins or node.children or node.parent is None)
