"""The run folder as a run writes it: its lock, its result, its logs, and the logs that a resume replaces."""

import itertools
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sapwood.config.loading import RUN_MANIFEST
from sapwood.core.errors import InputError
from sapwood.core.redaction import redact
from sapwood.runs import removals
from sapwood.runs.checkpoints import Checkpoint, Checkpoints
from sapwood.runs.default_folder import is_named_after_project
from sapwood.runs.drift import DRIFT, STARTING_REPLIES, Drift
from sapwood.runs.episodes import EPISODES, IMAGES, EpisodeFiles, episode_file, stored_steps
from sapwood.runs.errors import FULL_DISK, DiagnosedError, is_full_disk
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.files import (
    FORMAT,
    append_row,
    json_lines,
    link_or_copy,
    read_record,
    read_rows,
    write_atomically,
)
from sapwood.runs.results import (
    EVALS,
    LINEAGE,
    METRICS,
    RESULT,
    SCHEDULE,
    STAGES,
    Metrics,
    Result,
    Run,
    is_run,
    read_held_out_scores,
)
from sapwood.runs.resuming import check_complete, last_saved_step

SUPERSEDED = "superseded"
LOCK, LOG = ".lock", "run.log"
TRAINER = "trainer"
"""The folder of verl's or slime's own files."""
BORROWED = "borrowed"
"""The folder of the checkpoints that were taken from other runs. It is filled before the run begins."""
BULK_FOLDERS = ("checkpoints", EPISODES, STAGES, TRAINER, SUPERSEDED)
"""The folders that a new run clears."""
RESERVE, _RESERVE_BYTES = ".reserve", 64 << 10
"""Room that a run holds while it goes on, in which to record that the disk is full."""
_LOCK_SECONDS = 0.25
"""How long a run waits for its lock, which `sapwood runs` and the dashboard take for an instant."""
log = logging.getLogger(__name__)


