"""What the model's layers know of the forward pass that they are in."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from sapwood.contracts.images import Image
from sapwood.engine.adapter import Route
from sapwood.engine.shelf import Shelf


@dataclass(frozen=True)
class Routing:
    """What a mixture of experts is told about a pass of T tokens, and what each of its layers did."""

    forced: Tensor | None = None
    """[T, layers, k]: each token's experts, or -1 where its router is to choose."""
    shares: Tensor | None = None
    """[S, T]: each token's share in each of the sequences whose balance is wanted."""
    chosen: dict[int, Tensor] = field(default_factory=dict)
    """[T, k]."""
    imbalance: dict[int, Tensor] = field(default_factory=dict)
    """[S]."""


class Memo(Protocol):
    def through(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """A layer's output [T, width], which it may note down, or know without computing it."""


@dataclass(frozen=True)
class Pass:
    routes: Sequence[Route] = ()
    images: Sequence[Image] = ()
    routing: Routing | None = None
    kept: float = 1.0
    """The share of the layers whose activations there is room for."""
    memo: Memo | None = None
    shelf: Shelf = field(default_factory=Shelf)

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Pass | None] = ContextVar("sapwood_pass", default=None)


def current() -> Pass:
    return _current.get() or Pass()
