"""From a manifest to the environments, agents and course of a run."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from sapwood.classic.breeding import FOLDER, Breeding
from sapwood.classic.curriculum import Curriculum
from sapwood.classic.evaluation import Examination
from sapwood.classic.offline.dataset import read_dataset
from sapwood.classic.offline.study import Study
from sapwood.classic.play import Course, Play
from sapwood.classic.scores import Score
from sapwood.classic.self_play import Pool, SelfPlay
from sapwood.classic.spread import Spread
from sapwood.classic.squad import Squad, open_squad
from sapwood.classic.world import World
from sapwood.contracts.holding import Holders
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
    manifest: ClassicManifest,
    checkpoint: Path | None,
    done: int,
    skills: Mapping[str, Path],
    holders: Holders | None = None,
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
        curriculum = breeding = spread = None
        if dataset:
            course = Study(squad, dataset, is_new=not checkpoint)
        elif holders and manifest.cluster and manifest.cluster.learners > 1:
            others = [*map(holders, range(1, manifest.cluster.learners))]
            course = spread = Spread(manifest, squad, others, checkpoint, done)
            stack.callback(course.close)
        else:
            course, curriculum = _online(manifest, world, squad, seed, checkpoint, done)
            stack.callback(course.close)
        if population := manifest.population:

            def trial(episodes: int, seed: int, is_last: bool) -> list[list[Score]]:
                if spread:
                    return spread.compare(episodes, seed)
                lesson = curriculum.lesson if curriculum and not is_last else None
                with closing(world.for_comparison(population.episodes, lesson)) as arena:
                    return Examination(manifest, arena, episodes).play(squad, seed)

            course = breeding = Breeding(manifest, squad, course, trial, checkpoint, done)
        examination = Examination(manifest, arena, world.episodes) if arena else None
        yield School(world, squad, course, examination, breeding)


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
