"""Each held-out task's rewards, as read from the episodes of a run or of a kept evaluation."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from sapwood.core.episodes import Failure
from sapwood.core.errors import InputError, suggest
from sapwood.core.messages import text_of
from sapwood.runs.episodes import episode_file
from sapwood.runs.files import damaged_line_error, read_rows
from sapwood.runs.kept_evaluations import read_kept_evaluation
from sapwood.runs.results import EVALS, Run

_LABEL_CHARACTERS = 200


class NotEvaluatedError(InputError):
    """A run has not kept the held-out episodes of some step."""


@dataclass(frozen=True)
class TaskResult:
    """One model's episodes on one task."""

    index: int
    """The task's position among the held-out tasks."""
    task: dict[str, Any] | None
    label: str
    rewards: list[float | None] = field(default_factory=list)
    """Each episode's reward, or None if it failed. Lost episodes are left out."""

    def mean_reward(self, failure_reward: float) -> float:
        """Compute the mean reward of the episodes."""
        return fmean(failure_reward if reward is None else reward for reward in self.rewards)


@dataclass(frozen=True)
class TaskScores:
    """One model's results on a set of held-out tasks."""

    name: str
    description: str
    step: int | None
    episodes: Path
    """The file of the episodes."""
    tasks: Mapping[tuple[str, int], TaskResult]
    """The tasks that have a score, by the hash of their content and the number of earlier copies."""
    failure_reward: float | None
    grader: str | None
    """The fingerprint of the reward."""
    notes: Sequence[str] = ()


def kept_scores(folder: Path, name: str, held_out: str | None = None) -> TaskScores:
    """Read a kept evaluation's scores on the held-out set of that name, or on its first."""
    kept = read_kept_evaluation(folder)
    file = episode_file(folder, "eval", kept.step)
    tasks, failure_reward = _read_tasks(file, name, held_out), kept.evaluation.failure_reward
    return TaskScores(
        name, kept.model, kept.step or None, file, tasks, failure_reward, kept.reward_fingerprint
    )


def run_scores(run: Run, step: int, name: str, held_out: str | None = None) -> TaskScores:
    """Read the scores that a run kept of a step. With stages, steps count from the first stage's start."""
    for row in read_rows(run.path / EVALS):
        stage = run.stages[row["stage"]] if run.stages else run
        file = episode_file(stage.path, "eval", row["stage_step"] if run.stages else row["step"])
        if row["step"] == step and file.exists():
            tasks, grader = _read_tasks(file, name, held_out), stage.result.reward_fingerprint
            description = f"step {step}" if step else "before training"
            return TaskScores(name, description, step, file, tasks, row.get("failure_reward"), grader)
    raise NotEvaluatedError(f"{name} has kept no held-out episodes of step {step}.")


def _read_tasks(file: Path, name: str, held_out: str | None) -> dict[tuple[str, int], TaskResult]:
    results: dict[int, tuple[str, TaskResult]] = {}
    sets: dict[str | None, None] = {}
    for number, line in enumerate(_lines(file), 1):
        try:
            row = json.loads(line)
            sets[row.get("eval_set")] = None
            if row.get("eval_set") not in (None, held_out or next(iter(sets))):
                continue
            if "task_hash" not in row:
                raise NotEvaluatedError(f"{name} is from a release that did not keep its held-out tasks.")
            if (index := row["task_index"]) not in results:
                results[index] = row["task_hash"], TaskResult(index, row.get("task"), _label(row))
            if row["reward"] is not None:
                results[index][1].rewards.append(float(row["reward"]))
            elif row["failure"] and Failure(**row["failure"]).is_penalized:
                results[index][1].rewards.append(None)
        except NotEvaluatedError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError):
            raise damaged_line_error(file, number) from None
    if held_out and not results:
        raise InputError(f'{name} has no held-out set "{held_out}". {suggest(held_out, [*map(str, sets)])}')
    copies: Counter[str] = Counter()
    tasks = {}
    for _, (task_hash, result) in sorted(results.items()):
        if result.rewards:
            tasks[task_hash, copies[task_hash]] = result
        copies[task_hash] += 1
    return tasks


def _lines(file: Path) -> Iterator[bytes]:
    try:
        with file.open("rb") as lines:
            yield from lines
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}.") from None


def _label(row: Mapping[str, Any]) -> str:
    """Return the last thing that the user said before the first reply, or else the task's fields."""
    opening = row["calls"][0]["messages"] if row.get("calls") else []
    said = [text_of(message["content"]) for message in opening if message["role"] == "user"]
    text = said[-1] if said else json.dumps(row.get("task") or {}, ensure_ascii=False)
    return " ".join(text.split())[:_LABEL_CHARACTERS]
