"""Recurrent layers on a token tree: each token is computed once, and a fork's children share its state."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sapwood.engine.attention.layout import IntArray, Segment
from sapwood.engine.attention.pass_boundary import PassBoundary
from sapwood.engine.recurrent.scan import RecurrentKernels, ScanInputs, Sequences, indices_to_device


@dataclass(frozen=True)
class Run:
    """Consecutive rows of a batch, with no fork among them."""

    rows: range
    source: int
    """The state that it starts from. The initial states are numbered first, and then each run's last."""


class StateStore(Protocol):
    """Where a pass gets its initial states, and leaves the states that later passes start from."""

    def read(self, name: Hashable, shape: Sequence[int]) -> Tensor:
        """Return the initial states [I, *shape] of one layer, in float32."""

    def write(self, name: Hashable, states: Tensor, output: Tensor) -> Tensor:
        """Take one layer's states [O, *shape] after the stored runs, and return the output to go on with."""


@dataclass(frozen=True)
class _BoundaryStates:
    """The `StateStore` of a learner's pass. Its initial states are zero, and then those of the entries."""

    boundary: PassBoundary | None
    device: torch.device

    def read(self, name: Hashable, shape: Sequence[int]) -> Tensor:
        zero = torch.zeros(1, *shape, device=self.device)
        if self.boundary and len(self.boundary.entries):
            return torch.cat([zero, self.boundary.get_states(name)])
        return zero

    def write(self, name: Hashable, states: Tensor, output: Tensor) -> Tensor:
        assert self.boundary
        return self.boundary.put_states(name, states, output)


