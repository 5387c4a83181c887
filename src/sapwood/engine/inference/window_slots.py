"""Freeing the keys of sliding-window layers once no running sequence can see them.

The layers are divided into groups of equal size, which share the KV cache's tensors and its one pool of
slots, as in vLLM's hybrid KV cache manager. A token's own slot holds its full-attention layers. It has one
more slot for each group of sliding-window layers, which it gives back when memory is short.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from sapwood.engine.attention.kv_cache import PADDING_SLOT, KVCache, PrefixNode
from sapwood.engine.attention.layout import IntArray
from sapwood.engine.attention.paged import PagedInputs
from sapwood.engine.inference.sequence import Cursor


@dataclass(frozen=True)
class WindowGroups:
    """How a model's sliding-window layers are grouped."""

    count: int
    window: int
    layer_places: Sequence[tuple[int, int | None]]
    """Each attention layer's place in its group, and that group, where None is the full-attention layers."""
    bytes_saved: int
    """How much smaller a slot is than one that holds every layer."""


def group_window_layers(layers: Sequence[PagedInputs], context: int) -> WindowGroups | None:
    """Group the layers, given a call of each. Return None if that would not pay, or their shapes differ."""
    windows = [layer.window for layer in layers if layer.window]
    size = len(layers) - len(windows)
    shapes = {(layer.key.shape, layer.value.shape) for layer in layers}
    if not 0 < size <= len(windows) or 2 * max(windows) > context or len(shapes) > 1:
        return None
    full, sliding = count(), count()
    places = [divmod(next(sliding), size)[::-1] if each.window else (next(full), None) for each in layers]
    saved = len(windows) * (layers[0].key[0].nbytes + layers[0].value[0].nbytes)
    return WindowGroups(math.ceil(len(windows) / size), max(windows), places, saved)


class WindowSlots:
    """Each cached token's slots for the groups of sliding-window layers."""

    def __init__(self, kv_cache: KVCache, num_groups: int, window: int) -> None:
        self._kv_cache, self.num_groups, self._window = kv_cache, num_groups, window
        self.by_slot = np.zeros((1 + kv_cache.capacity, num_groups), dtype=np.int32)
        """[slots, groups], by a token's own slot. A token that has given them back has the padding slot."""

    def allocate(self, slot: int) -> None:
        """Give a token its slots, unless it has them. The caller sees to it that enough are free."""
        if self.by_slot[slot, 0] == PADDING_SLOT:
            self.by_slot[slot] = [self._kv_cache.allocate() for _ in range(self.num_groups)]

    def free(self, node: PrefixNode) -> None:
        """Free a node's slots, if it has them."""
        if self.by_slot[node.slot, 0] != PADDING_SLOT:
            self._kv_cache.free(self.by_slot[node.slot].tolist())
            self.by_slot[node.slot] = PADDING_SLOT

    def resumable_depth(self, path: IntArray, at_least: int) -> int:
        """Return the length of the path's longest prefix whose last window is all cached.

        The prefix of length `at_least` is known to be one.
        """
        start = max(at_least - self._window, 0)
        missing = start + np.flatnonzero(self.by_slot[path[start:], 0] == PADDING_SLOT)
        depth = len(path)
        for position in missing[::-1].tolist():
            if position <= depth - self._window:
                break
            depth = position
        return max(depth, at_least)

    def trim(self, cursors: Collection[Cursor], keeps_prompts: bool) -> None:
        """Free the slots of the running sequences' tokens that are outside all of their windows.

        With `keeps_prompts`, the end of each prompt is spared, for other requests that have that prompt.
        """
        is_unseen = np.zeros(len(self.by_slot), dtype=np.bool_)
        for cursor in cursors:
            is_unseen[cursor.slots[: cursor.depth]] = True
        for cursor in cursors:
            path = cursor.slots[: cursor.depth]
            is_unseen[path[max(cursor.depth - cursor.num_new - self._window + 1, 0) :]] = False
            if keeps_prompts:
                is_unseen[path[: len(cursor.sequence.request.prompt)][-self._window :]] = False
        unseen = np.flatnonzero(is_unseen)
        slots = self.by_slot[unseen]
        self._kv_cache.free(slots[slots != PADDING_SLOT].tolist())
        self.by_slot[unseen] = PADDING_SLOT
