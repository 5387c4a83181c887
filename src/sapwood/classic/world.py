"""A run's environment as its policy meets it: made from a table, behind skills, or with opponents in it."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path

from sapwood.classic.checks import check_alike, check_self_play
from sapwood.classic.envs.tables import Columns, Table
from sapwood.classic.envs.ticks import Arena, Team, described
from sapwood.classic.envs.workers import open_arena
from sapwood.classic.skills import Repertoire, Skilled
from sapwood.classic.squad import load_squad
from sapwood.classic.trained import find_trained
from sapwood.classic.versus import Opponent, RandomOpponent, Versus
from sapwood.contracts.errors import InputError
from sapwood.manifest.classic import ClassicManifest, Env, Lesson
from sapwood.runs.files import read_record, write_record

USUAL_EPISODES = 20
_COLUMNS = "columns.json"


class World:
    def __init__(
        self, manifest: ClassicManifest, checkpoint: Path | None, skills: Mapping[str, Path]
    ) -> None:
        self._manifest, self._members = manifest, manifest.population.members if manifest.population else 1
        self._table = Table(manifest.table) if manifest.table else None
        self._repertoire = Repertoire(manifest, checkpoint, skills) if manifest.skills else None
        self.has_env = bool(manifest.env.name or self._table)
        self.episodes = manifest.eval.episodes or (self._table.held_out if self._table else USUAL_EPISODES)
        """In an evaluation."""
        if self._table and checkpoint and read_columns(checkpoint) != self._table.columns:
            raise InputError(f"its columns, categories or labels are not those of {checkpoint}.", "data")

    def env(self, evaluating: bool) -> Env:
        env = self._manifest.env
        return env.model_copy(update={"name": self._table.maker(evaluating)}) if self._table else env

    def for_training(self, lesson: Lesson | None, draw_opponent: Callable[[], Opponent] | None) -> Arena:
        env = self.env(evaluating=False)
        arena = open_arena(lesson.laid_over(env) if lesson else env, (env.count or 1) * self._members)
        return Versus(self._skilled(arena), draw_opponent) if draw_opponent else self._skilled(arena)

    def for_comparison(self, episodes: int, lesson: Lesson | None) -> Arena:
        """For all members. A table's held-out rows have no say in it."""
        env = self.env(evaluating=False)
        copies = min(episodes, env.count or 1) * self._members
        return self.for_evaluation(open_arena(lesson.laid_over(env) if lesson else env, copies))

    def for_evaluation(self, arena: Arena | None = None) -> Arena:
        """It takes over the `arena`, if that is given."""
        manifest, env = self._manifest, self.env(evaluating=True)
        is_given, arena = bool(arena), arena or open_arena(env, min(self.episodes, env.count or 1))
        try:
            if not is_given:
                check_alike(manifest, arena.teams)
            arena = self._skilled(arena)
            if not manifest.self_play:
                return arena
            check_self_play(manifest, arena.teams)
            return Versus(arena, _examiners(manifest.self_play.eval_against, arena.teams))
        except BaseException:
            arena.close()
            raise

    def save(self, checkpoint: Path) -> None:
        if self._table:
            write_record(checkpoint / _COLUMNS, asdict(self._table.columns))
        if self._repertoire:
            self._repertoire.save(checkpoint)

    def _skilled(self, arena: Arena) -> Arena:
        return Skilled(arena, self._repertoire) if self._repertoire else arena


def _examiners(run: str | None, teams: Mapping[str, Team]) -> Callable[[], Opponent]:
    """Each is new, and so takes its luck from the evaluation's seed."""
    [(name, team)], key = teams.items(), "self_play.eval_against"
    if not run:
        return lambda: RandomOpponent(team)
    squad = load_squad(*find_trained(run, key))
    if described(squad.teams) != described(teams):
        raise InputError("it was trained with other agents or spaces than this run has.", key)
    return lambda: squad.players(deterministic=False)[name]


def read_columns(checkpoint: Path) -> Columns:
    record = read_record(checkpoint / _COLUMNS)
    return Columns(record["features"], record["labels"])
