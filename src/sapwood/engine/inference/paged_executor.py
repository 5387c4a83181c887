"""Running a scheduled pass on a GPU, with paged attention and, for decoding, as a CUDA graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby, takewhile

import numpy as np
import torch
from torch import Tensor

from sapwood.engine.attention.kv_cache import PADDING_SLOT, KVCache
from sapwood.engine.attention.layout import IntArray
from sapwood.engine.attention.paged import TILE_TOKENS, PagedKernel, PagedLayout, PagedMemory
from sapwood.engine.attention.state_cache import INITIAL_STATE, PADDING_STATE, StateBatch, StateCache
from sapwood.engine.inference.cuda_graphs import GRAPH_SIZES, MAX_ADAPTERS, Capture, DecodeGraphs
from sapwood.engine.inference.executor import forward_into_cache, new_tokens
from sapwood.engine.inference.sequence import Cursor
from sapwood.engine.inference.window_slots import WindowGroups, WindowSlots
from sapwood.engine.model.adapter import LoraAdapter, spans_for_all_rows
from sapwood.engine.model.backbone import Backbone
from sapwood.engine.transfers import to_device

MAX_SEQUENCES = GRAPH_SIZES[-1]
_PADDING_ROW = MAX_SEQUENCES
_TABLE_UPDATE_SIZE = 8192
# In a graph each token reads its keys by itself. That is quicker than an eager pass for a short prefill,
# until the prefill's tokens read this many keys between them.
_MAX_KEYS_READ_AGAIN = 1 << 19


@dataclass(frozen=True)
class PagedOptions:
    """How a `PagedExecutor` computes."""

    kernel: PagedKernel
    new_capture: Callable[[], Capture] | None = None
    """Without it, every pass is eager."""
    window_groups: WindowGroups | None = None
    is_trial: bool = False
    """Whether this is the check at start-up, which also finds out if the model can be captured."""


class PagedExecutor:
    """The `Executor` whose passes are described on the device, by a copy that the host does not wait for."""

    max_sequences = MAX_SEQUENCES

    def __init__(
        self, backbone: Backbone, num_slots: int, num_states: int, max_tokens: int, options: PagedOptions
    ) -> None:
        self._backbone, device, groups = backbone, backbone.device, options.window_groups
        self.kv_cache = KVCache(num_slots)
        self.state_cache = StateCache(num_states, device) if backbone.state_bytes else None
        self.windows = WindowSlots(self.kv_cache, groups.count, groups.window) if groups else None
        table = torch.zeros(MAX_SEQUENCES + 1, max_tokens, dtype=torch.int32, device=device)
        self._memory = PagedMemory(options.kernel, table)
        if groups:
            slot_maps = table.new_zeros(groups.count, 1 + num_slots)
            self._memory = PagedMemory(options.kernel, table, slot_maps, groups.layer_places)
        self.graphs = None
        if options.new_capture:
            padding = [0, INITIAL_STATE, PADDING_STATE, _PADDING_ROW, 0, PADDING_SLOT]
            padding += [PADDING_SLOT] * (groups.count if groups else 0)
            forward = partial(_decode, backbone, self.kv_cache, self.state_cache, self._memory)
            capture = options.new_capture()
            self.graphs = DecodeGraphs(forward, np.array(padding)[:, None], capture, device, options.is_trial)

    def execute(self, cursors: Sequence[Cursor]) -> None:
        """Compute the cursors' new tokens, as one graph for each adapter if they can be, or else eagerly."""
        self._update_table(
            [cursor for cursor in cursors if cursor.num_in_table < cursor.depth - cursor.num_new]
        )
        for cursor in cursors:
            cursor.num_in_table = cursor.depth
        cursors = sorted(cursors, key=lambda each: (each.sequence.request.adapter or "", each.num_new > 1))
        by_adapter = [(key, [*same]) for key, same in groupby(cursors, key=lambda each: each.weights.adapter)]
        if self.graphs and len(by_adapter) <= MAX_ADAPTERS and self._fits_graph(cursors):
            published = [weights.adapter for weights in self._backbone.published.values()]
            for adapter, same in by_adapter:
                if not self.graphs.replay(self._inputs(same), adapter, published):
                    self._run_eagerly(same)
        else:
            self._run_eagerly(cursors)

    def _fits_graph(self, cursors: Sequence[Cursor]) -> bool:
        if self._backbone.vision and any(cursor.sequence.request.images for cursor in cursors):
            return False
        prefills = [cursor for cursor in cursors if cursor.num_new > 1]
        num_tokens = len(cursors) + sum(cursor.num_new - 1 for cursor in prefills)
        keys_read_again = sum((cursor.num_new - 1) * cursor.depth for cursor in prefills)
        is_small = num_tokens <= GRAPH_SIZES[-1] and keys_read_again <= _MAX_KEYS_READ_AGAIN
        return is_small and not (prefills and self.state_cache)

    def _inputs(self, cursors: Sequence[Cursor]) -> IntArray:
        """Describe each new token by a column [6 + groups, T].

        It has the token's id, its source and target state, and then what `PagedLayout` takes.
        """
        cells: list[int] = []
        for cursor in cursors:
            tokens, end = cursor.sequence.tokens, cursor.depth
            shared = cursor.source_state, cursor.target_state, cursor.row
            if cursor.num_new == 1:
                cells += tokens[end - 1], *shared, end - 1, cursor.node.slot
                continue
            start = end - cursor.num_new
            for position, slot in enumerate(cursor.slots[start:end].tolist(), start):
                cells += tokens[position], *shared, position, slot
        inputs = np.array(cells, dtype=np.int64).reshape(-1, 6).T
        return np.vstack([inputs, self.windows.by_slot[inputs[5]].T]) if self.windows else inputs

    def _update_table(self, cursors: Sequence[Cursor]) -> None:
        """Enter the slots of the tokens that these cursors found in the prefix cache."""
        if not cursors:
            return
        table, entries = self._memory.table, []
        for cursor in cursors:
            positions = np.arange(cursor.num_in_table, cursor.depth - cursor.num_new)
            entries.append(np.stack([cursor.row * table.shape[1] + positions, cursor.slots[positions]]))
        joined = np.hstack(entries)
        # Blocks of one size, the last of which is filled with copies of an entry.
        joined = np.pad(joined, ((0, 0), (0, -joined.shape[1] % _TABLE_UPDATE_SIZE)), mode="edge")
        for block in np.hsplit(joined, joined.shape[1] // _TABLE_UPDATE_SIZE):
            cells, slots = to_device(np.ascontiguousarray(block), table.device)
            table.view(-1).index_copy_(0, cells, slots.int())

    def _run_eagerly(self, cursors: Sequence[Cursor]) -> None:
        backbone, lengths = self._backbone, [cursor.num_new for cursor in cursors]
        inputs = to_device(np.ascontiguousarray(self._inputs(cursors)), backbone.device)
        starts = [*accumulate(lengths, initial=0)]
        num_decodes = sum(takewhile(lambda length: length == 1, lengths))
        tiles = [
            (first, min(TILE_TOKENS, start + length - first))
            for start, length in zip(starts[num_decodes:], lengths[num_decodes:], strict=False)
            for first in range(start, start + length, TILE_TOKENS)
        ]
        tiles_there = to_device(np.array(tiles), backbone.device) if tiles else None
        layout, states = PagedLayout(self._memory, inputs[3:], num_decodes, tiles_there), None
        if self.state_cache:
            sources, targets = inputs[1:3, to_device(np.array(starts[:-1]), backbone.device)]
            states = StateBatch(self.state_cache, sources, targets, lengths)
        has_images = any(cursor.sequence.request.images for cursor in cursors)
        tokens = new_tokens(cursors) if has_images else inputs[0]
        forward_into_cache(backbone, self.kv_cache, tokens, layout, states, cursors)


def _decode(
    backbone: Backbone,
    kv_cache: KVCache,
    state_cache: StateCache | None,
    memory: PagedMemory,
    inputs: Tensor,
    adapter: LoraAdapter | None,
) -> None:
    """Run the pass that a graph captures, where each token of inputs [6 + groups, T] attends by itself."""
    size = inputs.shape[1]
    layout = PagedLayout(memory, inputs[3:], size)
    states = StateBatch(state_cache, inputs[1], inputs[2], [1] * size) if state_cache else None
    forward_into_cache(
        backbone, kv_cache, inputs[0], layout, states, adapter_spans=spans_for_all_rows(adapter)
    )
