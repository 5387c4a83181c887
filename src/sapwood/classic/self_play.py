"""A pool of past selves to play against, which grows as the run goes on."""

from collections import deque
from pathlib import Path

import torch

from sapwood.classic.play import Course
from sapwood.classic.player import Player
from sapwood.classic.squad import Squad, load_squad
from sapwood.manifest.classic import ClassicManifest
from sapwood.runs.results import Metrics

_POOL = "pool"


class Pool:
    """Opponents draw their actions, or a game between two of them would always be the same."""

    def __init__(self, manifest: ClassicManifest, squad: Squad, checkpoint: Path | None) -> None:
        assert manifest.self_play
        self.settings, self._squad = manifest.self_play, squad
        self.past: deque[tuple[Squad, Player]] = deque(maxlen=self.settings.pool)
        [self._present] = squad.players(deterministic=False).values()
        for folder in sorted(checkpoint.glob(f"{_POOL}/*")) if checkpoint else ():
            self._keep(load_squad(manifest, folder))
        if not self.past:
            self.add_the_present()

    def draw(self) -> Player:
        is_present, which = torch.rand(2).tolist()
        return (
            self._present if is_present < self.settings.latest else self.past[int(which * len(self.past))][1]
        )

    def add_the_present(self) -> None:
        self._keep(self._squad.copy(range(self._squad.members)))

    def _keep(self, squad: Squad) -> None:
        [player] = squad.players(deterministic=False).values()
        self.past.append((squad, player))


class SelfPlay:
    def __init__(self, course: Course, pool: Pool, done: int) -> None:
        self._course, self._pool, self._done = course, pool, done

    def step(self) -> int:
        steps, every = self._course.step(), self._pool.settings.every
        self._done += steps
        if self._done // every > (self._done - steps) // every:
            self._pool.add_the_present()
        return steps

    def report(self) -> Metrics:
        return {**self._course.report(), "pool": len(self._pool.past)}

    def save(self, folder: Path) -> None:
        self._course.save(folder)
        for number, (squad, _) in enumerate(self._pool.past):
            squad.save(folder / _POOL / f"{number:03d}", replay=False)

    def close(self) -> None:
        self._course.close()
