"""What the dashboard shows of a folder besides its metrics and episodes. A damaged file hides no other."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from sapwood.core.errors import InputError
from sapwood.runs.checkpoint_rule import describe_checkpoint
from sapwood.runs.dashboard.episode_search import MISSHAPEN, StageEpisodes, episodes_by_stage
from sapwood.runs.dashboard.sources import Source
from sapwood.runs.episodes import EPISODES, stored_steps
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.kept_evaluations import read_kept_evaluation
from sapwood.runs.metrics import Row
from sapwood.runs.results import LINEAGE, Result, Run, best_checkpoint
from sapwood.runs.saved_manifest import FlatSettings, read_settings


class LineageRow(BaseModel):
    """One member of a population, at one generation."""

    generation: NonNegativeInt
    done: int
    member: NonNegativeInt
    score: float | None
    episodes: int | None = None
    is_leader: bool
    parent: int | None
    settings: dict[str, Any]


@dataclass
class RunDetails:
    """The parts of a run that could be read."""

    result: Row = field(default_factory=lambda: Result().model_dump(mode="json"))
    settings: FlatSettings = field(default_factory=dict)
    episodes_version: str = ""
    """Changes whenever episodes are stored or removed, and is empty if there have been none."""
    lineages: list[list[Row]] = field(default_factory=list)
    """Each stage's, or the run's own."""
    evaluated_steps: list[int] = field(default_factory=list)
    """The steps whose held-out episodes are stored."""
    eval_sets: list[str] = field(default_factory=list)
    """The names of the held-out sets, if they have any."""
    checkpoint: Row | None = None
    """The checkpoint that the run stands for: its `step` in the whole run, `reason` and `is_doubtful`."""
    unreadable: list[str] = field(default_factory=list)
    """What is wrong with each file that could not be read whole."""


def read_details(source: Source) -> RunDetails:
    """Read a folder's details, and name the files that are damaged."""
    details, stages = RunDetails(), [StageEpisodes(source.path, 0)]

    @contextmanager
    def noting_damage() -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            details.unreadable.append(str(error))

    with noting_damage():
        stages = episodes_by_stage(source.path)
        folders = (stage.run / EPISODES for stage in stages)
        details.episodes_version = " ".join(str(each.stat().st_mtime_ns) for each in folders if each.is_dir())
        stored = (
            (split, stage.steps_before + step) for stage in stages for split, step in stored_steps(stage.run)
        )
        details.evaluated_steps = sorted({step for split, step in stored if split == "eval"})
    if source.kind == "evaluation":
        with noting_damage():
            details.eval_sets = _set_names([read_kept_evaluation(source.path).evaluation])
    if source.kind == "run":
        with noting_damage():
            details.result = (result := Run(source.path).result).model_dump(mode="json")
            parts = result.stages or [result]
            for part, stage in zip(parts, stages, strict=False):
                if part.drift and result.drift:  # a stage counts its own steps
                    details.result["drift"]["step"] = stage.steps_before + part.drift.step
            details.eval_sets = _set_names(end for part in parts for end in (part.baseline, part.final))
        with noting_damage():
            details.settings = read_settings(source.path)
        with noting_damage():
            details.lineages = [_read_lineage(stage.run / LINEAGE, details.unreadable) for stage in stages]
        with suppress(InputError, *MISSHAPEN):  # the curves name a damaged log of evaluations
            details.checkpoint = _standing_checkpoint(stages)
    return details


def _set_names(evaluations: Iterable[Evaluation | None]) -> list[str]:
    return [*{name: None for each in evaluations if each and each.name for name in each.by_name()}]


def _standing_checkpoint(stages: list[StageEpisodes]) -> Row | None:
    """Describe the checkpoint that the run stands for, with its step in the whole run."""
    for stage in reversed(stages):
        if best := best_checkpoint(stage.run):
            chosen = describe_checkpoint(best.path, suggest=False)
            step = stage.steps_before + chosen.step
            reason = chosen.reason if step == chosen.step else f"step {step}, which is {chosen.reason}"
            return {"step": step, "reason": reason, "is_doubtful": chosen.is_doubtful}
    return None


def _read_lineage(file: Path, unreadable: list[str]) -> list[Row]:
    rows = []
    for number, line in enumerate(file.read_bytes().splitlines() if file.exists() else (), 1):
        try:
            rows.append(LineageRow.model_validate_json(line).model_dump())
        except ValidationError:
            unreadable.append(f"{file} line {number} is damaged. The other lines are shown.")
    return rows
