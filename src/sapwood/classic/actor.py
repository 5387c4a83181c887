"""A trained classic policy, one observation at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sapwood.classic.agent import Player
from sapwood.classic.envs.observations import Misfit, check_finite
from sapwood.classic.envs.seats import Board, Seat
from sapwood.classic.squad import Squad, read_teams
from sapwood.contracts.errors import InputError, suggest
from sapwood.manifest.classic import ClassicManifest


def load_squad(manifest: ClassicManifest, checkpoint: Path) -> Squad:
    """It needs no environment."""
    with torch.random.fork_rng():
        squad = Squad(manifest, read_teams(checkpoint))
    squad.load(checkpoint, replay=False)
    return squad


class Actor:
    def __init__(self, squad: Squad) -> None:
        self._squad = squad
        self._teams = {seat: name for name, team in squad.teams.items() for seat in team.seats}
        self._players: dict[str, Player] = {}

    def reset(self) -> None:
        self._players.clear()

    def act(self, observation: Any, mask: Any, agent: Any, deterministic: bool) -> Any:
        if agent is not None or len(self._teams) == 1:
            return self._act(
                observation, mask, next(iter(self._teams)) if agent is None else str(agent), deterministic
            )
        if not (isinstance(observation, Mapping) and all(str(it) in self._teams for it in observation)):
            agents = ", ".join(self._teams)
            raise InputError(f"this run has the agents {agents}. Name one, or give a dictionary by agent.")
        return {
            it: self._act(own, (mask or {}).get(it), str(it), deterministic)
            for it, own in observation.items()
        }

    def _act(self, observation: Any, mask: Any, seat: str, deterministic: bool) -> Any:
        if seat not in self._teams:
            raise InputError(f'this run has no agent "{seat}". {suggest(seat, self._teams)}')
        agent = self._squad.agents[self._teams[seat]]
        if mask is not None and not agent.team.actions.options:
            raise InputError(f"a mask needs discrete actions, and these are {agent.team.actions.space}.")
        board = Board(agent.team, 1)
        try:
            Seat(board, 0).see(observation, {"action_mask": mask})
            check_finite(board.tick.seen)
        except Misfit as misfit:
            raise InputError(f"{misfit}.") from None
        player = self._players.setdefault(seat, Player(agent, deterministic))
        player.deterministic = deterministic
        return agent.team.actions.decode(player.act(board.tick))[0]
