"""Whole decoder layers in C kernels, for frozen float32 models that are built as Llama is.

A layer is fused if it has the right parts, and if on a probe it gives the outputs and gradients of the
model's own code. Attention still goes through `tree_attention`.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.engine.attention.layout import BatchLayout, Segment
from sapwood.engine.attention.tree_attention import tree_attention
from sapwood.engine.cpu import native
from sapwood.engine.cpu.activation_cache import ActivationReader, ActivationWriter
from sapwood.engine.cpu.projection import NO_NORM, Heads, Norm, Projection, ProjectionFunction
from sapwood.engine.model.adapter import LoraAdapter, spans_for_all_rows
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
_PROBE_TOKENS, _PROBE_RANK, _TOLERANCE = 7, 3, 1e-3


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
        self.cached_width = self._qkv.outputs + self._output.outputs + self._gate_up.outputs
        self.has_rope = True
        self.attention_options: dict[str, Any] = {}

    def __call__(self, hidden_states: Tensor, *_: Any, **options: Any) -> Tensor:
        """Compute the layer for hidden_states [1, T, H], with the forward context's adapters and cache."""
        context, hidden = get_forward_context(), hidden_states.flatten(0, 1).contiguous()
        cos, sin = map(Tensor.contiguous, options["position_embeddings"]) if self.has_rope else (None, None)
        query, key, value = self._heads.split(self._project(self._qkv, context, hidden), cos, sin)
        attention = {"attn_metadata": options["attn_metadata"], **self.attention_options}
        attended = tree_attention(self._attention, query, key, value, None, **attention)[0]
        attended = attended.reshape(hidden.shape[0], -1)
        hidden = self._project(self._output, context, attended, residual=hidden)
        gate_up = self._project(self._gate_up, context, hidden)
        return self._project(self._down, context, gate_up, residual=hidden)[None]

    def _project(
        self, projection: Projection, context: ForwardContext, inputs: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """Compute a projection, straight into any activation cache, or look it up there."""
        cache, rows, stored = context.layer_cache, inputs.shape[0], None
        updates = projection.updates(context.adapter_spans, rows)
        outputs: Callable[[], Tensor] = partial(projection.forward, inputs, updates, residual)
        # The last projection's output is the layer's, which the cache stores by itself.
        key = self._layer if projection is self._down else projection
        if isinstance(cache, ActivationWriter) and key is projection:
            outputs = partial(outputs, cache.destination(key, projection.outputs))
        elif isinstance(cache, ActivationReader):
            outputs = partial(cache.layer_output, key, outputs)
            if projection is self._gate_up:  # the widest table is not copied, but read in place by `down`
                outputs = partial(inputs.new_empty_strided, (rows, projection.outputs), (0, 0))
            elif projection is self._down:
                stored = cache.tables[self._gate_up], cache.rows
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

    def fuse(self, run: Callable[[list[int], BatchLayout], object], context_length: int) -> None:
        """Fuse each layer that passes the probe, and free its weights, of which it has a packed copy.

        `run` takes tokens through the decoder with tree attention, to show what each layer is called with.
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
            run([0] * _PROBE_TOKENS, layout)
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
        with context.activate(), torch.no_grad():  # large inputs show a clamp in the MLP
            mlp_norm.mul_(64)
            try:
                yield forward(hidden, *args, **options)
            finally:
                mlp_norm.div_(64)

    expected, info = [*results(own)], options["attn_metadata"].layers[-1]
    fused.attention_options = {"scaling": info.scale, "sliding_window": info.window, "softcap": info.softcap}
    for fused.has_rope in (True, False):
        both = zip([*results(fused)], expected, strict=True)
        if all((actual - wanted).norm() <= _TOLERANCE * wanted.norm() for actual, wanted in both):
            return
    raise ValueError("it computes something else")
