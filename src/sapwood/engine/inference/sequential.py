"""The sampler's plain path, for models that cannot use tree attention."""

from collections.abc import Sequence
from typing import Any

import torch

from sapwood.engine.inference.sequence import ForwardOutput, ReadySequence, RunningSequence
from sapwood.engine.model.adapter import spans_for_all_rows
from sapwood.engine.model.backbone import Backbone
from sapwood.engine.model.forward_context import ExpertRouting, ForwardContext
from sapwood.engine.model.routing_replay import stack_routing
from sapwood.engine.model.tree_support import longrope_switch

_MAX_SEQUENCES = 8


class SequentialScheduler:
    """A scheduler that runs one sequence in each forward pass, with the model's own attention and cache."""

    def __init__(self, backbone: Backbone) -> None:
        self.tokens_computed = 0
        self._backbone, self._longrope_switch = backbone, longrope_switch(backbone.files.config)
        self._caches: dict[RunningSequence, dict[str, Any]] = {}

    def step(self, running: Sequence[RunningSequence]) -> ForwardOutput:
        """Run a forward pass for each of the oldest few sequences."""
        earlier_caches, self._caches = self._caches, {}
        ready, hidden, chosen = [], [], []
        for row, sequence in enumerate(running[:_MAX_SEQUENCES]):
            request, cache = sequence.request, earlier_caches.get(sequence, {})
            if len(sequence.tokens) - 1 == self._longrope_switch:
                cache = {}  # every token's position changes here
            weights = self._backbone.published[request.adapter]
            num_new = 1 if cache else len(sequence.tokens)
            routing = ExpertRouting() if self._backbone.routers and request.routing else None
            context = ForwardContext(spans_for_all_rows(weights.adapter), request.images, routing)
            output = self._backbone.forward_sequence(
                sequence.tokens, num_new, context, use_cache=True, **cache
            )
            names = [name for name in ("cache", "past_key_values", "cache_params") if name in output]
            self._caches[sequence] = {name: output[name] for name in names[:1]}
            self.tokens_computed += num_new
            if routing:
                chosen.append(stack_routing(routing)[-sequence.num_unreported_routing :])
            ready.append(ReadySequence(sequence, row, weights.version))
            hidden.append(output.last_hidden_state[0, -1])
        return ForwardOutput(ready, torch.stack(hidden), torch.cat(chosen) if chosen else None)
