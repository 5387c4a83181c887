"""The forward context: what patched layers know of the forward pass that they are in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor

from sapwood.core.images import Image
from sapwood.engine.attention.pass_boundary import PassBoundary
from sapwood.engine.attention.tree_attention import LayerCache
from sapwood.engine.model.adapter import AdapterSpan
from sapwood.engine.offload import OffloadStore
from sapwood.engine.recurrent.mixers import RecurrentBatch


@dataclass(frozen=True)
class ExpertRouting:
    """What a mixture of experts is told about a pass of T tokens, and what each of its layers did."""

    replayed: Tensor | None = None
    """[T, layers, k]: each token's experts, or -1 where its router is to choose."""
    sequence_weights: Tensor | None = None
    """[S, T + inherited]: each token's weight in each of the sequences whose balance is wanted."""
    chosen: dict[int, Tensor] = field(default_factory=dict)
    """By layer, the experts [T, k] that the tokens went to."""
    balance_losses: dict[int, Tensor] = field(default_factory=dict)
    """By layer, each sequence's load-balancing loss [S]."""


@dataclass(frozen=True)
class ForwardContext:
    """One forward pass's adapters, images, expert routing and memory options."""

    adapter_spans: Sequence[AdapterSpan] = ()
    images: Sequence[Image] = ()
    routing: ExpertRouting | None = None
    stored_fraction: float = 1.0
    """The fraction of the layers whose activations are stored. The others are checkpointed."""
    layer_cache: LayerCache | None = None
    boundary: PassBoundary | None = None
    """Set if the pass is one of several over a tree."""
    offload_store: OffloadStore = field(default_factory=OffloadStore)
    recurrent: RecurrentBatch | None = None
    """The sequences that a hybrid's recurrent layers follow. The backbone sets it on the tree path."""

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the context that `get_forward_context` returns."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[ForwardContext | None] = ContextVar("forward_context", default=None)


def get_forward_context() -> ForwardContext:
    """Return the context of the running forward pass, or an empty one."""
    return _current.get() or ForwardContext()
