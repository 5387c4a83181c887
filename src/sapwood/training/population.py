"""The members of a population, which take each step together and are then compared.

A run without population-based training is a population of one.
"""

import math
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from sapwood.config.manifest import Manifest
from sapwood.core.episodes import Trace
from sapwood.core.errors import LOWER_LR_HINT, RunError
from sapwood.core.learning import Learner, LearnerGroup
from sapwood.core.sampling import Sampler
from sapwood.pbt.scheduler import Exploit, PBTScheduler
from sapwood.pbt.selection import EpisodeScores
from sapwood.runs.results import Metrics

T = TypeVar("T")
_FOLDER = "members"
_MEMBER_METRICS = ("reward", "loss", "grad_norm", "lr", "episodes", "tokens_sampled")


class DivergedError(RunError):
    """A learner's gradient or outputs are no longer finite.

    This ends a single run, but only one member of a population.
    """


async def check_outputs(learner: Learner, traces: Sequence[Trace], step: int) -> None:
    """Raise DivergedError if the update just taken on these traces has made the outputs overflow.

    Otherwise that would show only in sampling, where it fails the episodes of a whole step.
    """
    shortest = sorted((trace for trace in traces if trace.sampled), key=lambda trace: len(trace.tokens))[:1]
    if not all(math.isfinite(logprob) for scores in await learner.score(shortest) for logprob in scores):
        raise DivergedError(
            f"The model's outputs after step {step} are not finite. {LOWER_LR_HINT}, or float32."
        )


@dataclass(frozen=True)
class Member:
    """One member of a population: its hyperparameters and its learners."""

    manifest: Manifest
    """The run's manifest, with this member's hyperparameters."""
    learner_group: LearnerGroup


ScoreMembers = Callable[[Sequence[Member], int, int, int], Awaitable[Sequence[EpisodeScores]]]
"""From the members, the step, a seed and a number of tasks to each member's scores on those."""


class Population:
    """The members of a run, and the exploit step of population-based training.

    A checkpoint is the leader's, like that of any run, with the other members inside it.
    """

    def __init__(
        self,
        manifest: Manifest,
        groups: Sequence[LearnerGroup],
        sampler: Sampler | None,
        scheduler: PBTScheduler | None,
        run: Path,
    ) -> None:
        self._manifest, self._groups, self._scheduler, self._run = manifest, groups, scheduler, run
        self._sampler = sampler

    def __iter__(self) -> Iterator[Member]:
        settings = self._scheduler.hyperparameters if self._scheduler else [{}]
        manifests = (self._manifest.with_settings(each) if each else self._manifest for each in settings)
        return map(Member, manifests, self._groups)

    @property
    def leader(self) -> Member:
        """The member that won the last comparison, whose weights are evaluated and exported."""
        return list(self)[self._leader_index]

    @property
    def _leader_index(self) -> int:
        return self._scheduler.leader if self._scheduler else 0

    @property
    def next_pbt_step(self) -> int:
        """The step after which members are next compared and replaced, or the run's last."""
        return self._scheduler.next_generation_at() if self._scheduler else self._manifest.train.steps

    async def sync_weights(self, member: Member, version: int) -> None:
        """Have the sampler use a member's present weights, under this version number."""
        if self._sampler:
            for learner in member.learner_group.learners.values():
                await self._sampler.update_weights(learner, version)

    def merge_metrics(self, metrics: Sequence[Metrics]) -> Metrics:
        """Return the leader's metrics, with the main ones of every member."""
        if len(metrics) == 1:
            return metrics[0]
        by_member = {
            f"{_FOLDER}/{number}/{key}": metric[key]
            for number, metric in enumerate(metrics)
            for key in _MEMBER_METRICS
            if key in metric
        }
        return {**metrics[self._leader_index], "leader": self._leader_index, **by_member}

    def write_lineage(self) -> None:
        """Write the population's history to the run folder."""
        if self._scheduler:
            self._scheduler.write_lineage(self._run)

    async def evolve_if_due(self, step: int, score_members: ScoreMembers) -> None:
        """At a PBT step, score the members and replace the weak ones by perturbed copies."""
        if not (scheduler := self._scheduler) or step < self.next_pbt_step:
            return
        tasks = scheduler.comparison_episodes(step)
        scores = await score_members([*self], step, scheduler.seed, tasks) if tasks else []
        await self._copy_weights(scheduler.next_generation(step, scores), step)

    async def update_each(self, step: int, updates: Sequence[Callable[[], Awaitable[T]]]) -> list[T | None]:
        """Run each member's update. In a population, one that diverges gives None and is replaced."""
        results: list[T | None] = []
        for update in updates:
            try:
                results.append(await update())
            except DivergedError:
                if not self._scheduler:
                    raise
                results.append(None)
        diverged = [number for number, result in enumerate(results) if result is None]
        if self._scheduler and diverged:
            await self._copy_weights(self._scheduler.replace_diverged(step, diverged), step)
        return results

    async def _copy_weights(self, exploits: Sequence[Exploit], step: int) -> None:
        for exploit in exploits:
            if exploit.parent != exploit.member:
                # By way of files, which is all that a learner has to offer, wherever it runs.
                with tempfile.TemporaryDirectory() as folder:
                    await self._groups[exploit.parent].save(Path(folder))
                    await self._groups[exploit.member].load(Path(folder))
                await self.sync_weights(list(self)[exploit.member], step)
        self.write_lineage()

    async def save(self, folder: Path) -> None:
        """Write every member's weights and optimizer, and the scheduler's state."""
        for number, group in enumerate(self._groups):
            await group.save(folder if number == self._leader_index else folder / _FOLDER / str(number))
        if self._scheduler:
            self._scheduler.save(folder)


async def make_population(
    manifest: Manifest,
    learner_group: LearnerGroup,
    sampler: Sampler | None,
    checkpoint: Path | None,
    run: Path,
) -> Population:
    """Create a run's population.

    `learner_group` has the checkpoint's own weights, which are the leader's. A run without rollouts has no
    `sampler`.
    """
    if not manifest.population:
        return Population(manifest, [learner_group], sampler, None, run)
    scheduler, groups = PBTScheduler(manifest, manifest.train.steps, checkpoint), []
    for number in range(manifest.population.members):
        saved = checkpoint / _FOLDER / str(number) if checkpoint else None
        groups.append(
            learner_group if number == scheduler.leader else await learner_group.sibling(number, saved)
        )
    return Population(manifest, groups, sampler, scheduler, run)
