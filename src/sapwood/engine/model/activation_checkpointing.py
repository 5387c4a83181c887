"""Gradient checkpointing of the decoder's layers, and offloading of their weights and activations.

See Chen et al., 2016, https://arxiv.org/abs/1604.06174.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from sapwood.config.model import ModelSettings
from sapwood.core.errors import InputError
from sapwood.engine.cpu.heap import trim_heap_if_grown
from sapwood.engine.model.forward_context import get_forward_context
from sapwood.engine.model.patching import Patch, patch_forward
from sapwood.engine.offload import OffloadedTensor, OffloadStore, placeholder_like


def decoder_layers(decoder: nn.Module) -> list[nn.Module]:
    """Return the decoder's layers, as transformers marks them for gradient checkpointing."""
    return [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]


def checkpoints_all_layers(settings: ModelSettings) -> bool:
    """Return whether the settings call for checkpointing every layer, whatever the batch's size."""
    return settings.checkpointing is True or bool({"activations", "parameters"} & {*settings.offload})


def stored_layer_fraction(tokens: int, budget: int) -> float:
    """Return the fraction of the layers whose activations are stored, and not recomputed.

    Gradient checkpointing starts above the token budget, and covers every layer at twice that, where storing
    a few would save little time.
    """
    return min(max(2 * budget / tokens - 1, 0), 1)


def apply_checkpointing_and_offload(
    decoder: nn.Module, settings: ModelSettings, device: torch.device
) -> None:
    """Patch each layer's forward method for gradient checkpointing and offloading."""
    layers, store = decoder_layers(decoder), OffloadStore()
    if checkpoints_all_layers(settings) and not layers:
        problem = f"transformers does not mark the layers of {type(decoder).__name__} for it."
        raise InputError(problem, "model.offload" if settings.offload else "model.checkpointing")
    for index, layer in enumerate(layers):
        if "parameters" in settings.offload:
            with_weights = _offload_weights(layer, store, device)
            patch_forward(layer, Patch.WEIGHT_OFFLOAD, with_weights(layer.forward))
        if settings.checkpointing is not False:
            # The last layers' activations are the first that the backward pass frees, so those are kept.
            threshold = math.inf if checkpoints_all_layers(settings) else (len(layers) - index) / len(layers)
            forward = partial(_checkpointed, layer.forward, threshold, "activations" in settings.offload)
            patch_forward(layer, Patch.CHECKPOINTING, forward)


def _checkpointed(
    forward: Callable[..., Any], threshold: float, offloads: bool, *args: Any, **kwargs: Any
) -> Any:
    """Run a layer, checkpointed unless the pass's stored fraction reaches `threshold`."""
    if not torch.is_grad_enabled() or (context := get_forward_context()).stored_fraction >= threshold:
        return forward(*args, **kwargs)

    in_boundary = context.boundary.checkpoint_here() if context.boundary else nullcontext

    def run_layer(hidden: Any) -> Any:
        trim_heap_if_grown()
        with context.activate(), in_boundary():
            return forward(hidden, *rest, **kwargs)

    hidden, *rest = args or [kwargs.pop("hidden_states")]
    offload = partial(OffloadedTensor, store=context.offload_store)
    with saved_tensors_hooks(offload, OffloadedTensor.fetch) if offloads else nullcontext():
        return checkpoint(run_layer, hidden, use_reentrant=False, preserve_rng_state=False)


def _offload_weights(layer: nn.Module, store: OffloadStore, device: torch.device) -> Any:
    """Offload a layer's weights, and return a decorator that has them on the device during a call."""
    places = [
        (module, name) for module in layer.modules() for name, _ in module.named_parameters(recurse=False)
    ]
    offloaded = [OffloadedTensor(parameter, store, device) for parameter in layer.parameters()]
    placeholders = [placeholder_like(parameter, device) for parameter in layer.parameters()]

    def put(tensors: Iterable[Tensor]) -> None:
        """Install new parameters, since the backward pass may still hold those that were there."""
        for (module, name), tensor in zip(places, tensors, strict=True):
            module.register_parameter(name, nn.Parameter(tensor, requires_grad=False))

    @contextmanager
    def fetched() -> Iterator[None]:
        try:
            put(tensor.fetch() for tensor in offloaded)
            yield
        finally:
            put(placeholders)

    put(placeholders)
    return fetched()
