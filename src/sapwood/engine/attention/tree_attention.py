"""Attention over a token tree, registered as an attention implementation of transformers."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from transformers import AttentionInterface

from sapwood.engine.attention import checked_flex, flex
from sapwood.engine.attention.blockwise import BlockwiseAttention
from sapwood.engine.attention.kv_cache import KVCache
from sapwood.engine.attention.layout import BatchLayout
from sapwood.engine.attention.paged import PagedLayout
from sapwood.engine.attention.pass_boundary import Link, PassBoundary
from sapwood.engine.attention.state_cache import StateBatch
from sapwood.engine.cpu.attention import NativeAttention, TreePaths, supports_native

TREE_ATTENTION = "sapwood_tree"


class LayerCache(Protocol):
    """A cache of layers' outputs, which a forward pass either writes or reads."""

    def layer_output(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """Return a layer's output [T, width], which is computed and stored, or else looked up."""


@dataclass(frozen=True)
class AttentionLayerInfo:
    """One attention layer's sliding window, KV size, scale and soft cap, as seen in a forward pass."""

    window: int | None
    bytes_per_token: int
    scale: float
    softcap: float | None


@dataclass
class AttentionMetadata:
    """What attention needs to know of one forward pass.

    Keys and values go to and come from the KV cache. Without one, they are the batch's own, and any that it
    inherits over its boundary.
    """

    layout: BatchLayout
    kv_cache: KVCache | None = None
    layers: list[AttentionLayerInfo] = field(default_factory=list)
    """One for each call, so a layer that is recomputed for the backward pass is listed again."""
    use_flex: bool = False
    """Without a KV cache, use FlexAttention wherever its kernel fits."""
    layer_cache: LayerCache | None = None
    states: StateBatch | None = None
    """With a KV cache, where a hybrid's recurrent layers keep their states."""
    boundary: PassBoundary | None = None
    _masks: dict[int | None, BlockMask] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def native_paths(self) -> TreePaths:
        """The layout as the CPU's kernel reads it."""
        segments = self.layout.segments
        return TreePaths([segment.path for segment in segments], [segment.num_new for segment in segments])

    @cached_property
    def samples_natively(self) -> bool:
        """Whether the pass has a KV cache that the CPU's kernel can use, for a layer that is float32."""
        is_paged = isinstance(self.layout, PagedLayout)
        return (
            bool(self.kv_cache)
            and not is_paged
            and supports_native(torch.empty(0, device=self.layout.device))
        )

    def native_layer(
        self, info: AttentionLayerInfo, shape: tuple[int, ...]
    ) -> tuple[NativeAttention, Tensor, Tensor]:
        """Stand in for a call of `tree_attention` by a layer whose own kernel writes to the KV cache.

        Returns its attention, and the cache's keys and values [slots, *shape].
        """
        cache, names = self.kv_cache, [(kind, len(self.layers)) for kind in ("key", "value")]
        assert cache
        self.layers.append(info)
        try:
            keys, values = map(cache.read, names)
        except KeyError:  # a tensor is allocated by its first write
            keys, values = (
                cache.write(name, self.layout.slots[:0], torch.empty(0, *shape)) for name in names
            )
        return NativeAttention(self.native_paths, info.scale, info.window, info.softcap), keys, values

    def flex_mask(self, window: int | None) -> BlockMask:
        """Return FlexAttention's block mask for a sliding window, which is built once for all layers."""
        if window not in self._masks:
            self._masks[window] = flex.tree_mask(self.layout.segments, window, self.layout.device)
        return self._masks[window]


class _RecomputedAttention(torch.autograd.Function):
    """Blockwise attention that recomputes its scores in the backward pass.

    Autograd would keep every block's keys and mask, which grow with the square of the length, and a copy of
    the inherited keys and values.
    """

    @staticmethod
    def forward(
        ctx: Any, attend: Callable[..., Tensor], layer: BlockwiseAttention, links: list[Link], *inputs: Any
    ) -> Tensor:
        ctx.layer, ctx.links = layer, links
        ctx.save_for_backward(*inputs)
        return attend(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd casts each gradient back to its input's dtype.
        (query, key, value, sinks), (keys, values) = ctx.saved_tensors, ctx.links
        inputs = query, keys.join(key), values.join(value), sinks
        saved: list[Any] = [None if tensor is None else tensor.float() for tensor in inputs]
        grad_output = grad_output.float().reshape(*saved[0].shape[:-1], -1)
        with _no_autocast(grad_output.device):
            grad_query, grad_key, grad_value, grad_sinks = ctx.layer.backward(grad_output, *saved)
        grad_key, grad_value = keys.split_gradient(grad_key), values.split_gradient(grad_value)
        return None, None, None, grad_query, grad_key, grad_value, grad_sinks


def _no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attn_metadata: AttentionMetadata,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Compute attention in which each token sees its ancestors in the tree.

    query is [1, heads, T, D], key [1, kv heads, T, D] and value [1, kv heads, T, E]. s_aux [heads] holds
    any attention sinks. Returns [1, T, heads, E].
    """
    if attention_mask is not None:
        raise NotImplementedError("the model makes an attention mask of its own")
    _batch, heads, tokens, head_dim = query.shape
    device = query.device
    # Under autocast, norms and rotary positions leave queries and keys in float32.
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else value.dtype
    query, key, value = (tensor[0].transpose(0, 1).to(dtype) for tensor in (query, key, value))
    grouped = query.unflatten(1, (key.shape[1], -1))
    layer_index, size = len(attn_metadata.layers), (key.nbytes + value.nbytes) // tokens
    layer = BlockwiseAttention(attn_metadata.layout, scaling or head_dim**-0.5, sliding_window, softcap)
    attn_metadata.layers.append(AttentionLayerInfo(sliding_window, size, layer.scale, softcap))
    sinks = None if s_aux is None else s_aux.view(key.shape[1], -1)
    layer_cache, boundary = attn_metadata.layer_cache, attn_metadata.boundary
    keys, values = links = [boundary.link(module, own) if boundary else Link() for own in (key, value)]

    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        def compute() -> Tensor:
            return layer.attend(query, keys.join(key), values.join(value), sinks).flatten(1)

        return layer_cache.layer_output(module, compute) if layer_cache else compute()

    def attend_by_flex() -> Tensor:
        mask = attn_metadata.flex_mask(sliding_window)
        rebuilders = []
        if boundary and boundary.inherited and not boundary.is_checkpointed:  # or every layer keeps a copy
            rebuilders = [partial(keys.join, key.detach()), partial(values.join, value.detach())]
        joined = keys.extend(key), values.extend(value)
        return flex.attend(query, *joined, s_aux, mask, layer.scale, softcap, rebuilders)

    with _no_autocast(device):
        kv_cache, layout = attn_metadata.kv_cache, attn_metadata.layout
        if kv_cache and isinstance(layout, PagedLayout):
            options = layer.scale, sliding_window, softcap, s_aux
            output = layout.attend(kv_cache, layer_index, query, key, value, *options)
        elif kv_cache:
            key = kv_cache.write(("key", layer_index), layout.slots, key)
            value = kv_cache.write(("value", layer_index), layout.slots, value)
            if supports_native(query):
                output = _native_attention(attn_metadata, module, links, grouped, key, value, sinks)
            else:
                output = attend(grouped, key, value, sinks)
        elif attn_metadata.use_flex and (
            (by_flex := checked_flex.attempt(layer, (query, key, value, s_aux), attend_by_flex)) is not None
        ):
            output = by_flex
        elif supports_native(query):
            output = _native_attention(attn_metadata, module, links, grouped, key, value, sinks)
        else:
            key, value = key.contiguous(), value.contiguous()
            output = _RecomputedAttention.apply(attend, layer, links, grouped, key, value, sinks)
    return output.reshape(1, tokens, heads, -1), None


def _native_attention(
    metadata: AttentionMetadata, module: torch.nn.Module, links: list[Link], *inputs: Any
) -> Tensor:
    """Compute the latest layer's attention [T, heads * E] in the CPU's kernel."""
    info = metadata.layers[-1]
    layer = NativeAttention(metadata.native_paths, info.scale, info.window, info.softcap)
    return layer(links, metadata.layer_cache, module, *inputs)


AttentionInterface.register(TREE_ATTENTION, tree_attention)
