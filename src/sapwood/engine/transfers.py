"""Copying arrays to the device without making the host wait for it."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return the array as a tensor on the device. On a CPU, the two share their memory.

    An ordinary copy to a GPU waits for all the work that is queued there. One from pinned memory does not.
    """
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
