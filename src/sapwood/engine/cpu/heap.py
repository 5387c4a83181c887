"""Controlling the host's memory: what glibc's allocator holds on to, and huge pages."""

import ctypes
import math
import mmap
import platform
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import psutil
import torch
from torch import Tensor

_HUGE_PAGE_BYTES, _LINE_FLOATS = 2 << 20, 16
_MAX_GROWTH_BYTES = 128 << 20
# mallopt's M_TRIM_THRESHOLD, M_TOP_PAD (a thread's whole heap) and M_MMAP_THRESHOLD (the most it allows).
_MALLOPT_OPTIONS = {-1: 1 << 30, -2: 64 << 20, -3: 32 << 20}
_baseline_rss = 0


def trim_heap() -> None:
    """Return freed pages to the operating system.

    glibc keeps the pages between blocks that live on, and so a process's size only ever ratchets up.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def retain_freed_pages() -> None:
    """Make glibc reuse large blocks. By default it unmaps them, and a pass pays for every page anew."""
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOPT_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)


def trim_heap_if_grown() -> None:
    """Trim the heap if it has grown much, in a loop over large temporaries.

    Returned pages are slow to get back, so this waits for some growth.
    """
    global _baseline_rss
    if (size := psutil.Process().memory_info().rss) > _baseline_rss + _MAX_GROWTH_BYTES:
        trim_heap()
        _baseline_rss = psutil.Process().memory_info().rss
    _baseline_rss = min(_baseline_rss, size)


def empty_reusable(*shape: int) -> Tensor:
    """Allocate a float32 tensor whose memory, once freed, serves the next of its size.

    torch asks glibc for aligned blocks, which need a hole a little larger than they leave. So in a loop over
    layers each of its large tensors makes the heap grow. numpy's blocks are plain ones.
    """
    size = math.prod(shape)
    block = np.empty(size + _LINE_FLOATS, np.float32)
    start = -block.ctypes.data // 4 % _LINE_FLOATS
    return torch.from_numpy(block[start : start + size].reshape(shape))


def empty_on_huge_pages(shape: Sequence[int]) -> Tensor:
    """Allocate a float32 tensor on Linux's transparent huge pages, which are quicker to stream through."""
    size = 4 * math.prod(shape)
    if size < _HUGE_PAGE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=torch.float32)
    memory = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE_BYTES
    with suppress(OSError):  # a kernel may be built without them
        memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE_BYTES)
    return torch.frombuffer(memory, dtype=torch.float32, count=size // 4, offset=start).view(*shape)
