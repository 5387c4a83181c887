"""Learning-rate schedules."""

import math
from typing import Literal


def rate_share(
    schedule: Literal["constant", "linear", "cosine"], step: int, steps: int, warmup: int
) -> float:
    """The share of the peak rate at a step, counted from 1. No step is wasted on a rate of zero."""
    if step <= warmup:
        return step / warmup
    progress = (step - warmup - 1) / max(steps - warmup, 1)
    shares = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return shares[schedule]
