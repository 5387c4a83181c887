"""Estimating a run's peak memory on one device, from the shapes of a model that has no weights."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from sapwood.config.manifest import Manifest
from sapwood.config.model import ModelSettings
from sapwood.engine.attention.layout import BLOCK_QUERIES
from sapwood.engine.builder import can_reuse_activations
from sapwood.engine.model import experts
from sapwood.engine.model.activation_checkpointing import (
    checkpoints_all_layers,
    decoder_layers,
    stored_layer_fraction,
)
from sapwood.engine.model.backbone import may_prepack
from sapwood.engine.model.files import auto_class, load_error
from sapwood.engine.model.lm_head import max_chunk_logits
from sapwood.engine.model.lora import LoraLayers, is_linear
from sapwood.engine.model.weights import text_decoder

# Python with torch and transformers; on a GPU, its context and the libraries' workspaces.
_RUNTIME_BYTES = {False: 0.5e9, True: 1e9}
_NF4_BYTES = 0.516
"""With the scale that 64 weights share."""


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of a model's parts, as counts of numbers and not of bytes."""

    lora_layers: LoraLayers
    total_params: int
    layer_params: int
    """The parameters inside decoder layers, which include those of the linear layers and the experts."""
    linear_params: int
    expert_params: int
    num_layers: int
    num_heads: int
    vocab_size: int
    hidden_size: int
    activation_width: float
    """What one layer keeps of each token for the backward pass, on average."""
    activation_cache_width: int
    """What all layers together keep of each token in the activation cache."""
    kv_cache_width: int
    """What all layers together keep of each token in the KV cache."""
    file_itemsize: int
    """The bytes of a weight in the model's files."""


@cache
def model_sizes(name: str, revision: str | None) -> ModelSizes:
    """Build the model on the meta device, and return its sizes."""
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        with torch.device("meta"):
            return _count_sizes(auto_class(config).from_config(config))
    except Exception as error:  # a model's code fails in any way on a config that it did not expect
        raise load_error(ModelSettings(name=name), error) from None


