"""A kept evaluation: the folder that `sapwood eval --out` writes, with its result and its episodes."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sapwood.core.errors import InputError
from sapwood.runs.checkpoint_rule import ChosenCheckpoint
from sapwood.runs.episodes import EpisodeFiles
from sapwood.runs.evaluations import Evaluation, Record, Text
from sapwood.runs.files import read_record, write_record

KEPT_EVALUATION = "evaluation.json"


class KeptEvaluation(Record):
    """The content of evaluation.json."""

    model: Text
    """The model that was evaluated, in words."""
    step: int = 0
    """The step of its checkpoint, or 0 if it is not a run's."""
    checkpoint: Text | None = None
    reward_fingerprint: str
    evaluation: Evaluation


@dataclass(frozen=True)
class EvaluationOutput:
    """An evaluation that has just been made, with all that is needed to keep it."""

    evaluation: Evaluation
    chosen: ChosenCheckpoint | None
    model: str
    """The name of the base model, of an endpoint's model, or of a classic policy's algorithm."""
    reward_fingerprint: str
    episodes: Iterable[dict[str, Any]]
    """The transcripts, if they are to be kept. They may be read only once."""

    def write(self, folder: Path) -> None:
        """Write the episodes and the result into an empty folder."""
        chosen = self.chosen
        kept = KeptEvaluation(
            model=f"{self.model}, {chosen.name}" if chosen else self.model,
            step=chosen.step if chosen else 0,
            checkpoint=str(chosen.path) if chosen else None,
            reward_fingerprint=self.reward_fingerprint,
            evaluation=self.evaluation,
        )
        EpisodeFiles(folder).write("eval", kept.step, ({"step": kept.step, **row} for row in self.episodes))
        write_record(folder / KEPT_EVALUATION, kept.model_dump(mode="json"))


def is_kept_evaluation(path: str | os.PathLike[str]) -> bool:
    """Tell whether a folder is a kept evaluation."""
    return (Path(path) / KEPT_EVALUATION).is_file()


def read_kept_evaluation(folder: Path) -> KeptEvaluation:
    """Read a kept evaluation's result."""
    try:
        return KeptEvaluation.model_validate(read_record(folder / KEPT_EVALUATION))
    except ValidationError:
        raise InputError(f"{folder / KEPT_EVALUATION} is not an evaluation's result.") from None
