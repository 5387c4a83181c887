"""One rank's shard of a tensor that may be a DTensor, without the slow import of DTensor itself."""

import math
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """Return whether FSDP has sharded the tensor by rows."""
    return hasattr(tensor, "to_local")


def local_shard(tensor: Any) -> Tensor:
    """Return this rank's shard of a tensor, or all of an unsharded one, in the same memory."""
    return (tensor.to_local() if is_sharded(tensor) else tensor).detach()  # type: ignore[no-any-return]


def local_rows(tensor: Any) -> slice:
    """Return which rows of the full tensor this rank holds."""
    if not is_sharded(tensor):
        return slice(0, len(tensor))
    return shard_rows(len(tensor), tensor.device_mesh.get_local_rank(), tensor.device_mesh.size())


def shard_rows(num_rows: int, rank: int, world_size: int) -> slice:
    """Return the rows that FSDP gives a rank. The last ranks may get fewer, or none."""
    each = math.ceil(num_rows / world_size)
    return slice(min(each * rank, num_rows), min(each * (rank + 1), num_rows))
