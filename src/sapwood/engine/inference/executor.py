"""Running a scheduled pass with blockwise attention, which works on any device."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from torch import Tensor

from sapwood.engine.attention.kv_cache import KVCache
from sapwood.engine.attention.layout import BatchLayout, Segment
from sapwood.engine.attention.state_cache import StateBatch, StateCache
from sapwood.engine.inference.sequence import Cursor
from sapwood.engine.inference.window_slots import WindowSlots
from sapwood.engine.model.adapter import AdapterSpan, spans_for_all_rows
from sapwood.engine.model.backbone import Backbone
from sapwood.engine.model.forward_context import ExpertRouting, ForwardContext
from sapwood.engine.model.routing_replay import stack_routing
from sapwood.engine.transfers import to_device


class BlockwiseExecutor:
    """The `Executor` that lays each pass out anew on the host."""

    windows: WindowSlots | None = None
    max_sequences = 1024

    def __init__(self, backbone: Backbone, num_slots: int, num_states: int) -> None:
        self._backbone = backbone
        self.kv_cache = KVCache(num_slots)
        self.state_cache = StateCache(num_states, backbone.device) if backbone.state_bytes else None

    def execute(self, cursors: Sequence[Cursor]) -> None:
        """Compute the cursors' new tokens as one flat batch."""
        backbone, state_cache = self._backbone, self.state_cache

        def depth_first(cursor: Cursor) -> tuple[str, bool, list[int]]:
            is_after_decodes = state_cache is not None and cursor.num_new > 1
            return cursor.sequence.request.adapter or "", is_after_decodes, cursor.sequence.tokens

        cursors = sorted(cursors, key=depth_first)
        layout = BatchLayout(
            [Segment(each.slots[: each.depth], each.num_new) for each in cursors], backbone.device
        )
        states = None
        if state_cache:
            slots = np.array([(cursor.source_state, cursor.target_state) for cursor in cursors]).T.copy()
            sources, targets = to_device(slots, backbone.device)
            states = StateBatch(state_cache, sources, targets, [cursor.num_new for cursor in cursors])
        forward_into_cache(backbone, self.kv_cache, new_tokens(cursors), layout, states, cursors)


def new_tokens(cursors: Sequence[Cursor]) -> list[int]:
    """Return the ids that a pass computes, in the cursors' order."""
    tokens: list[int] = []
    for cursor in cursors:
        tokens += cursor.sequence.tokens[cursor.depth - cursor.num_new : cursor.depth]
    return tokens


def forward_into_cache(
    backbone: Backbone,
    kv_cache: KVCache,
    tokens: Sequence[int] | Tensor,
    layout: BatchLayout,
    states: StateBatch | None,
    cursors: Sequence[Cursor] = (),
    adapter_spans: Sequence[AdapterSpan] | None = None,
) -> None:
    """Run a flat batch through the model, and store all that later passes and sampling need of it.

    The adapters and images are those of the cursors, which are sorted by adapter, unless spans are given.
    """
    images = dict.fromkeys(image for cursor in cursors for image in cursor.sequence.request.images)
    writer = None
    if activation_cache := backbone.activation_cache:
        writer = activation_cache.writer([node for each in cursors for node in each.node.last(each.num_new)])
    routing = ExpertRouting() if backbone.routers else None
    spans = _adapter_spans(cursors) if adapter_spans is None else adapter_spans
    context = ForwardContext(spans, list(images), routing, layer_cache=writer)
    paths = ((cursor.sequence.tokens[: cursor.depth], cursor.num_new) for cursor in cursors)
    hidden = backbone.forward_tree(tokens, layout, paths, context, kv_cache, states)
    if routing:
        kv_cache.write("routing", layout.slots, stack_routing(routing))
    # Kept so that a request which reaches a cached token can go on from it with no forward pass.
    kv_cache.write("hidden", layout.slots, hidden)


def _adapter_spans(cursors: Sequence[Cursor]) -> list[AdapterSpan]:
    spans, end = [], 0
    for adapter, same in groupby(cursors, key=lambda cursor: cursor.weights.adapter):
        start, end = end, end + sum(cursor.num_new for cursor in same)
        if adapter:
            spans.append((slice(start, end), adapter))
    return spans_for_all_rows(spans[0][1]) if spans and spans[0][0] == slice(0, end) else spans
