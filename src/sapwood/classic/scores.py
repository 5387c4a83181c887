"""Adding up episodes' returns, as the environment gave them."""

from dataclasses import dataclass

import numpy as np

from sapwood.classic.envs.ticks import Frame


@dataclass(frozen=True)
class Score:
    copy: int
    reward: float
    """The mean return of the agents that took part."""
    teams: dict[str, float]
    steps: int


class Scores:
    def __init__(self, first: Frame) -> None:
        self._copies = len(first.over)
        self._returns = {name: tick.reward.copy() for name, tick in first.ticks.items()}
        self._acted = {name: np.zeros_like(tick.acting) for name, tick in first.ticks.items()}
        self._steps = np.zeros((len(first.ticks), self._copies), np.int64)
        self._before = first
        self.finished: list[Score] = []

    def add(self, frame: Frame) -> None:
        for steps, (name, tick) in zip(self._steps, frame.ticks.items(), strict=True):
            self._returns[name] += tick.reward
            self._acted[name] |= self._before.ticks[name].acting
            steps += self._before.ticks[name].acting.reshape(self._copies, -1).any(1)
        self._before = frame
        if frame.over.any():
            for copy in np.flatnonzero(frame.over).tolist():
                self.finish(copy)

    def finish(self, copy: int) -> None:
        found = {}
        for name in self._returns:
            returns, acted = (it[name].reshape(self._copies, -1)[copy] for it in (self._returns, self._acted))
            if took_part := returns[acted | (returns != 0)].tolist():
                found[name] = took_part
            returns[:], acted[:] = 0, False
        every = [it for own in found.values() for it in own]
        teams = {name: sum(own) / len(own) for name, own in found.items()}
        self.finished.append(
            Score(copy, sum(every) / max(len(every), 1), teams, int(self._steps[:, copy].max()))
        )
        self._steps[:, copy] = 0
