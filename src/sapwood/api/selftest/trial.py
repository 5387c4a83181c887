"""What a part of the self-test is given, and how it reports."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from sapwood.api.selftest.plan import Workload

GB = 2**30


class Skipped(Exception):
    """This machine cannot run the part. The message says why."""


class CheckFailed(Exception):
    """The part ran, and its result is wrong. The message says how."""


@dataclass(frozen=True)
class Trial:
    """One run of a part."""

    device_name: str
    """The device, as a manifest names it."""
    device: torch.device
    shape: str
    workload: Workload
    folder: Path
    """An empty folder, which is deleted afterwards."""
    ends_at: float
    """When its share of the time is used up, on `time.monotonic`'s clock. Measurements are cut to fit."""
    earlier: Mapping[str, Mapping[str, float]]
    """The figures of the parts before it, by name."""
    report: Callable[..., None]
    """Adds a line to the report at once, and any figures that are given as keywords."""

    @property
    def seconds_left(self) -> float:
        """The time until `ends_at`."""
        return max(self.ends_at - time.monotonic(), 0.0)

    def clock(self) -> float:
        """Return the time, once the device has finished all its work."""
        torch.get_device_module(self.device).synchronize()
        return time.monotonic()
