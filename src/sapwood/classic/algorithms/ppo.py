"""Proximal policy optimisation (Schulman et al. 2017). With one for each team, it is IPPO."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.classic.agent import Agent, Player, Spec, as_rows
from sapwood.classic.envs.observations import Seen
from sapwood.classic.envs.spaces import Array, Chance
from sapwood.classic.envs.ticks import Move, Tick
from sapwood.classic.networks.distributions import Distribution
from sapwood.classic.networks.encoders import Inputs
from sapwood.classic.networks.layers import Linear
from sapwood.classic.networks.network import Network
from sapwood.classic.networks.weights import Adam
from sapwood.classic.rollouts import advantages, minibatches, rounds
from sapwood.classic.vitals import largest, sameness
from sapwood.manifest.classic_algorithms import ClassicPpo

_FIRST_LOG_STD = -0.5
# Beyond its bounds, every action that a mean leads to is clipped alike, and nothing would bring it back.
_OVERSHOOT_WEIGHT = 0.1


class ActorCritic(nn.Module):
    def __init__(self, spec: Spec[ClassicPpo]) -> None:
        super().__init__()
        team, members = spec.teams[spec.name], len(spec.members)
        make, self._sizes = partial(Network, members, team.observations, spec.network), team.actions.sizes
        self.actor = make(team.actions.options + team.actions.continuous, head=partial(Linear, gain=0.01))
        self.critic = make(1)
        self.log_std = nn.Parameter(torch.full((members, 1, team.actions.continuous), _FIRST_LOG_STD))

    def forward(self, seen: Inputs, memory: Tensor, *flags: Tensor) -> tuple[Distribution, Tensor, Tensor]:
        """The policy, the values and the memory after them. The critic's memory follows the actor's."""
        outputs, values, memory = self.unroll(seen, memory, *flags)
        return Distribution(outputs, seen.get("mask"), self._sizes, self.log_std), values[..., 0], memory

    def unroll(self, seen: Inputs, memory: Tensor, *flags: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own, critics = memory.tensor_split(2, -1)
        outputs, own = self.actor.unroll(seen, own, *flags)
        values, critics = self.critic.unroll(seen, critics, *flags)
        return outputs, values, torch.cat([own, critics], -1)


class Ppo(Agent[ClassicPpo]):
    def __init__(self, spec: Spec[ClassicPpo]) -> None:
        super().__init__(spec)
        self.networks = ActorCritic(spec)
        self.optimizer = Adam(self.networks, self.members)
        self.memory_size = 2 * self.networks.actor.memory_size
        self.restart()

    def restart(self) -> None:
        super().restart()
        self._player = Player(self, deterministic=False)
        self._moves: list[Move] = []
        self._memories: list[Array] = []
        self._at_end: list[Array] = []

    @property
    def is_settled(self) -> bool:
        return not self._moves

    def decide(self, seen: Seen, chance: Chance | None) -> Array:
        return self._drawn(self.outputs(self.networks.actor, seen), seen, chance)

    @torch.no_grad()
    def remember(self, seen: Seen, memory: Tensor, chance: Chance | None) -> tuple[Array, Tensor]:
        outputs, _, memory = self.networks.unroll(self.inputs(seen), memory)
        return self._drawn(as_rows(outputs), seen, chance), memory

    def _drawn(self, outputs: Array, seen: Seen, chance: Chance | None) -> Array:
        actions = self.team.actions
        logits, numbers = outputs[:, : actions.options], outputs[:, actions.options :]
        choices = actions.best(logits + chance.gumbel(size=logits.shape) if chance else logits, seen)
        if not actions.continuous:
            return choices
        if chance:
            spread = as_rows(self.networks.log_std.detach().exp()).repeat(len(outputs) // self.members, 0)
            numbers = numbers + spread * chance.standard_normal(numbers.shape)
        return np.concatenate([choices, numbers], 1, dtype=np.float32)

    def explore(self, tick: Tick) -> Array:
        self._memories.append(self._memory_at(tick))
        return self._player.act(tick)

    def observe(self, moves: Mapping[str, Move]) -> None:
        move = moves[self.spec.name]
        self.watch(move)
        self._moves.append(move)
        self._at_end.append(np.zeros(len(move.actions), np.float32))
        if move.after.last:
            with torch.no_grad():
                values = self.networks(self.inputs(move.after.last), self._player.memory)[1]
            self._at_end[-1] = as_rows(values) * move.after.truncated
        if len(self._moves) >= self.settings.rollout_steps:
            self._learn()
            self._moves, self._memories, self._at_end = [], [], []

    def _memory_at(self, tick: Tick) -> Array:
        return (
            as_rows(self._player.recall(tick)) if self.memory_size else np.empty((len(tick.acting), 0), "f")
        )

    def _learn(self) -> None:
        moves, settings = self._moves, self.settings
        ticks = [*(it.before for it in moves), moves[-1].after]
        seen = {key: np.concatenate([it.seen[key] for it in ticks]) for key in ticks[0].seen}
        memory = np.concatenate([*self._memories, self._memory_at(ticks[-1])])
        actions = np.concatenate([it.actions for it in (*moves, moves[-1])])
        acting, ended = np.stack([it.acting for it in ticks]), np.stack([it.ended for it in ticks[1:]])
        reward = np.stack([it.reward for it in ticks[1:]], dtype=np.float32)
        if self.reward_scale:
            self.reward_scale.commit()
            reward = self.reward_scale(reward)
        old, values = self._judged(seen, memory, actions, acting.shape)
        gamma, smoothing = (
            as_rows(it.expand(-1, acting.shape[1] // self.members))
            for it in (self.tuned.gamma, self.tuned.gae_lambda)
        )
        gains, counts = advantages(values, acting, reward, ended, np.stack(self._at_end), gamma, smoothing)
        columns = np.stack([old[:-1], self._standardised(gains, counts), gains + values[:-1], counts], -1)
        self._note_vitals(values[:-1], reward, acting[:-1], actions[: reward.size].reshape(*reward.shape, -1))
        length = settings.sequence_length if self.memory_size else 1
        for places, awake in rounds(counts, [(it.epochs, it.batch_size) for it in self.spec.members], length):
            rows = places.ravel()
            flags = [torch.from_numpy(it.ravel()[places]).to(self.spec.device) for it in (acting, ended)]
            policy, estimates, _ = self.networks(
                self.inputs(_taken(seen, rows)), self.tensor(memory[places[:, 0].ravel()]), *flags
            )
            self.wake(awake)
            self._update(
                policy,
                estimates,
                *(self.tensor(it.take(rows, 0)) for it in (actions, columns.reshape(-1, 4))),
            )
        if self.scale:
            self.scale.commit()

    def _note_vitals(self, *columns: Array) -> None:
        """Values, rewards, who acted, and actions, each of [ticks, lanes, ...]."""
        values, reward, acting, actions = (
            it.swapaxes(0, 1).reshape(self.members, -1, *it.shape[2:]) for it in columns
        )
        same = [sameness(own[acted], self.team.actions) for own, acted in zip(actions, acting, strict=True)]
        self.note(
            value=torch.from_numpy((values * acting).sum(1) / acting.sum(1).clip(min=1)),
            largest_reward=largest(torch.from_numpy(reward)),
            same_action=torch.tensor(same),
        )

    def _update(self, policy: Distribution, values: Tensor, actions: Tensor, columns: Tensor) -> None:
        """values: [members, batch], and `columns` has four of those."""
        logprobs, entropy = policy.judge(actions)
        old, gains, returns, counts = columns.unbind(-1)
        tuned, shares = self.tuned, counts / counts.sum(1, keepdim=True).clamp(min=1)
        drift = (logprobs - old) * counts
        ratio = drift.exp()
        surrogate = torch.minimum(ratio * gains, ratio.clamp(1 - tuned.clip, 1 + tuned.clip) * gains)
        error = (values - returns).square()
        losses = tuned.value_weight * error - surrogate - tuned.entropy_bonus * entropy
        if self.team.actions.continuous and self.team.actions.is_bounded:
            losses = losses + _OVERSHOOT_WEIGHT * policy.overshoot()
        self.descend(self.optimizer, (losses * shares).sum(1))
        with torch.no_grad():
            figures = torch.stack([error, entropy, ratio - 1 - drift, (ratio - 1).abs() > tuned.clip])
            value_loss, entropy, kl, clipped = (figures * shares).sum(2)
        self.note(value_loss=value_loss, entropy=entropy, kl=kl, clipped=clipped)

    @torch.no_grad()
    def _judged(self, seen: Seen, memory: Array, actions: Array, shape: tuple[int, ...]) -> Array:
        """Log-probs and values under the weights that played, each of [ticks + 1, lanes]."""
        found = np.empty((2, len(actions)), np.float32)
        for places in minibatches(np.ones(shape, bool), self.members, 1, self.settings.batch_size):
            rows = places.ravel()
            policy, values, _ = self.networks(self.inputs(_taken(seen, rows)), self.tensor(memory[rows]))
            found[:, rows] = as_rows(policy.judge(self.tensor(actions[rows]))[0]), as_rows(values)
        return found.reshape(2, *shape)

    def _standardised(self, gains: Array, counts: Array) -> Array:
        """For each member apart, over the transitions that count."""
        own, shares = (it.reshape(len(gains), self.members, -1) for it in (gains, counts))
        shares = shares / np.maximum(shares.sum((0, 2), keepdims=True), 1)
        centred = own - (own * shares).sum((0, 2), keepdims=True)
        spread = np.sqrt((centred**2 * shares).sum((0, 2), keepdims=True))
        standardised: Array = (centred / (spread + 1e-8)).astype(np.float32)
        return standardised.reshape(gains.shape)


def _taken(seen: Seen, rows: Array) -> Seen:
    return {key: it.take(rows, 0) for key, it in seen.items()}
