"""Fingerprints of a run's inputs, which show a change on resuming."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sapwood.config.manifest import Manifest
from sapwood.data.readers.harbor import CONFIG
from sapwood.data.tasks import TaskSet
from sapwood.runs.base_model import weights_checksum
from sapwood.runs.checksums import folder_checksum, value_checksum
from sapwood.runs.reevaluation import evaluation_fingerprint, reward_fingerprint
from sapwood.training.inputs import RunInputs

_TASK_FOLDER = "task_folder"
_HARBOR_GRADER = ("tests/**/*", CONFIG, "environment/Dockerfile")


def tasks_fingerprint(inputs: RunInputs) -> str:
    """Return the fingerprint of a run's tasks. A Harbor task's folder counts by name, so that it may move."""
    return "-".join(_task_set_fingerprint(tasks)[:16] for _, tasks in inputs.all_sets)


def scoring_fingerprint(inputs: RunInputs, manifest: Manifest | None = None) -> str:
    """Return the fingerprint of how a run is scored, under its own manifest or the one that is given."""
    return evaluation_fingerprint(manifest or inputs.manifest, _harbor_graders(inputs))


def recorded_inputs(inputs: RunInputs) -> dict[str, Any]:
    """Return the fields of a run's result that describe its inputs."""
    return {
        "tasks_fingerprint": tasks_fingerprint(inputs),
        "base_checksum": weights_checksum(inputs.manifest.model.name),
        "evaluation_fingerprint": scoring_fingerprint(inputs),
        "reward_fingerprint": reward_fingerprint(inputs.manifest),
        "skipped_tasks": inputs.skipped,
    }


def _task_set_fingerprint(tasks: TaskSet) -> str:
    if not _is_harbor(tasks):
        return tasks.fingerprint()
    rows = ({**task, _TASK_FOLDER: Path(str(task.get(_TASK_FOLDER))).name} for task in tasks)
    return value_checksum([repr(row) for row in rows])


def _harbor_graders(inputs: RunInputs) -> Iterator[str]:
    for tasks in (tasks for _, tasks in inputs.all_sets if _is_harbor(tasks)):
        for folder in (Path(str(task[_TASK_FOLDER])) for task in tasks if _TASK_FOLDER in task):
            yield from (folder_checksum(folder, pattern) for pattern in _HARBOR_GRADER)


def _is_harbor(tasks: TaskSet) -> bool:
    return _TASK_FOLDER in tasks[0]
