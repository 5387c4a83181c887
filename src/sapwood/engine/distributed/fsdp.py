"""Sharding a decoder's layers with FSDP2 (Zhao et al., 2023, https://arxiv.org/abs/2304.11277).

Each pass gathers weights from all ranks, which have unequal work. So they agree on every pass, and a rank
that has none makes a dummy one.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from sapwood.core.errors import InputError
from sapwood.engine.cpu.heap import trim_heap
from sapwood.engine.distributed.dtensor import shard_rows
from sapwood.engine.distributed.ranks import Ranks
from sapwood.engine.memory import available_memory

log = logging.getLogger(__name__)
_LARGE_LAYER_BYTES = 1 << 20


class _PassKind(IntEnum):
    """The pass that a rank needs next. The greatest goes first."""

    NOTHING = 0
    FORWARD_BACKWARD = 1
    FORWARD = 2


class ShardedDecoder:
    """A decoder whose layers are sharded over the ranks."""

    def __init__(
        self,
        ranks: Ranks,
        device: torch.device,
        storage_dtype: torch.dtype,
        compute_dtype: torch.dtype,
        dummy_forward: Callable[[], Tensor],
    ) -> None:
        """Prepare to take a model's weights through `keep_shard`, after which `shard` must be called."""
        self._ranks, self._device, self._dummy_forward = ranks, device, dummy_forward
        self._storage_dtype, self._compute_dtype = storage_dtype, compute_dtype
        self._is_gathered = self._is_in_job = self._has_warned = False
        self.gathers_for_sampling: bool | None = None
        """Whether the layers stay gathered for sampling. With None, they do if twice their size is free."""
        self._loaded_shards: dict[Tensor, Tensor] = {}

    def keep_shard(self, weight: Tensor) -> Tensor:
        """Copy this rank's rows of a layer's weight to the device, and return an empty stand-in for it."""
        if not self._is_shardable(weight):
            return weight.to(self._device)
        stand_in = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
        rows = weight.detach()[shard_rows(len(weight), self._ranks.rank, self._ranks.world_size)]
        self._loaded_shards[stand_in] = rows.to(
            self._device, copy=True, memory_format=torch.contiguous_format
        )
        return stand_in

    def _is_shardable(self, weight: Tensor) -> bool:
        """Vectors stay whole: they are small, and so norms and biases keep float32 under mixed precision."""
        return weight.ndim > 1 and weight.dtype == self._storage_dtype

    def shard(self, decoder: Any, layers: list[Any]) -> None:
        """Shard the decoder's layers. Embeddings and head stay whole, since they are used outside a pass."""
        if not layers:
            raise InputError(
                f"transformers does not mark the layers of {type(decoder).__name__}.", "parallel"
            )
        sharded = {weight for layer in layers for weight in layer.parameters() if self._is_shardable(weight)}
        unsharded = set(decoder.parameters()) - sharded
        self._bytes = sum(weight.numel() for weight in sharded) * self._compute_dtype.itemsize
        self._modules = [*layers, decoder]
        mesh = init_device_mesh(self._device.type, (self._ranks.world_size,))
        # Autocast would round the gathered weights in the same way, and leaves the residual stream as it is.
        precision = MixedPrecisionPolicy(self._compute_dtype, torch.float32, cast_forward_inputs=False)
        for module in self._modules:
            shards = {
                name: DTensor.from_local(rows, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
                for name, whole in module.named_parameters()
                if (rows := self._loaded_shards.pop(whole, None)) is not None
            }
            fully_shard(
                module, mesh=mesh, reshard_after_forward=True, mp_policy=precision, ignored_params=unsharded
            )
            module.load_state_dict(shards, strict=False, assign=True)
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
        # Left alone, it would fetch by the order of earlier passes, and so differently on each rank.
        for layer, previous in zip(layers, [decoder, *layers], strict=False):
            layer.set_modules_to_backward_prefetch([previous])
        if self._device.type == "cpu" and self._bytes > len(layers) * _LARGE_LAYER_BYTES:
            for layer in layers:
                layer.register_forward_hook(self._release_gathered)
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # none is written to
        decoder.get_input_embeddings().register_forward_hook(_require_gradient)

    def _release_gathered(self, *_: object) -> None:
        """Return a layer's freed pages, or glibc would come to keep a whole model's on every rank."""
        if not self._is_gathered:
            trim_heap()

    def set_gathered(self, for_sampling: bool = False) -> None:
        """Gather the weights for sampling, or shard them again for anything else.

        Sampling makes a pass for each token, so the weights stay gathered for it, where they fit.
        """
        if for_sampling == self._is_gathered:
            return
        if for_sampling and not self._has_room_to_gather():
            if not self._has_warned:
                log.warning("The layers do not fit on one rank, so they are gathered for each sampled token.")
            self._has_warned = True
            return
        self._is_gathered = for_sampling
        for module in self._modules:
            module.set_reshard_after_forward(not for_sampling, recurse=False)
            if for_sampling:
                module.unshard()
            else:
                module.reshard()

    def _has_room_to_gather(self) -> bool:
        if self.gathers_for_sampling is not None:
            return self.gathers_for_sampling
        return self._ranks.all_reduce_min([available_memory(self._device)])[0] >= 2 * self._bytes

    @contextmanager
    def job(self, for_sampling: bool) -> Iterator[None]:
        """Keep the ranks in step during a job, in which each may make any number of passes."""
        try:
            # What is gathered in inference mode could not be trained with afterwards.
            with torch.inference_mode(False), torch.set_grad_enabled(not for_sampling):
                self.set_gathered(for_sampling)
                self._is_in_job = not self._is_gathered
                yield
                self._wait_for(_PassKind.NOTHING)
        except Exception as error:
            self._ranks.fail(error)  # the others are waiting for this rank's shards
            raise
        finally:
            self._is_in_job = False

    def before_pass(self) -> None:
        """Join other ranks' passes with dummy ones, until all agree on the one that this rank makes next."""
        self._wait_for(_PassKind.FORWARD_BACKWARD if torch.is_grad_enabled() else _PassKind.FORWARD)

    def _wait_for(self, kind: _PassKind) -> None:
        while self._is_in_job and (agreed := self._ranks.all_reduce_max([kind])[0]) != kind:
            self._is_in_job = False
            with torch.set_grad_enabled(agreed == _PassKind.FORWARD_BACKWARD):
                if (hidden := self._dummy_forward()).requires_grad:
                    hidden.backward(torch.zeros_like(hidden))
            self._is_in_job = True


def _require_gradient(_module: nn.Module, _inputs: Any, embedded: Tensor) -> Tensor:
    """Make embeddings need a gradient, so that backward goes through every layer, whichever have adapters."""
    return embedded + embedded.new_zeros((), requires_grad=True) if torch.is_grad_enabled() else embedded
