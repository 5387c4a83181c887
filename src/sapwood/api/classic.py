"""Training, evaluating and loading classic runs, for Python and the command line alike."""

from pathlib import Path
from typing import TYPE_CHECKING

from sapwood.api.trained import Overrides, run_of
from sapwood.contracts.errors import InputError
from sapwood.manifest.classic import ClassicManifest
from sapwood.manifest.loading import RUN_MANIFEST, Source, load_classic
from sapwood.runs.checkpoints import MARKER, Checkpoint
from sapwood.runs.folder import claim
from sapwood.runs.progress import open_display
from sapwood.runs.results import Evaluation, Run, is_run
from sapwood.runs.saved_manifest import check_nothing_from_python
from sapwood.training.interrupts import signals_deferred

if TYPE_CHECKING:
    from sapwood.classic.actor import Actor


def find_classic(source: Source, overrides: Overrides) -> tuple[ClassicManifest, Path | None] | None:
    """The settings, and the checkpoint if it is a run or a checkpoint. None for a language model."""
    named = None
    if isinstance(source, str | Path) and (Path(source).expanduser() / MARKER).exists():
        named = Path(source).expanduser().resolve()
        if not is_run(source := named.parent.parent):
            return None
    if (manifest := load_classic(source, *overrides)) is None:
        return None
    if named:
        Checkpoint(named, 0).verify()
    elif (run := run_of(source)) and not (named := run.checkpoint):
        raise InputError(f"{run.path} has no checkpoint yet.")
    return manifest, named


def train(manifest: ClassicManifest, path: Path, *, resume: bool, overwrite: bool, quiet: bool) -> Run:
    check_nothing_from_python(manifest)
    with open_display(quiet) as display, claim(path, resume=resume, overwrite=overwrite) as folder:
        from sapwood.classic import jobs

        with signals_deferred() as stopping:
            jobs.train(manifest, folder, resume, display, stopping)
    return Run(path.absolute())


def evaluate(manifest: ClassicManifest, checkpoint: Path | None, *, quiet: bool) -> Evaluation:
    from sapwood.classic import jobs

    check_nothing_from_python(manifest)
    with open_display(quiet) as display:
        display.activity("evaluating")
        return jobs.evaluate(manifest, checkpoint)


def validate(manifest: ClassicManifest) -> None:
    from sapwood.classic import checks

    check_nothing_from_python(manifest)
    checks.validate(manifest)


def load(path: Path, overrides: Overrides) -> "Actor | None":
    """None if the path is not that of a classic run, or of one of its checkpoints."""
    homes = (path, path.resolve().parent.parent) if (path / MARKER).exists() else (path,)
    if not any(is_run(it) and load_classic(it / RUN_MANIFEST) for it in homes):
        return None
    from sapwood.classic.actor import Actor, load_squad

    found = find_classic(path, overrides)
    assert found and found[1]
    check_nothing_from_python(found[0], "network")
    return Actor(load_squad(found[0], found[1]))
