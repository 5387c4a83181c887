"""Finding settings that are each valid, but cannot work together."""

from collections.abc import Iterator, Sequence

from sapwood.backends.validation import backend_problems
from sapwood.config.backends import ExternalTrainerSettings
from sapwood.config.environments import TextEnvSettings
from sapwood.config.manifest import Manifest
from sapwood.config.rewards import CustomRewardSettings, RewardSettings, reward_terms
from sapwood.config.rollout import RoleSettings
from sapwood.core.episodes import DEFAULT_ROLE, Split
from sapwood.core.errors import Problem
from sapwood.runs.saved_manifest import FROM_PYTHON


def find_conflicts(manifest: Manifest, purpose: Split) -> Iterator[Problem]:
    """Yield every conflict among a manifest's settings, for training or for evaluation."""
    yield from _setting_problems(manifest, purpose)
    yield from role_problems(manifest, purpose)
    yield from _reward_problems(manifest, purpose)
    yield from _supervised_problems(manifest)
    yield from backend_problems(manifest, purpose)


def _setting_problems(manifest: Manifest, purpose: Split) -> Iterator[Problem]:
    if purpose == "train" and manifest.has_rollouts("train") and manifest.sampling.temperature == 0:
        fix = "For greedy evaluation, set eval.temperature."
        yield Problem(
            "sampling.temperature", f"at 0 a group's episodes are all alike, and teach nothing. {fix}"
        )
    if purpose == "train" and manifest.model.base_url:
        fix = "Remove it to train local weights, or run `sapwood eval`."
        yield Problem("model.base_url", f"an endpoint can be evaluated, but not trained. {fix}")
    if purpose == "train" and manifest.algorithm.needs_critic and not manifest.model.lora:
        problem = f"{manifest.algorithm.name}'s critic is an adapter on the frozen model. Set model.lora."
        yield Problem("model.lora", problem)
    if not manifest.has_reward and manifest.tasks.eval is not None and manifest.has_rollouts("eval"):
        yield Problem("reward", "tasks.eval is rolled out for its reward. Name one, or remove tasks.eval.")
    if manifest.reward == "" and not (manifest.env or manifest.terminal or manifest.remote):
        # The run of a server that learns has this, since its clients post the rewards.
        yield Problem("reward", f"required, and it is empty. {Manifest.field_description('reward')}")
    is_compared = purpose == "train" and manifest.population and not manifest.population.replay
    if is_compared and not manifest.has_rollouts("train") and manifest.tasks.eval is None:
        yield Problem(
            "tasks.eval", "required. A population that learns from rows is compared on held-out ones."
        )
    if is_compared and manifest.has_rollouts("train") and not manifest.has_reward:
        yield Problem("reward", "required. A population that learns from rollouts is compared by its reward.")
    rewards = [term.name for term in reward_terms(manifest.reward)]
    for key, names in (("agent", [manifest.agent]), ("reward", rewards)):
        if FROM_PYTHON in names:
            yield Problem(key, f"this run's {key} was given in Python. Give it again, as {key}=file.py:name.")


def _reward_problems(manifest: Manifest, purpose: Split) -> Iterator[Problem]:
    """Yield the problems of rewards that count in one split, or that only compare a group's episodes."""
    rewards = reward_terms(manifest.reward)
    terms: Sequence[RewardSettings | TextEnvSettings] = [*rewards, manifest.env] if manifest.env else rewards
    is_compared = bool(manifest.population and not manifest.population.replay)
    trains_on_rollouts = purpose == "train" and manifest.has_rollouts("train")
    uses: dict[Split, bool] = {
        "train": trains_on_rollouts and (manifest.algorithm.needs_reward or is_compared),
        "eval": manifest.tasks.eval is not None and manifest.has_rollouts("eval"),
    }
    for split in filter(uses.__getitem__, uses):
        counted = [term for term in terms if split in term.splits]
        if len(counted) < len(terms) and not manifest.terminal and not any(term.weight for term in counted):
            fix = f"Add one with `split: {split}` and a weight other than 0"
            yield Problem("reward", f"no term of it counts for tasks.{split}. {fix}.")
    for term in (term for term in rewards if term.needs_group):
        if uses["eval"] and isinstance(term, CustomRewardSettings) and term.split is None:
            fix = "Write `split: train` if its values only compare a group's episodes, or else `split: both`"
            problem = "a mean rank is no held-out score, so a group reward must say where it counts"
            yield Problem("reward.split", f"required: {problem}. {fix}.")
        if not (uses["train"] and "train" in term.splits):
            continue
        if term.is_relative and is_compared:
            fix = "Use a listwise judge, or give `split: both` to a group reward that scores a lone episode"
            yield Problem("population", f"members cannot be compared by ranks within their groups. {fix}.")
        if isinstance(manifest.backend, ExternalTrainerSettings):
            problem = f"{manifest.backend.name} runs each episode alone, so no reward can see a whole group."
            yield Problem("reward", f"{problem} Train with backend: builtin.")


def role_problems(manifest: Manifest, purpose: Split) -> Iterator[Problem]:
    """Yield the conflicts between the roles and the rest of the manifest."""
    roles = manifest.roles
    for name, role in roles.items():
        if role != RoleSettings() and not (manifest.model.lora or manifest.model.base_url):
            key = f"roles.{name}.{'frozen' if role.frozen else 'adapter'}"
            yield Problem(
                key, "full fine-tuning has one set of weights, which all roles share. Set model.lora."
            )
        if twins := [other for other in roles if other < name and other.lower() == name.lower()]:
            problem = f'it differs from "{twins[0]}" only in case, which some file systems ignore.'
            yield Problem(f"roles.{name}", f"{problem} Rename one.")
    callable_roles = {DEFAULT_ROLE, *roles} if manifest.agent_source else {DEFAULT_ROLE}
    if purpose == "train" and all(roles.get(name, RoleSettings()).frozen for name in callable_roles):
        yield Problem(
            "roles", "every role that can be called is frozen, so nothing would be trained. Unfreeze one."
        )


def _supervised_problems(manifest: Manifest) -> Iterator[Problem]:
    name, measure = manifest.algorithm.name, manifest.eval.measure
    if manifest.has_rollouts("train"):
        if measure == "loss":
            problem = f"only a supervised algorithm has a held-out loss. {name} is judged by its reward."
            yield Problem("eval.measure", problem)
        return
    if manifest.model.base_url and not manifest.has_rollouts("eval"):
        yield Problem("model.base_url", "a loss takes local weights. An endpoint is judged by a reward.")
    for role, settings in manifest.roles.items():
        if settings.trains_own_adapter:
            problem = f"{name} trains only the shared adapter. Give the role its own in a later stage."
            yield Problem(f"roles.{role}.adapter", problem)
