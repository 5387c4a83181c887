"""Tree attention as one FlexAttention kernel, which skips the tiles of the mask that are empty."""

import math
import os
import shutil
import sysconfig
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from sapwood.engine.attention.layout import Segment
from sapwood.engine.transfers import to_device
from sapwood.torch_compat import compile_fullgraph, has_triton

TILE = 128
# Each head shape and dtype needs a compilation with gradients, and one without.
_MAX_COMPILATIONS = 64
# The tables that a mask reads keep one size: torch writes invalid C++ for tables whose size varies.
_TABLE_ROWS = 1 << 18


def supports(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> bool:
    """Return whether the kernel supports these inputs, which have one dtype and their head dimension last."""
    device, widths = query.device, (query.shape[-1], value.shape[-1])
    if query.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return False
    if device.type == "cpu":
        # The CPU's kernel has no backward pass, and does not return the log-sum-exp.
        return sinks is None and not needs_grad(query, key, value) and can_compile(device)
    head_bytes = max(widths) * query.dtype.itemsize
    return can_compile(device) and min(widths) >= 16 and head_bytes <= _max_head_bytes(device)


def needs_grad(*inputs: Tensor | None) -> bool:
    """Return whether attention over these inputs will have a backward pass."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)


@cache
def can_compile(device: torch.device) -> bool:
    """Return whether kernels can be compiled here. Triton too needs a C compiler and Python's headers."""
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return False
    if device.type == "cuda":
        return has_triton() and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    is_x86 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and sysconfig.get_platform().startswith("linux") and bool(shutil.which("g++"))


def _max_head_bytes(device: torch.device) -> int:
    """Return the largest head, in bytes, whose tiles fit in shared memory.

    Data-centre cards have more of that, and those before Ampere too little.
    """
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return 0
    return 512 if (major, minor) == (8, 0) or major in (9, 10) else 256


def tree_mask(segments: Sequence[Segment], window: int | None, device: torch.device) -> BlockMask:
    """Build the block mask of a batch whose keys are its own, and then any that it inherits.

    Queries and keys are each padded to whole tiles, and a padding query sees at least its own key.
    """
    # With one tile, torch would compile anew: it treats a size of 1 as a constant.
    query_tiles = max(math.ceil(sum(segment.num_new for segment in segments) / TILE), 2)
    tiles = max(max(int(segment.path.max()) for segment in segments) // TILE + 1, 2)
    table = _mask_table(segments, tiles * TILE, window)
    full = _full_tiles(table.reshape(5, tiles, TILE), query_tiles)
    partial = _nonempty_tiles(segments, full.shape, window) & ~full
    padding = 0, -table.shape[1] % _TABLE_ROWS
    rank, first, last, position, earliest = (pad(row, padding) for row in to_device(table, device))

    def visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        on_path = (first[key] <= rank[query]) & (rank[query] <= last[key])
        return on_path & (earliest[query] <= position[key]) & (position[key] <= position[query])

    return BlockMask.from_kv_blocks(
        *_tile_indices(partial, device), *_tile_indices(full, device), BLOCK_SIZE=TILE, mask_mod=visible
    )


def _mask_table(segments: Sequence[Segment], length: int, window: int | None) -> NDArray[np.int32]:
    """Build the mask's table [5, length].

    Its rows are each token's segment, the first and last segment through it, its position, and the earliest
    position that it sees. Segments are ranked depth first, so those through a token are consecutive.
    """
    table = np.zeros((5, length), dtype=np.int32)
    rank, first, last, position, earliest = table
    table[1:3] = len(segments) + np.arange(length)
    depth_first = sorted(segments, key=lambda segment: segment.path.astype(">u4").tobytes())
    for number, segment in enumerate(depth_first):
        path = segment.path
        first[path], last[path] = np.minimum(first[path], number), number
        position[path] = np.arange(len(path))
    rank[:] = first  # also for inherited tokens, whose slots may be those of padding queries
    for number, segment in enumerate(depth_first):
        rank[segment.path[-segment.num_new :]] = number
    earliest[:] = np.maximum(position - window + 1, 0) if window else 0
    return table


def _full_tiles(table: NDArray[np.int32], query_tiles: int) -> NDArray[np.bool_]:
    """Return [query tiles, key tiles]: where every query sees every key. The table is [5, tiles, TILE]."""
    _, first, last, position, _ = table
    rank, _, _, query_position, earliest = table[:, :query_tiles]
    on_path = (first.max(-1) <= rank.min(-1)[:, None]) & (rank.max(-1)[:, None] <= last.min(-1))
    is_before = position.max(-1) <= query_position.min(-1)[:, None]
    in_window = earliest.max(-1)[:, None] <= position.min(-1)
    full: NDArray[np.bool_] = on_path & is_before & in_window
    return full


def _nonempty_tiles(
    segments: Sequence[Segment], shape: tuple[int, ...], window: int | None
) -> NDArray[np.bool_]:
    """Return [query tiles, key tiles]: where some query sees some key."""
    touched = np.eye(shape[0], shape[1], dtype=np.bool_)
    for segment in segments:
        path, start = segment.path // TILE, len(segment.path) - segment.num_new
        for end in (*(start + 1 + np.flatnonzero(np.diff(path[start:]))), len(path)):
            touched[path[start], path[max(start - window + 1, 0) if window else 0 : end]] = True
            start = end
    return touched


def _tile_indices(tiles: NDArray[np.bool_], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return how many tiles each row has [1, 1, Q], and their columns, before all the others [1, 1, Q, K]."""
    counts, columns = (
        to_device(array.astype(np.int32)[None, None], device)
        for array in (tiles.sum(-1), np.argsort(~tiles, kind="stable"))
    )
    return counts, columns


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    mask: BlockMask,
    scale: float,
    softcap: float | None,
    rebuilders: Sequence[Callable[[], Tensor]] = (),
) -> Tensor:
    """Compute attention [T, heads, E] with the compiled kernel.

    query is [T, heads, D], key [K, kv heads, D], value [K, kv heads, E] and sinks [heads].
    Any `rebuilders` make key and value again, and then those are not saved for the backward pass.
    """
    queries, keys = mask.shape[-2:]
    padded = _padded(query, queries), _padded(key, keys), _padded(value, keys)
    recipes = {_identity(tensor): again for tensor, again in zip(padded[1:], rebuilders, strict=False)}

    def pack(tensor: Tensor) -> Any:
        return recipes.get(_identity(tensor), tensor.detach())

    def unpack(saved: Any) -> Tensor:
        return saved if isinstance(saved, Tensor) else _padded(saved(), keys)

    has_backward = needs_grad(query, key, value, sinks)
    sinks = None if sinks is None else sinks.to(torch.float32, copy=True)
    # Each set of inputs that need a gradient would be compiled anew, so it is all of them or none.
    for tensor in (*padded, sinks):
        if has_backward and tensor is not None:
            tensor.requires_grad_()
    with (
        torch.set_grad_enabled(has_backward),
        saved_tensors_hooks(pack, unpack) if recipes else nullcontext(),
    ):
        return _compiled()(*padded, sinks, mask, scale, softcap)[0, :, : len(query)].transpose(0, 1)


def _padded(tensor: Tensor, length: int) -> Tensor:
    """Copy [tokens, heads, width] to [1, heads, length, width]."""
    return pad(tensor.transpose(0, 1)[None], (0, 0, 0, length - len(tensor))).contiguous()


def _identity(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


@cache
def _compiled() -> Callable[..., Tensor]:
    # The second length that it meets is compiled as any length. Without fullgraph, a failure to trace
    # would quietly make all [T, T] scores.
    return compile_fullgraph(_kernel, _MAX_COMPILATIONS)


def _kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    mask: BlockMask,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """Compute what `attend` does, on [1, heads, whole tiles, head dimension]."""

    def capped(score: Tensor, _batch: Tensor, _head: Tensor, _query: Tensor, _key: Tensor) -> Tensor:
        return torch.tanh(score / softcap) * softcap if softcap else score

    wanted = AuxRequest(lse=sinks is not None)
    output, aux = flex_attention(query, key, value, capped, mask, scale, enable_gqa=True, return_aux=wanted)
    if sinks is not None and aux.lse is not None:
        # A sink only adds to the softmax's total.
        output = (output * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(value.dtype)
    return output
