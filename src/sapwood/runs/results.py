"""What a run reports, and reading it back."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from sapwood.contracts.errors import InputError
from sapwood.runs.checkpoints import Checkpoints, Merit
from sapwood.runs.files import FORMAT, encodable, read_record, read_rows

RESULT, METRICS, EVALS = "result.json", "metrics.jsonl", "evals.jsonl"
LINEAGE, SCHEDULE = "population.jsonl", "schedule.json"
STAGES = "stages"
# Reasons for a step's `skipped` that the diagnosis knows.
ALL_CUT_OFF, ALL_TOO_LONG = "every episode was cut off", "every row is too long"
ONLY_FROZEN = "only frozen roles called the model"
Metrics = dict[str, float | int | str | None]
Status = Literal["prepared", "running", "completed", "interrupted", "failed"]
_Text = Annotated[str, BeforeValidator(encodable)]
"""What a model or a grader may have written."""


class _Record(BaseModel):
    """Reads as `record.reward`, or like the JSON that it is stored as: `record["reward"]`."""

    model_config = ConfigDict(frozen=True)

    def __getitem__(self, key: str) -> object:
        return self.model_dump(mode="json")[key]


class Evaluation(_Record):
    reward: float | None = None
    """The mean over tasks, or None if no episode could be scored."""
    interval: tuple[float, float] | None = None
    """A 95% confidence interval for the mean."""
    episodes: int = 0
    failed_episodes: int = 0
    parts: dict[_Text, float] = {}
    roles: dict[_Text, float | None] = {}
    """Each role's mean reward, if the agent has roles."""
    pass_at: dict[int, float | None] = {}
    """For each k, the chance that at least one of k episodes on a task passes."""
    pass_at_tasks: dict[int, int] = {}
    """For each k, the tasks that had k scored episodes. The others cannot count toward pass@k."""
    rows: int | None = None
    """In place of episodes: the demonstrations or preferences on which the next three were measured."""
    loss: float | None = None
    accuracy: float | None = None
    margin: float | None = None

    def summary(self) -> str:
        if self.rows is not None:
            ranked = f", accuracy {self.accuracy:.3f}" if self.accuracy is not None else ""
            return f"loss {_figure(self.loss)}{ranked} over {self.rows} rows"
        interval = " (95% interval {:.3f} to {:.3f})".format(*self.interval) if self.interval else ""
        failed = f", {self.failed_episodes} failed" if self.failed_episodes else ""
        roles = ", ".join(f"{role} {_figure(reward)}" for role, reward in self.roles.items())
        whole = f"reward {_figure(self.reward)}{interval} over {self.episodes} episodes{failed}"
        return "; ".join(filter(None, [whole, roles, self._passes()]))

    def _passes(self) -> str:
        if len(self.pass_at) < 2:
            return ""
        tasks = self.episodes // max(self.pass_at)
        notes = {
            k: f" ({count} of {tasks} tasks)" for k, count in self.pass_at_tasks.items() if count < tasks
        }
        return ", ".join(f"pass@{k} {_figure(rate)}{notes.get(k, '')}" for k, rate in self.pass_at.items())


def _figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


class Result(_Record):
    format: int = FORMAT
    status: Status = "running"
    steps: int = 0
    baseline: Evaluation | None = None
    final: Evaluation | None = None
    error: _Text | None = None
    cause: str | None = None
    """The code of the finding that the error stands for, if there is one."""
    shared_tasks: tuple[int, int] | None = None
    """How many of the held-out tasks are also training tasks, and out of how many."""
    tasks_fingerprint: str = ""
    stages: tuple["Result", ...] = ()
    """Those that have begun."""


@dataclass(frozen=True)
class Run:
    """A run folder. Its properties read the files as they are now."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path).expanduser())
        if not is_run(self.path):
            raise InputError(f"{self.path} is not a run folder: it has no {RESULT}.")

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def result(self) -> Result:
        try:
            return Result.model_validate(read_record(self.path / RESULT))
        except ValidationError:
            raise InputError(f"{self.path / RESULT} is not a run's result.") from None

    @property
    def metrics(self) -> list[Metrics]:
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
        run = self.latest
        checkpoints = Checkpoints(run.path)
        checkpoints.merits = read_merits(run.path)
        if not (ranked := checkpoints.best()):
            return run.checkpoint
        ranked[0].verify()
        return ranked[0].path

    @property
    def stages(self) -> list["Run"]:
        """Those that have begun."""
        folders = (self.path / STAGES / str(number) for number in itertools.count())
        return [*map(Run, itertools.takewhile(is_run, folders))]

    @property
    def latest(self) -> "Run":
        """The stage that has the latest weights, or else the run itself."""
        return next((stage for stage in reversed(self.stages) if stage.checkpoint), self)


def read_merits(run: Path) -> dict[int, Merit]:
    return {row["step"]: merit for row in read_rows(run / EVALS) if (merit := merit_of(row))}


def merit_of(evaluation: Mapping[str, Any]) -> Merit | None:
    if evaluation.get("reward") is not None:
        return True, evaluation["reward"]
    return None if evaluation.get("loss") is None else (False, -evaluation["loss"])


def is_run(path: str | os.PathLike[str]) -> bool:
    return (Path(path).expanduser() / RESULT).is_file()
