"""Whole decoder layers in C kernels, for frozen float32 models that are built as Llama is.

A layer is fused if it has the right parts, and if on a probe it gives the outputs and gradients of the
model's own code. The sampler computes it in one call. The learner goes through `tree_attention`, between
projections that have a backward pass of their own.
"""

import logging
import struct
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.engine.attention.kv_cache import KVCache
from sapwood.engine.attention.layout import BatchLayout, Segment
from sapwood.engine.attention.tree_attention import AttentionLayerInfo, AttentionMetadata, tree_attention
from sapwood.engine.cpu import native
from sapwood.engine.cpu.activation_cache import ActivationReader, ActivationWriter
from sapwood.engine.cpu.heap import trim_heap_if_grown
from sapwood.engine.cpu.projection import NO_NORM, Heads, Norm, Projection, ProjectionFunction, pack_update
from sapwood.engine.model.adapter import AdapterSpan, LoraAdapter, spans_for_all_rows
from sapwood.engine.model.forward_context import ForwardContext, get_forward_context
from sapwood.engine.model.patching import Patch, patch_forward
from sapwood.engine.offload import placeholder_like

log = logging.getLogger(__name__)
# For each of a layer's four projections, the ways in which it may be divided into linear layers.
_PROJECTIONS = (
    (["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], ["self_attn.qkv_proj"]),
    (["self_attn.o_proj"],),
    (["mlp.gate_proj", "mlp.up_proj"], ["mlp.gate_up_proj"]),
    (["mlp.down_proj"],),
)
_LAYER_NORMS = ("input_layernorm", "post_attention_layernorm")
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_COUNTS, _TABLES = struct.Struct("4l"), struct.Struct("5P")
_POOL_FLOATS = 1 << 20
_PROBE_TOKENS, _PROBE_RANK, _TOLERANCE = 7, 3, 1e-3


class _OutputPool(threading.local):
    """Allocates many layers' outputs at once, since a call of torch between two kernels finds cold caches."""

    def __init__(self) -> None:
        self._spare: list[Tensor] = []

    def take(self, shape: torch.Size) -> Tensor:
        """Return a new tensor."""
        if not self._spare or self._spare[-1].shape != shape:
            self._spare = [*torch.empty(min(max(_POOL_FLOATS // shape.numel(), 1), 32), *shape)]
        return self._spare.pop()


_outputs = _OutputPool()


class FusedLayer:
    """A decoder layer as four projections around attention."""

    def __init__(self, layer: Any, name: str, groups: Sequence[Mapping[str, nn.Linear]]) -> None:
        """Pack the linear layers of its projections, or raise ValueError if its shapes are not Llama's."""
        self._layer, self._attention = layer, layer.self_attn
        qkv, output, gate_up, down = ({f"{name}.{key}": x for key, x in group.items()} for group in groups)
        self.linears = qkv | output | gate_up | down
        [width], dim = {x.in_features for x in (*qkv.values(), *gate_up.values())}, self._attention.head_dim
        input_norm, mlp_norm = (_norm(layer, key, width) for key in _LAYER_NORMS)
        self._qkv, self._output = Projection(qkv, input_norm), Projection(output)
        self._gate_up, self._down = Projection(gate_up, mlp_norm), Projection(down, swiglu=True)
        heads = self._attention.o_proj.in_features // dim
        kv_heads, rest = divmod(self._qkv.outputs - heads * dim, 2 * dim)
        if rest or kv_heads < 1 or heads % kv_heads:
            raise ValueError("its projections do not divide into heads")
        self._heads = Heads(heads, kv_heads, dim, *(_norm(layer, key, dim) for key in _HEAD_NORMS))
        self._head_shape, self.has_rope = (kv_heads, heads // kv_heads, dim), True
        self.attention = AttentionLayerInfo(None, 0, 1.0, None)
        """How it attends, which the probe finds out."""
        self._projections = self._qkv, self._output, self._gate_up, self._down
        self._struct = b"".join(part.struct for part in (*self._projections, self._heads))
        self._tables: dict[Hashable, int] = {
            (self._attention, 0): heads * dim,
            (self._attention, 1): heads,
            self._output: width,
            self._gate_up: self._gate_up.outputs,
            layer: width,
        }
        """The activation cache's keys and widths for what the learner looks up.

        It computes queries, keys and values again, so that they are not held twice beside the KV cache.
        """
        self.cached_width = sum(self._tables.values())
        self._last_updates: tuple[Sequence[AdapterSpan] | None, bytes] = None, b""

    def __call__(self, hidden_states: Tensor, *_: Any, **options: Any) -> Tensor:
        """Compute the layer for hidden_states [1, T, H], with the forward context's adapters and cache."""
        context, metadata, info = get_forward_context(), options["attn_metadata"], self.attention
        cos, sin = options["position_embeddings"] if self.has_rope else (None, None)
        if metadata.samples_natively:
            return self._sample(hidden_states.contiguous(), cos, sin, context, metadata)
        hidden = hidden_states.flatten(0, 1).contiguous()
        query, key, value = self._heads.split(self._project(self._qkv, context, hidden), cos, sin)
        attention: dict[str, Any] = {
            "scaling": info.scale,
            "sliding_window": info.window,
            "softcap": info.softcap,
        }
        attended, _weights = tree_attention(
            self._attention, query, key, value, None, attn_metadata=metadata, **attention
        )
        hidden = self._project(self._output, context, attended.reshape(len(hidden), -1), residual=hidden)
        gate_up = self._project(self._gate_up, context, hidden)
        return self._project(self._down, context, gate_up, residual=hidden)[None]

    def _sample(
        self, hidden: Tensor, cos: Any, sin: Any, context: ForwardContext, metadata: AttentionMetadata
    ) -> Tensor:
        """Compute the layer in one call, which writes straight into the KV and activation caches."""
        rows, out, writer = hidden.shape[1], _outputs.take(hidden.shape), context.layer_cache
        if context.adapter_spans != self._last_updates[0]:
            lists = [projection.updates(context.adapter_spans) for projection in self._projections]
            packed = b"".join([_COUNTS.pack(*map(len, lists)), *map(pack_update, chain(*lists))])
            self._last_updates = context.adapter_spans, packed
        tables: list[Tensor | None] = [None] * len(self._tables)
        first_row = 0
        if isinstance(writer, ActivationWriter):
            tables, first_row = [*starmap(writer.table, self._tables.items())], writer.rows.start
        attention, keys, values = metadata.native_layer(self.attention, self._head_shape[::2])
        structs = (
            self._struct,
            self._last_updates[1],
            attention.struct((rows, *self._head_shape), None, keys, values, None, None, None),
            _TABLES.pack(*map(native.address, tables)),
        )
        slots, rotary = (
            native.address(metadata.layout.slots, torch.int64),
            self._heads.rotary_dim(cos, sin, rows),
        )
        native.call("sample_layer", *structs, hidden, cos, sin, slots, out, rotary, first_row)
        return out

    def _project(
        self, projection: Projection, context: ForwardContext, inputs: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """Compute a projection under autograd, or take it from the activation cache."""
        cache, updates, stored = context.layer_cache, projection.updates(context.adapter_spans), None
        outputs: Callable[[], Tensor] = partial(projection.forward, inputs, updates, residual)
        if isinstance(cache, ActivationWriter) and projection in self._tables:
            outputs = partial(cache.layer_output, projection, outputs)
        elif isinstance(cache, ActivationReader) and projection is not self._qkv:
            # With gradients, this is the backward pass. It reads the MLP's inputs in their tables, and so
            # needs only the shapes of these outputs.
            if source := {self._gate_up: self._output, self._down: self._gate_up}.get(projection):
                stored = cache.tables[source], cache.rows
            if projection is self._down and not torch.is_grad_enabled():
                return cache.lookup(self._layer)
            outputs = partial(inputs.new_empty_strided, (len(inputs), projection.outputs), (0, 0))
        if not torch.is_grad_enabled():
            return outputs()
        matrices = (matrix for update in updates for matrix in (update.a, update.b))
        return ProjectionFunction.apply(outputs, projection, updates, stored, inputs, residual, *matrices)  # type: ignore[no-any-return]


class FusedLayers:
    """The layers of a decoder that may be fused. Until `fuse` has run, they compute as before."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module]) -> None:
        """Patch the layers that have the right parts, before any other patch wraps them."""
        self._names = {module: name for name, module in model.named_modules()}
        self._own_forward = {layer: layer.forward for layer in layers if _linear_groups(layer)}
        self.fused: dict[nn.Module, FusedLayer] = {}
        for layer in self._own_forward:
            patch_forward(layer, Patch.FUSED_KERNEL, partial(self._forward, layer))

    @property
    def linears(self) -> set[nn.Module]:
        """The linear layers that fused layers compute."""
        return {linear for layer in self.fused.values() for linear in layer.linears.values()}

    def _forward(self, layer: nn.Module, *args: Any, **options: Any) -> Any:
        return (self.fused.get(layer) or self._own_forward[layer])(*args, **options)

    def fuse(self, forward_tree: Callable[..., object], context_length: int) -> None:
        """Fuse each layer that passes the probe, and free its weights, of which it has a packed copy.

        The backbone's `forward_tree` shows what each layer is called with.
        """
        if not self._own_forward:
            return
        layout = BatchLayout([Segment(np.arange(_PROBE_TOKENS), _PROBE_TOKENS)], torch.device("cpu"))
        layout.positions = torch.arange(_PROBE_TOKENS) ** 4 * (context_length - 1) // (_PROBE_TOKENS - 1) ** 4
        calls: dict[nn.Module, Any] = {}
        with ExitStack() as hooks, torch.no_grad():
            for layer in self._own_forward:
                record = partial(_record_call, calls)
                hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
            forward_tree([0] * _PROBE_TOKENS, layout, (), ForwardContext())
        for layer, (args, options) in calls.items():
            try:
                fused = FusedLayer(layer, self._names[layer], _linear_groups(layer))
                _probe(fused, self._own_forward[layer], layer, args, options)
            except Exception as error:  # a model's code may be anything
                log.debug("%s is not fused: %s", self._names[layer], error)
                continue
            self.fused[layer] = fused
            for linear in fused.linears.values():
                linear.weight = nn.Parameter(placeholder_like(linear.weight, layout.device), False)
            trim_heap_if_grown()
        if len(self.fused) < len(calls):
            log.info(
                "%d layers differ from the CPU's kernel, and are not fused.", len(calls) - len(self.fused)
            )


def _record_call(calls: dict[nn.Module, Any], layer: nn.Module, args: Any, options: Any) -> None:
    calls[layer] = args[1:], {name: value for name, value in options.items() if name != "hidden_states"}


def _linear_groups(layer: nn.Module) -> list[dict[str, nn.Linear]]:
    """Return the linear layers of each projection, or nothing if the layer has any other weights."""
    linears = {name: module for name, module in layer.named_modules() if type(module) is nn.Linear}
    found = [next((names for names in ways if linears.keys() >= {*names}), None) for ways in _PROJECTIONS]
    groups = [{name: linears[name] for name in names} for names in found if names]
    known = {f"{name}.{kind}" for group in groups for name in group for kind in ("weight", "bias")}
    known |= {f"{name}.weight" for name in (*_LAYER_NORMS, *_HEAD_NORMS)}
    if not all(found) or not all(name in known for name, _ in layer.named_parameters()):
        return []
    return groups if all(native.takes(x) and not x.requires_grad for x in layer.parameters()) else []


def _norm(layer: nn.Module, name: str, width: int) -> Norm:
    if (module := dict(layer.named_modules()).get(name)) is None:
        return NO_NORM
    if module.weight.shape != (width,):
        raise ValueError(f"{name} is not {width} wide")
    return Norm(module.weight, getattr(module, "variance_epsilon", None) or module.eps)


def _probe(fused: FusedLayer, own: Callable[..., Any], layer: Any, args: Any, options: Any) -> None:
    """Find how a layer attends and whether it has RoPE, and raise ValueError unless `fused` equals it."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    pairs = {}
    for name, linear in fused.linears.items():
        a, b = random(_PROBE_RANK, linear.in_features), random(linear.out_features, _PROBE_RANK)
        pairs[name] = (a * linear.weight[0].std()).requires_grad_(), (b * 0.1).requires_grad_()
    context = ForwardContext(spans_for_all_rows(LoraAdapter(_PROBE_RANK, 2, pairs)))
    mlp_norm = layer.post_attention_layernorm.weight
    # Small rows show an epsilon.
    hidden = random(1, _PROBE_TOKENS, len(mlp_norm)) * torch.logspace(0, -3, _PROBE_TOKENS)[:, None]
    inputs, direction = (
        [hidden.requires_grad_(), *(x for pair in pairs.values() for x in pair)],
        random(hidden.shape),
    )

    def results(forward: Callable[..., Any]) -> Iterator[Tensor]:
        with context.activate(), torch.enable_grad():
            change = forward(hidden, *args, **options) - hidden
            yield from (*change[0], *torch.autograd.grad(change, inputs, direction))
        sampling = AttentionMetadata(options["attn_metadata"].layout, KVCache(_PROBE_TOKENS))
        with context.activate(), torch.no_grad():
            mlp_norm.mul_(64)  # large inputs show a clamp in the MLP
            try:
                yield forward(hidden, *args, **options | {"attn_metadata": sampling})
            finally:
                mlp_norm.div_(64)

    expected, fused.attention = [*results(own)], options["attn_metadata"].layers[-1]
    for fused.has_rope in (True, False):
        both = zip([*results(fused)], expected, strict=True)
        if all((actual - wanted).norm() <= _TOLERANCE * wanted.norm() for actual, wanted in both):
            return
    raise ValueError("it computes something else")
