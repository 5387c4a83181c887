"""Recurrent layers in a sampling pass, whose segments start from and end in slots of the state cache."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.engine.attention.state_cache import StateBatch
from sapwood.engine.recurrent.mixers import RecurrentBatch
from sapwood.engine.recurrent.scan import RecurrentKernels, ScanInputs, convolve, indices_to_device
from sapwood.engine.recurrent.tree import TreeBatch, no_autocast, split_into_runs


def sampling_batch(states: StateBatch, kernels: RecurrentKernels) -> RecurrentBatch:
    """Return the batch that steps the one-token segments, and scans the longer ones."""
    lengths = states.lengths
    if max(lengths) == 1:
        return _DecodeBatch(states, kernels)
    if min(lengths) == 1:
        return _decode_and_prefill(states, kernels)
    segments = range(len(lengths))
    runs = split_into_runs(lengths, [-1 - index for index in segments], len(lengths))
    return TreeBatch(runs, _CacheSlots(states), len(lengths), segments, kernels, states.sources.device)


@dataclass(frozen=True)
class _CacheSlots:
    """The `StateStore` of a sampling pass."""

    states: StateBatch

    def read(self, name: Hashable, shape: Sequence[int]) -> Tensor:
        return self.states.cache.tensor(name, shape, torch.float32).index_select(0, self.states.sources)

    def write(self, name: Hashable, states: Tensor, output: Tensor) -> Tensor:
        cache = self.states.cache.tensor(name, states.shape[1:], torch.float32)
        cache.index_copy_(0, self.states.targets, states)
        return output


@dataclass(frozen=True)
class _DecodeBatch:
    """One token for each sequence. Shapes are fixed and the host is not involved, as a CUDA graph needs."""

    states: StateBatch
    kernels: RecurrentKernels

    def convolve(self, conv: nn.Conv1d, inputs: Tensor, has_silu: bool) -> Tensor:
        channels, _, width = conv.weight.shape
        slots = _CacheSlots(self.states)
        window = torch.cat([slots.read(conv, (width - 1, channels)), inputs[:, None].float()], 1)
        output = convolve(window.to(inputs.dtype), conv.weight[:, 0], conv.bias, has_silu)[:, 0]
        return slots.write(conv, window[:, 1:], output)

    def scan(self, mixer: nn.Module, inputs: ScanInputs) -> Tensor:
        cache = self.states.cache.tensor(mixer, inputs.state_shape, torch.float32)
        with no_autocast(cache.device):
            return self.kernels.step(inputs, cache, self.states.sources, self.states.targets)


@dataclass(frozen=True)
class SplitBatch:
    """A batch whose rows are divided among several, which are computed in order."""

    parts: Sequence[tuple[RecurrentBatch, Tensor]]
    """Each with its rows."""
    places: Tensor
    """[T]: where each row is among the parts' rows."""

    def convolve(self, conv: nn.Conv1d, inputs: Tensor, has_silu: bool) -> Tensor:
        outputs = [batch.convolve(conv, inputs.index_select(0, rows), has_silu) for batch, rows in self.parts]
        return torch.cat(outputs).index_select(0, self.places)

    def scan(self, mixer: nn.Module, inputs: ScanInputs) -> Tensor:
        outputs = [batch.scan(mixer, inputs.select(rows)) for batch, rows in self.parts]
        return torch.cat(outputs).index_select(0, self.places)


def _decode_and_prefill(states: StateBatch, kernels: RecurrentKernels) -> SplitBatch:
    lengths = np.array(states.lengths)
    is_prefill = lengths > 1
    order = np.repeat(is_prefill, lengths).argsort(kind="stable")
    segments, rows, places = indices_to_device(
        states.sources.device, is_prefill.argsort(kind="stable"), order, order.argsort()
    )
    num_decoding, parts = int((~is_prefill).sum()), []
    for part, chosen in ((slice(num_decoding), ~is_prefill), (slice(num_decoding, None), is_prefill)):
        sources, targets = states.sources[segments[part]], states.targets[segments[part]]
        part_states = StateBatch(states.cache, sources, targets, lengths[chosen].tolist())
        parts.append((sampling_batch(part_states, kernels), rows[part]))
    return SplitBatch(parts, places)