class TreeBatch:
    """The `RecurrentBatch` of runs that continue one another. They are listed in the order of their rows.

    The runs of one height in the tree are computed together, so all leaves are in one batch.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        store: StateStore,
        num_initial: int,
        stored_runs: Sequence[int],
        kernels: RecurrentKernels,
        device: torch.device,
    ) -> None:
        self._runs, self._store, self._num_initial = runs, store, num_initial
        self._stored_runs, self._kernels, self._device = stored_runs, kernels, device
        self._windows: dict[int, Sequence[Tensor]] = {}
        heights = [0] * (num_initial + len(runs))
        levels = defaultdict(list)
        for index in reversed(range(len(runs))):
            height, source = heights[num_initial + index], runs[index].source
            heights[source] = max(heights[source], height + 1)
            levels[height].append(index)
        self._levels = [
            sorted(levels[height], key=lambda index: (-len(runs[index].rows), index))
            for height in sorted(levels, reverse=True)
        ]
        self._sequences = [
            Sequences([len(runs[index].rows) for index in level], device) for level in self._levels
        ]
        order = np.concatenate([_rows(runs[index]) for level in self._levels for index in level])
        self._order = (
            None if (np.diff(order) > 0).all() else indices_to_device(device, order, order.argsort())
        )

    def convolve(self, conv: nn.Conv1d, inputs: Tensor, has_silu: bool) -> Tensor:
        """Convolve one long sequence, in which each run comes after a copy of the inputs that precede it."""
        channels, _, width = conv.weight.shape
        tails = self._store.read(conv, (width - 1, channels))
        table = torch.cat([tails.flatten(0, 1).to(inputs.dtype), inputs])
        if width not in self._windows:
            self._windows[width] = indices_to_device(self._device, *self._conv_indices(width - 1))
        padded, outputs, stored = self._windows[width]
        convolved = self._kernels.convolve(
            table.index_select(0, padded), conv.weight[:, 0], conv.bias, has_silu
        )
        output = convolved.index_select(0, outputs)
        if not self._stored_runs:
            return output
        shape = len(self._stored_runs), width - 1, channels
        return self._store.write(conv, table.index_select(0, stored).view(shape).float(), output)

    def scan(self, mixer: nn.Module, inputs: ScanInputs) -> Tensor:
        """Run the recurrence, which the backward pass recomputes.

        Autograd would keep a state for each run and each chunk, and more than the rest of the layer keeps.
        """
        scan = self._scan_levels
        if torch.is_grad_enabled():
            scan = partial(checkpoint, scan, use_reentrant=False, preserve_rng_state=False)
        output, stored = scan(self._store.read(mixer, inputs.state_shape), *inputs)
        return output if stored is None else self._store.write(mixer, stored, output)

    def _scan_levels(self, initial_states: Tensor, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        """Go from the roots to the leaves, and return the outputs and any states that are to be stored."""
        inputs, states = ScanInputs(*tensors), dict(enumerate(initial_states.unbind()))
        ordered = inputs.select(self._order[0]) if self._order else inputs
        parts = ordered.split([sum(sequences.lengths) for sequences in self._sequences])
        outputs = []
        for level, sequences, part in zip(self._levels, self._sequences, parts, strict=True):
            initial = torch.stack([states[self._runs[index].source] for index in level])
            with no_autocast(self._device):
                output, final = self._kernels.scan(part, initial, sequences)
            states.update(zip((self._num_initial + index for index in level), final.unbind(), strict=True))
            outputs.append(output)
        output = torch.cat(outputs).index_select(0, self._order[1]) if self._order else torch.cat(outputs)
        stored = [states[self._num_initial + run] for run in self._stored_runs]
        return output, torch.stack(stored) if stored else None

    def _conv_indices(self, tail_length: int) -> tuple[IntArray, IntArray, IntArray]:
        """Return the table's rows for the long sequence, each token's output, and the rows to store."""
        first_input = self._num_initial * tail_length
        tails = list(np.arange(first_input).reshape(self._num_initial, tail_length))
        padded, outputs = [], []
        for index, run in enumerate(self._runs):
            padded.append(np.concatenate([tails[run.source], first_input + _rows(run)]))
            tails.append(padded[-1][len(run.rows) :])
            outputs.append(_rows(run) + index * tail_length)
        stored = np.array([tails[self._num_initial + run] for run in self._stored_runs], np.int64)
        return np.concatenate(padded), np.concatenate(outputs), stored.ravel()


def split_into_runs(
    lengths: Sequence[int], parents: Sequence[int], num_initial: int, ends: Iterable[int] = ()
) -> list[Run]:
    """Cut consecutive segments into runs, after each row that another segment continues or `ends` lists.

    A segment's parent is the row before its first token, or `-1 - i` if it starts from initial state i.
    """
    starts = np.cumsum([0, *lengths]).tolist()
    parent_of = dict(zip(starts, parents, strict=False))
    cuts = sorted({*starts, *(row + 1 for row in (*parents, *ends) if row >= 0)})
    runs = []
    for start, stop in pairwise(cuts):
        parent = parent_of.get(start, start - 1)
        source = -1 - parent if parent < 0 else num_initial + bisect_left(cuts, parent + 1) - 1
        runs.append(Run(range(start, stop), source))
    return runs


def learner_batch(
    segments: Sequence[Segment],
    boundary: PassBoundary | None,
    kernels: RecurrentKernels,
    device: torch.device,
) -> TreeBatch:
    """Return the batch of a packed tree, or of the part of one that lies within a boundary."""
    entries, exits = (boundary.entries.tolist(), boundary.exits.tolist()) if boundary else ([], [])
    inherited = {slot: -2 - index for index, slot in enumerate(entries)}
    slots = (int(part.path[-part.num_new - 1]) if part.num_new < len(part.path) else -1 for part in segments)
    parents = [inherited.get(slot, slot) for slot in slots]
    runs = split_into_runs([segment.num_new for segment in segments], parents, 1 + len(entries), exits)
    ending_at = {run.rows[-1]: index for index, run in enumerate(runs)}
    stored = [ending_at[row] for row in exits]
    return TreeBatch(runs, _BoundaryStates(boundary, device), 1 + len(entries), stored, kernels, device)


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which products of float32 states stay float32."""
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def _rows(run: Run) -> IntArray:
    return np.arange(run.rows.start, run.rows.stop)
