"""Caching the sampler's activations, so that the learner need not compute its forward pass.

A synchronous step trains on the very tokens that were just sampled, under the very weights. If the outputs
of every linear, attention and decoder layer are kept, the forward pass is a lookup, and the backward pass
goes a layer at a time, redoing only the cheap steps between them.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from sapwood.engine.attention.kv_cache import PrefixNode
from sapwood.engine.attention.layout import Segment
from sapwood.engine.cpu.heap import empty_reusable, trim_heap, trim_heap_if_grown
from sapwood.engine.model.activation_checkpointing import decoder_layers
from sapwood.engine.model.adapter import LoraAdapter
from sapwood.engine.model.forward_context import get_forward_context
from sapwood.engine.model.patching import Patch, patch_forward

log = logging.getLogger(__name__)
_CACHED_AS = "sapwood_cached_as"
_NOT_ROW_BY_ROW = "the model's layers do not each give one row for each token"


class ActivationCache:
    """Tables of layers' outputs, with a row for each token that was sampled for training.

    Once a step does not fit, the cache turns itself off.
    """

    def __init__(self, model: nn.Module, decoder: nn.Module, capacity: int) -> None:
        self.capacity, self._used = capacity, 0
        self.tables: dict[Hashable, Tensor] = {}
        self._roots: dict[LoraAdapter, PrefixNode] = {}
        names = {module: name for name, module in model.named_modules()}
        for layer in decoder_layers(decoder):
            forward = partial(_cached_layer_forward, layer, f"{names[layer]}.", layer.forward)
            patch_forward(layer, Patch.ACTIVATION_CACHE, forward)

    def begin(self, adapter: LoraAdapter, root: PrefixNode, published: list[LoraAdapter | None]) -> None:
        """Start caching for a new prefix tree. The rows of an earlier step's trees are written over."""
        if adapter in self._roots or any(earlier not in published for earlier in self._roots):
            self._roots, self._used = {}, 0
            trim_heap()  # or what the learner freed would lie beside the new KV cache
        if self.capacity:
            self._roots[adapter] = root

    def writer(self, nodes: list[PrefixNode]) -> "ActivationWriter | None":
        """Return the writer for a sampling pass that computes these tokens, if they are to be cached."""
        if not any(node.root in self._roots.values() for node in nodes):
            return None
        start, self._used = self._used, self._used + len(nodes)
        if self._used > self.capacity:
            self.disable(f"a step has more than the {self.capacity:,} tokens that fit in sampler.keep_gb")
            return None
        for row, node in enumerate(nodes, start):
            node.row = row
        return ActivationWriter(self, slice(start, self._used))

    def disable(self, reason: str) -> None:
        """Turn the cache off for good, and log why."""
        if self.capacity:
            log.info("The learner computes its own forward pass: %s.", reason)
        self.capacity, self.tables, self._roots = 0, {}, {}

    def root_of(self, adapter: LoraAdapter | None) -> PrefixNode | None:
        """Return the root of the prefix tree that was sampled with exactly these weights."""
        for sampled_with, root in self._roots.items():
            if adapter and sampled_with.equals(adapter):
                return root
        return None

    def reader(
        self, root: PrefixNode, tokens: Sequence[int], segments: Sequence[Segment]
    ) -> "ActivationReader | None":
        """Return the reader for a learner's pass, unless the prefix cache has evicted one of its tokens."""
        if root not in self._roots.values():
            return None
        nodes: dict[int, PrefixNode] = {}
        for segment in segments:
            path = segment.path.tolist()
            known = bisect_left(path, True, key=lambda slot: slot not in nodes)
            node = nodes[path[known - 1]] if known else root
            for slot in path[known:]:  # the segment's own tokens, after any inherited ones
                if (child := node.children.get(tokens[slot])) is None:
                    return None
                nodes[slot] = node = child
        rows = [nodes[slot].row for slot in range(sum(segment.num_new for segment in segments))]
        return ActivationReader(self.tables, torch.tensor(rows))