class RunFolder:
    """A run folder that is open for writing. `Run` is the same folder for reading."""

    def __init__(self, path: Path, *, is_trial: bool = False) -> None:
        self.is_trial = is_trial
        """The run is the doctor's trial, which is thrown away afterwards and so needs no checkpoints."""
        self.path = path = path.absolute()  # the user's code may change the working folder
        self.root = path
        """The whole run's folder, which differs from `path` for a stage."""
        self.stage: int | None = None
        """The stage's number, if this is the folder of a stage."""
        self.skips_later_stages = False
        """A callback has asked that the whole run end with this stage."""
        self.checkpoints = Checkpoints(path, self._record_checkpoint)
        self._episodes = EpisodeFiles(path)
        self.result = Result()
        self.inputs: dict[str, Any] = {}
        """Fields of the result that describe the inputs. They are written when the run starts or resumes."""
        self._last_evaluation: dict[int, Evaluation] = {}

    def start(self, fingerprint: str) -> None:
        """Begin a new run, in place of any that is here. Files that are not a run's stay."""
        # Checkpoints go first: a crash in between must not leave them to be resumed as the new run's.
        for name in (
            *BULK_FOLDERS,
            RUN_MANIFEST,
            METRICS,
            EVALS,
            LOG,
            LINEAGE,
            SCHEDULE,
            DRIFT,
            STARTING_REPLIES,
        ):
            removals.remove(self.path / name)
        is_named = is_named_after_project(self.path)
        self.result = Result(tasks_fingerprint=fingerprint, is_named_after_project=is_named)
        self._read_evaluations()
        self.update(**self.inputs)
        self._reserve()

    def rewind(self, step: int) -> None:
        """Cut the run back to a step. Later steps that a checkpoint once held are kept in `superseded/`."""
        self.result = Run(self.path).result
        if step < (last_saved_step(Run(self.path)) or 0):
            episodes = [episode_file(self.path, *name) for name in stored_steps(self.path) if name[1] > step]
            kept = _archive_superseded(self.path, episodes, self.checkpoints.unfinished())
            message = "The checkpoints after step %d are gone. The later steps' logs move to %s."
            log.warning(message, step, kept)
        self.checkpoints.discard_unfinished()
        self._episodes.remove_after(step)
        for name in (METRICS, EVALS):
            rows = [row for row in read_rows(self.path / name) if row["step"] <= step]
            removals.rewrite_log(self.path / name, json_lines(rows))
        drifts = [row for row in read_rows(self.path / DRIFT) if row["step"] <= step]
        if (self.path / DRIFT).exists():
            removals.rewrite_log(self.path / DRIFT, json_lines(drifts))
        self._read_evaluations()
        saved_step = max((checkpoint.step for checkpoint in self.checkpoints.kept()), default=None)
        self.update(
            **self.inputs,
            format=FORMAT,
            status="running",
            steps=step,
            saved_step=saved_step,
            graded_since=min(self.result.graded_since, step),
            final=None,
            drift=drifts[-1] if drifts else None,
            stop_reason=None,
            error=None,
            cause=None,
        )
        self._reserve()

    def replace_evaluations(
        self, evaluations: Mapping[int, Evaluation], episodes: Mapping[int, Iterable[dict[str, Any]]]
    ) -> Path:
        """Put new evaluations, by step, in place of all earlier ones, and return where those are kept."""
        old = [episode_file(self.path, *name) for name in stored_steps(self.path) if name[0] == "eval"]
        kept = _archive_superseded(self.path, old)
        for file in old:
            removals.remove(file)
        for step, rows in episodes.items():
            self._episodes.write("eval", step, rows)
        logged = ({"step": step, **evaluations[step].model_dump()} for step in sorted(evaluations))
        removals.rewrite_log(self.path / EVALS, json_lines(logged))
        self._read_evaluations()
        final = self.result.final and evaluations.get(self.result.steps)
        self.update(baseline=evaluations.get(0), final=final)
        return kept

    def update(self, **changes: Any) -> None:
        """Change fields of the run's result, and write result.json."""
        if changes.get("error"):
            changes["error"] = redact(changes["error"])
        self.result = Result.model_validate({**dict(self.result), **changes})
        write_atomically(self.path / RESULT, self.result.model_dump_json(indent=2) + "\n")

    def log_step(self, step: int, metrics: Metrics) -> None:
        """Append a step's metrics to metrics.jsonl."""
        append_row(self.path / METRICS, metrics)
        self.update(steps=step)

    def log_evaluation(self, step: int, evaluation: Evaluation) -> None:
        """Append an evaluation to evals.jsonl, and rank the checkpoints again."""
        append_row(self.path / EVALS, {"step": step, **evaluation.model_dump()})
        self._last_evaluation = {step: evaluation}
        self.checkpoints.scores = read_held_out_scores(self.path)

    def log_drift(self, drift: Drift) -> None:
        """Append a measure of drift to drift.jsonl, and make it the result's."""
        append_row(self.path / DRIFT, drift.model_dump())
        self.update(drift=drift)

    def evaluation_at(self, step: int) -> Evaluation | None:
        """Return the evaluation of `step`, which is the step that the run has reached, if it has one."""
        return self._last_evaluation.get(step)

    def log_episodes(
        self, split: str, step: int, rows: Iterable[dict[str, Any]], keep: int | None = None
    ) -> None:
        """Store a step's episodes, and keep only the latest `keep` steps'. None keeps all."""
        if keep != 0:
            self._episodes.write(split, step, rows)
        if keep is not None:
            self._episodes.prune(split, keep)

    def _read_evaluations(self) -> None:
        last = read_rows(self.path / EVALS)[-1:]
        self._last_evaluation = {row["step"]: Evaluation.model_validate(row) for row in last}
        self.checkpoints.scores = read_held_out_scores(self.path)

    def _record_checkpoint(self, step: int) -> None:
        with suppress(OSError):  # the checkpoint counts even if it took the last of the disk
            self.update(saved_step=step)

    def _reserve(self) -> None:
        (self.root / RESERVE).write_bytes(os.urandom(_RESERVE_BYTES))  # zeros might be compressed away


