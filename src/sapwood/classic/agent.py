"""What every classic algorithm is: one team's policy, for all members of a population at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.classic.envs.observations import Seen
from sapwood.classic.envs.spaces import Array, Chance
from sapwood.classic.envs.ticks import Move, Team, Tick
from sapwood.classic.experience import Batch, Experience
from sapwood.classic.networks.encoders import Inputs
from sapwood.classic.networks.network import Network
from sapwood.classic.networks.weights import Adam
from sapwood.classic.scaling import ObservationScale, RewardScale
from sapwood.manifest import classic
from sapwood.manifest.classic_algorithms import Buffered, ClassicAlgorithm, Sequential

A = TypeVar("A", bound=ClassicAlgorithm, covariant=True)
_MOST_NOTES = 256


@dataclass(frozen=True)
class Spec(Generic[A]):
    name: str
    teams: Mapping[str, Team]
    members: Sequence[A]
    """Each member's settings. Those that all must share are taken from the first."""
    network: classic.Network
    device: torch.device
    peers: Mapping[str, "Agent[Any]"] = field(default_factory=dict)
    """Every team's agent, once all have been made."""


class Tuned:
    """A numeric setting as a column of each member's value: `tuned.lr` is [members, 1]."""

    def __init__(self, spec: Spec[Any]) -> None:
        self._spec = spec

    def __getattr__(self, name: str) -> Tensor:
        values = [[getattr(it, name)] for it in self._spec.members]
        vars(self)[name] = column = torch.tensor(values, dtype=torch.float32, device=self._spec.device)
        return column


