"""The PBT scheduler: a population's first hyperparameters, each generation's exploits, and their lineage.

See "Population Based Training of Neural Networks", https://arxiv.org/abs/1711.09846.
"""

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from random import Random
from typing import Any

from sapwood.config.classic import ClassicManifest
from sapwood.config.manifest import Manifest
from sapwood.config.population import DEFAULT_GENERATIONS, is_integer_field
from sapwood.core.errors import LOWER_LR_HINT, InputError
from sapwood.core.seeds import derive_seed
from sapwood.pbt.hyperparameters import (
    HyperparameterRange,
    Hyperparameters,
    latin_hypercube,
    mutate_hyperparameters,
)
from sapwood.pbt.selection import EpisodeScores, mean_score, rank_members, select_parents
from sapwood.runs.errors import DIVERGING, DiagnosedError
from sapwood.runs.files import json_lines, read_record, write_atomically, write_record
from sapwood.runs.results import LINEAGE, SCHEDULE

STATE = "population.json"
_TRAINING_STEPS_PER_COMPARISON_STEP = 2
log = logging.getLogger(__name__)
MutateTraits = Callable[[Hyperparameters, Random], Hyperparameters]


@dataclass(frozen=True)
class Exploit:
    """A member takes the weights of its parent, which may be itself, with mutated hyperparameters."""

    member: int
    parent: int
    old: Hyperparameters
    new: Hyperparameters


@dataclass
class _SchedulerState:
    """What a checkpoint stores of the scheduler."""

    histories: list[list[dict[str, Any]]]
    """For each member, its ancestors' `settings` and its own, and how much was `done` when they began."""
    lineage: list[dict[str, Any]] = field(default_factory=list)
    leader: int = 0
    done: int = 0
    """How far the run had come at the last generation."""
    cost: int = 0
    """The steps that its comparison took."""


