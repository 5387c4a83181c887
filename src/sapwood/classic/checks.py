"""What can be found wrong with a classic run before torch is loaded."""

import math
from collections.abc import Mapping
from contextlib import closing

from sapwood.classic.envs.actions import Actions
from sapwood.classic.envs.ticks import Team
from sapwood.classic.envs.workers import open_arena
from sapwood.contracts.errors import InputError, RunError
from sapwood.manifest.classic import ClassicManifest
from sapwood.manifest.classic_algorithms import CLASSIC, ClassicAlgorithm
from sapwood.manifest.functions import find_function

MOST_COMBINATIONS = 65_536
_NEEDS = {
    "discrete": f"discrete actions, with at most {MOST_COMBINATIONS:,} combinations",
    "continuous": "Box actions with finite bounds",
    "bounded": "finite bounds on Box actions",
    "either": "actions that are all discrete, or all Box with finite bounds",
}


def validate(manifest: ClassicManifest) -> None:
    with closing(open_arena(manifest.env, 1)) as arena:
        check_fit(manifest.algorithm, arena.teams)
        try:
            arena.reset([0])
        except RunError as error:
            raise InputError(str(error), "env") from None
    if manifest.network.encoder:
        find_function(manifest.network.encoder, "network.encoder")


def check_fit(algorithm: ClassicAlgorithm, teams: Mapping[str, Team]) -> None:
    for name, team in teams.items():
        if not _fits(type(algorithm), team.actions):
            whose = f"those of {name}" if len(teams) > 1 else "the environment's"
            others = [
                other
                for other, kind in CLASSIC.kinds.items()
                if issubclass(kind, ClassicAlgorithm)
                and all(_fits(kind, it.actions) for it in teams.values())
            ]
            found = (
                f"{algorithm.name} needs {_NEEDS[algorithm.actions]}, and {whose} are {team.actions.space}."
            )
            raise InputError(f"{found} These fit: {', '.join(others)}.", "algorithm.name")


def _fits(kind: type[ClassicAlgorithm], actions: Actions) -> bool:
    discrete = not actions.continuous and math.prod(actions.sizes) <= MOST_COMBINATIONS
    continuous = not actions.sizes and actions.is_bounded
    fits = {"discrete": discrete, "continuous": continuous, "either": discrete or continuous}
    return (fits | {"bounded": actions.is_bounded, "any": True})[kind.actions]
