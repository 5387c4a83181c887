"""Measuring free memory, and recognizing when it runs out."""

from pathlib import Path

import psutil
import torch

from sapwood.core.errors import RunError

_OUT_OF_MEMORY_MESSAGES = ("can't allocate memory", "out of memory")
ESTIMATE_HINT = "`sapwood estimate` names the settings that would make it fit."


class OutOfMemory(RunError):
    """A pass ran out of memory. `can_shrink` says whether a smaller token budget would help."""

    def __init__(self, tokens: int, can_shrink: bool) -> None:
        super().__init__(tokens, can_shrink)
        self.tokens, self.can_shrink = tokens, can_shrink

    def __str__(self) -> str:
        return f"A pass over {self.tokens:,} tokens ran out of memory. {ESTIMATE_HINT}"


def weights_do_not_fit(name: str, device: torch.device) -> RunError:
    """Return the error for a model that ran out of memory while it loaded."""
    return RunError(f"The weights of {name} do not fit on {device}. {ESTIMATE_HINT}")


def is_out_of_memory(error: Exception) -> bool:
    """Return whether the error is an allocation failure. Only CUDA has a class for it."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY_MESSAGES)


def accelerator_memory(device: torch.device) -> int:
    """Return all the bytes that an accelerator offers, or 0 for a CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return torch.mps.recommended_max_memory() if device.type == "mps" else 0


def release_cached_memory(device: torch.device) -> None:
    """Give the blocks that torch has freed back to the device.

    Otherwise a small tensor that lives on may be cut from a large block, which then cannot be used whole.
    """
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).empty_cache()


def available_memory(device: torch.device) -> int:
    """Return the bytes that can still be allocated on the device."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = psutil.virtual_memory().available
    if device.type == "mps":  # it shares the host's memory, of which Metal may take only a part
        return min(available, accelerator_memory(device) - torch.mps.current_allocated_memory())
    limit = Path("/sys/fs/cgroup/memory.max")  # in a container, psutil sees the host's memory
    if limit.exists() and (text := limit.read_text().strip()).isdecimal():
        return min(available, max(int(text) - psutil.Process().memory_info().rss, 0))
    return available
