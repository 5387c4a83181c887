"""95% confidence intervals for a mean."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

_Z = 1.959964
_STUDENT = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}


def wilson(rates: Sequence[float]) -> tuple[float, float]:
    """Unlike the usual interval, it does not shrink to a point when every task passes or every task fails."""
    count, rate = len(rates), fmean(rates)
    centre = (count * rate + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(count * rate * (1 - rate) + _Z**2 / 4) / (count + _Z**2)
    return max(min(centre - reach, rate), 0.0), min(max(centre + reach, rate), 1.0)


def student(means: Sequence[float]) -> tuple[float, float] | None:
    freedom = len(means) - 1
    if freedom < 1:
        return None
    series = _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
    reach = _STUDENT.get(freedom, series) * stdev(means) / math.sqrt(len(means))
    return fmean(means) - reach, fmean(means) + reach
