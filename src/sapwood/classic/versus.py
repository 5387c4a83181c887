"""A game in which the policy holds one seat of each copy, and opponents hold the others."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from sapwood.classic.agent import new_chance
from sapwood.classic.envs.spaces import Array
from sapwood.classic.envs.ticks import Arena, Frame, Team, Tick


class Opponent(Protocol):
    def act(self, tick: Tick) -> Array: ...


class RandomOpponent:
    def __init__(self, team: Team) -> None:
        self._actions, self._chance = team.actions, new_chance()

    def act(self, tick: Tick) -> Array:
        return self._actions.at_random(tick.seen, self._chance)


class Versus:
    """An arena with one lane for each copy. The policy's seat goes round, from where the seed puts it.

    Episodes that are played only once all have the same opponent.
    """

    def __init__(self, arena: Arena, draw_opponent: Callable[[], Opponent]) -> None:
        self.teams, self.count, self._arena, self._draw = arena.teams, arena.count, arena, draw_opponent
        [(self._name, team)] = arena.teams.items()
        self._seats, self._firsts = len(team.seats), np.arange(arena.count) * len(team.seats)

    def reset(self, seeds: Sequence[int], once: bool = False) -> Frame:
        self._seat = np.array(seeds) % self._seats
        self._once = once
        self._opponents = [self._draw()] * len(seeds) if once else [self._draw() for _ in seeds]
        return self._shown(self._arena.reset(seeds, once))

    def step(self, actions: Mapping[str, Array]) -> Frame:
        rows = actions[self._name].repeat(self._seats, 0)
        for opponent in dict.fromkeys(self._opponents):
            lanes = np.repeat([it is opponent for it in self._opponents], self._seats)
            rows[lanes] = opponent.act(self._tick)[lanes]
        rows[self._firsts + self._seat] = actions[self._name]
        return self._shown(self._arena.step({self._name: rows}))

    def close(self) -> None:
        self._arena.close()

    def _shown(self, frame: Frame) -> Frame:
        """What ends is of the seat that was held, and what begins is of the next."""
        self._tick = tick = frame.ticks[self._name]
        old = self._firsts + self._seat
        for copy in np.flatnonzero(frame.over & (not self._once)):
            self._seat[copy], self._opponents[copy] = (self._seat[copy] + 1) % self._seats, self._draw()
        new, truncated = self._firsts + self._seat, tick.truncated[old]
        last = {key: it[old] for key, it in tick.last.items()} if tick.last and truncated.any() else None
        seen = {key: it[new] for key, it in tick.seen.items()}
        own = Tick(seen, tick.acting[new], tick.reward[old], tick.terminated[old], truncated, last)
        return Frame({self._name: own}, frame.over, frame.steps)
