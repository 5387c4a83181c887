"""A run's own copies of the checkpoints that it takes from other runs, which may prune or replace them.

Each copy lies in `borrowed/<name>/` as a run folder with one checkpoint, so that whatever reads a run reads
it too. Its files are hard links where the disk allows, and then take no room.
"""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from sapwood.config.classic import ClassicManifest
from sapwood.config.loading import RUN_MANIFEST, load_any
from sapwood.config.manifest import Manifest
from sapwood.core.errors import InputError
from sapwood.runs import removals
from sapwood.runs.checkpoint_rule import describe_checkpoint
from sapwood.runs.checkpoints import MARKER, OPTIMIZER_FILES, Checkpoint
from sapwood.runs.checksums import file_checksum, value_checksum
from sapwood.runs.files import link_or_copy, read_record, write_record
from sapwood.runs.folder import BORROWED
from sapwood.runs.results import RESULT, Run, is_run
from sapwood.runs.saved_manifest import read_settings, save_manifest

AnyManifest = TypeVar("AnyManifest", Manifest, ClassicManifest)
_SOURCE = "source.json"
_ONLY_FOR_RESUMING = shutil.ignore_patterns(
    MARKER, OPTIMIZER_FILES, "replay-*.safetensors", "members", "critic", "reference"
)
log = logging.getLogger(__name__)


def with_own_copies(manifest: AnyManifest, run: Path, resume: bool = False) -> AnyManifest:
    """Copy into `run` what a manifest takes from other runs, and return the manifest of the copies."""
    # A run of format 1 took no copies, and began with the other runs' latest checkpoints.
    latest = resume and is_run(run) and Run(run).result.format == 1
    return _with_paths(manifest, lambda path: _borrow(path, run, latest))


def with_earlier_copies(manifest: AnyManifest, run: Path) -> AnyManifest:
    """Point a resumed run's manifest at the copies that it took, whatever became of the originals."""
    copies = {}
    for copy in _copies(run, in_use=True):
        source = read_record(copy / _SOURCE)
        for named in (source["named"], os.path.normpath(run / source["named_from_run"])):
            copies[Path(named)] = copy / source["part"]
    return _with_paths(manifest, lambda path: copies.get(path, path))


def with_originals(manifest: Manifest) -> Manifest:
    """Return the manifest with each original checkpoint that is still the same in place of its copy."""
    return _with_paths(manifest, _original)


@contextmanager
def removing_unused_copies(run: Path) -> Iterator[None]:
    """Afterwards, remove the copies that the run's manifest does not name, as when it never began."""
    try:
        yield
    finally:
        with suppress(OSError, InputError):
            if (run / RUN_MANIFEST).exists() or not is_run(run):  # a run that has lost it seems to use none
                for copy in _copies(run, in_use=False):
                    removals.remove(copy)
            (run / BORROWED).rmdir()


def _copies(run: Path, *, in_use: bool) -> list[Path]:
    copies = [source.parent for source in (run / BORROWED).glob(f"*/{_SOURCE}")]
    values = [str(value) for value in read_settings(run).values()] if copies else []
    return [copy for copy in copies if any(copy.name in value for value in values) == in_use]


def _with_paths(manifest: AnyManifest, change: Callable[[Path], Path]) -> AnyManifest:
    """Apply a change to each path in a manifest that may name another run."""
    if isinstance(manifest, ClassicManifest):
        keys = [("self_play", "eval_against")] if manifest.self_play else []
    else:
        keys = [("model", "name"), ("model", "adapter")]
        keys += [("algorithm", "teacher")] if manifest.algorithm.teacher_name else []
    for section_name, key in keys:
        section = getattr(manifest, section_name)
        path = Path(getattr(section, key) or "")
        if path.is_absolute() and (changed := change(path)) != path:
            section = section.model_copy(update={key: str(changed)})
            manifest = manifest.model_copy(update={section_name: section})
    return manifest


def _borrow(named: Path, run: Path, latest: bool = False) -> Path:
    """Return what stands for `named` in the run's copy of it, or `named` if that is no other run's."""
    real = named.resolve()
    if real.is_relative_to(run.resolve()):
        return named
    if is_run(real):
        checkpoint, part = Run(real).checkpoint if latest else Run(real).best, Path()
    else:
        checkpoint = next((folder for folder in (real, *real.parents) if _is_checkpoint(folder)), None)
        part = real.relative_to(checkpoint.parent.parent) if checkpoint else Path()
    if checkpoint is None:
        return named
    Checkpoint(checkpoint, 0).verify(weights_only=True)
    version = value_checksum([str(named), file_checksum(checkpoint / MARKER)])
    label = re.sub(r"[^A-Za-z0-9_-]", "_", checkpoint.parent.parent.name)
    copy = run / BORROWED / f"{label:.60}-{version:.12}"
    if not (copy / _SOURCE).exists():
        if is_run(real):
            log.info("%s stands for %s.", named, describe_checkpoint(checkpoint, suggest=False).reason)
        _copy_run(checkpoint, copy)
        source = {"named": str(named), "named_from_run": os.path.relpath(named, run), "part": str(part)}
        write_record(copy / _SOURCE, {**source, "checkpoint": str(checkpoint)})
    return copy / part


def _copy_run(checkpoint: Path, copy: Path) -> None:
    """Write a run folder that holds one checkpoint of another, and any base that this needs in turn."""
    source_run, copied = checkpoint.parent.parent, copy / "checkpoints" / checkpoint.name
    shutil.rmtree(copy, ignore_errors=True)
    try:
        shutil.copytree(checkpoint, copied, ignore=_ONLY_FOR_RESUMING, copy_function=link_or_copy)
        Checkpoint(copied, read_record(checkpoint / MARKER)["step"]).write_marker()
        shutil.copyfile(source_run / RESULT, copy / RESULT)
        if isinstance(manifest := load_any(source_run / RUN_MANIFEST), Manifest):
            base = manifest.model.name if manifest.model.lora else str(copied)
            base = str(_borrow(Path(base), copy)) if Path(base).is_absolute() else base
            model = manifest.model.model_copy(update={"name": base})
            manifest = manifest.model_copy(update={"model": model})
        save_manifest(manifest, copy)
    except BaseException:
        shutil.rmtree(copy, ignore_errors=True)
        raise


def _original(path: Path) -> Path:
    if not (_is_checkpoint(path) and (source := path.parent.parent / _SOURCE).exists()):
        return path
    original = Path(read_record(source)["checkpoint"])
    checksums = read_record(path / MARKER)["checksums"].items()
    with suppress(OSError):
        if all(file_checksum(original / name) == checksum for name, checksum in checksums):
            return original
    return path


def _is_checkpoint(folder: Path) -> bool:
    run = folder.parent.parent
    return (folder / MARKER).exists() and is_run(run) and (run / RUN_MANIFEST).exists()
