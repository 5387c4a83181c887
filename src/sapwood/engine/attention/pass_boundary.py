"""What crosses between the learner's passes over one tree: keys and states go down, and gradients come up.

The idea is that of AReaL-DTA's dynamic tree attention.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sapwood.engine.attention.layout import IntArray
from sapwood.engine.offload import OffloadedTensor, OffloadStore


class StoredPass:
    """The tensors that a pass left for its descendants, and the float32 gradients that those left for it."""

    def __init__(self, offload_store: OffloadStore | None = None) -> None:
        """With an offload store, all of them are kept off the device."""
        self.offload_store = offload_store
        self._tensors: dict[Hashable, Tensor | OffloadedTensor] = {}
        self._gradients: dict[Hashable, Tensor | OffloadedTensor] = {}
        self._shapes: dict[Hashable, torch.Size] = {}

    def put(self, key: Hashable, tensor: Tensor) -> None:
        """Keep a copy of the tensor, since a view would keep all of a fused projection's output."""
        self._tensors[key] = self._hold(tensor.detach().clone(memory_format=torch.contiguous_format))
        self._shapes[key] = tensor.shape

    def get(self, key: Hashable) -> Tensor:
        """Return a stored tensor, on its device."""
        return _fetch(self._tensors[key])

    def add_gradient(self, key: Hashable, rows: slice, gradient: Tensor) -> None:
        """Add to the gradient of some rows of a stored tensor."""
        if key not in self._gradients:
            self._gradients[key] = self._hold(gradient.new_zeros(self._shapes[key], dtype=torch.float32))
        total = _fetch(held := self._gradients[key])
        total[rows].add_(gradient)
        if isinstance(held, OffloadedTensor):
            held.replace(total)

    def gradients(self) -> dict[Hashable, Tensor]:
        """Return the gradients that have been left, on their device."""
        return {key: _fetch(held) for key, held in self._gradients.items()}

    def _hold(self, tensor: Tensor) -> Tensor | OffloadedTensor:
        return OffloadedTensor(tensor, self.offload_store) if self.offload_store else tensor


def _fetch(held: Tensor | OffloadedTensor) -> Tensor:
    return held.fetch() if isinstance(held, OffloadedTensor) else held


StoredRows = tuple[StoredPass, slice]


@dataclass(frozen=True)
class Link:
    """One tensor's connection to the same tensor in a pass's ancestors and descendants."""

    key: Hashable = None
    sources: Sequence[StoredRows] = ()
    descendants_gradient: Tensor | None = None

    def join(self, own: Tensor) -> Tensor:
        """Append the inherited rows to the pass's own [T, ...]. `split_gradient` is the backward pass."""
        inherited = [stored.get(self.key)[rows] for stored, rows in self.sources]
        return torch.cat([own, *inherited]) if inherited else own

    def split_gradient(self, gradient: Tensor) -> Tensor:
        """Leave the inherited rows' gradient with their passes, and return that of the pass's own rows."""
        sizes = [rows.stop - rows.start for _, rows in self.sources]
        own, *inherited = gradient.split_with_sizes([len(gradient) - sum(sizes), *sizes])
        for (stored, rows), part in zip(self.sources, inherited, strict=True):
            stored.add_gradient(self.key, rows, part)
        return own if self.descendants_gradient is None else own + self.descendants_gradient

    def extend(self, own: Tensor) -> Tensor:
        """Compute `join` under autograd."""
        is_linked = self.sources or self.descendants_gradient is not None
        return _Join.apply(own, self) if is_linked else own


@dataclass
class PassBoundary:
    """A pass's view of the other passes over its tree.

    Its T tokens have slots 0 to T - 1. The ancestors that it inherits from earlier passes have the next ones.
    A pass that has descendants runs before them without gradients, to fill `store`, and after them with
    their `gradients`.
    """

    inherited: Sequence[StoredRows]
    """Where the inherited tokens are stored, in the order of their slots."""
    entries: IntArray
    """The slots of the inherited tokens that are parents of the pass's own."""
    entry_states: Sequence[StoredRows]
    """Where the state after each entry is stored."""
    exits: IntArray
    """The pass's own tokens that are parents of a later pass's."""
    store: StoredPass | None = None
    gradients: Mapping[Hashable, Tensor] = field(default_factory=dict)
    calls: Counter[Hashable] = field(default_factory=Counter)
    """How often each key was used, since a model may call a layer twice."""
    is_checkpointed: bool = False
    """Whether the running layer is, which then decides what is saved for the backward pass."""

    def checkpoint_here(self) -> Callable[[], AbstractContextManager[None]]:
        """Return a context for the next layer, in which its recomputation gets the same links again."""
        calls = self.calls.copy()

        @contextmanager
        def rewound() -> Iterator[None]:
            self.calls, self.is_checkpointed = calls.copy(), True
            try:
                yield
            finally:
                self.is_checkpointed = False

        return rewound

    def link(self, key: Hashable, own: Tensor) -> Link:
        """Store a tensor [T, ...] that has a row for each token, and return its link."""
        key = key, self._count("rows", key)
        self._keep(key, own)
        return Link(key, self.inherited, self.gradients.get(key))

    def get_states(self, key: Hashable) -> Tensor:
        """Return a recurrent layer's states [entries, ...] after the entries, of which there must be some."""
        key = key, self._count("get", key)
        no_rows = self.entry_states[0][0].get(key)[:0].requires_grad_()
        return Link(key, self.entry_states).extend(no_rows)

    def put_states(self, key: Hashable, states: Tensor, output: Tensor) -> Tensor:
        """Store a recurrent layer's states [exits, ...] after the exits.

        Returns the `output` for the layer to go on with, whose backward pass brings in the states' gradient.
        """
        key = key, self._count("put", key)
        self._keep(key, states)
        return _AddGradient.apply(output, states, self.gradients[key]) if key in self.gradients else output

    def _count(self, use: str, key: Hashable) -> int:
        self.calls[use, key] += 1
        return self.calls[use, key]

    def _keep(self, key: Hashable, tensor: Tensor) -> None:
        if self.store:
            self.store.put(key, tensor)


class _Join(torch.autograd.Function):
    """`Link.join`, with `Link.split_gradient` as its backward pass."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, link: Link) -> Tensor:
        ctx.link = link
        return link.join(own)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.link.split_gradient(gradient), None


class _AddGradient(torch.autograd.Function):
    """Passes `output` through, and gives `states` a known gradient when the backward pass reaches it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, states: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad_output, ctx.gradient, None
