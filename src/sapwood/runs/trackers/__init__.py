"""Copying a run's metrics to trackers, each from a process of its own that follows the run's files."""

from sapwood.runs.trackers.launching import check_trackers, tracking

__all__ = ["check_trackers", "tracking"]