def _count_sizes(model: Any) -> ModelSizes:
    """Count a model's parts. A layer is taken to save the input and the output of each of its products."""
    decoder, config = text_decoder(model), model.config.get_text_config()
    layers = decoder_layers(decoder) or [decoder]
    config.allow_global_per_layer_attribute_access = True  # where layers differ, the usual one will do
    inside = [module for layer in layers for module in layer.modules()]
    linears: list[Any] = [module.weight for module in inside if is_linear(module)]
    expert_modules = filter(experts.is_fused_experts, inside)
    fused = [weight for module in expert_modules for weight in experts.expert_weights(module).values()]
    activations = sum(sum(linear.shape) for linear in linears)
    activations += getattr(config, "num_experts_per_tok", 1) * sum(sum(weight.shape[1:]) for weight in fused)
    vocab_size, hidden_size = model.get_output_embeddings().weight.shape
    heads = getattr(config, "num_attention_heads", 1)
    head_dim = (
        getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or hidden_size // heads
    )
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    kv_width = kv_heads * (head_dim + getattr(config, "v_head_dim", head_dim))
    layer_types = getattr(config, "layer_types", None) or ["full_attention"] * len(layers)
    attention_layers = sum(kind in ("full_attention", "sliding_attention") for kind in layer_types)
    return ModelSizes(
        lora_layers=LoraLayers(model, decoder),
        total_params=_count(model.parameters()),
        layer_params=_count(parameter for layer in layers for parameter in layer.parameters()),
        linear_params=_count(linears),
        expert_params=_count(fused),
        num_layers=len(layers),
        num_heads=heads,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        activation_width=activations / len(layers),
        activation_cache_width=sum(map(len, linears)) + 2 * len(layers) * hidden_size,
        kv_cache_width=kv_width * attention_layers + hidden_size,
        file_itemsize=model.dtype.itemsize,
    )


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that a manifest's run needs. Each method gives bytes."""

    manifest: Manifest
    tokens: int
    """The length of the longest episode."""
    is_gpu: bool
    device_bytes: float
    world_size: int
    teacher: ModelSettings | None = None

    @property
    def sizes(self) -> ModelSizes:
        """The sizes of the policy's model."""
        return model_sizes(self.manifest.model.name, self.manifest.model.revision)

    def parts(self) -> dict[str, float]:
        """Return what is in memory at the peak, by name."""
        model, manifest = self.manifest.model, self.manifest
        copies = 2 if manifest.needs_reference and not model.lora else 1
        weights = copies * self._weights(model) + (self._weights(self.teacher) if self.teacher else 0)
        runtime = _RUNTIME_BYTES[self.is_gpu]
        held = {"runtime": runtime, "weights": weights, "training state": self._training_state()}
        if kept := self._activation_cache():
            held["kept for the learner"] = kept
        learning, sampling = {"activations": self._activations()}, {"KV cache": self._kv_cache(weights)}
        phases = [held | learning, held | sampling]
        if manifest.train.max_staleness:
            phases.append(held | learning | sampling)
        if not self.is_gpu:
            phases.append({"runtime": runtime, "loading": self._loading()})
        return max(phases, key=lambda phase: sum(phase.values()))

    def _itemsize(self, model: ModelSettings) -> int:
        """Return the bytes of one number in the compute dtype."""
        return 4 if model.dtype == "float32" or (model.dtype == "auto" and not self.is_gpu) else 2

    def _weights(self, model: ModelSettings) -> float:
        """Return the size of a model's weights on this device, with any float32 or prepacked copies."""
        sizes = model_sizes(model.name, model.revision)
        itemsize = self._itemsize(model) if model.lora else 4
        layers, float32_head = itemsize * sizes.layer_params, 4 * sizes.vocab_size * sizes.hidden_size
        rest = itemsize * sizes.total_params - layers + (float32_head if itemsize < 4 else 0)
        if "parameters" in model.offload:
            return rest + 2 * layers / sizes.num_layers
        if model.quantize:
            return rest + layers - (itemsize - _NF4_BYTES) * (sizes.linear_params + sizes.expert_params)
        if self.manifest.is_sharded and self.world_size > 1:
            return rest + layers * (1 / self.world_size + 2 / sizes.num_layers)
        if self._is_packed(model):
            rest += float32_head
            if itemsize == 4 and sizes.expert_params:  # a dense model keeps only the packed copy
                rest += 4 * sizes.linear_params
        return rest + layers

    def _is_packed(self, model: ModelSettings) -> bool:
        is_sharded = self.manifest.is_sharded and self.world_size > 1
        model_bytes = self._itemsize(model) * model_sizes(model.name, model.revision).total_params
        has_memory = self.device_bytes > 5 * model_bytes
        return bool(model.lora) and may_prepack(model) and has_memory and not (self.is_gpu or is_sharded)

    def _activation_cache(self) -> float:
        """Return the size of the activation cache, as if episodes shared no prefix."""
        manifest, sizes = self.manifest, self.sizes
        is_packed = self._is_packed(manifest.model) and self._itemsize(manifest.model) == 4
        if sizes.expert_params or self.world_size > 1 or not (is_packed and can_reuse_activations(manifest)):
            return 0
        gigabytes = manifest.builtin_sampler.keep_gb
        bound = self.device_bytes / 8 if gigabytes is None else gigabytes * 2**30
        return min(bound, 4 * sizes.activation_cache_width * self.tokens * self._episodes())

    def _loading(self) -> float:
        """Return the peak while loading, when the files are mapped and what changes its dtype is copied."""
        model, sizes = self.manifest.model, self.sizes
        itemsize = self._itemsize(model) if model.lora else 4
        packed = 4 * sizes.total_params if self._is_packed(model) and itemsize == 4 else 0
        peak = max(sizes.file_itemsize * sizes.total_params, packed)
        if itemsize == sizes.file_itemsize and not packed:
            return peak
        if model.quantize:
            return peak + self._weights(model) + itemsize * sizes.expert_params
        return peak + itemsize * sizes.total_params

    def _training_state(self) -> float:
        """Return the size of the gradients and Adam's moments, and of any adapters."""
        manifest, model, sizes = self.manifest, self.manifest.model, self.sizes
        state_bytes = 4 if "optimizer" in model.offload else 12
        if not model.lora:
            elsewhere = sizes.layer_params * (1 - 1 / self.world_size) if manifest.is_sharded else 0
            return state_bytes * (sizes.total_params - elsewhere)
        layers = sizes.lora_layers
        shapes = [layers.shapes[name] for name in layers.target_names(model.lora.targets)]
        adapter_params = model.lora.rank * sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in shapes)
        policies = 1 + sum(role.trains_own_adapter for role in manifest.roles.values())
        members = manifest.population.size if manifest.population else 1
        adapters = policies * members * (2 if manifest.algorithm.needs_critic else 1)
        # Each has its float32 weights, their state, and the snapshot that the sampler reads.
        return adapters * adapter_params * (4 + state_bytes + self._itemsize(model))

    def _episodes(self) -> float:
        """Return the number of episodes that one rank has in a step."""
        episodes = self.manifest.train.tasks_per_step * self.manifest.algorithm.sequences_per_task
        return math.ceil(episodes / self.world_size)

    def _activations(self) -> float:
        """Return the peak of one micro-batch's forward and backward passes."""
        model, sizes, budget = self.manifest.model, self.sizes, self.manifest.train.micro_batch_tokens
        itemsize = self._itemsize(model)
        tokens = int(max(self.tokens, min(budget, self.tokens * self._episodes())))
        if model.checkpointing is False:
            fraction = 1.0
        else:
            fraction = 0.0 if checkpoints_all_layers(model) else stored_layer_fraction(tokens, budget)
        stored_layers = int(fraction * sizes.num_layers)
        # The layer that is being differentiated has its activations and their gradients.
        total = tokens * itemsize * (stored_layers + 2) * sizes.activation_width
        if "activations" not in model.offload:  # the checkpointed layers' inputs
            checkpointed_layers = sizes.num_layers - stored_layers
            total += tokens * (itemsize if model.lora else 4) * checkpointed_layers * sizes.hidden_size
        if not model.lora:
            total += 8 * sizes.vocab_size * sizes.hidden_size  # the head's gradient for a chunk
            if itemsize < 4:  # autocast's copies of the stored layers' weights
                total += itemsize * fraction * sizes.layer_params
        scores = 0 if self.is_gpu else sizes.num_heads * BLOCK_QUERIES * self.tokens
        logits = min(max_chunk_logits(self.device_bytes if self.is_gpu else 0), tokens * sizes.vocab_size)
        return total + 3 * 4 * (scores + logits)

    def _kv_cache(self, weights: float) -> float:
        """Return the size of the KV cache, as if episodes shared no prefix."""
        manifest = self.manifest
        if not (manifest.has_rollouts("train") or manifest.has_rollouts("eval")):
            return 0
        episode_bytes = self._itemsize(manifest.model) * self.sizes.kv_cache_width * self.tokens
        gigabytes = manifest.builtin_sampler.cache_gb
        bound = gigabytes * 2**30 if gigabytes else max((self.device_bytes - weights) / 4, episode_bytes)
        return min(bound, episode_bytes * self._episodes())


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
