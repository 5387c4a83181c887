"""Finding the runs in some folders, and summarizing each for `sapwood runs` and the dashboard."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sapwood.core.errors import InputError
from sapwood.runs.default_folder import DEFAULT_FOLDER
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.results import RESULT, Run, is_run
from sapwood.runs.s3.cache import download_run
from sapwood.runs.saved_manifest import FlatSettings, read_settings
from sapwood.runs.status import STOPPED, current_status, resume_command

_MAX_DEPTH = 3
_STAGE = re.compile(r"^stages\.[0-9]+\.")


@dataclass(frozen=True)
class RunSummary:
    """One run's row in a listing."""

    name: str
    status: str
    """That of its result, `stopped` if it was killed, or `damaged`."""
    updated: str
    algorithm: str = ""
    subject: str = ""
    """The model, or a classic run's environment or data."""
    steps: int = 0
    measure: str = "reward"
    """Whether `baseline` and `final` are a reward or a loss."""
    baseline: float | None = None
    final: float | None = None
    error: str | None = None
    resume: str | None = None
    """The command that goes on with a run that was stopped or interrupted."""
    caveats: str = ""
    """What stands beside `baseline` and `final`, such as how many episodes were lost."""


def resolve_folders(places: Sequence[str], *, skip: Sequence[str]) -> dict[str, Path]:
    """Return the local folder of each path or URL.

    With none, it is the working folder if that is a run, and otherwise `runs`.
    """
    if not places:
        return {".": Path()} if is_run(".") else {DEFAULT_FOLDER: Path(DEFAULT_FOLDER)}
    folders = {place: download_run(place, skip=skip) for place in places}
    for place, folder in folders.items():
        if not os.path.isdir(folder):  # noqa: PTH112 (it does not raise on an impossible name)
            raise InputError(f"there is no folder {place}. Name a run's, or one that holds runs.")
    return folders


def find_runs(folders: Mapping[str, Path]) -> dict[str, Run]:
    """Find the runs in some folders, by name."""
    runs = {}
    for name, path in find_folders(folders, is_run).items():
        with suppress(InputError):  # it has just been removed
            runs[name] = Run(path)
    return runs


def find_folders(folders: Mapping[str, Path], is_wanted: Callable[[Path], bool]) -> dict[str, Path]:
    """Find the wanted folders within some, each named by its relative path, or more if names would clash."""
    found = [
        (place, path, path.relative_to(top))
        for place, top in folders.items()
        for path in _folders_in(top, _MAX_DEPTH, is_wanted)
    ]
    names = [str(within) if within.name else path.resolve().name for _, path, within in found]
    if len({*names}) < len(names):
        names = [f"{place.rstrip('/')}/{within}".removesuffix("/.") for place, _, within in found]
    printable = (os.fsencode(name).decode(errors="backslashreplace") for name in names)
    return {name: path for name, (_, path, _) in zip(printable, found, strict=True)}


def summarize_runs(runs: Mapping[str, Run]) -> list[RunSummary]:
    """Summarize runs, the most recently changed first."""
    found = []
    for name, run in runs.items():
        with suppress(FileNotFoundError):
            found.append(((changed := (run.path / RESULT).stat().st_mtime), _summary(name, run, changed)))
    return [summary for _, summary in sorted(found, key=lambda entry: -entry[0])]


def _folders_in(folder: Path, depth: int, is_wanted: Callable[[Path], bool]) -> Iterator[Path]:
    with suppress(OSError):
        if is_wanted(folder):
            yield folder
        elif depth:
            for inner in sorted(path for path in folder.iterdir() if path.is_dir() and path.name[0] != "."):
                yield from _folders_in(inner, depth - 1, is_wanted)


def _summary(name: str, run: Run, changed: float) -> RunSummary:
    updated = datetime.fromtimestamp(changed, UTC).isoformat(timespec="seconds")
    try:
        status, result, settings = current_status(run), run.result, read_settings(run.path)
        resume = resume_command(run) if status in (STOPPED, "interrupted") else None
    except InputError as error:
        return RunSummary(name, "damaged", updated, error=str(error))
    baseline, final = result.baseline or Evaluation(), result.final or Evaluation()
    measure = "loss" if (result.final or baseline).rows is not None else "reward"
    scores = getattr(baseline, measure), getattr(final, measure)
    ends = {"baseline": baseline.caveats(), "final": final.caveats()}
    caveats = "; ".join(f"{end}: {words.removeprefix(', ')}" for end, words in ends.items() if words)
    (algorithm, subject), steps = _algorithm_and_subject(settings), result.steps
    return RunSummary(
        name, status, updated, algorithm, subject, steps, measure, *scores, result.error, resume, caveats
    )


def _algorithm_and_subject(settings: FlatSettings) -> tuple[str, str]:
    def named(key: str) -> list[str]:
        return [str(setting) for full_key, setting in settings.items() if _STAGE.sub("", full_key) == key]

    algorithm = ", ".join(named("algorithm.name"))
    size = "".join(f" x{members}" for members in named("population.size")[-1:])
    subject = [*named("model.name"), *named("env.name"), *named("data.name"), ""][0]
    return algorithm + size, Path(subject).name if subject.startswith(("/", ".")) else subject
