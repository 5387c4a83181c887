"""Keeping held-out shares out of what every stage trains on, and counting the tasks that leak even so."""

import hashlib
import json
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from sapwood.config.manifest import Manifest
from sapwood.core.episodes import Task
from sapwood.core.errors import InputError
from sapwood.data.duplicates import TaskKey, task_key
from sapwood.data.quotations import find_quotations
from sapwood.data.tasks import TaskSet
from sapwood.training.inputs import RunInputs, epochs_to_steps

_ID_FIELDS = frozenset({"id", "idx", "index", "uid", "uuid", "task_id", "split"})
_TOKENS_TO_LEAVE_OUT, _TOKENS_TO_REPORT = 3, 10
"""The shortest quotations that count. A row left out by chance costs little, and a false alarm more."""
log = logging.getLogger(__name__)


def check_stages_keep_shares(stages: Sequence[RunInputs]) -> None:
    """Raise InputError if a stage with a smaller share, or none, trains on what a later stage holds out."""
    for number, stage in enumerate(stages):
        for later_number, later in enumerate(stages[number + 1 :], number + 1):
            share = later.manifest.tasks.held_out_share
            if share <= stage.manifest.tasks.held_out_share or "train" not in stage.tasks:
                continue
            held_out = {key.text for key in _share_keys(later)}
            if leaked := sum(key.text in held_out for key in _keys(stage.tasks["train"])):
                raise InputError(
                    f"stage {later_number} holds out {leaked:,} of the rows that this stage trains on. "
                    f"Hold out the same share here, {share:g}, or set tasks.eval outside `stages`.",
                    f"stages.{number}.tasks.eval",
                )


def guard_held_out(stages: Sequence[RunInputs], manifests: Sequence[Manifest]) -> list[RunInputs]:
    """Take the rows that quote a share out of training, and count the other sets' tasks that are trained on.

    `manifests` are those that the stages were read from, which still have their `train.epochs`.
    """
    check_stages_keep_shares(stages)
    found: dict[tuple[str, str], set[int]] = {}  # stages mostly have the same held-out tasks

    def count_shared(trained: Sequence[TaskSet], held_out: TaskSet) -> tuple[int, int]:
        shared: set[int] = set()
        for rows in trained:
            if (pair := (rows.fingerprint(), held_out.fingerprint())) not in found:
                found[pair] = find_shared_tasks(rows, held_out)
            shared |= found[pair]
        return len(shared), len(held_out)

    guarded = []
    for number, (stage, manifest) in enumerate(zip(stages, manifests, strict=True)):
        _leave_out_quotations(stage, stages[number:])
        trained = [earlier.tasks["train"] for earlier in stages[: number + 1]]
        shared = {name: count_shared(trained, tasks) for name, tasks in stage.held_out.items()}
        train = epochs_to_steps(manifest.train, len(stage.tasks["train"]))
        shortened = stage.manifest.model_copy(update={"train": train})
        guarded.append(replace(stage, manifest=shortened, shared_tasks=shared))
    return guarded


def _leave_out_quotations(stage: RunInputs, this_and_later: Sequence[RunInputs]) -> None:
    """Leave out the rows that hold a held-out task inside a longer text, which has a hash of its own."""
    rows = stage.tasks["train"]
    others = (other for other in this_and_later if not _split_alike(stage, other))
    if not (texts := {key.wording for other in others for key in _share_keys(other)}):
        return
    if quoting := find_quotations(rows, texts, _TOKENS_TO_LEAVE_OUT):
        first = rows.location_of(min(quoting))
        if len(quoting) == len(rows):
            raise InputError(f"every row holds a held-out task's text, as {first} does.", rows.key)
        message = "%s: leaving out %d rows that hold a held-out task's text, such as %s."
        log.warning(message, rows.key, len(quoting), first)
        rows.leave_out(quoting)


def _split_alike(stage: RunInputs, other: RunInputs) -> bool:
    """Tell whether the hash alone keeps `other`'s shares out of a stage's rows."""
    own, theirs = stage.manifest.tasks, other.manifest.tasks
    if own.group_fields and own.group_fields == theirs.group_fields:
        return own.held_out_share >= theirs.held_out_share
    return (
        theirs.eval_from is None and stage.tasks["train"].fingerprint() == other.tasks["train"].fingerprint()
    )


def _share_keys(stage: RunInputs) -> Iterator[TaskKey]:
    return (key for tasks in stage.held_out.values() if tasks.share for key in _keys(tasks))


def find_shared_tasks(rows: TaskSet, held_out: TaskSet) -> set[int]:
    """Return the indices of the held-out tasks that are also among some training rows.

    Ids are not compared, unless they are all that tells tasks apart. Rows with other fields, such as
    demonstrations, are searched for the tasks' text.
    """
    with_ids = [_digest(task, ()) for task in _identities(held_out)]
    without_ids = [_digest(task, _ID_FIELDS) for task in _identities(held_out)]
    content_differs = len(set(without_ids)) > max(len(set(with_ids)) / 2, 1)
    ignored, digests = (_ID_FIELDS, without_ids) if content_differs else ((), with_ids)
    unseen = set(digests)
    unseen.difference_update(_digest(task, ignored) for task in _identities(rows))
    shared = {index for index, digest in enumerate(digests) if digest not in unseen}
    if (rows.identity(0).keys() ^ held_out.identity(0).keys()) - _ID_FIELDS:
        texts = [key.wording for key in _keys(held_out)]
        if len(set(texts)) > len(set(digests)) / 2:  # or else other fields tell the tasks apart
            quotations = find_quotations(rows, texts, _TOKENS_TO_REPORT).values()
            quoted = {text for found in quotations for text in found}
            shared.update(index for index, text in enumerate(texts) if text in quoted)
    return shared


def _keys(tasks: TaskSet) -> Iterator[TaskKey]:
    return map(task_key, _identities(tasks))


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