class PBTScheduler:
    """The PBT scheduler, which decides when members are compared and which member copies which.

    Progress, `done`, is in the unit of the run's length: steps, environment steps or updates.
    """

    def __init__(
        self,
        manifest: Manifest | ClassicManifest,
        length: int,
        checkpoint: Path | None,
        traits: Hyperparameters | None = None,
        mutate_traits: MutateTraits = lambda settings, _: settings,
    ) -> None:
        """Start a population, or load it. `traits` are what members have besides numeric hyperparameters."""
        assert manifest.population
        self.population, self._seed = manifest.population, manifest.seed
        self._length, self._mutate_traits = length, mutate_traits
        sections, ranges = manifest.tunable, self.population.tune.items()
        self._ranges = [
            HyperparameterRange(name, *bounds, is_integer_field(sections[name], name))
            for name, bounds in ranges
            if bounds
        ]
        replay, traits = self.population.replay, traits or {}
        self._replayed = _read_schedule(replay, sections, traits) if replay else []
        if checkpoint:
            self._state = _SchedulerState(**read_record(checkpoint / STATE)["state"])
            return
        if self._replayed:
            first = [self._replayed[0]["settings"]]
        else:
            given = {bounds.name: getattr(sections[bounds.name], bounds.name) for bounds in self._ranges}
            rng = Random(derive_seed(self._seed, "spread"))
            first = [given, *latin_hypercube(self._ranges, self.population.size - 1, rng)]
        self._state = _SchedulerState([[{"done": 0, "settings": {**traits, **each}}] for each in first])
        self._record(0, [None] * len(first), {})

    @property
    def leader(self) -> int:
        """The best member of the last comparison. At first, the one with the manifest's own settings."""
        return self._state.leader

    @property
    def hyperparameters(self) -> list[Hyperparameters]:
        """Each member's present hyperparameters."""
        return [history[-1]["settings"] for history in self._state.histories]

    @property
    def seed(self) -> int:
        """The seed of the next comparison's episodes, which are new each time."""
        return derive_seed(self._seed, "generation", self._state.done)

    def next_generation_at(self) -> int:
        """Return how far the run must come for the next generation."""
        if self._replayed:
            shares = [entry["progress"] for entry in self._replayed]
        else:
            count = self.population.generations or DEFAULT_GENERATIONS
            shares = [number / count for number in range(1, count)]
        earliest = self._state.done
        if not self.population.generations:  # comparisons must not take most of the time
            earliest += _TRAINING_STEPS_PER_COMPARISON_STEP * self._state.cost
        marks = (round(share * self._length) for share in shares)
        return next((mark for mark in marks if mark > earliest), self._length)

    def comparison_episodes(self, done: int) -> int:
        """Return how many episodes each member is compared on: more for the winner, none in a replay."""
        return 0 if self._replayed else self.population.episodes * (3 if done >= self._length else 1)

    def next_generation(
        self, done: int, scores: Sequence[EpisodeScores], cost: int = 0, diverged: Collection[int] = ()
    ) -> list[Exploit]:
        """Rank the members by their scores, and return the exploits, which must be carried out in order.

        `cost` is the steps that the comparison took.
        """
        rng, episodes_compared = Random(self.seed), max(map(len, scores), default=0)
        self._state.done, self._state.cost = done, cost
        if self._replayed:
            exploits = self._replay(done)
        else:
            are_finite = [all(math.isfinite(score or 0) for score in episodes) for episodes in scores]
            diverged = sorted({*diverged, *(member for member, ok in enumerate(are_finite) if not ok)})
            self._check_any_left(diverged)
            scores = [[] if member in diverged else score for member, score in enumerate(scores)]
            exploits = self._select(scores, diverged, rng, is_last=done >= self._length)
        self._record_exploits(done, exploits, [*map(mean_score, scores)] or [None])
        for row in self._state.lineage[-len(self.hyperparameters) :]:
            row["episodes"] = episodes_compared
        return exploits

    def replace_diverged(self, done: int, diverged: Collection[int]) -> list[Exploit]:
        """Between generations, make each of these members a mutated copy of the best of the others."""
        self._check_any_left(diverged)
        if self.leader in diverged:
            self.replace_leader(diverged)
        rng = Random(derive_seed(self._seed, "diverged", done))
        exploits = []
        for member in diverged:
            log.warning("Member %d has diverged, and becomes a copy of %d.", member, self.leader)
            exploits.append(self._exploit_and_explore(member, self.leader, rng))
        self._record_exploits(done, exploits, [None] * len(self.hyperparameters))
        return exploits

    def replace_leader(self, diverged: Collection[int]) -> None:
        """Between generations, make the best member of the last one that has not diverged the leader."""
        state = self._state
        scores = [[row["score"]] for row in state.lineage[-len(state.histories) :]]
        successor = next(member for member in rank_members(scores, state.leader) if member not in diverged)
        log.warning("Member %d has diverged, and %d takes the lead.", state.leader, successor)
        state.leader = successor

    def save(self, checkpoint: Path) -> None:
        """Write the scheduler's state into a checkpoint."""
        write_record(checkpoint / STATE, {"state": asdict(self._state)})

    def write_lineage(self, run: Path) -> None:
        """Write the population's lineage, and the leader's hyperparameter schedule, into the run folder."""
        write_atomically(run / LINEAGE, json_lines(self._state.lineage))
        history = self._state.histories[self.leader]
        schedule = [{"progress": row["done"] / self._length, "settings": row["settings"]} for row in history]
        write_record(run / SCHEDULE, {"schedule": schedule})

    def _replay(self, done: int) -> list[Exploit]:
        """Give the only member the hyperparameters that the replayed schedule has reached."""
        reached = [entry for entry in self._replayed if round(entry["progress"] * self._length) <= done]
        old, new = self.hyperparameters[0], reached[-1]["settings"]
        return [Exploit(0, 0, old, new)] if new != old else []

    def _select(
        self, scores: Sequence[EpisodeScores], diverged: Collection[int], rng: Random, is_last: bool
    ) -> list[Exploit]:
        """Choose the leader and, unless the run is over, the members that lose their tournaments."""
        order = rank_members(scores, self.leader)
        self._state.leader = order[0]
        for member in diverged:
            log.warning("Member %d has diverged, and is out of the comparison.", member)
        exploits = []
        if not is_last:
            tournament, margin = self.population.tournament, self.population.margin
            parents = select_parents(scores, order, tournament, margin, rng, diverged)
            exploits = [self._exploit_and_explore(member, parent, rng) for member, parent in parents.items()]
        self._log_generation(mean_score(scores[self.leader]), exploits, is_last)
        return exploits

    def _exploit_and_explore(self, member: int, parent: int, rng: Random) -> Exploit:
        """Make a member a copy of its parent, with mutated hyperparameters."""
        old = self.hyperparameters[parent]
        new = self._mutate_traits(mutate_hyperparameters(self._ranges, old, rng), rng)
        return Exploit(member, parent, old, new)

    def _check_any_left(self, diverged: Collection[int]) -> None:
        if len(diverged) == len(self.hyperparameters):
            problem = f"Training has diverged in every member of the population. {LOWER_LR_HINT}."
            raise DiagnosedError(DIVERGING, problem)

    def _record_exploits(
        self, done: int, exploits: Sequence[Exploit], scores: Sequence[float | None]
    ) -> None:
        histories = self._state.histories
        for exploit in exploits:
            histories[exploit.member] = [*histories[exploit.parent], {"done": done, "settings": exploit.new}]
        self._record(done, scores, {exploit.member: exploit.parent for exploit in exploits})

    def _record(self, done: int, scores: Sequence[float | None], parent_of: Mapping[int, int]) -> None:
        lineage = self._state.lineage
        common = {"generation": lineage[-1]["generation"] + 1 if lineage else 0, "done": done}
        for member, (score, settings) in enumerate(zip(scores, self.hyperparameters, strict=True)):
            row = {"member": member, "score": score, "is_leader": member == self.leader}
            lineage.append(common | row | {"parent": parent_of.get(member), "settings": settings})

    def _log_generation(self, score: float | None, exploits: Sequence[Exploit], is_last: bool) -> None:
        settings = self.hyperparameters[self.leader]
        values = ", ".join(f"{bounds.name} {settings[bounds.name]:g}" for bounds in self._ranges)
        copies = "".join(f" {exploit.member} becomes a copy of {exploit.parent}." for exploit in exploits)
        score_text = "no score" if score is None else f"a score of {score:.3f}"
        verb = "wins" if is_last else "leads"
        log.info("Member %d %s with %s (%s).%s", self.leader, verb, score_text, values, copies)


def _read_schedule(run: str, known: Collection[str], traits: Hyperparameters) -> list[dict[str, Any]]:
    key = "population.replay"
    if not (file := Path(run) if Path(run).is_file() else Path(run, SCHEDULE)).exists():
        raise InputError(f"{run} has no {SCHEDULE}. Name a population's run, or one of its stages.", key)
    schedule: list[dict[str, Any]] = read_record(file).get("schedule") or []
    if not schedule:
        raise InputError(f"{file} holds no schedule.", key)
    if unknown := sorted({name for entry in schedule for name in entry["settings"]} - {*known, *traits}):
        raise InputError(f"{run} evolved {', '.join(unknown)}, which this run does not have.", key)
    for name, ours in traits.items():
        if (theirs := schedule[0]["settings"].get(name)) != ours:
            raise InputError(f"{run} began with another network: {name} was {theirs}, and is {ours}.", key)
    return schedule
