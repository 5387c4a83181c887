"""Copies between the host and the device, made so that the host waits as seldom as it can."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for the work that is queued there.

    On a CPU the tensor shares the array's memory.
    """
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    # MPS would read the array later, when it may be gone.
    return tensor.to(device, non_blocking=device.type != "mps")


def to_host(tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
    """Read tensors of one device as arrays, with one wait for all of them."""
    if not tensors or tensors[0].is_cpu:
        return [tensor.numpy() for tensor in tensors]
    joined = torch.cat([tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors]).cpu().numpy()
    ends = accumulate(tensor.nbytes for tensor in tensors)
    return [
        joined[end - tensor.nbytes : end].view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)
        for tensor, end in zip(tensors, ends, strict=True)
    ]
