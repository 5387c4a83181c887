"""The one copy of the model that samplers and learners share."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from sapwood.config.model import ModelSettings
from sapwood.core.errors import InputError
from sapwood.engine.attention.kv_cache import KVCache
from sapwood.engine.attention.layout import BatchLayout, Segment
from sapwood.engine.attention.state_cache import StateBatch
from sapwood.engine.attention.tree_attention import AttentionMetadata
from sapwood.engine.cpu.activation_cache import ActivationCache
from sapwood.engine.cpu.fused_layers import FusedLayers
from sapwood.engine.cpu.heap import retain_freed_pages, trim_heap
from sapwood.engine.distributed.ranks import SINGLE_RANK, Ranks
from sapwood.engine.memory import available_memory
from sapwood.engine.model.activation_checkpointing import (
    apply_checkpointing_and_offload,
    checkpoints_all_layers,
    decoder_layers,
)
from sapwood.engine.model.adapter import LoraAdapter
from sapwood.engine.model.experts import use_grouped_experts
from sapwood.engine.model.files import ModelFiles
from sapwood.engine.model.forward_context import ExpertRouting, ForwardContext
from sapwood.engine.model.fused_kernels import apply_gpu_kernels
from sapwood.engine.model.lm_head import LMHead
from sapwood.engine.model.lora import LoraLayers
from sapwood.engine.model.recurrent_layers import RecurrentLayers
from sapwood.engine.model.routing_replay import ExpertRouters
from sapwood.engine.model.tree_support import TreeAttentionUnsupported, check_head, enable_tree_attention
from sapwood.engine.model.value_heads import ValueGuidance
from sapwood.engine.model.vision import load_vision_tower
from sapwood.engine.model.weights import load_weights, storage_dtype, text_decoder
from sapwood.engine.transfers import to_device

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class PublishedWeights:
    """A version of the weights to sample from. Without an adapter, they are the model's own."""

    version: int
    adapter: LoraAdapter | None = None
    guidance: ValueGuidance | None = None


class ExternalSampler(Protocol):
    """A sampler in other processes, such as vLLM, that may share the learner's device."""

    async def release_device(self) -> None:
        """Free the device, if it is shared, before the learner uses it."""


class CacheOwner(Protocol):
    """The built-in sampler, whose KV cache is in the memory that the learner needs."""

    async def make_room(self, has_run_out: bool = False) -> bool:
        """Free an idle cache if it takes turns with the learner, and return whether that freed any."""


TokenPath = tuple[Sequence[int], int]
"""The ids of a path from the root, and how many of the last are computed."""


