"""Where tensors wait off their device: in the host's memory, or from a CPU, in a file."""

import os
import tempfile
import weakref
from functools import cached_property
from typing import IO, Any

import torch
from torch import Tensor

from sapwood.contracts.errors import RunError


class Shelf:
    """Its room is freed all at once, when nothing on it is used any more."""

    @cached_property
    def file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="sapwood-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


class Shelved:
    def __init__(self, tensor: Tensor, shelf: Shelf, device: torch.device | None = None) -> None:
        """`device` is where it is fetched to, if not where it is now."""
        self._shelf, self._device = shelf, device or tensor.device
        self._shape, self._dtype = tensor.shape, tensor.dtype
        self._host = None
        if self._device.type == "cpu":
            self._offset = shelf.file.seek(0, os.SEEK_END)
        else:
            self._host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self._device.type == "cuda")
        self.replace(tensor)

    def replace(self, tensor: Tensor) -> None:
        if self._host is not None:
            self._host.copy_(tensor.detach(), non_blocking=self._host.is_pinned())
            return
        try:
            self._shelf.file.seek(self._offset)
            self._shelf.file.write(_bytes(tensor.detach().contiguous()))
        except OSError as error:
            fix = "Set TMPDIR to a folder on a disk with more room."
            raise RunError(f"Cannot offload to {tempfile.gettempdir()}: {error.strerror}. {fix}") from None

    def fetch(self) -> Tensor:
        if self._host is not None:
            return self._host.to(self._device, non_blocking=self._host.is_pinned())
        tensor = torch.empty(self._shape, dtype=self._dtype)
        self._shelf.file.seek(self._offset)
        self._shelf.file.readinto(_bytes(tensor))  # type: ignore[attr-defined]
        return tensor


def hollow(like: Tensor, device: torch.device) -> Tensor:
    """Stands for a weight that is elsewhere. It takes no memory, and spoils whatever uses it."""
    return torch.full((), torch.nan, dtype=like.dtype, device=device).expand(like.shape)


def _bytes(tensor: Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy().data
