"""Which episodes of a group a role is compared across, and which settings for roles cannot work."""

from collections.abc import Iterator, Sequence

from sapwood.contracts.episodes import DEFAULT_ROLE, Rollout, Split
from sapwood.contracts.errors import Problem
from sapwood.manifest.rollout import Role
from sapwood.manifest.schema import Manifest


def roles_in(groups: Sequence[Sequence[Rollout]]) -> list[str]:
    """The roles that had a reply. There are none for an agent that names no role."""
    roles = sorted({role for group in groups for rollout in group for role in rollout.roles})
    return [] if roles == [DEFAULT_ROLE] else roles


def by_role(group: Sequence[Rollout]) -> dict[str, dict[int, Rollout]]:
    """The episodes in which each role acted, by their place. Without roles, to make no call is to act too."""
    roles = {role: {at: it for at, it in enumerate(group) if role in it.roles} for role in roles_in([group])}
    return roles or {DEFAULT_ROLE: dict(enumerate(group))}


def role_problems(manifest: Manifest, purpose: Split) -> Iterator[Problem]:
    roles = manifest.roles
    for name, role in roles.items():
        if role != Role() and not (manifest.model.lora or manifest.model.base_url):
            key = f"roles.{name}.{'frozen' if role.frozen else 'adapter'}"
            yield Problem(
                key, "full fine-tuning has one set of weights, which all roles share. Set model.lora."
            )
        if twins := [other for other in roles if other < name and other.lower() == name.lower()]:
            problem = (
                f'it differs from "{twins[0]}" only in case, which some file systems ignore. Rename one.'
            )
            yield Problem(f"roles.{name}", problem)
    callable_roles = {DEFAULT_ROLE, *roles} if manifest.player else {DEFAULT_ROLE}
    if purpose == "train" and all(roles.get(name, Role()).frozen for name in callable_roles):
        yield Problem(
            "roles", "every role that can be called is frozen, so nothing would be trained. Unfreeze one."
        )
