"""The loop: play and score groups, take a step on their advantages, give the sampler the weights."""

import asyncio
import logging
import time
from collections import deque

from sapwood.contracts.learning import Accumulated, Team
from sapwood.manifest.algorithms import Grouped
from sapwood.manifest.schema import Manifest
from sapwood.runs.progress import Display
from sapwood.training.batches import ALL_CUT_OFF, Batch, make_batch
from sapwood.training.games import Games
from sapwood.training.interrupts import uninterrupted
from sapwood.training.journal import Journal
from sapwood.training.metrics import Update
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
_NOTHING_WHOLE = (
    "Every episode of a step had a reply that was cut off, so algorithm.mask_cut_off left nothing to learn. "
    "Raise sampling.max_tokens."
)


class Loop:
    def __init__(
        self,
        manifest: Manifest,
        games: Games,
        team: Team,
        journal: Journal,
        display: Display,
        plugins: Plugins,
    ) -> None:
        self._manifest = manifest
        self._games = games
        self._team = team
        self._journal = journal
        self._display = display
        self._plugins = plugins

    async def run(self) -> None:
        """Goes on from the journal's step to the last."""
        manifest, journal = self._manifest, self._journal
        train = manifest.train
        playing: deque[asyncio.Task[Batch]] = deque()
        at_once = (train.max_staleness + 1) * train.tasks_per_step * manifest.rl.group_size
        if train.max_staleness and at_once > manifest.rollout.concurrency:
            log.info(_HELD_BACK, at_once, manifest.rollout.concurrency)
        await self._publish(journal.step)
        try:
            await self._evaluate_if_due()
            for step in range(journal.step + 1, train.steps + 1):
                started = time.perf_counter()
                # Staleness is bounded by when a step's rollouts may start, so slow ones are never dropped.
                while step + len(playing) <= min(step + train.max_staleness, train.steps):
                    playing.append(asyncio.create_task(self._play(step + len(playing))))
                self._games.show(step)
                batch = await playing.popleft()
                journal.log_batch(step, batch)
                self._games.health.check(at_end=step == train.steps)
                if batch.spares_failures:
                    self._games.health.mention("spared", _FAILURES_SPARED)
                if batch.skipped == ALL_CUT_OFF:
                    self._games.health.mention("cut off", _NOTHING_WHOLE)
                self._display.activity("learning")
                played = time.perf_counter()
                rounds = await plan(batch, self._team, manifest, self._plugins.loss)
                # Until the first weight moves, the step can still be given up.
                first = [await planned.accumulate() for updates in rounds[:1] for planned in updates]
                await uninterrupted(self._apply(step, batch, rounds, first, started, played))
                await uninterrupted(journal.save_checkpoint_if_due())
                await self._evaluate_if_due()
        finally:
            for rollouts in playing:
                rollouts.cancel()
            await asyncio.gather(*playing, return_exceptions=True)

    async def _play(self, step: int) -> Batch:
        manifest, algorithm = self._manifest, self._manifest.rl
        rounds = algorithm.resample if isinstance(algorithm, Grouped) else 0
        groups = await self._games.for_training(step)
        while True:
            batch = make_batch(groups, manifest, self._team.trained_as, self._plugins.estimator)
            missing = manifest.train.tasks_per_step - (len(groups) - batch.flat_groups)
            if not (rounds and missing):
                return batch
            groups, rounds = (
                groups + await self._games.more_for_training(step, len(groups), missing),
                rounds - 1,
            )

    async def _apply(
        self,
        step: int,
        batch: Batch,
        rounds: list[list[Planned]],
        first: list[Accumulated],
        started: float,
        played: float,
    ) -> None:
        """The weights and the log move together, so that a checkpoint always matches the log."""
        taken = await take_rounds(rounds, first, self._manifest, step, self._journal)
        await self._publish(step)
        lr = adam_at(self._manifest, step).lr
        update = Update(*summed_up(taken), lr, played - started, time.perf_counter() - played)
        self._display.step_finished(
            step, self._manifest.train.steps, self._journal.log_step(step, batch, update)
        )

    async def _publish(self, version: int) -> None:
        for learner in self._team.learners.values():
            await learner.publish(version)

    async def _evaluate_if_due(self) -> None:
        if self._games.can_evaluate and self._journal.needs_evaluation():
            groups = await self._games.for_evaluation(self._journal.step)
            self._journal.log_evaluation_episodes(groups)
            self._games.health.check()
            self._journal.log_evaluation(groups)
