"""A run's result, the names of its files, and `Run`, which reads a run folder."""

import itertools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from sapwood.core.errors import InputError
from sapwood.runs.checkpoints import Checkpoint, Checkpoints, HeldOutScore
from sapwood.runs.drift import Drift
from sapwood.runs.evaluations import Evaluation, Record, Text, score_evaluations
from sapwood.runs.files import FORMAT, read_record, read_rows

RESULT, METRICS, EVALS = "result.json", "metrics.jsonl", "evals.jsonl"
LINEAGE, SCHEDULE = "population.jsonl", "schedule.json"
STAGES = "stages"
LIVE_TRAFFIC = "live traffic"
"""What an online-learning run records in place of the fingerprint of its tasks."""
TOLERATED_LEAK = 0.01
"""The share of the held-out tasks that may also be training tasks without a remark."""
# Reasons for a step's `skipped` that the doctor knows.
ALL_CUT_OFF, ALL_TOO_LONG = "every episode was cut off", "every row is too long"
ONLY_FROZEN = "only frozen roles called the model"
Metrics = dict[str, float | int | str | None]
Status = Literal["prepared", "running", "completed", "interrupted", "failed"]


class Result(Record):
    """The content of result.json: how a run stands, and its evaluations before and after training."""

    format: int = FORMAT
    status: Status = "running"
    steps: int = 0
    baseline: Evaluation | None = None
    final: Evaluation | None = None
    drift: Drift | None = None
    """The latest measure of how far the model has moved on general prompts."""
    stop_reason: Text | None = None
    """Why a callback or early stopping ended the run."""
    error: Text | None = None
    cause: str | None = None
    """The code of the finding that the error stands for, if there is one."""
    shared_tasks: tuple[int, int] | None = None
    """How many of the held-out tasks this stage or an earlier one trains on, and out of how many."""
    skipped_tasks: dict[str, int] = Field(default_factory=dict)
    """How many bad rows `tasks.skip_bad_rows` left out of each split."""
    tasks_fingerprint: str = ""
    base_checksum: str | None = None
    """The checksum of the base model's weights, if they are in a folder."""
    evaluation_fingerprint: str | None = None
    """A checksum of all that decides a score besides the weights, such as the reward's code."""
    reward_fingerprint: str | None = None
    """A checksum of the reward alone, which is the same for other models that are graded alike."""
    graded_since: int = 0
    """The training rewards up to this step were given under another `evaluation_fingerprint`."""
    saved_step: int | None = None
    """The step of the last checkpoint that was written."""
    is_named_after_project: bool = False
    """The run began as `<project>/runs/<project>-<number>`, and so is found if the project is renamed."""
    stages: tuple["Result", ...] = ()
    """The results of the stages that have begun."""


@dataclass(frozen=True)
class Run:
    """A run folder, with its result, metrics and checkpoints. The properties read the files as they are now.

    Args:
        path: The folder that `sapwood.train` or `sapwood train` wrote.

    Raises:
        InputError: If the folder holds no run.
    """

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path).expanduser())
        if not is_run(self.path):
            raise InputError(f"{self.path} is not a run folder: it has no {RESULT}.")

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def result(self) -> Result:
        """The run's status, its step count, and its baseline and final evaluations."""
        try:
            return Result.model_validate(read_record(self.path / RESULT))
        except ValidationError:
            raise InputError(f"{self.path / RESULT} is not a run's result.") from None

    @property
    def metrics(self) -> list[Metrics]:
        """The metrics of each training step, in order."""
        return read_rows(self.path / METRICS)

    @property
    def checkpoint(self) -> Path | None:
        """The latest whole checkpoint: a PEFT adapter, or a transformers model after full fine-tuning."""
        latest = Checkpoints(self.latest.path).latest()
        return latest.path if latest else None

    @property
    def best(self) -> Path | None:
        """The kept checkpoint with the best held-out result, or else the latest.

        With stages it is of the latest, since their results need not be comparable.
        """
        if not (best := best_checkpoint(self.latest.path)):
            return None
        best.verify()
        return best.path

    @property
    def stages(self) -> list["Run"]:
        """The runs of the stages that have begun."""
        folders = (self.path / STAGES / str(number) for number in itertools.count())
        return [*map(Run, itertools.takewhile(is_run, folders))]

    @property
    def latest(self) -> "Run":
        """The stage that has the latest weights, or else the run itself."""
        return next((stage for stage in reversed(self.stages) if Checkpoints(stage.path).kept()), self)


def best_checkpoint(run: Path) -> Checkpoint | None:
    """Select a run's or a stage's checkpoint as `Run.best` does, without the slow check of its files."""
    checkpoints = Checkpoints(run)
    checkpoints.scores = read_held_out_scores(run)
    return next(iter(checkpoints.best() or reversed(checkpoints.kept())), None)


def read_held_out_scores(run: Path) -> dict[int, HeldOutScore]:
    """Read the held-out score of each step that a run has evaluated."""
    return score_evaluations(read_rows(run / EVALS))


def is_run(path: str | os.PathLike[str]) -> bool:
    """Tell whether a folder is a run's."""
    return (Path(path).expanduser() / RESULT).is_file()