@contextmanager
def lock_run_folder(path: Path, *, resume: bool, overwrite: bool) -> Iterator[RunFolder]:
    """Lock a run folder against other processes. If no run begins in it, it is left as it was found."""
    if resume and overwrite:
        raise InputError("--resume and --overwrite contradict each other. Choose one.")
    path = path.absolute()
    created = [folder for folder in (path, *path.parents) if not folder.exists()]
    lock = FileLock(path / LOCK, timeout=_LOCK_SECONDS, thread_local=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        names = (file.name for file in path.iterdir() if file.name != BORROWED)
        if not is_run(path) and any(not name.startswith(".") for name in names):
            raise not_a_run_error(path)
        lock.acquire()
    except Timeout:
        raise in_use_error(path) from None
    except OSError as error:
        raise InputError(f"cannot write a run to {path}: {error.strerror}.") from None
    try:
        if is_run(path):
            if not (resume or overwrite):
                raise run_exists_error(path)
            read_record(path / RESULT)  # some other program's result.json does not make this ours to replace
            if resume:
                check_complete(Run(path))
        with _record_diagnosed_errors(path):
            yield RunFolder(path)
    finally:
        if not is_run(path):
            with suppress(OSError):
                (path / LOCK).unlink()
                for folder in created:
                    folder.rmdir()
        lock.release()


def not_a_run_error(place: Path | str) -> InputError:
    """Make the error for a folder that holds other files than a run's."""
    return InputError(f"{place} holds files that are not a run's. Choose another folder with --out.")


def run_exists_error(place: Path | str) -> InputError:
    """Make the error for a folder whose run would be replaced."""
    fix = "Continue it with --resume, replace it with --overwrite, or choose another folder with --out."
    return InputError(f"{place} already holds a run. {fix}")


def in_use_error(place: Path | str, host: str | None = None) -> InputError:
    """Make the error for a folder that another process is training in."""
    where = f" on {host}" if host else ""
    return InputError(f"{place} is in use by another run{where}. Stop that one, or choose another --out.")


def _archive_superseded(run: Path, episodes: Iterable[Path], checkpoints: Iterable[Checkpoint] = ()) -> Path:
    """Copy a run's logs, and the given episode files and checkpoints, to a new folder, and return that."""
    folders = (run / SUPERSEDED / str(number) for number in itertools.count(1))
    (archive := next(folder for folder in folders if not folder.exists())).mkdir(parents=True)
    for name in (METRICS, EVALS):
        if (run / name).exists():
            shutil.copyfile(run / name, archive / name)
    for file in episodes:
        (archive / EPISODES).mkdir(exist_ok=True)
        link_or_copy(file, archive / EPISODES / file.name)
    for folder in (run / EPISODES / IMAGES, *(checkpoint.path for checkpoint in checkpoints)):
        if folder.exists():
            shutil.copytree(folder, archive / folder.relative_to(run), copy_function=link_or_copy)
    return archive


@contextmanager
def _record_diagnosed_errors(path: Path) -> Iterator[None]:
    """Record a diagnosed error, or a full disk, in the run's result.

    A full disk is handled here wherever the write failed, even if that write was the record of a failure.
    """
    try:
        try:
            yield
        finally:
            with suppress(OSError):
                (path / RESERVE).unlink()
    except DiagnosedError as error:
        _record_failure(path, error)
        raise
    except Exception as error:
        if not is_full_disk(error):
            raise
        _record_failure(path, full := _full_disk_error(path, error))
        raise full from error


def _full_disk_error(path: Path, error: Exception) -> DiagnosedError:
    saved = Checkpoints(Run(path).latest.path).kept() if is_run(path) else []
    checkpoint = saved[-1].path if saved else None
    kept = f"The last checkpoint is whole: {checkpoint}." if checkpoint else "There is no checkpoint yet."
    fix = f"Free some space, and go on with: sapwood train {path} --resume"
    return DiagnosedError(FULL_DISK, f"The disk is full ({error}). {kept} {fix}")


def _record_failure(path: Path, error: DiagnosedError) -> None:
    runs = [*Run(path).stages[-1:], Run(path)] if is_run(path) else []
    for run in (run for run in runs if run.result.status != "completed"):
        with suppress(OSError):  # something else may have taken the room
            folder = RunFolder(run.path)
            folder.checkpoints.discard_unfinished()
            folder.result = run.result
            folder.update(status="failed", error=str(error), cause=error.cause)
