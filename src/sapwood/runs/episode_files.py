"""A run's files of episodes: one for each step and split, of which only the latest may be kept."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sapwood.runs.files import json_lines, write_atomically
from sapwood.runs.image_store import IMAGES, ImageStore

_IMAGE = re.compile(rf"{IMAGES}/([0-9a-f]{{32}}\.\w+)".encode())


class EpisodeFiles:
    def __init__(self, run: Path) -> None:
        self._folder = run / "episodes"
        self._shown: dict[Path, set[bytes]] = {}
        """The names of each file's images, so that it is searched only once."""

    def path(self, split: str, step: int) -> Path:
        return self._folder / f"{split}-{step:06d}.jsonl"

    def write(self, split: str, step: int, rows: Iterable[dict[str, Any]]) -> None:
        self._folder.mkdir(exist_ok=True)
        self._shown.pop(file := self.path(split, step), None)
        write_atomically(file, json_lines(map(ImageStore(self._folder).without_data, rows)))

    def forget_after(self, step: int) -> None:
        for own, file in self._listed("*"):
            if own > step:
                file.unlink()

    def prune(self, split: str, keep: int) -> None:
        """An image goes with the last episode that showed it."""
        for _, file in (old := self._listed(split)[::-1][keep:]):
            file.unlink()
        if old and (images := self._folder / IMAGES).exists():
            self._shown = {
                file: self._shown[file] if file in self._shown else {*_IMAGE.findall(file.read_bytes())}
                for _, file in self._listed("*")
            }
            shown = {name.decode() for names in self._shown.values() for name in names}
            for image in images.iterdir():
                if image.name not in shown:
                    image.unlink()

    def _listed(self, split: str) -> list[tuple[int, Path]]:
        found = ((file.stem.rpartition("-")[2], file) for file in self._folder.glob(f"{split}-*.jsonl"))
        return sorted((int(number), file) for number, file in found if number.isdecimal())
