"""Patching a hybrid's recurrent layers, so that they follow the sequences of a flat batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sapwood.engine.attention.tree_attention import AttentionMetadata
from sapwood.engine.model.forward_context import get_forward_context
from sapwood.engine.model.patching import Patch, patch_forward
from sapwood.engine.recurrent.fused import select_kernels
from sapwood.engine.recurrent.mixers import Mixer, RecurrentBatch, find_mixers, mixer_shape
from sapwood.engine.recurrent.sampling import sampling_batch
from sapwood.engine.recurrent.scan import RecurrentKernels
from sapwood.engine.recurrent.tree import learner_batch


class RecurrentLayers:
    """A decoder's known recurrent layers, of which most models have none.

    In a pass whose forward context has no `recurrent` batch, as on the plain path, they run their own code.
    """

    def __init__(self, decoder: nn.Module) -> None:
        self._mixers = find_mixers(decoder)
        self._kernels = RecurrentKernels()
        self.state_bytes = sum(mixer_shape(module).state_bytes for module in self._mixers)
        """The size of one sequence's state in all layers."""
        for module, mixer in self._mixers.items():
            patch_forward(module, Patch.RECURRENT, partial(_mixer_forward, mixer, module, module.forward))

    def use_fused_kernels(self, dtype: torch.dtype, device: torch.device) -> None:
        """Switch to the fused kernels that are installed and right, if all layers have one shape."""
        if len(shapes := {*map(mixer_shape, self._mixers)}) == 1:
            self._kernels = select_kernels(shapes.pop(), dtype, device)

    def batch(self, metadata: AttentionMetadata) -> RecurrentBatch | None:
        """Return the `recurrent` of a pass's forward context."""
        if not self._mixers:
            return None
        if metadata.states:
            return sampling_batch(metadata.states, self._kernels)
        if metadata.kv_cache:
            raise ValueError("A hybrid's sampling pass needs the slots of its recurrent states.")
        return learner_batch(
            metadata.layout.segments, metadata.boundary, self._kernels, metadata.layout.device
        )


def _mixer_forward(
    mixer: Mixer, module: nn.Module, original: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    """Run a recurrent layer on its hidden states [1, T, hidden]."""
    if batch := get_forward_context().recurrent:
        return mixer(module, (args[0] if args else kwargs["hidden_states"])[0], batch)[None]
    if "attn_metadata" in kwargs:  # its own code would take the whole tree for one sequence
        raise ValueError("A hybrid's pass over a tree needs `ForwardContext.recurrent`.")
    return original(*args, **kwargs)
