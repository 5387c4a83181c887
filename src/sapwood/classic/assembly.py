"""From a manifest to the environments, agents and course of a run."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from sapwood.classic.checks import check_fit
from sapwood.classic.envs.ticks import Arena, Team
from sapwood.classic.envs.workers import open_arena
from sapwood.classic.play import Course, Play
from sapwood.classic.squad import Squad, has_images
from sapwood.manifest.classic import ClassicManifest


def evaluation_arena(manifest: ClassicManifest) -> Arena:
    return open_arena(manifest.env, min(manifest.eval.episodes, manifest.env.count or 1))


@contextmanager
def open_squad(
    manifest: ClassicManifest, teams: Mapping[str, Team], seed: int, checkpoint: Path | None, resume: bool
) -> Iterator[Squad]:
    """Sets torch up for it, and leaves torch as it was found."""
    check_fit(manifest.algorithm, teams)
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng())
        undo.callback(torch.set_num_threads, usual := torch.get_num_threads())
        undo.callback(torch.set_flush_denormal, False)
        torch.manual_seed(seed)
        torch.set_num_threads(manifest.train.threads or (usual if has_images(teams) else 1))
        torch.set_flush_denormal(True)  # Adam's moments decay into them, and they are many times slower
        squad = Squad(manifest, teams)
        if checkpoint:
            squad.load(checkpoint, replay=resume)
        yield squad


def open_course(manifest: ClassicManifest, squad: Squad, seed: int, checkpoint: Path | None) -> Course:
    arena = open_arena(manifest.env, manifest.env.count or 1)
    try:
        return Play(squad, arena, seed)
    except BaseException:
        arena.close()
        raise
