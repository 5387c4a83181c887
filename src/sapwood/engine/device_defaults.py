"""Defaults from the device that is there: the KV cache, the sizes of passes, and gradient checkpointing.

`plan_memory` is a pure function of a device's memory and a model's shapes, so that `sapwood estimate` and a
run on the real device come to the same plan.
"""

import logging
import math

from sapwood.config.manifest import Manifest
from sapwood.config.training import CPU_BATCH_TOKENS
from sapwood.engine.memory import accelerator_memory, available_memory
from sapwood.engine.memory_estimate import MemoryEstimate, MemoryPlan, episode_tokens
from sapwood.engine.model.backbone import Backbone

log = logging.getLogger(__name__)
_MIN_TOKENS, _MAX_MICRO_BATCH_TOKENS = 128, 16384
_LARGE_GPU_BYTES = 64e9
# The host keeps a node for each cached token, and no batch has use for more states.
_MAX_CACHE_TOKENS, _MAX_STATES = 1 << 21, 2048
_MIN_CACHE_TOKENS = 1024
_LONG_CONTEXT = 32768
"""A cache beside the learner must hold one sequence this long, since its size limits the context."""
# Ten short replies need far less than the learner does, and so add nothing to a run's peak.
_DRIFT_CACHE_TOKENS, _DRIFT_STATES, _DRIFT_BATCH_TOKENS = 4096, 8, 512


def plan_on_device(manifest: Manifest, backbone: Backbone, training: bool, serving: bool) -> MemoryPlan:
    """Plan for the rank with the least memory free, and make every rank's model follow the plan."""
    ranks, device = backbone.ranks, backbone.device
    total, free = ranks.run_on_all(_measure, backbone)
    if not total:  # the ranks share one host
        total, free, device_type = free, free // ranks.world_size, "cpu"
    else:
        device_type = "mps" if device.type == "mps" else "cuda"
    tokens = min(episode_tokens(manifest), backbone.files.context)
    run = MemoryEstimate(
        manifest, tokens, device_type, total, ranks.world_size, None, backbone.dtype, training, serving
    )
    is_colocated = device_type != "cpu" and manifest.servers and manifest.servers.colocate
    # Colocated servers may have started already, and give their memory back when the learner works.
    plan = plan_memory(run, max(free, run.free_bytes()) if is_colocated else free)
    ranks.run_on_all(backbone.use_memory, plan.stored_fraction, plan.gathers_layers)
    if device_type != "cpu":
        log.info("Memory on %s: %s", device, plan.describe(run.learns))
    return plan


def _measure(backbone: Backbone) -> list[int]:
    """Return the least that any rank's accelerator has in all, which is 0 for a CPU, and free."""
    return backbone.ranks.all_reduce_min(
        [accelerator_memory(backbone.device), available_memory(backbone.device)]
    )


