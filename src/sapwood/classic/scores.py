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
    """The most actions that one agent took."""


class Scores:
    def __init__(self, first: Frame) -> None:
        self._copies = len(first.over)
        self._returns = {name: tick.reward.copy() for name, tick in first.ticks.items()}
        self._turns = {name: np.zeros(len(tick.acting), int) for name, tick in first.ticks.items()}
        self._before = first
        self.finished: list[Score] = []

    def add(self, frame: Frame) -> None:
        for name, tick in frame.ticks.items():
            self._returns[name] += tick.reward
            self._turns[name] += self._before.ticks[name].acting
        self._before = frame
        for copy in frame.over.nonzero()[0].tolist():
            self.finish(copy)

    def finish(self, copy: int) -> None:
        found, steps = {}, 0
        for name in self._returns:
            returns, turns = (it[name].reshape(self._copies, -1)[copy] for it in (self._returns, self._turns))
            if took_part := returns[(turns > 0) | (returns != 0)].tolist():
                found[name], steps = took_part, max(steps, *turns.tolist())
            returns[:], turns[:] = 0, 0
        every = [it for own in found.values() for it in own]
        teams = {name: sum(own) / len(own) for name, own in found.items()}
        self.finished.append(Score(copy, sum(every) / max(len(every), 1), teams, steps))
