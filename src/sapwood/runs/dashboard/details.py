"""What the dashboard shows of a run besides its metrics and episodes. A damaged file hides no other."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from sapwood.core.errors import InputError
from sapwood.runs.episodes import EPISODES
from sapwood.runs.metrics import Row
from sapwood.runs.results import LINEAGE, Result, Run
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
    unreadable: list[str] = field(default_factory=list)
    """What is wrong with each file that could not be read whole."""


def read_details(run: Run) -> RunDetails:
    """Read a run's details, and name the files that are damaged."""
    details, parts = RunDetails(), run.stages or [run]

    @contextmanager
    def noting_damage() -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            details.unreadable.append(str(error))

    with noting_damage():
        details.result = run.result.model_dump(mode="json")
    with noting_damage():
        details.settings = read_settings(run.path)
    with noting_damage():
        details.lineages = [_read_lineage(part.path / LINEAGE, details.unreadable) for part in parts]
    folders = (part.path / EPISODES for part in parts)
    details.episodes_version = " ".join(str(each.stat().st_mtime_ns) for each in folders if each.is_dir())
    return details


def _read_lineage(file: Path, unreadable: list[str]) -> list[Row]:
    rows = []
    for number, line in enumerate(file.read_bytes().splitlines() if file.exists() else (), 1):
        try:
            rows.append(LineageRow.model_validate_json(line).model_dump())
        except ValidationError:
            unreadable.append(f"{file} line {number} is damaged. The other lines are shown.")
    return rows
