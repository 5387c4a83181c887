"""The sampler's cache of recurrent states, which is to a hybrid's recurrent layers what the KV cache is."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

INITIAL_STATE, PADDING_STATE = 0, 1
"""Two slots that no token has: one that is always zero, and one that padding writes to."""
NUM_RESERVED_STATES = 2


class StateCache:
    """Tensors with a slot for each stored state. A slot holds the state of every layer after one token."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity, self._device = capacity, device
        self._tensors: dict[Hashable, Tensor] = {}

    def tensor(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return the tensor [slots, *shape] of this name, which is allocated once and never moves."""
        if name not in self._tensors:
            size = NUM_RESERVED_STATES + self.capacity
            self._tensors[name] = torch.empty(size, *shape, dtype=dtype, device=self._device)
            self._tensors[name][:NUM_RESERVED_STATES] = 0
        return self._tensors[name]


@dataclass(frozen=True)
class StateBatch:
    """Where each segment of a sampling pass reads its recurrent state, and where it writes the next.

    No segment continues another of the same pass. Several may read one slot. A segment may write the slot
    that it reads, but then no other segment reads that slot.
    """

    cache: StateCache
    sources: Tensor
    """[S], int64: the slot of the state before each segment's first token."""
    targets: Tensor
    """[S], int64: the slot for the state after its last."""
    lengths: Sequence[int]
    """The number of tokens in each segment, in the batch's order."""