class Agent(nn.Module, Generic[A]):
    """Arrays have a row for each lane, member by member. Tensors are [members, lanes or batch, ...].

    An off-policy algorithm only has to `decide` and `learn`. An on-policy one also explores and observes.
    """

    memory_size = 0

    def __init__(self, spec: Spec[A]) -> None:
        super().__init__()
        self.spec, self.team, self.members = spec, spec.teams[spec.name], len(spec.members)
        self.settings = settings = spec.members[0]
        self.tuned = Tuned(spec)
        self.chance = new_chance()
        self.has_seen_masks = False
        self.progress = 0.0
        """The share of the run that is done."""
        self.scale = ObservationScale(self.team.observations) if settings.normalize_observations else None
        self.reward_scale = None
        if isinstance(settings, Sequential) and settings.normalize_rewards:
            self.reward_scale = RewardScale(settings.gamma)
        self._notes: dict[str, tuple[list[Tensor], int]] = {}

    def decide(self, seen: Seen, chance: Chance | None) -> Array:
        """The policy's actions, [lanes, width]. Without a source of chance, they are its best."""
        raise NotImplementedError

    def remember(self, seen: Seen, memory: Tensor, chance: Chance | None) -> tuple[Array, Tensor]:
        """In place of `decide`, where there is a `memory_size`: also the memory after the actions."""
        raise NotImplementedError

    def learn(self, batch: Batch) -> None:
        raise NotImplementedError

    @cached_property
    def experience(self) -> Experience:
        return Experience(self, self.team.blank(0), self.team.actions.width)

    @property
    def optimizers(self) -> list[Adam]:
        return [it for it in self.children() if isinstance(it, Adam)]

    @property
    def is_settled(self) -> bool:
        """Whether its weights may be replaced, as they may not in the middle of an on-policy rollout."""
        return True

    def wake(self, awake: Array | None) -> None:
        """Which members take the next updates. None is all."""
        column = None if awake is None else self.tensor(awake.astype(np.float32))
        for optimizer in self.optimizers:
            optimizer.awake = column

    def retune(self) -> None:
        """After `spec.members` has changed."""
        self.settings, self.tuned = self.spec.members[0], Tuned(self.spec)
        self.wake(None)

    @property
    def has_replay(self) -> bool:
        return isinstance(self.settings, Buffered)

    def explore(self, tick: Tick) -> Array:
        """The actions to play in training."""
        if self.experience.is_warm:
            return self.venture(tick.seen)
        return self.team.actions.at_random(tick.seen, self.chance)

    def venture(self, seen: Seen) -> Array:
        """Those to play once learning has begun."""
        return self.decide(seen, self.chance)

    def observe(self, moves: Mapping[str, Move]) -> None:
        """Takes in every team's step, and learns if that is due."""
        for batch in self.experience.after(moves[self.spec.name]):
            self.learn(batch)

    def restart(self) -> None:
        """The episodes under way have been given up."""
        if self.reward_scale:
            self.reward_scale.returns = 0.0
        if self.has_replay:
            self.experience.replay.open.clear()

    def watch(self, move: Move) -> None:
        """Adds a step to the running statistics."""
        if not self.has_seen_masks and not move.before.seen.get("mask", np.True_).all():
            self.has_seen_masks = True
        if self.scale:
            self.scale.add(move.before.seen["vector"][move.before.acting])
        if self.reward_scale:
            self.reward_scale.watch(move)

    def tensor(self, rows: Array) -> Tensor:
        shaped = rows.reshape(self.members, len(rows) // self.members, *rows.shape[1:])
        return torch.from_numpy(shaped).to(self.spec.device)

    def inputs(self, seen: Seen) -> Inputs:
        if self.scale:
            seen = {**seen, "vector": self.scale(seen["vector"])}
        return {key: self.tensor(rows) for key, rows in seen.items()}

    def outputs(self, network: Network, seen: Seen) -> Array:
        """To act on, as [lanes, outputs]."""
        vector = seen["vector"]
        if not network.is_quicker_in_numpy(len(vector) // self.members):
            with torch.no_grad():
                return as_rows(network(self.inputs(seen)))
        vector = self.scale.forward(vector) if self.scale else vector
        return network.in_numpy(vector.reshape(self.members, -1, vector.shape[1])).reshape(len(vector), -1)

    def each_lanes(self, setting: str, lanes: int) -> Array | float:
        """Its member's value of a setting, as [lanes, 1], or one for all."""
        values = [getattr(it, setting) for it in self.spec.members]
        return values[0] if self.members == 1 else np.repeat(values, lanes // self.members)[:, None]

    def descend(self, optimizer: Adam, losses: Tensor, lr: Tensor | None = None, name: str = "") -> None:
        """One update on losses of [members]. `name` tells a second optimizer's metrics apart."""
        settings, lr = self.settings, self.tuned.lr if lr is None else lr
        lr = lr * (1 - self.progress) if settings.schedule == "linear" else lr
        norm = optimizer.step(losses, lr, self.tuned.max_grad_norm if settings.max_grad_norm else None)
        self.note(**{f"{name}_loss": losses} if name else {"loss": losses, "grad_norm": norm})

    def note(self, **figures: Tensor) -> None:
        """Each is [members]."""
        for name, value in figures.items():
            recent, count = self._notes.get(name, ([], 0))
            recent.append(value.detach())
            self._notes[name] = (
                recent if len(recent) < _MOST_NOTES else [torch.stack(recent).sum(0)],
                count + 1,
            )

    def report(self) -> dict[str, Array]:
        """The mean of each note since the last report."""
        notes, self._notes = self._notes, {}
        return {name: torch.stack(own).sum(0).cpu().numpy() / count for name, (own, count) in notes.items()}


def new_chance() -> Chance:
    """It follows from torch's seed."""
    return np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))


def as_rows(actions: Tensor) -> Array:
    return actions.flatten(0, 1).cpu().numpy()


class Player:
    """Plays an agent's policy on some lanes, and keeps their memory."""

    def __init__(self, agent: Agent[Any], deterministic: bool, random_share: float = 0.0) -> None:
        self._agent, self.deterministic, self._random_share = agent, deterministic, random_share
        self._chance = new_chance()
        self.memory = torch.zeros(agent.members, 1, agent.memory_size, device=agent.spec.device)

    def recall(self, tick: Tick) -> Tensor:
        """The memory that the lanes have at a tick."""
        if not self._agent.memory_size:
            return self.memory
        return self.memory * ~self._agent.tensor(tick.ended)[..., None]

    def act(self, tick: Tick) -> Array:
        agent, chance = self._agent, None if self.deterministic else self._chance
        if agent.memory_size:
            actions, after = agent.remember(tick.seen, before := self.recall(tick), chance)
            self.memory = torch.where(agent.tensor(tick.acting)[..., None], after, before)
        else:
            actions = agent.decide(tick.seen, chance)
        if self._random_share:
            return agent.team.actions.strayed(actions, tick.seen, self._random_share, self._chance)
        return actions
