"""One rank's piece of a tensor that may be sharded by rows."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """It shares the tensor's memory."""
    return (tensor.to_local() if is_sharded(tensor) else tensor).detach()  # type: ignore[no-any-return]


def own_rows(tensor: Any) -> slice:
    if not is_sharded(tensor):
        return slice(0, len(tensor))
    mesh = tensor.device_mesh
    start = -(-len(tensor) // mesh.size()) * mesh.get_local_rank()
    return slice(start, start + len(local(tensor)))
