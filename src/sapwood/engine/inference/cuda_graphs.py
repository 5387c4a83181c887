"""CUDA graphs for decoding: a whole forward pass, replayed with one launch.

A graph holds addresses and shapes. So batches are padded to a few sizes, and a graph reads its inputs and
its adapter from buffers that are overwritten in place.
"""

import gc
import logging
import math
import warnings
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from sapwood.engine.attention.layout import IntArray
from sapwood.engine.model.adapter import LoraAdapter
from sapwood.engine.transfers import to_device
from sapwood.torch_compat import clear_cublas_workspaces

log = logging.getLogger(__name__)
GRAPH_SIZES = (8, 16, 32, 64, 128, 192, 256, 384, 512)
MAX_ADAPTERS = 4
"""A pass is replayed once for each of its adapters. With more than this, one eager pass is quicker."""
Capture = Callable[[Callable[[], None]], Callable[[], None]]
"""Records a function's work on the device, and returns a function that replays it."""


def padded_size(count: int) -> int:
    """Return the size to which a batch of this many tokens is padded."""
    if count > GRAPH_SIZES[-1]:
        return math.ceil(count / GRAPH_SIZES[-1]) * GRAPH_SIZES[-1]
    return GRAPH_SIZES[bisect_left(GRAPH_SIZES, count)]


class CudaCapture:
    """The `Capture` of CUDA. Its graphs never run at the same time, and so share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, run: Callable[[], None]) -> Callable[[], None]:
        run()  # compiles kernels and allocates the caches, which a capture may not do
        graph = torch.cuda.CUDAGraph()
        # This also restores the current stream after a failed capture, which `torch.cuda.graph` does not.
        with (
            torch.cuda.device(self._stream.device),
            torch.cuda.stream(self._stream),
            _apart_from_other_graphs(),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            run()
        return graph.replay


@contextmanager
def _apart_from_other_graphs() -> Iterator[None]:
    """Keep a capture, and the graph that it makes, safe from the destruction of other graphs.

    That frees their stream's cuBLAS workspace (https://github.com/pytorch/pytorch/issues/193402), so each
    capture takes its own from the graph's pool. And it would abort a capture, so no garbage is collected.
    """
    collects = gc.isenabled()
    gc.disable()
    clear_cublas_workspaces()
    try:
        yield
    finally:
        clear_cublas_workspaces()
        if collects:
            gc.enable()


def _forbid_waits(run: Callable[[], None]) -> None:
    """Raise if a function waits for the GPU once it is warm, which would abort its capture half-way.

    This is only for start-up. The mode holds for all threads, and a reward's model may run on another.
    """
    run()
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@dataclass
class _AdapterGraphs:
    """The graphs of one adapter's buffers, or of none, by batch size."""

    buffers: LoraAdapter | None
    loaded: LoraAdapter | None
    """The published adapter that the buffers hold now."""
    graphs: dict[int, tuple[Tensor, Callable[[], None]]] = field(default_factory=dict)
    """Each graph's inputs, and the function that replays it."""


class DecodeGraphs:
    """The graphs of a forward pass, which are captured as each size and kind of adapter is first met."""

    def __init__(
        self,
        forward: Callable[[Tensor, LoraAdapter | None], None],
        padding: IntArray,
        capture: Capture,
        device: torch.device,
        is_trial: bool,
    ) -> None:
        """`forward` takes inputs [fields, T]. A column of `padding` [fields, 1] changes no sequence."""
        self._forward, self._padding, self._capture, self._device = forward, padding, capture, device
        self._is_trial = is_trial
        self._recent: list[_AdapterGraphs] = []
        """Least recently used first."""
        self.error: Exception | None = None
        """Why a capture failed. No more are tried after that."""

    def replay(
        self, inputs: IntArray, adapter: LoraAdapter | None, published: Collection[LoraAdapter | None]
    ) -> bool:
        """Run the forward pass on inputs [fields, T], with one of the published adapters or none.

        Returns False, having changed nothing, if it has no graph for them and cannot capture one.
        """
        own, size = self._load(adapter, published), padded_size(inputs.shape[1])
        padded = self._padding.repeat(size, axis=1)
        if size not in own.graphs:
            if self.error:
                return False
            buffer = to_device(padded.copy(), self._device)
            run = partial(self._forward, buffer, own.buffers)
            try:
                if self._is_trial and buffer.is_cuda:
                    _forbid_waits(run)
                own.graphs[size] = buffer, self._capture(run)
            except Exception as error:  # any code of the model's may do what a capture does not allow
                if not self._is_trial:
                    log.warning("The sampler is slower than it could be: a CUDA graph fails: %s", error)
                self.error = error.with_traceback(None)
                return False
        buffer, replay = own.graphs[size]
        padded[:, : inputs.shape[1]] = inputs
        buffer.copy_(to_device(padded, self._device))
        replay()
        return True

    def _load(self, adapter: LoraAdapter | None, published: Collection[LoraAdapter | None]) -> _AdapterGraphs:
        """Return graphs whose buffers hold the adapter. New weights overwrite those that they replace."""
        own = next((other for other in self._recent if other.loaded is adapter), None)
        if own is None and adapter:
            is_full = len(self._recent) == MAX_ADAPTERS
            spare = (other for other in self._recent if is_full or other.loaded not in published)
            own = next((other for other in spare if _has_same_layers(other.buffers, adapter)), None)
            if own and own.buffers:
                weights = adapter.tensors()
                for name, buffer in own.buffers.tensors().items():
                    buffer.copy_(weights[name])
                own.loaded = adapter
        own = own or _AdapterGraphs(adapter.snapshot() if adapter else None, adapter)
        self._recent = [*(other for other in self._recent if other is not own), own][-MAX_ADAPTERS:]
        return own


def _has_same_layers(left: LoraAdapter | None, right: LoraAdapter) -> bool:
    return left is not None and (left.rank, left.alpha, *left.layers) == (
        right.rank,
        right.alpha,
        *right.layers,
    )
