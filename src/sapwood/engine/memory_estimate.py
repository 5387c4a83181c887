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
from sapwood.config.samplers import BuiltinSamplerSettings
from sapwood.engine.attention.layout import BLOCK_QUERIES
from sapwood.engine.cpu import native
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
from sapwood.engine.model.tree_support import TreeAttentionUnsupported, check_tree_support
from sapwood.engine.model.weights import text_decoder
from sapwood.engine.recurrent.mixers import find_mixers, mixer_shape

DEFAULT_EPISODE_TOKENS = 2048
# Python with torch and transformers; on a GPU, its context and the libraries' workspaces.
_RUNTIME_BYTES = {"cpu": 0.5e9, "cuda": 1e9, "mps": 0.5e9}
_NF4_BYTES = 0.516
"""With the scale that 64 weights share."""
_MAX_SAMPLED_ROWS = 512
_FRAGMENTATION = 1.25
"""What a GPU's caching allocator takes for a pass, over what the pass's tensors do."""


@dataclass(frozen=True)
class MemoryPlan:
    """How a run uses one device's memory: the manifest's settings, with every default resolved."""

    cache_bytes: int
    """For the KV cache, with any recurrent states."""
    batch_tokens: int
    micro_batch_tokens: int
    stored_fraction: float = 1.0
    """The fraction of the layers whose activations are stored. The others are checkpointed."""
    keeps_cache: bool = False
    """Whether the KV cache stays while the learner works, which saves capturing CUDA graphs again."""
    gathers_layers: bool | None = None
    """Whether FSDP keeps the layers gathered for sampling. With None, it looks at the free memory."""
    is_drift_only: bool = False
    """Whether the KV cache is small, because nothing is sampled but the replies that measure drift."""

    def describe(self, learns: bool = True) -> str:
        """Say what the plan is, in one line."""
        sampling = (
            f"KV cache of {self.cache_bytes / 2**30:.1f} GB, sampling passes of {self.batch_tokens:,} tokens"
        )
        if not learns:
            return f"{sampling}."
        layers = (
            f" with {1 - self.stored_fraction:.0%} of the layers checkpointed"
            if self.stored_fraction < 1
            else ""
        )
        cache = "stays" if self.keeps_cache else "is freed"
        learning = f"micro-batches of {self.micro_batch_tokens:,}{layers}"
        return f"{sampling}, {learning}. The cache {cache} while the learner works."


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of a model's parts, as counts of numbers and not of bytes."""

    lora_layers: LoraLayers
    total_params: int
    layer_params: int
    """The parameters inside decoder layers, which include those of the linear layers and the experts."""
    linear_params: int
    expert_params: int
    active_layer_params: float
    """Those that one token is multiplied by, which leaves out the experts that it does not go to."""
    num_layers: int
    num_heads: int
    vocab_size: int
    hidden_size: int
    activation_width: float
    """What one layer keeps of each token for the backward pass, on average."""
    float32_width: float
    """What its norms and recurrences also keep in float32, if it computes in half precision."""
    activation_cache_width: int
    """What all layers together keep of each token in the activation cache."""
    kv_cache_width: int
    """What all layers together keep of each token in the KV cache."""
    state_bytes: int
    """The size of one sequence's recurrent state, which only a hybrid has."""
    scan_bytes_per_token: int
    """What the recurrent layer that is being differentiated takes besides, without fused kernels."""
    max_positions: float
    supports_tree: bool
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
    experts_per_token = getattr(config, "num_experts_per_tok", None) or 1
    activations += experts_per_token * sum(sum(weight.shape[1:]) for weight in fused)
    mixers = [*map(mixer_shape, find_mixers(decoder))]
    num_norms = sum("Norm" in type(module).__name__ for module in inside)
    recurrent_width = sum(mixer.channels + mixer.heads * mixer.value_size for mixer in mixers)
    layer_params = _count(parameter for layer in layers for parameter in layer.parameters())
    vocab_size, hidden_size = model.get_output_embeddings().weight.shape
    heads = getattr(config, "num_attention_heads", 1)
    head_dim = (
        getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or hidden_size // heads
    )
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    kv_width = kv_heads * (head_dim + getattr(config, "v_head_dim", head_dim))
    layer_types = getattr(config, "layer_types", None) or ["full_attention"] * len(layers)
    attention_layers = sum(kind in ("full_attention", "sliding_attention") for kind in layer_types)
    try:
        check_tree_support(decoder, config, 0)
    except TreeAttentionUnsupported:
        supports_tree = False
    else:
        supports_tree = True
    return ModelSizes(
        lora_layers=LoraLayers(model, decoder),
        total_params=_count(model.parameters()),
        layer_params=layer_params,
        linear_params=_count(linears),
        expert_params=_count(fused),
        active_layer_params=layer_params
        - _count(fused)
        + experts_per_token * _count(each[0] for each in fused),
        num_layers=len(layers),
        num_heads=heads,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        activation_width=activations / len(layers),
        float32_width=(num_norms * hidden_size + recurrent_width) / len(layers),
        activation_cache_width=sum(map(len, linears)) + 2 * len(layers) * hidden_size,
        kv_cache_width=kv_width * attention_layers + hidden_size,
        state_bytes=sum(mixer.state_bytes for mixer in mixers),
        scan_bytes_per_token=max((mixer.scan_bytes_per_token for mixer in mixers), default=0),
        max_positions=getattr(config, "max_position_embeddings", None) or math.inf,
        supports_tree=supports_tree,
        file_itemsize=model.dtype.itemsize,
    )


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that a manifest's run needs on one device, in bytes."""

    manifest: Manifest
    tokens: int
    """The length of the longest episode."""
    device_type: str
    device_bytes: float
    world_size: int = 1
    teacher: ModelSettings | None = None
    dtype: torch.dtype | None = None
    """What `model.dtype: auto` comes to, if that is not half precision on a GPU and float32 on a CPU."""
    training: bool = True
    serving: bool = False
    """Whether requests may come at any time, and with them, under LoRA, clients that train."""

    @property
    def sizes(self) -> ModelSizes:
        """The sizes of the policy's model."""
        return model_sizes(self.manifest.model.name, self.manifest.model.revision)

    @property
    def context(self) -> float:
        """The most tokens that a sequence may have."""
        return self.manifest.model.context or self.sizes.max_positions

    @property
    def learns(self) -> bool:
        """Whether a learner may need memory."""
        return self.training or (self.serving and self.manifest.model.lora is not None)

    @property
    def is_concurrent(self) -> bool:
        """Whether the built-in sampler may be running while the learner works."""
        return self.serving or (self._samples_to_train and self.manifest.train.max_staleness > 0)

    @property
    def has_rollouts(self) -> bool:
        """Whether any tasks are rolled out. Otherwise a run samples only to measure its drift."""
        manifest = self.manifest
        return manifest.has_rollouts("train") or (manifest.has_rollouts("eval") and bool(manifest.tasks.eval))

    @property
    def has_cuda_graphs(self) -> bool:
        """Whether each step samples in CUDA graphs, which are lost with the KV cache."""
        weights_move = self._is_sharded or "parameters" in self.manifest.model.offload
        return self.device_type == "cuda" and self._samples_to_train and not weights_move

    @property
    def margin(self) -> float:
        """What is left free. A GPU needs little, since its activations include their fragmentation."""
        tenth = 0.1 * self.device_bytes
        return min(0.04 * self.device_bytes + 0.5e9, tenth) if self.device_type == "cuda" else tenth

    def free_bytes(self) -> float:
        """Return what is free once the weights are loaded."""
        return self.device_bytes - _RUNTIME_BYTES[self.device_type] - self._all_weights()

    def parts(self, plan: MemoryPlan) -> dict[str, float]:
        """Return what is in memory at the peak, by name."""
        runtime = _RUNTIME_BYTES[self.device_type]
        held = {"runtime": runtime, "weights": self._all_weights(), "training state": self.training_state()}
        if kept := self._activation_cache():
            held["kept for the learner"] = kept
        learning = {"activations": self.activations(plan.micro_batch_tokens, plan.stored_fraction)}
        phases = [held | learning]
        if sampling := self._sampling(plan):
            phases.append(held | {"training state": self.training_state(with_gradients=False)} | sampling)
            if plan.keeps_cache or self.is_concurrent:
                phases.append(held | learning | sampling)
        if not self._is_gpu:
            phases.append({"runtime": runtime, "loading": self._loading()})
        return max(phases, key=lambda phase: sum(phase.values()))

    def fits(self, plan: MemoryPlan) -> bool:
        """Return whether the peak leaves the margin free."""
        return int(sum(self.parts(plan).values()) + self.margin) <= self.device_bytes

    @property
    def _is_gpu(self) -> bool:
        return self.device_type != "cpu"

    @property
    def _is_sharded(self) -> bool:
        return self.manifest.is_sharded and self.world_size > 1

    @property
    def _samples_to_train(self) -> bool:
        return self.manifest.has_rollouts("train") and not self.manifest.servers

    def _itemsize(self, model: ModelSettings) -> int:
        """Return the bytes of one number in the compute dtype."""
        if model.dtype == "auto":
            return self.dtype.itemsize if self.dtype else 2 if self._is_gpu else 4
        return 4 if model.dtype == "float32" else 2

    def _all_weights(self) -> float:
        model = self.manifest.model
        copies = 2 if self.manifest.needs_reference and not model.lora else 1
        return copies * self._weights(model) + (self._weights(self.teacher) if self.teacher else 0)

    def _weights(self, model: ModelSettings) -> float:
        """Return the size of a model's weights on this device, with any float32 or prepacked copies."""
        sizes = model_sizes(model.name, model.revision)
        itemsize = self._itemsize(model) if model.lora else 4
        layers, float32_head = itemsize * sizes.layer_params, 4 * sizes.vocab_size * sizes.hidden_size
        has_head_copy = itemsize < 4 and self.device_type != "cuda"
        rest = itemsize * sizes.total_params - layers + (float32_head if has_head_copy else 0)
        if "parameters" in model.offload:
            return rest + 2 * layers / sizes.num_layers
        if model.quantize:
            return rest + layers - (itemsize - _NF4_BYTES) * (sizes.linear_params + sizes.expert_params)
        if self._is_sharded:
            return rest + layers / self.world_size
        if self._is_packed(model):
            rest += 0 if native.library() else float32_head  # the C kernel reads the head as it is
            if itemsize == 4 and sizes.expert_params:  # a dense model keeps only the packed copy
                rest += 4 * sizes.linear_params
        return rest + layers

    def _is_packed(self, model: ModelSettings) -> bool:
        model_bytes = self._itemsize(model) * model_sizes(model.name, model.revision).total_params
        has_memory = self.device_bytes > 5 * model_bytes
        return (
            bool(model.lora) and may_prepack(model) and has_memory and not (self._is_gpu or self._is_sharded)
        )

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
        if model.quantize or self._is_sharded:
            return peak + self._weights(model)
        return peak + itemsize * sizes.total_params

    def training_state(self, with_gradients: bool = True) -> float:
        """Return the size of Adam's moments and of any adapters, and of the gradients during a step."""
        manifest, model, sizes = self.manifest, self.manifest.model, self.sizes
        state_bytes = (0 if "optimizer" in model.offload else 8) + (4 if with_gradients else 0)
        state_bytes = state_bytes if self.learns else 0
        if not model.lora:
            elsewhere = sizes.layer_params * (1 - 1 / self.world_size) if manifest.is_sharded else 0
            return state_bytes * (sizes.total_params - elsewhere)
        layers = sizes.lora_layers
        shapes = [layers.shapes[name] for name in layers.target_names(model.lora.targets)]
        adapter_params = model.lora.rank * sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in shapes)
        policies = 1 + sum(role.trains_own_adapter for role in manifest.roles.values())
        members = manifest.population.size if manifest.population else 1
        adapters = policies * members * (2 if manifest.algorithm.needs_critic else 1)
        # Each has its float32 weights, their state, and the snapshot that the sampler reads. On a GPU, an
        # older snapshot and the CUDA graphs' buffers are there too.
        snapshots = 3 if self.device_type == "cuda" else 1
        return adapters * adapter_params * (4 + state_bytes + snapshots * self._itemsize(model))

    def _episodes(self) -> float:
        """Return the number of episodes that one rank has in a step."""
        episodes = self.manifest.train.tasks_per_step * self.manifest.algorithm.sequences_per_task
        return math.ceil(episodes / self.world_size)

    def activations(self, budget: int, stored_fraction: float = 1.0) -> float:
        """Return the peak of the learner's passes, with micro-batches of `budget` tokens."""
        model, sizes = self.manifest.model, self.sizes
        itemsize, is_tree = self._itemsize(model), sizes.supports_tree and model.attention != "plain"
        tokens = budget if self._is_gpu else int(min(budget, self.tokens * self._episodes()))
        tokens = tokens if is_tree else self.tokens
        if model.checkpointing is False:
            fraction = 1.0
        elif checkpoints_all_layers(model):
            fraction = 0.0
        else:
            fraction = stored_fraction * stored_layer_fraction(tokens, budget)
        stored_layers = round(fraction * sizes.num_layers)
        # The layer that is being differentiated has its activations and their gradients.
        total = tokens * ((stored_layers + 2) * self._layer_activations() + sizes.scan_bytes_per_token)
        if "activations" not in model.offload:  # the checkpointed layers' inputs
            checkpointed_layers = sizes.num_layers - stored_layers
            total += tokens * (itemsize if model.lora else 4) * checkpointed_layers * sizes.hidden_size
        if is_tree and self.tokens > budget and "activations" not in model.offload:
            # One path's keys and values, and its state after each pass, with their float32 gradients.
            kv_bytes = (sizes.kv_cache_width - sizes.hidden_size) * (itemsize + 4)
            total += self.tokens * kv_bytes + 2 * math.ceil(self.tokens / budget) * sizes.state_bytes
        if self._is_sharded:  # the layer in use and the next, and in full fine-tuning its whole gradient
            total += (2 * itemsize + (0 if model.lora else 8)) * sizes.layer_params / sizes.num_layers
        if not model.lora:
            total += 8 * sizes.vocab_size * sizes.hidden_size  # the head's gradient for a chunk
            if itemsize < 4:  # half-precision copies of the head, and of the stored layers' weights
                copied_layers = 0 if self._is_sharded else min(stored_layers + 1, sizes.num_layers)
                copied = copied_layers / sizes.num_layers * sizes.layer_params
                total += itemsize * (sizes.vocab_size * sizes.hidden_size + copied)
        scores = 0 if self.device_type == "cuda" else sizes.num_heads * BLOCK_QUERIES * self.tokens
        # The head has a few float32 copies of the hidden states, and of one chunk's logits.
        total += 4 * (4 * tokens * sizes.hidden_size + 3 * scores + 4 * self._logits(tokens))
        return total * (_FRAGMENTATION if self._is_gpu else 1)

    def _layer_activations(self) -> float:
        """Return what one layer keeps of each token for the backward pass."""
        itemsize, sizes = self._itemsize(self.manifest.model), self.sizes
        if itemsize == 4:
            return 4 * sizes.activation_width
        under_autocast = 1 if self.manifest.model.lora else 1.5  # each product casts its input for itself
        return under_autocast * (itemsize * sizes.activation_width + 4 * sizes.float32_width)

    def _logits(self, rows: int) -> int:
        return min(max_chunk_logits(self.device_bytes if self._is_gpu else 0), rows * self.sizes.vocab_size)

    def sampling_pass(self, batch_tokens: int) -> float:
        """Return the peak of a sampling pass: one layer's activations, and the logits with their noise."""
        model, sizes = self.manifest.model, self.sizes
        rows = (
            _MAX_SAMPLED_ROWS
            if self.serving
            else min(2 * self.manifest.rollout.concurrency, _MAX_SAMPLED_ROWS)
        )
        total = batch_tokens * self._layer_activations() + 8 * 4 * self._logits(rows)
        if not model.lora:  # half-precision copies of the head and of a layer
            total += 2 * (sizes.vocab_size * sizes.hidden_size + sizes.layer_params / sizes.num_layers)
        if self._is_sharded or "parameters" in model.offload:
            total += 3 * self._itemsize(model) * sizes.layer_params / sizes.num_layers
        return total

    def gathered_layers(self) -> float:
        """Return what it takes for FSDP to keep all layers gathered, or 0 if they are not sharded."""
        return self._itemsize(self.manifest.model) * self.sizes.layer_params if self._is_sharded else 0

    def cache_for(self, tokens: float, states: float) -> float:
        """Return the size of a cache that holds this many tokens, and in a hybrid this many states."""
        sizes = self.sizes
        kv_bytes = tokens * self._itemsize(self.manifest.model) * sizes.kv_cache_width
        # The sampler gives up to half of its memory to states, and reserves two of them.
        return 2 * max(kv_bytes, (states + 2) * sizes.state_bytes) if sizes.state_bytes else kv_bytes

    def step_cache(self) -> float:
        """Return the size of a cache for all episodes that run at once, as if they shared no prefix."""
        episodes = self._episodes() * (1 + self.manifest.train.max_staleness)
        episodes = min(episodes, math.ceil(self.manifest.rollout.concurrency / self.world_size))
        return self.cache_for(episodes * self.tokens, 2 * episodes)

    def _sampling(self, plan: MemoryPlan) -> dict[str, float]:
        """Return what the built-in sampler has in memory, by name. Its cache must hold an episode."""
        manifest = self.manifest
        if manifest.servers or not self.has_rollouts:
            return {}
        cache = (
            plan.cache_bytes
            if manifest.builtin_sampler.cache_gb
            else max(plan.cache_bytes, self.cache_for(self.tokens, 2))
        )
        if not self._is_gpu:  # where pages take memory only once they are used
            return {
                "KV cache": min(cache, self.cache_for(self.tokens * self._episodes(), 2 * self._episodes()))
            }
        gathered = self.gathered_layers() if plan.gathers_layers else 0
        return {"KV cache": cache, "sampling": self.sampling_pass(plan.batch_tokens) + gathered}


def episode_tokens(manifest: Manifest) -> int:
    """Return how long an episode is taken to be, where nothing but the manifest can say."""
    return manifest.model.context or max(DEFAULT_EPISODE_TOKENS, 2 * (manifest.sampling.max_tokens or 0))


def can_reuse_activations(manifest: Manifest) -> bool:
    """Return whether the learner can reuse the sampler's activations, as one on-policy update can."""
    if not (manifest.has_rollouts("train") and isinstance(manifest.sampler, BuiltinSamplerSettings)):
        return False
    is_one_update = (
        manifest.rl_algorithm.epochs == manifest.rl_algorithm.minibatches == 1
        and not manifest.rl_algorithm.needs_critic
    )
    return is_one_update and not (manifest.train.max_staleness or manifest.population)


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
