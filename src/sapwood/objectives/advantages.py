"""From a group's rewards to its advantages."""

from collections.abc import Sequence
from statistics import fmean, stdev


def group_advantages(rewards: Sequence[float], scale_by_std: bool = False) -> list[float]:
    """Each reward minus the group's mean. A flat group's are exactly zero, whatever rounding says."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    scale = stdev(rewards) + 1e-6 if scale_by_std else 1.0
    return [(reward - mean) / scale for reward in rewards]
