"""Fingerprints of a run's inputs, which show a change on resuming and held-out tasks that are trained on."""

import hashlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from sapwood.config.manifest import Manifest
from sapwood.core.episodes import Task
from sapwood.data.readers.harbor import CONFIG
from sapwood.data.tasks import TaskSet
from sapwood.runs.base_model import weights_checksum
from sapwood.runs.checksums import folder_checksum, value_checksum
from sapwood.runs.reevaluation import evaluation_fingerprint, reward_fingerprint
from sapwood.training.inputs import RunInputs

_TASK_FOLDER = "task_folder"
_ID_FIELDS = frozenset({"id", "idx", "index", "uid", "uuid", "task_id", "split"})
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


def count_shared_tasks(train: TaskSet, held_out: TaskSet) -> tuple[int, int]:
    """Count the held-out tasks that are also training tasks, and all held-out tasks.

    Ids are not compared, unless they are all that tells tasks apart.
    """
    with_ids = [_digest(task, ()) for task in _identities(held_out)]
    without_ids = [_digest(task, _ID_FIELDS) for task in _identities(held_out)]
    content_differs = len(set(without_ids)) > max(len(set(with_ids)) / 2, 1)
    ignored, digests = (_ID_FIELDS, without_ids) if content_differs else ((), with_ids)
    unseen = set(digests)
    unseen.difference_update(_digest(task, ignored) for task in _identities(train))
    return sum(digest not in unseen for digest in digests), len(digests)


def _identities(tasks: TaskSet) -> Iterator[Task]:
    return map(tasks.identity, range(len(tasks)))


def _digest(task: Task, ignored: Collection[str]) -> bytes:
    kept = [
        [str(key), value.strip() if isinstance(value, str) else value]
        for key, value in task.items()
        if key not in ignored
    ]
    kept.sort(key=lambda pair: pair[0])
    return hashlib.sha256(json.dumps(kept, skipkeys=True, default=_serializable).encode()).digest()


def _serializable(value: object) -> object:
    """Make a value serializable. An array's `repr` would leave most of it out."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)