def plan_memory(run: MemoryEstimate, free_bytes: float) -> MemoryPlan:
    """Divide the memory that is free once the weights are loaded. What the manifest sets is kept as it is."""
    sampler, given_tokens = run.manifest.builtin_sampler, run.manifest.train.micro_batch_tokens
    given_cache = sampler.cache_gb * 2**30 if sampler.cache_gb else None
    if run.device_type == "cpu":
        cache = given_cache or free_bytes / 4
        return MemoryPlan(
            int(cache), sampler.batch_tokens or CPU_BATCH_TOKENS, given_tokens or CPU_BATCH_TOKENS
        )

    # What the learner may take while it works, and what the sampler may between the learner's steps.
    learner_room = free_bytes - run.margin - run.training_state()
    sampler_room = free_bytes - run.margin - run.training_state(with_gradients=False)
    is_drift_only = run.training and not (run.has_rollouts or run.serving)
    batch_tokens = sampler.batch_tokens or (
        _DRIFT_BATCH_TOKENS if is_drift_only else _batch_tokens(run, sampler_room)
    )
    gathers_layers = not is_drift_only and 0 < run.gathered_layers() <= sampler_room / 2
    sampling = run.sampling_pass(batch_tokens) + (run.gathered_layers() if gathers_layers else 0)

    limit = run.cache_for(_MAX_CACHE_TOKENS, _MAX_STATES)
    comfortable = max(2 * run.step_cache(), run.cache_for(min(run.context, _LONG_CONTEXT), 2))
    comfortable = given_cache or min(comfortable, limit)
    if run.device_type == "mps":  # other programs live in the same memory
        limit = max(min(comfortable, sampler_room / 2), run.cache_for(run.tokens, 2))
    if is_drift_only:
        limit = run.cache_for(_DRIFT_CACHE_TOKENS, _DRIFT_STATES)

    shared_room, busy = learner_room - sampling, _busy_tokens(run)
    good_pass = run.activations(given_tokens or 2 * busy)
    if not run.learns:
        keeps_cache, room = True, learner_room
    elif run.is_concurrent:
        keeps_cache = True
        # The learner gets half at least, or a quarter in a server that may never be asked to train.
        room = max(shared_room - comfortable, 0 if given_cache else shared_room / (2 if run.training else 4))
    else:
        keeps_cache = run.has_cuda_graphs and good_pass + comfortable <= shared_room
        room = shared_room - comfortable if keeps_cache else learner_room
    micro_batch_tokens, stored_fraction = _micro_batch(run, room, busy)

    cache = sampler_room - sampling
    if keeps_cache and run.learns:
        cache = shared_room - run.activations(micro_batch_tokens, stored_fraction)
    cache = given_cache or max(min(cache, limit), run.cache_for(_MIN_CACHE_TOKENS, 4))
    return MemoryPlan(
        int(cache),
        batch_tokens,
        micro_batch_tokens,
        stored_fraction,
        keeps_cache,
        gathers_layers,
        is_drift_only,
    )


def _busy_tokens(run: MemoryEstimate) -> int:
    """Return the size of a micro-batch below which the device would wait for the host to launch kernels.

    A layer's launches take the same time in any model, and a GPU's speed goes roughly with its memory. This
    gives about 1,000 tokens for an 8B model on an H100, and 4,000 for a 1.7B.
    """
    if run.device_type == "mps":  # which has much memory for its speed
        return 512
    tokens = 2.5 * run.device_bytes * run.sizes.num_layers / run.sizes.active_layer_params
    return min(max(1 << round(math.log2(tokens)), 512), _MAX_MICRO_BATCH_TOKENS // 4)


def _micro_batch(run: MemoryEstimate, room: float, busy: int) -> tuple[int, float]:
    """Return a micro-batch's tokens, and the fraction of the layers whose activations are stored.

    It checkpoints as few layers as it takes to keep the device busy. Sizes are powers of two, so that a
    little more or less free memory does not change how a run rounds.
    """
    given, layers = run.manifest.train.micro_batch_tokens, run.sizes.num_layers
    may_checkpoint = run.manifest.model.checkpointing == "auto"
    tokens = given or 4 * busy
    while True:
        is_last = bool(given) or tokens <= _MIN_TOKENS
        fewest = 0 if may_checkpoint and (given or tokens <= busy) else layers
        for stored in range(layers, fewest - 1, -1):
            if run.activations(tokens, stored / layers) <= room:
                return tokens, stored / layers
        if is_last:
            return tokens, fewest / layers
        tokens //= 2


def _batch_tokens(run: MemoryEstimate, room: float) -> int:
    """Return the tokens of a sampling pass: few enough that a prefill does not hold up decoding for long."""
    tokens = 8192 if run.device_bytes >= _LARGE_GPU_BYTES else 2048
    while tokens > 512 and run.sampling_pass(tokens) - run.sampling_pass(0) > room / 10:
        tokens //= 2
    return tokens