class Backbone:
    """A loaded transformers model with its LM head, LoRA layers and published weights.

    It runs forward passes with tree attention. A model that does not support that takes the "plain path":
    transformers' own attention, unbatched, one sequence at a time.
    """

    def __init__(self, files: ModelFiles, ranks: Ranks = SINGLE_RANK, is_sharded: bool = False) -> None:
        """Load the weights, patch the layers (see `Patch`), and probe which fast paths the model supports."""
        settings = files.settings
        self.files, self.device, self.ranks = files, files.device, ranks
        self.dtype, self.is_sharded, self._fsdp = files.dtype, is_sharded, None
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)  # Triton and CUDA graphs use this thread's current device
        if is_sharded:
            from sapwood.engine.distributed.fsdp import ShardedDecoder  # FSDP takes a second to import

            self._fsdp = ShardedDecoder(
                ranks, self.device, storage_dtype(files), self.dtype, self._dummy_forward
            )
        self.model = load_weights(files, self._fsdp.keep_shard if self._fsdp else None)
        self.decoder = text_decoder(self.model)
        self.vocab_size: int = self.model.get_input_embeddings().weight.size(0)  # type: ignore[operator]
        self.published: dict[str | None, PublishedWeights] = {}
        """The weights to sample from, by adapter name. None is the base model, if that is frozen."""
        if settings.lora:
            self.published[None] = PublishedWeights(0)
        self.external_sampler: ExternalSampler | None = None
        self.cache_owner: Callable[[], CacheOwner | None] = lambda: None
        """A weak reference, so that a model is freed as soon as its engine is."""
        self.stored_fraction = 1.0
        """The most of the layers whose activations a learner's pass stores, as a fraction."""
        self.activation_cache: ActivationCache | None = None

        model_bytes = sum(parameter.nbytes for parameter in self.model.parameters())
        prepack = may_prepack(settings) and not is_sharded and available_memory(self.device) > 4 * model_bytes
        if fused := apply_gpu_kernels(self.decoder, self.device):
            log.info("Fused kernels compute %s.", ", ".join(fused))
        layers, is_fusable = decoder_layers(self.decoder), prepack and self.device.type == "cpu"
        self.fused_layers = FusedLayers(self.model, layers if is_fusable else [])
        self._recurrent_layers = RecurrentLayers(self.decoder)
        use_grouped_experts(self.decoder, self.device, self.dtype)
        routers = ExpertRouters(self.decoder)
        apply_checkpointing_and_offload(self.decoder, settings, self.device)
        is_auto = settings.checkpointing == "auto" and not checkpoints_all_layers(settings)
        self.has_adaptive_checkpointing = is_auto and bool(layers)
        """Whether a pass recomputes as many layers as it takes to stay within the budget."""
        if self._fsdp:
            self._fsdp.shard(self.decoder, layers)
        self.model.to(self.device)
        self.lora_layers = LoraLayers(self.model, self.decoder) if settings.lora else None

        self.uses_tree_attention, self.kv_bytes_per_token = False, 0
        self.state_bytes = 0
        """The size of one sequence's recurrent state on the tree path, which only a hybrid has."""
        self._is_mixed_precision = self.dtype != self.model.dtype
        is_cuda = self.device.type == "cuda"
        self._uses_flex = settings.attention == "flex" or (settings.attention == "auto" and is_cuda)
        self.head = LMHead(self.model, prepack, self.dtype)
        with torch.no_grad(), self._autocast():
            self.vision = load_vision_tower(self.model, files)
            self.routers = self._replayable(routers)
            path = self._choose_attention()
        self._is_dense_tree = self.uses_tree_attention and not routers.has_experts
        if prepack:
            self._prepack()
        trim_heap()
        if is_fusable:
            retain_freed_pages()
        dtype = str(self.dtype).removeprefix("torch.")
        log.info("Loaded %s on %s in %s. It takes %s.", settings.name, self.device, dtype, path)

    def _prepack(self) -> None:
        """Give a CPU's frozen layers a quicker form: whole layers in C kernels, or else oneDNN's layout."""
        if self.lora_layers and self.uses_tree_attention:
            self.fused_layers.fuse(self.forward_tree, self.files.context)
        if self.lora_layers:
            self.lora_layers.prepack(leave=self.fused_layers.linears)
        if self.lora_layers and self._is_dense_tree:
            self.lora_layers.drop_unpacked(self._has_finite_outputs)

    def enable_activation_cache(self, gigabytes: float | None) -> None:
        """Cache the sampler's activations for the learner, if the layers are prepacked on a CPU.

        With None, the cache may take an eighth of the free memory.
        """
        output_width = self.lora_layers.prepacked_output_width if self.lora_layers else 0
        output_width += sum(layer.cached_width for layer in self.fused_layers.fused.values())
        if not (output_width and self._is_dense_tree and self.ranks.world_size == 1):
            return
        budget_bytes = available_memory(self.device) / 8 if gigabytes is None else gigabytes * 2**30
        # Besides the linear layers' outputs, a layer that is not fused stores its attention's and its own.
        num_unfused = len(decoder_layers(self.decoder)) - len(self.fused_layers.fused)
        output_width += 2 * num_unfused * self.head.weight.shape[1]
        if budget_bytes:
            capacity = int(budget_bytes / (4 * output_width))
            self.activation_cache = ActivationCache(self.model, self.decoder, capacity)

    def use_memory(self, stored_fraction: float, gathers_layers: bool | None) -> None:
        """Follow a `MemoryPlan`, whose fields of these names say what they mean."""
        self.stored_fraction = stored_fraction
        if self._fsdp:
            self._fsdp.gathers_for_sampling = gathers_layers

    def fsdp_lockstep(self, for_sampling: bool = False) -> AbstractContextManager[Any]:
        """Return the context for a job's forward passes, in which FSDP's ranks run in lockstep."""
        return self._fsdp.job(for_sampling) if self._fsdp else nullcontext()

    def reshard(self) -> None:
        """Shard the layers again, as is needed before every rank reads or writes the weights themselves."""
        if self._fsdp:
            self._fsdp.set_gathered()

    def set_on_device(self, is_present: bool) -> None:
        """Move the weights to the device, or off it so that another process can use it."""
        self.reshard()
        device = self.device if is_present else torch.device("cpu")
        if "parameters" not in self.files.settings.offload:
            self.model.to(device)
        if not self.head.weight.requires_grad:  # its float32 copy
            self.head.weight.data = self.head.weight.data.to(device)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def hidden_states(
        self, tokens: Sequence[int], segments: Sequence[Segment], context: ForwardContext
    ) -> Tensor:
        """Compute the last hidden states [T, H] of a tree, with no KV cache.

        `tokens` has the T tokens of the segments, and then any that are inherited from earlier passes. On the
        plain path there is one segment.
        """
        if not self.uses_tree_attention:
            return self.forward_sequence(tokens, len(tokens), context, use_cache=False).last_hidden_state[0]  # type: ignore[no-any-return]
        paths = ((np.take(tokens, segment.path).tolist(), segment.num_new) for segment in segments)
        own = tokens[: sum(segment.num_new for segment in segments)]
        return self.forward_tree(own, BatchLayout(segments, self.device), paths, context)

    def forward_tree(
        self,
        tokens: Sequence[int] | Tensor,
        layout: BatchLayout,
        paths: Iterable[TokenPath],
        context: ForwardContext,
        kv_cache: KVCache | None = None,
        states: StateBatch | None = None,
    ) -> Tensor:
        """Compute the last hidden states [T, H] of a flat batch, with tree attention.

        Without images, its tokens may be on the device already.
        """
        options = {"position_ids": layout.positions[None], **self._positions(paths, context)}
        metadata = AttentionMetadata(
            layout,
            kv_cache,
            use_flex=self._uses_flex,
            layer_cache=context.layer_cache,
            boundary=context.boundary,
            states=states,
        )
        context = replace(context, recurrent=self._recurrent_layers.batch(metadata))
        output = self._forward(tokens, context, attn_metadata=metadata, use_cache=False, **options)
        return output.last_hidden_state[0]  # type: ignore[no-any-return]

    def forward_sequence(
        self, path: Sequence[int], num_new: int, context: ForwardContext, **options: Any
    ) -> Any:
        """Return transformers' own output for the last `num_new` tokens of one sequence."""
        positions = self._positions([(path, num_new)], context)
        return self._forward(path[-num_new:], context, **positions, **options)

    def _positions(self, paths: Iterable[TokenPath], context: ForwardContext) -> dict[str, Tensor]:
        """Return multimodal `position_ids`, or nothing if each token's position is its depth."""
        if not (context.images and self.vision):
            return {}
        positions = []
        for path, num_new in paths:
            if (path_positions := self.vision.positions(path, context.images)) is None:
                return {}
            positions.append(path_positions[:, -num_new:])
        return {"position_ids": to_device(np.hstack(positions), self.device)[:, None]}

    def _forward(self, tokens: Sequence[int] | Tensor, context: ForwardContext, **options: Any) -> Any:
        if self._fsdp:
            self._fsdp.before_pass()
        if isinstance(tokens, Tensor):
            options["input_ids"] = tokens[None]
        elif context.images and self.vision:
            options |= self.vision.inputs(tokens, context.images)
        else:
            options["input_ids"] = to_device(np.array([tokens], np.int64), self.device)
        with (
            context.activate(),
            self._autocast(),
        ):
            return self.decoder(**options)

    def _autocast(self) -> AbstractContextManager[Any]:
        """Return the context in which float32 weights compute in half precision, if they are to."""
        if not self._is_mixed_precision:
            return nullcontext()
        # Its cache would hold a copy of every weight until the pass ends, though each is used once.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def _replayable(self, routers: ExpertRouters) -> ExpertRouters | None:
        name, experts = self.files.settings.name, self.files.settings.experts
        if routers.can_replay(lambda context: self.forward_sequence([0, 1], 2, context)):
            return routers
        if experts.balance:
            raise InputError(f"{name} has no experts that can be balanced.", "model.experts.balance")
        if routers.has_experts and experts.replay:
            log.warning("The routers of %s cannot be followed, so their choices are not replayed.", name)
        return None

    def _dummy_forward(self) -> Tensor:
        return self.hidden_states([0, 1], [Segment(np.arange(2), 2)], ForwardContext())

    @torch.no_grad()
    def _has_finite_outputs(self) -> bool:
        return bool(self._dummy_forward().isfinite().all())

    def _choose_attention(self) -> str:
        """Switch to tree attention if the model and the settings allow it, and describe the choice."""
        requested, routing = self.files.settings.attention, ExpertRouting() if self.routers else None
        with ForwardContext(routing=routing).activate():
            expected = check_head(self.model, self.decoder, self.head)
        context, recurrent = self.files.context, self._recurrent_layers
        try:
            if requested == "plain":
                raise TreeAttentionUnsupported("model.attention asks for it")
            self.kv_bytes_per_token = enable_tree_attention(
                self.decoder, self.head, context, expected, recurrent, routing
            )
        except TreeAttentionUnsupported as reason:
            if requested in ("tree", "flex"):
                raise InputError(f"the tree path does not fit: {reason}.", "model.attention") from None
            return f"the plain path, one sequence at a time ({reason})"
        self.uses_tree_attention, self.state_bytes = True, recurrent.state_bytes
        recurrent.use_fused_kernels(self.dtype, self.device)
        return "the tree path"


def may_prepack(settings: ModelSettings) -> bool:
    """Return whether memory may be spent on prepacked weights, which it may not if a setting saves memory."""
    return not (settings.quantize or settings.offload or settings.checkpointing is True)
