"""A run folder held for writing: who may write to it, and what is written."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sapwood.contracts.errors import InputError
from sapwood.manifest.loading import RUN_MANIFEST
from sapwood.runs.checkpoints import Checkpoints
from sapwood.runs.files import append_row, json_lines, read_record, read_rows, write_atomically
from sapwood.runs.image_store import ImageStore
from sapwood.runs.results import (
    EVALS,
    LINEAGE,
    METRICS,
    RESULT,
    SCHEDULE,
    STAGES,
    Evaluation,
    Metrics,
    Result,
    Run,
    is_run,
)

LOCK, LOG = ".lock", "run.log"
TRAINER = "trainer"
"""The folder of verl's or slime's own files."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = self.root = path
        """For a stage, `root` is the whole run's."""
        self.checkpoints = Checkpoints(path)
        self.result = Result()
        self._last_evaluation: dict[int, Evaluation] = {}

    def start(self, fingerprint: str) -> None:
        """Begins a new run, in place of any that is here. Files that are not a run's stay."""
        # Checkpoints go first: a crash in between must not leave them to be resumed as the new run's.
        # Stages are resumed only under a manifest.
        if (self.path / STAGES).exists():
            (self.path / RUN_MANIFEST).unlink(missing_ok=True)
        for folder in ("checkpoints", "episodes", STAGES, TRAINER):
            if (self.path / folder).exists():
                shutil.rmtree(self.path / folder)
        for name in (RUN_MANIFEST, METRICS, EVALS, LOG, LINEAGE, SCHEDULE):
            (self.path / name).unlink(missing_ok=True)
        self.result, self._last_evaluation = Result(tasks_fingerprint=fingerprint), {}
        self.update()

    def rewind(self, step: int) -> None:
        """Forgets all that came after a step."""
        self.result = Run(self.path).result
        self.checkpoints.discard_unfinished()
        for name in (METRICS, EVALS):
            rows = [row for row in read_rows(self.path / name) if row["step"] <= step]
            write_atomically(self.path / name, json_lines(rows))
        last = read_rows(self.path / EVALS)[-1:]
        self._last_evaluation = {row["step"]: Evaluation.model_validate(row) for row in last}
        for file in self.path.glob("episodes/*-*.jsonl"):
            number = file.stem.rpartition("-")[2]
            if number.isdecimal() and int(number) > step:
                file.unlink()
        self.update(status="running", steps=step, final=None, error=None)

    def update(self, **changes: Any) -> None:
        self.result = self.result.model_copy(update=changes)
        write_atomically(self.path / RESULT, self.result.model_dump_json(indent=2) + "\n")

    def log_step(self, step: int, metrics: Metrics) -> None:
        append_row(self.path / METRICS, metrics)
        self.update(steps=step)

    def log_evaluation(self, step: int, evaluation: Evaluation) -> None:
        append_row(self.path / EVALS, {"step": step, **evaluation.model_dump()})
        self._last_evaluation = {step: evaluation}

    def evaluation_at(self, step: int) -> Evaluation | None:
        """`step` is the one that the run has reached."""
        return self._last_evaluation.get(step)

    def log_episodes(self, split: str, step: int, rows: Iterable[dict[str, Any]]) -> None:
        (self.path / "episodes").mkdir(exist_ok=True)
        rows = map(ImageStore(self.path / "episodes").without_data, rows)
        write_atomically(self.path / "episodes" / f"{split}-{step:06d}.jsonl", json_lines(rows))


@contextmanager
def claim(path: Path, *, resume: bool, overwrite: bool) -> Iterator[RunFolder]:
    """Holds the folder against other processes. If no run begins in it, it is left as it was found."""
    if resume and overwrite:
        raise InputError("--resume and --overwrite contradict each other. Choose one.")
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    lock = FileLock(path / LOCK, timeout=0, thread_local=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        if not is_run(path) and any(not file.name.startswith(".") for file in path.iterdir()):
            raise InputError(f"{path} holds files that are not a run's. Choose another folder with --out.")
        lock.acquire()
    except Timeout:
        raise InputError(
            f"{path} is in use by another run. Stop that one, or choose another --out."
        ) from None
    except OSError as error:
        raise InputError(f"cannot write a run to {path}: {error.strerror}.") from None
    try:
        if is_run(path):
            if not (resume or overwrite):
                raise InputError(
                    f"{path} already holds a run. Continue it with --resume, replace it with --overwrite, "
                    "or choose another folder with --out."
                )
            read_record(path / RESULT)  # some other program's result.json does not make this ours to replace
        yield RunFolder(path)
    finally:
        if not is_run(path):
            with suppress(OSError):
                (path / LOCK).unlink()
                for folder in made:
                    folder.rmdir()
        lock.release()


def numbered_folder(name: str, *, latest: bool) -> Path:
    """`runs/<name>-N`: the next free one, or the last that was used."""
    names = (path.name.rpartition("-") for path in Path("runs").glob("*"))
    last = max((int(number) for stem, _, number in names if stem == name and number.isdecimal()), default=0)
    return Path("runs") / f"{name}-{last if latest and last else last + 1}"