@dataclass(frozen=True)
class ActivationWriter:
    """The `LayerCache` of a sampling pass, which stores each layer's output."""

    cache: ActivationCache
    rows: slice
    seen: set[Hashable] = field(default_factory=set)

    def layer_output(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        output, count = compute(), self.rows.stop - self.rows.start
        if not isinstance(output, Tensor) or output.shape[:-1].numel() != count:
            self.cache.disable(_NOT_ROW_BY_ROW)
        elif (table := self.table(key, output.shape[-1])) is not None:
            table[self.rows] = output.view(count, -1)
        return output

    def table(self, key: Hashable, width: int) -> Tensor | None:
        """Return the table [capacity, width] in which a layer is to fill `rows`, unless the cache is off."""
        cache = self.cache
        if key in self.seen:
            cache.disable(_NOT_ROW_BY_ROW)
        self.seen.add(key)
        if not cache.capacity:
            return None
        if key not in cache.tables:  # pages take memory only once they are written to
            cache.tables[key] = torch.empty(cache.capacity, width, dtype=torch.float32)
        return cache.tables[key]


@dataclass(frozen=True)
class ActivationReader:
    """The `LayerCache` of a learner's pass, which looks each layer's output up."""

    tables: Mapping[Hashable, Tensor]
    rows: Tensor
    """[T]."""

    def layer_output(self, key: Hashable, compute: Callable[[], Any]) -> Tensor:
        return self.lookup(key)

    def lookup(self, key: Hashable) -> Tensor:
        """Return a copy [T, width] of the pass's rows of a table."""
        table = self.tables[key]
        return torch.index_select(table, 0, self.rows, out=empty_reusable(len(self.rows), table.shape[1]))


def _cached_layer_forward(
    layer: nn.Module, prefix: str, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Run a decoder layer: store its output when sampling, and look it up when learning."""
    context = get_forward_context()
    if (layer_cache := context.layer_cache) is None:
        return forward(*args, **kwargs)
    hidden, *rest = args or [kwargs.pop("hidden_states")]
    if isinstance(layer_cache, ActivationWriter):
        is_first_pass = not layer_cache.rows.start
        if is_first_pass and any(isinstance(each, Mapping) for each in (*rest, *kwargs.values())):
            layer_cache.cache.disable("the model's layers pass more than their output to one another")
        output = forward(hidden, *rest, **kwargs)  # a fused layer stores this by itself
        return output if layer in layer_cache.seen else layer_cache.layer_output(layer, lambda: output)
    assert isinstance(layer_cache, ActivationReader)
    if context.boundary and context.boundary.store:  # its keys are needed, and take only the cheap steps
        return forward(hidden, *rest, **kwargs)

    def lookup_or_recompute(hidden: Tensor) -> Any:
        """Look the output up in the forward pass, and compute it with gradients in the backward pass."""
        with context.activate():
            compute = partial(forward, hidden, *rest, **kwargs)
            if torch.is_grad_enabled():
                trim_heap_if_grown()
                return compute()
            return layer_cache.layer_output(layer, compute).view_as(hidden)

    adapted = (name for _, adapter in context.adapter_spans for name in adapter.layers)
    if torch.is_grad_enabled() and (hidden.requires_grad or any(name.startswith(prefix) for name in adapted)):
        hidden = hidden if hidden.requires_grad else hidden.detach().requires_grad_()
        with _saved_as_lookup(hidden, layer_cache):
            output = checkpoint(lookup_or_recompute, hidden, use_reentrant=True, preserve_rng_state=False)
        output.grad_fn.metadata[_CACHED_AS] = layer
        return output
    with torch.no_grad():
        return lookup_or_recompute(hidden)


def _saved_as_lookup(hidden: Tensor, reader: ActivationReader) -> AbstractContextManager[Any]:
    """Return a context in which autograd saves no copy of `hidden`, if that is a layer's cached output."""
    metadata: Any = hidden.grad_fn.metadata if hidden.grad_fn else {}
    if (key := metadata.get(_CACHED_AS)) is None:
        return nullcontext()
    return saved_tensors_hooks(Tensor.size, lambda shape: reader.lookup(key).view(shape))
