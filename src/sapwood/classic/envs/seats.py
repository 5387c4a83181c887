"""Where a game writes what happens to one agent, and reads its action."""

from collections.abc import Callable
from typing import Any

from sapwood.classic.envs.observations import MASK_KEY, Misfit
from sapwood.classic.envs.ticks import Team, Tick


class Board:
    """A team's tick while it is being written."""

    def __init__(self, team: Team, lanes: int) -> None:
        self.team, self.lanes = team, lanes
        self.tick = Tick.blank(team, lanes)
        self.actions: list[Any] = []


class Seat:
    def __init__(self, board: Board, lane: int) -> None:
        self._board, self._lane, self._team = board, lane, board.team
        self.masks: Callable[[], Any] | None = None
        """The environment's `action_masks`, if it has that method."""

    @property
    def action(self) -> Any:
        return self._board.actions[self._lane]

    def see(self, observation: Any, info: Any) -> None:
        """It acts next."""
        tick = self._board.tick
        self._team.observations.write(observation, tick.seen, self._lane)
        tick.acting[self._lane] = True
        if (mask := self._mask(observation, info)) is not None:
            if not self._team.actions.allows_any(mask):
                raise Misfit("an action mask allows no action, though the episode goes on")
            tick.seen["mask"][self._lane] = mask

    def pay(self, reward: Any) -> None:
        try:
            self._board.tick.reward[self._lane] += reward.item() if hasattr(reward, "item") else reward
        except (TypeError, ValueError):
            raise Misfit(f"a reward is {reward!r:.60}, which is not one number") from None

    def end(self, terminated: bool, observation: Any = None, info: Any = None) -> None:
        """Without a last observation nothing can be expected of the future, so it counts as terminated."""
        tick = self._board.tick
        if terminated or observation is None:
            tick.terminated[self._lane] = True
            return
        tick.truncated[self._lane] = True
        tick.last = tick.last or self._team.blank(self._board.lanes)
        self._team.observations.write(observation, tick.last, self._lane)
        if (mask := self._mask(observation, info)) is not None and self._team.actions.allows_any(mask):
            tick.last["mask"][self._lane] = mask

    def _mask(self, observation: Any, info: Any) -> Any:
        if not self._team.actions.options:
            return None
        for holder in (info, observation):
            if isinstance(holder, dict) and holder.get(MASK_KEY) is not None:
                return self._team.actions.read_mask(holder[MASK_KEY])
        return self._team.actions.read_mask(self.masks()) if self.masks else None
