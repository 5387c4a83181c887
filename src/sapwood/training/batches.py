"""From a step's played groups to the examples that each learner trains on."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from sapwood.contracts.episodes import Rollout, Trace
from sapwood.contracts.learning import Example
from sapwood.manifest.algorithms import Grpo
from sapwood.objectives.advantages import group_advantages
from sapwood.training.games import Group
from sapwood.training.roles import by_role

Advantages = Mapping[int, float]
"""One role's in one group, by the episode's place. An episode that is not here is left out."""


@dataclass(frozen=True)
class Batch:
    groups: Sequence[Group]
    advantages: Sequence[Mapping[str, Advantages]]
    """For each group, those of each role that is trained."""
    examples: Mapping[str, Sequence[Example]]
    """For each learner that has something to learn."""
    learners: Mapping[str, str]
    """The learner of each role that played and is trained."""

    @property
    def skipped(self) -> str | None:
        """Why there is nothing to learn, if that is so."""
        if self.examples:
            return None
        if not self.learners and any(rollout.traces for group in self.groups for rollout in group):
            return "only frozen roles called the model"
        is_flat = any(
            role in group[place].traces
            for group, roles in zip(self.groups, self.advantages, strict=True)
            for role, values in roles.items()
            for place in values
        )
        return "every group is flat" if is_flat else "no scored episode called the model"

    @property
    def spares_failures(self) -> bool:
        """Whether an episode that failed ties with one that earned something."""
        return any(
            not any(values.values())
            and any((group[place].reward_or(0, role) or 0) > 0 for place in values)
            and any(group[place].failure for place in values)
            for group, roles in zip(self.groups, self.advantages, strict=True)
            for role, values in roles.items()
        )


def make_batch(
    groups: Sequence[Group],
    algorithm: Grpo,
    failure_reward: float | None,
    trained_as: Callable[[str], str | None],
) -> Batch:
    advantages: list[dict[str, Advantages]] = [{} for _ in groups]
    counted: dict[str, list[tuple[Trace, float, bool]]] = defaultdict(list)
    learners = {}
    for group, found in zip(groups, advantages, strict=True):
        for role, episodes in by_role(group).items():
            if (learner := trained_as(role)) is None:
                continue
            values = found[role] = _advantages(episodes, role, algorithm, failure_reward)
            if any(role in rollout.traces for rollout in group):
                learners[role] = learner
            has_signal = any(values.values())
            counted[learner] += [
                (trace, advantage, has_signal)
                for place, advantage in values.items()
                if (trace := group[place].traces.get(role)) and trace.sampled
            ]
    examples = {
        learner: _examples(entries, algorithm)
        for learner, entries in counted.items()
        if any(advantage for _, advantage, _ in entries)
    }
    return Batch(groups, advantages, examples, learners)


def _advantages(
    episodes: Mapping[int, Rollout], role: str, algorithm: Grpo, failure_reward: float | None
) -> Advantages:
    def rewards(failed: float | None) -> dict[int, float]:
        return {
            at: reward for at, it in episodes.items() if (reward := it.reward_or(failed, role)) is not None
        }

    scored = rewards(min(rewards(None).values(), default=0.0) if failure_reward is None else failure_reward)
    return dict(zip(scored, group_advantages(list(scored.values()), algorithm.scale_by_std), strict=True))


def _examples(counted: Sequence[tuple[Trace, float, bool]], algorithm: Grpo) -> list[Example]:
    """Flat groups stay in the denominator, so that skipping them changes the speed and nothing else."""
    tokens = sum(len(trace.sampled) for trace, _, _ in counted)
    return [
        Example(
            trace,
            advantage,
            1 / (tokens if algorithm.normalize == "tokens" else len(counted) * len(trace.sampled)),
        )
        for trace, advantage, has_signal in counted
        if has_signal or not algorithm.skip_flat_groups
    ]
