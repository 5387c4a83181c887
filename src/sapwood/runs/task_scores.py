"""Each held-out task's rewards, as read from the episodes of a run or of a kept evaluation."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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

_LABEL_CHARACTERS, _SHORT_OPENING = 200, 30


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


ScoredTasks = Mapping[tuple[str, int], TaskResult]
"""The tasks that have a score, by the hash of their content and the number of earlier copies."""


@dataclass(frozen=True)
class TaskScores:
    """One model's results on its held-out sets."""

    name: str
    description: str
    step: int | None
    episodes: Path
    """The file of the episodes."""
    sets: Mapping[str | None, ScoredTasks]
    """Each held-out set's tasks, by its name."""
    failure_reward: float | None
    grader: str | None
    """The fingerprint of the reward."""
    notes: Sequence[str] = ()
    """Reasons to doubt the scores on the first set."""

    def only(self, eval_set: str | None) -> "TaskScores":
        """Return the scores on the set of that name alone, or on the first."""
        first = next(iter(self.sets))
        if (eval_set := eval_set or first) not in self.sets:
            names = [*filter(None, self.sets)]
            hint = suggest(str(eval_set), names) if names else "Its only set has no name."
            raise InputError(f'{self.name} has no held-out set "{eval_set}". {hint}')
        return replace(
            self, sets={eval_set: self.sets[eval_set]}, notes=self.notes if eval_set == first else ()
        )


def kept_scores(folder: Path, name: str) -> TaskScores:
    """Read a kept evaluation's scores."""
    kept = read_kept_evaluation(folder)
    file = episode_file(folder, "eval", kept.step)
    sets, failure_reward = _read_sets(file, name), kept.evaluation.failure_reward
    return TaskScores(
        name, kept.model, kept.step or None, file, sets, failure_reward, kept.reward_fingerprint
    )


def run_scores(run: Run, step: int, name: str) -> TaskScores:
    """Read the scores that a run kept of a step. With stages, steps count from the first stage's start."""
    for row in read_rows(run.path / EVALS):
        stage = run.stages[row["stage"]] if run.stages else run
        file = episode_file(stage.path, "eval", row["stage_step"] if run.stages else row["step"])
        if row["step"] == step and file.exists():
            sets, grader = _read_sets(file, name), stage.result.reward_fingerprint
            description = f"step {step}" if step else "before training"
            return TaskScores(name, description, step, file, sets, row.get("failure_reward"), grader)
    raise NotEvaluatedError(f"{name} has kept no held-out episodes of step {step}.")


def _read_sets(file: Path, name: str) -> dict[str | None, ScoredTasks]:
    sets: dict[str | None, dict[int, tuple[str, TaskResult]]] = {}
    for number, line in enumerate(_lines(file), 1):
        try:
            row = json.loads(line)
            results = sets.setdefault(row.get("eval_set"), {})
            if "task_hash" not in row:
                raise NotEvaluatedError(f"{name} is from a release that did not keep its held-out tasks.")
            if (index := row["task_index"]) not in results:
                results[index] = row["task_hash"], TaskResult(index, row.get("task"), _text(row))
            if row["reward"] is not None:
                results[index][1].rewards.append(float(row["reward"]))
            elif row["failure"] and Failure(**row["failure"]).is_penalized:
                results[index][1].rewards.append(None)
        except NotEvaluatedError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError):
            raise damaged_line_error(file, number) from None
    if not sets:
        raise NotEvaluatedError(f"{file} holds no episodes.")
    return {key: _by_content([results[index] for index in sorted(results)]) for key, results in sets.items()}


def _by_content(results: Sequence[tuple[str, TaskResult]]) -> ScoredTasks:
    """Key a set's tasks by their hashes, and cut from their labels the instructions that all begin with."""
    labels = [result.label for _, result in results if result.label]
    opening = os.path.commonprefix(labels).rpartition(" ")[0] if len({*labels}) > 1 else ""  # noqa: RUF071
    copies: Counter[str] = Counter()
    tasks = {}
    for task_hash, result in results:
        label = result.label
        if not label:
            label = json.dumps(result.task or {}, ensure_ascii=False)
        elif len(opening) > _SHORT_OPENING:
            label = f"...{label.removeprefix(opening)}"
        if result.rewards:
            tasks[task_hash, copies[task_hash]] = replace(result, label=label[:_LABEL_CHARACTERS])
        copies[task_hash] += 1
    return tasks


def _lines(file: Path) -> Iterator[bytes]:
    try:
        with file.open("rb") as lines:
            yield from lines
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}.") from None


def _text(row: Mapping[str, Any]) -> str:
    """Return the last thing that the user said before the first reply, on one line."""
    opening = row["calls"][0]["messages"] if row.get("calls") else []
    said = [text_of(message["content"]) for message in opening if message["role"] == "user"]
    return " ".join(said[-1].split()) if said else ""
