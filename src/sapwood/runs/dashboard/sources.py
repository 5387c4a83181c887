"""The folders that the dashboard lists: runs, kept evaluations and recordings."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from sapwood.core.errors import InputError
from sapwood.runs.episodes import EPISODES
from sapwood.runs.files import read_record
from sapwood.runs.kept_evaluations import KEPT_EVALUATION, read_kept_evaluation
from sapwood.runs.listing import RunSummary, find_folders, summarize_runs
from sapwood.runs.results import EVALS, RESULT, STAGES, Run

Kind = Literal["run", "evaluation", "recording"]
_MARKERS: dict[Kind, str] = {"run": RESULT, "evaluation": KEPT_EVALUATION, "recording": "recording.json"}


@dataclass(frozen=True)
class Source:
    """A folder that may have episodes."""

    name: str
    path: Path
    kind: Kind


@dataclass(frozen=True)
class SourceSummary(RunSummary):
    """A folder's entry in the sidebar. Unless it is a run or is damaged, its `status` is its kind."""

    kind: Kind = "run"
    can_be_compared: bool = False
    """It is a kept evaluation, or a run that has been evaluated and stores episodes."""
    outcome: str = ""
    """A kept evaluation's result in one line."""


def find_sources(folders: Mapping[str, Path]) -> dict[str, Source]:
    """Find the runs, kept evaluations and recordings in some folders, by name."""
    found = find_folders(folders, lambda path: _kind_of(path) is not None)
    return {name: Source(name, path, kind) for name, path in found.items() if (kind := _kind_of(path))}


def summarize_sources(sources: Mapping[str, Source]) -> list[SourceSummary]:
    """Summarize the runs and then the others, each with the most recently changed first."""
    runs, others = {}, []
    for name, source in sources.items():
        with suppress(InputError, FileNotFoundError):  # it has just been removed
            if source.kind == "run":
                runs[name] = Run(source.path)
            else:
                others.append(_summary(source))
    others.sort(key=lambda summary: summary.updated, reverse=True)
    of_runs = [
        SourceSummary(**vars(summary), can_be_compared=_can_be_compared(runs[summary.name].path))
        for summary in summarize_runs(runs)
    ]
    return [*of_runs, *others]


def _can_be_compared(run: Path) -> bool:
    return (run / EVALS).exists() and any((run / name).is_dir() for name in (EPISODES, STAGES))


def _kind_of(folder: Path) -> Kind | None:
    return next((kind for kind, marker in _MARKERS.items() if (folder / marker).is_file()), None)


def _summary(source: Source) -> SourceSummary:
    name, kind, marker = source.name, source.kind, source.path / _MARKERS[source.kind]
    updated = datetime.fromtimestamp(marker.stat().st_mtime, UTC).isoformat(timespec="seconds")
    try:
        if kind == "recording":
            return SourceSummary(
                name, kind, updated, subject=str(read_record(marker).get("provider", "")), kind=kind
            )
        kept = read_kept_evaluation(source.path)
    except InputError as error:
        return SourceSummary(name, "damaged", updated, error=str(error), kind=kind)
    reward, outcome = kept.evaluation.reward, "; ".join(kept.evaluation.summaries())
    return SourceSummary(
        name,
        kind,
        updated,
        subject=kept.model,
        final=reward,
        kind=kind,
        can_be_compared=True,
        outcome=outcome,
    )
