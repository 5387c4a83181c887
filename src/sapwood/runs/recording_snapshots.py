"""The snapshots that a run keeps of its recordings, so that it resumes with the episodes it began with."""

import logging
import os
from functools import cache
from pathlib import Path
from typing import Any

from sapwood.config.manifest import Manifest
from sapwood.config.stages import TrainingPlan
from sapwood.data.recorded.snapshots import RecordingSnapshot, count_episodes
from sapwood.data.recorded.transcripts import RECORDING
from sapwood.runs.files import read_record, write_record

log = logging.getLogger(__name__)


def with_snapshots(plan: TrainingPlan, resumed: Path | None) -> list[Manifest]:
    """Return a plan's manifests with a snapshot for each recording: the `resumed` run's, or a new one."""

    @cache  # every split and stage reads the same
    def snapshot_of(path: str) -> RecordingSnapshot:
        snapshot = RecordingSnapshot(path)
        snapshot.id = str(read_record(Path(path, RECORDING)).get("started"))
        if resumed and (file := _file(snapshot, resumed)).exists():
            snapshot.files = read_record(file)["files"]
            log.info("The run goes on with what %s held when the run began.", path)
        else:
            snapshot.files = count_episodes(Path(path), "tasks")
        return snapshot

    def pinned(_: str, source: Any) -> Any:
        return snapshot_of(source) if _is_recording(source) else source

    return plan.map(lambda stage: stage.model_copy(update={"tasks": stage.tasks.with_sources(pinned)}))


def save_snapshot(snapshot: RecordingSnapshot, run: Path) -> None:
    """Write a snapshot into a run's folder."""
    (file := _file(snapshot, run)).parent.mkdir(exist_ok=True)
    write_record(file, {"files": snapshot.files})


def _file(snapshot: RecordingSnapshot, run: Path) -> Path:
    return run / "tasks" / f"recording-{snapshot.id}.json"


def _is_recording(source: Any) -> bool:
    """Tell whether a task source is a recording. A bad path is reported when it is read."""
    return isinstance(source, str) and os.path.isfile(Path(source, RECORDING))  # noqa: PTH113 (never raises)
