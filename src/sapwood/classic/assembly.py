"""From a manifest to the environments, agents and course of a run."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from sapwood.classic.breeding import FOLDER, Breeding
from sapwood.classic.checks import check_fit
from sapwood.classic.curriculum import Curriculum
from sapwood.classic.envs.ticks import Arena, Team
from sapwood.classic.evaluation import Examination
from sapwood.classic.offline.dataset import read_dataset
from sapwood.classic.offline.study import Study
from sapwood.classic.play import Course, Play
from sapwood.classic.self_play import Pool, SelfPlay
from sapwood.classic.squad import Squad, has_images
from sapwood.classic.world import World
from sapwood.contracts.seeds import derive_seed
from sapwood.manifest.classic import ClassicManifest, Lesson

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class School:
    world: World
    squad: Squad
    course: Course
    examination: Examination | None
    """None where there is data but no environment."""
    breeding: Breeding | None

    def policy(self) -> Squad:
        """What the run stands for: of a population, its leader."""
        return self.breeding.leader() if self.breeding else self.squad


@contextmanager
def open_school(
    manifest: ClassicManifest, checkpoint: Path | None, done: int, skills: Mapping[str, Path]
) -> Iterator[School]:
    seed, world = derive_seed(manifest.seed, done), World(manifest, checkpoint, skills)
    with ExitStack() as stack:
        arena = stack.enter_context(closing(world.for_evaluation())) if world.has_env else None
        teams, dataset = arena.teams if arena else None, None
        if manifest.data and not manifest.table:
            dataset = read_dataset(manifest.data.sources, teams)
            teams = dataset.teams
            log.info("The data has %s.", dataset.summary())
        assert teams
        saved = checkpoint / FOLDER if checkpoint and manifest.population else checkpoint
        squad = stack.enter_context(open_squad(manifest, teams, seed, saved, training=True))
        course: Course
        curriculum = breeding = None
        if dataset:
            course = Study(squad, dataset, is_new=not checkpoint)
        else:
            course, curriculum = _online(manifest, world, squad, seed, checkpoint, done)
            stack.callback(course.close)
        if population := manifest.population:

            def open_trial(is_last: bool) -> Arena:
                lesson = curriculum.lesson if curriculum and not is_last else None
                return world.for_comparison(population.episodes, lesson)

            course = breeding = Breeding(manifest, squad, course, open_trial, checkpoint, done)
        examination = Examination(manifest, arena, world.episodes) if arena else None
        yield School(world, squad, course, examination, breeding)


@contextmanager
def open_squad(
    manifest: ClassicManifest, teams: Mapping[str, Team], seed: int, checkpoint: Path | None, training: bool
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
        members = manifest.population.members if training and manifest.population else 1
        squad = Squad(manifest, teams, [manifest.algorithm] * members)
        if checkpoint:
            squad.load(checkpoint, replay=training)
        yield squad


def _online(
    manifest: ClassicManifest, world: World, squad: Squad, seed: int, checkpoint: Path | None, done: int
) -> tuple[Course, Curriculum | None]:
    pool = Pool(manifest, squad, checkpoint) if manifest.self_play else None

    def open_play(lesson: Lesson | None) -> Play:
        arena = world.for_training(lesson, pool.draw if pool else None)
        try:
            return Play(squad, arena, seed)
        except BaseException:
            arena.close()
            raise

    curriculum = Curriculum(manifest.curriculum, open_play, checkpoint) if manifest.curriculum else None
    course: Course = curriculum or open_play(None)
    return SelfPlay(course, pool, done) if pool else course, curriculum
