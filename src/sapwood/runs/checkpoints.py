"""Checkpoint folders. One counts only once its marker file, which is written last, is there."""

import json
import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from sapwood.contracts.errors import InputError
from sapwood.runs.files import FORMAT, flush, read_record, write_atomically

MARKER = "checkpoint.json"
Merit = tuple[bool, float]
"""Whether a held-out result is a reward, and that or else minus the loss. Higher is better."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int

    def verify(self) -> None:
        """Catches a checkpoint that was cut short after it was written, as by an interrupted copy."""
        for name, size in read_record(self.path / MARKER)["files"].items():
            file = self.path / name
            if not file.is_file() or file.stat().st_size != size:
                raise InputError(
                    f"{file} is missing or damaged. Restore it, or remove {self.path} "
                    "to go back to the checkpoint before."
                )


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._root = run / "checkpoints"
        self.merits: dict[int, Merit] = {}
        """Of the steps that were evaluated."""

    def latest(self) -> Checkpoint | None:
        if not (whole := self.kept()):
            return None
        whole[-1].verify()
        return whole[-1]

    def kept(self) -> list[Checkpoint]:
        return self._list(whole=True)

    def best(self) -> list[Checkpoint]:
        """Those that were evaluated, best first. Of equals, the later is better."""
        rated = [it for it in self.kept() if it.step in self.merits]
        return sorted(rated, key=lambda it: (self.merits[it.step], it.step), reverse=True)

    def would_be_among_best(self, step: int, count: int) -> bool:
        """Whether an evaluated step that has no checkpoint deserves one."""
        if not (count and step and step in self.merits):
            return False
        return sum(self.merits[it.step] >= self.merits[step] for it in self.best()) < count

    def begin(self, step: int) -> Checkpoint:
        """An empty folder to write into."""
        checkpoint = Checkpoint(self._root / f"step-{step:06d}", step)
        _remove(checkpoint)
        checkpoint.path.mkdir(parents=True)
        return checkpoint

    def commit(self, checkpoint: Checkpoint, keep: int | None, keep_best: int = 0) -> None:
        paths = sorted(checkpoint.path.rglob("*"))
        for path in (*paths, checkpoint.path):
            flush(path)
        sizes = {
            it.relative_to(checkpoint.path).as_posix(): it.stat().st_size for it in paths if it.is_file()
        }
        marker = {"format": FORMAT, "step": checkpoint.step, "files": sizes}
        write_atomically(checkpoint.path / MARKER, json.dumps(marker, indent=2))
        flush(checkpoint.path)
        flush(self._root)
        self.prune(keep, keep_best)

    def prune(self, keep: int | None, keep_best: int) -> None:
        best = self.best()[:keep_best]
        # Only a server that learns saves step 0, so that it can always go back to how it began.
        for old in [it for it in self.kept() if it.step][:-keep] if keep else []:
            if old not in best:
                _remove(old)

    def discard_unfinished(self) -> None:
        for checkpoint in self._list(whole=False):
            log.warning("Discarding %s, which was only half written.", checkpoint.path)
            _remove(checkpoint)

    def _list(self, whole: bool) -> list[Checkpoint]:
        found = [
            Checkpoint(path, int(name[1]))
            for path in self._root.glob("step-*")
            if (name := re.fullmatch(r"step-([0-9]+)", path.name)) and (path / MARKER).exists() == whole
        ]
        return sorted(found, key=lambda checkpoint: checkpoint.step)


def _remove(checkpoint: Checkpoint) -> None:
    if checkpoint.path.exists():
        (checkpoint.path / MARKER).unlink(missing_ok=True)
        shutil.rmtree(checkpoint.path)
