"""The KV cache as a prefix tree: which tokens are cached, in which slots, and which go when it is full."""

from __future__ import annotations

from collections import OrderedDict

from sapwood.engine.slots import SlotStore


class Node:
    """A cached token, or with no parent, the root of one version of the weights."""

    __slots__ = ("children", "parent", "pins", "retired", "root", "row", "slot", "token", "version")

    def __init__(self, parent: Node | None = None, token: int = -1, slot: int = -1, version: int = 0) -> None:
        self.parent, self.token, self.slot, self.version = parent, token, slot, version
        self.root: Node = parent.root if parent else self
        self.children: dict[int, Node] = {}
        self.pins = 0
        self.retired = False
        self.row = -1
        """Where what was computed for it is kept for the learner."""

    def last(self, count: int) -> list[Node]:
        """Of its path, ending with itself."""
        nodes = [self]
        while len(nodes) < count and nodes[-1].parent:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]


class PrefixCache:
    """Only leaves are evicted, longest unused first, so a pin on a node keeps its whole path."""

    def __init__(self, store: SlotStore) -> None:
        self._store = store
        self._evictable: OrderedDict[Node, None] = OrderedDict()

    def pin(self, node: Node) -> None:
        node.pins += 1
        self._evictable.pop(node, None)

    def unpin(self, node: Node) -> None:
        node.pins -= 1
        if _is_loose(node):
            self._evictable[node] = None
            if node.root.retired:
                self._remove_branch(node)

    def grow(self, node: Node, token: int, version: int) -> Node | None:
        """Adds a child to a pinned node and moves the pin to it. None if every slot is pinned."""
        slot = self._store.take()
        if slot is None and self._evictable:
            self._remove(next(iter(self._evictable)))
            slot = self._store.take()
        if slot is None:
            return None
        child = node.children[token] = Node(node, token, slot, version)
        node.pins, child.pins = node.pins - 1, 1
        return child

    def retire(self, root: Node) -> None:
        """Frees a tree that no new request will use: now, or as running requests let go of it."""
        root.retired = True
        for leaf in [leaf for leaf in self._evictable if leaf.root is root]:
            self._remove_branch(leaf)

    def _remove_branch(self, node: Node) -> None:
        while _is_loose(node):
            node = self._remove(node)

    def _remove(self, leaf: Node) -> Node:
        parent = leaf.parent
        assert parent
        del self._evictable[leaf], parent.children[leaf.token]
        self._store.give_back(leaf.slot)
        if _is_loose(parent):
            self._evictable[parent] = None
            self._evictable.move_to_end(parent, last=False)
        return parent


def _is_loose(node: Node) -> bool:
    return not (node.pins or node.children or node.parent is None)
