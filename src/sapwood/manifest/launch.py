"""What a launcher of several processes has told this one."""

import os
from functools import cache


@cache
def launched_ranks() -> int:
    """How many torchrun has started, or 0 if there is just this one."""
    size = os.environ.get("WORLD_SIZE", "")
    is_launched = size.isdecimal() and int(size) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys()
    return int(size) if is_launched else 0
