"""What every classic algorithm is: one team's policy, for all members of a population at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.classic.envs.observations import Seen
from sapwood.classic.envs.spaces import Array
from sapwood.classic.envs.ticks import Move, Team, Tick
from sapwood.classic.experience import Batch, Experience
from sapwood.classic.networks.distributions import at_random, strayed
from sapwood.classic.networks.encoders import Inputs
from sapwood.classic.networks.weights import Adam
from sapwood.classic.scaling import ObservationScale, RewardScale
from sapwood.manifest.classic import Network
from sapwood.manifest.classic_algorithms import Buffered, ClassicAlgorithm, Sequential

A = TypeVar("A", bound=ClassicAlgorithm, covariant=True)


@dataclass(frozen=True)
class Spec(Generic[A]):
    name: str
    teams: Mapping[str, Team]
    members: Sequence[A]
    """Each member's settings. Those that fix a shape or a count are taken from the first."""
    network: Network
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
        self.progress = 0.0
        """The share of the run that is done."""
        self.scale = ObservationScale(self.team.observations) if settings.normalize_observations else None
        self.reward_scale = None
        if isinstance(settings, Sequential) and settings.normalize_rewards:
            self.reward_scale = RewardScale(settings.gamma)
        self._notes: dict[str, tuple[Tensor, int]] = {}

    def decide(self, seen: Inputs, memory: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        """The policy's actions, [members, lanes, width], and its memory after them."""
        raise NotImplementedError

    def learn(self, batch: Batch) -> None:
        raise NotImplementedError

    @cached_property
    def experience(self) -> Experience:
        return Experience(self, self.team.blank(0), self.team.actions.width)

    @property
    def has_replay(self) -> bool:
        return isinstance(self.settings, Buffered)

    def explore(self, tick: Tick) -> Array:
        """The actions to play in training, [lanes, width]. It is called without gradients."""
        seen = self.inputs(tick.seen)
        return as_rows(self.venture(seen) if self.experience.is_warm else at_random(self.team.actions, seen))

    def venture(self, seen: Inputs) -> Tensor:
        """The actions to play once learning has begun."""
        return self.decide(seen, seen["vector"][..., :0], deterministic=False)[0]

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

    def descend(self, optimizer: Adam, losses: Tensor, lr: Tensor | None = None, name: str = "") -> None:
        """One update on losses of [members]. `name` tells a second optimizer's metrics apart."""
        settings, lr = self.settings, self.tuned.lr if lr is None else lr
        lr = lr * (1 - self.progress) if settings.schedule == "linear" else lr
        norm = optimizer.step(losses, lr, self.tuned.max_grad_norm if settings.max_grad_norm else None)
        self.note(**{f"{name}_loss": losses} if name else {"loss": losses, "grad_norm": norm})

    def note(self, **figures: Tensor) -> None:
        """Each is [members]."""
        for name, value in figures.items():
            total, count = self._notes.get(name, (0, 0))
            self._notes[name] = (value.detach() + total, count + 1)

    def report(self) -> dict[str, Array]:
        """The mean of each note since the last report."""
        notes, self._notes = self._notes, {}
        return {name: np.asarray(total.cpu()) / count for name, (total, count) in notes.items()}


def as_rows(actions: Tensor) -> Array:
    return actions.flatten(0, 1).cpu().numpy()


class Player:
    """Plays an agent's policy on some lanes, and keeps their memory."""

    def __init__(self, agent: Agent[Any], deterministic: bool, random_share: float = 0.0) -> None:
        self._agent, self.deterministic, self._random_share = agent, deterministic, random_share
        self.memory = torch.zeros(agent.members, 1, agent.memory_size, device=agent.spec.device)

    def recall(self, tick: Tick) -> Tensor:
        """The memory that the lanes have at a tick."""
        if not self._agent.memory_size:
            return self.memory
        return self.memory * ~self._agent.tensor(tick.ended)[..., None]

    @torch.no_grad()
    def act(self, tick: Tick) -> Array:
        agent, before = self._agent, self.recall(tick)
        seen = agent.inputs(tick.seen)
        actions, after = agent.decide(seen, before, self.deterministic)
        if self._random_share:
            actions = strayed(actions, agent.team.actions, seen, self._random_share)
        if agent.memory_size:
            self.memory = torch.where(agent.tensor(tick.acting)[..., None], after, before)
        return as_rows(actions)
