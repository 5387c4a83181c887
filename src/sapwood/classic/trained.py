"""Finding the manifest and the checkpoint of a trained classic run."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sapwood.config.classic import ClassicManifest
from sapwood.config.loading import RUN_MANIFEST, load_classic
from sapwood.core.errors import InputError
from sapwood.runs.checkpoint_rule import choose_checkpoint
from sapwood.runs.checkpoint_selection import Overrides
from sapwood.runs.checkpoints import MARKER, Checkpoint
from sapwood.runs.results import is_run
from sapwood.runs.saved_manifest import check_nothing_from_python

if TYPE_CHECKING:
    from sapwood.classic.inference import Predictor


def open_trained(
    source: str | Path, *overrides: Mapping[str, Any], latest: bool = False
) -> tuple[ClassicManifest, Path] | None:
    """Return the manifest and checkpoint of a classic run or checkpoint, or None for any other path."""
    path = Path(source).expanduser()
    is_checkpoint = (path / MARKER).exists()
    if is_checkpoint:
        home = path.resolve().parent.parent
    else:
        home = path.parent if path.name == RUN_MANIFEST else path
    if not (is_run(home) and (home / RUN_MANIFEST).exists()):
        return None
    if (manifest := load_classic(home / RUN_MANIFEST, *overrides)) is None:
        if load_classic(home / RUN_MANIFEST) is None:
            return None
        raise InputError(f"{home} is a classic run, and has no language model.", "model")
    if is_checkpoint:
        Checkpoint(path, 0).verify()
        return manifest, path
    return manifest, choose_checkpoint(home, latest=latest).path


def find_trained(source: str | Path, key: str) -> tuple[ClassicManifest, Path]:
    """Find a trained policy that another run's manifest names under `key`."""
    if (found := open_trained(source, {"train": {"device": "cpu"}})) is None:
        raise InputError(f"{source} is no classic run. Train it first, and name its run folder.", key)
    if found[0].skills:
        raise InputError(f"{source} chooses among skills, and cannot be used by another run.", key)
    check_nothing_from_python(found[0], "network")
    return found


def load_predictor(path: Path, overrides: Overrides, *, latest: bool = False) -> "Predictor | None":
    """Load a classic run or checkpoint for inference. Return None for any other path."""
    if (found := open_trained(path, *overrides, latest=latest)) is None:
        return None
    from sapwood.classic.inference import Predictor

    check_nothing_from_python(found[0], "network")
    return Predictor(*found)
