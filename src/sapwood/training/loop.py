"""The loop: play and score groups, take a step on their advantages, give the sampler the weights."""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass

from sapwood.contracts.cancelling import uninterrupted
from sapwood.contracts.learning import Accumulated
from sapwood.manifest.algorithms import Grouped
from sapwood.manifest.schema import Manifest
from sapwood.runs.progress import Display
from sapwood.training.batches import Batch, make_batch
from sapwood.training.games import Games, together
from sapwood.training.journal import Journal
from sapwood.training.members import Member, Troupe
from sapwood.training.metrics import Update, idle_seconds
from sapwood.training.plugins import Plugins
from sapwood.training.stepping import adam_at, take_rounds
from sapwood.training.updates import Planned, plan, summed_up

log = logging.getLogger(__name__)
_HELD_BACK = (
    "train.max_staleness would let %d episodes run at once, and rollout.concurrency lets %d. "
    "Raise it if they mostly wait for tools."
)
_FAILURES_SPARED = (
    "A failed episode got its group's lowest reward, which was also its highest, so it went unpunished. "
    "Set rollout.failure_reward to punish failures."
)


@dataclass(frozen=True)
class _Prepared:
    member: Member
    batch: Batch
    rounds: list[list[Planned]]
    first: list[Accumulated]
    """The gradients of the first round."""


class Loop:
    def __init__(
        self,
        manifest: Manifest,
        games: Games,
        troupe: Troupe,
        journal: Journal,
        display: Display,
        plugins: Plugins,
    ) -> None:
        self._manifest = manifest
        self._games = games
        self._troupe = troupe
        self._journal = journal
        self._display = display
        self._plugins = plugins

    async def run(self) -> None:
        """Goes on from the journal's step to the last."""
        manifest, journal = self._manifest, self._journal
        train = manifest.train
        playing: deque[asyncio.Task[list[Batch]]] = deque()
        at_once = (train.max_staleness + 1) * self._episodes_a_step()
        if train.max_staleness and at_once > manifest.rollout.concurrency:
            log.info(_HELD_BACK, at_once, manifest.rollout.concurrency)
        for member in self._troupe.members:
            await member.publish(journal.step)
        try:
            await self._evaluate_if_due()
            for step in range(journal.step + 1, train.steps + 1):
                started, members = time.perf_counter(), self._troupe.members
                # Staleness is bounded by when a step's rollouts may start, so slow ones are never dropped.
                while step + len(playing) <= min(step + train.max_staleness, max(self._troupe.horizon, step)):
                    playing.append(asyncio.create_task(self._play_all(step + len(playing), members)))
                self._games.show(step, self._episodes_a_step())
                batches = await playing.popleft()
                journal.log_batch(step, *batches)
                self._check(step, batches)
                self._display.activity("learning")
                played = time.perf_counter()
                # Until the first weight moves, the step can still be given up.
                prepared = [
                    await self._prepare(*it, not playing) for it in zip(members, batches, strict=True)
                ]
                await uninterrupted(self._apply(step, prepared, started, played))
                await uninterrupted(journal.save_checkpoint_if_due())
                await self._evaluate_if_due()
        finally:
            for rollouts in playing:
                rollouts.cancel()
            await asyncio.gather(*playing, return_exceptions=True)

    def _episodes_a_step(self) -> int:
        sizes = (it.manifest.rl.group_size for it in self._troupe.members)
        return self._manifest.train.tasks_per_step * sum(sizes)

    async def _play_all(self, step: int, members: list[Member]) -> list[Batch]:
        return await together(self._play(step, it) for it in members)

    async def _play(self, step: int, member: Member) -> Batch:
        manifest, algorithm = member.manifest, member.manifest.rl
        rounds = algorithm.resample if isinstance(algorithm, Grouped) else 0
        groups = await self._games.for_training(step, member)
        while True:
            batch = make_batch(groups, manifest, member.team.trained_as, self._plugins.estimator)
            missing = manifest.train.tasks_per_step - (len(groups) - batch.flat_groups)
            if not (rounds and missing):
                return batch
            groups = groups + await self._games.more_for_training(step, member, len(groups), missing)
            rounds -= 1

    def _check(self, step: int, batches: list[Batch]) -> None:
        health = self._games.health
        health.check(at_end=step == self._manifest.train.steps)
        if any(it.spares_failures for it in batches):
            health.mention("spared", _FAILURES_SPARED)

    async def _prepare(self, member: Member, batch: Batch, is_idle: bool) -> _Prepared:
        if is_idle:  # what is cached is for weights that are about to go
            await member.team.rest()
        rounds = await plan(batch, member.team, member.manifest, self._plugins.loss)
        return _Prepared(member, batch, rounds, [await it.accumulate() for own in rounds[:1] for it in own])

    async def _apply(self, step: int, prepared: list[_Prepared], started: float, played: float) -> None:
        """Weights, log and population move together, so that a checkpoint always matches the log."""
        journal, taken = self._journal, []
        for it in prepared:
            taken.append(await take_rounds(it.rounds, it.first, it.member.manifest, step, journal))
            await it.member.publish(step)
        seconds, rows = (played - started, time.perf_counter() - played), []
        idle = idle_seconds([it.batch for it in prepared], started, played)
        for it, own in zip(prepared, taken, strict=True):
            update = Update(*summed_up(own), adam_at(it.member.manifest, step).lr, *seconds, idle)
            rows.append(journal.describe(step, it.batch, update))
        journal.log_metrics(step, metrics := self._troupe.merged(rows))
        self._display.step_finished(step, self._manifest.train.steps, metrics)
        with journal.unfinished():
            await self._troupe.evolve_if_due(step, self._games.compare)

    async def _evaluate_if_due(self) -> None:
        if self._games.can_evaluate and self._journal.needs_evaluation():
            leader = self._troupe.members[self._troupe.leader]
            groups = await self._games.for_evaluation(self._journal.step, leader.team)
            self._journal.log_evaluation_episodes(groups)
            self._games.health.check()
            self._journal.log_evaluation(groups)
        await self._journal.take_stock()
