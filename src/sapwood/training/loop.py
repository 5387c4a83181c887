"""The loop: play and score groups, take a step on their advantages, give the sampler the weights."""

import asyncio
import math
import time
from collections import deque
from functools import partial

from sapwood.contracts.errors import RunError
from sapwood.contracts.learning import Accumulated, AdamStep, Team
from sapwood.manifest.schema import Manifest
from sapwood.objectives.grpo import grpo_loss
from sapwood.objectives.schedules import rate_share
from sapwood.runs.progress import Display
from sapwood.training.batches import Batch, make_batch
from sapwood.training.games import Games, Group
from sapwood.training.interrupts import uninterrupted
from sapwood.training.journal import Journal
from sapwood.training.metrics import Update

_FAILURES_SPARED = (
    "A failed episode got its group's lowest reward, which was also its highest, so it went unpunished. "
    "Set rollout.failure_reward to punish failures."
)


class Loop:
    def __init__(
        self, manifest: Manifest, games: Games, team: Team, journal: Journal, display: Display
    ) -> None:
        self._manifest = manifest
        self._games = games
        self._team = team
        self._journal = journal
        self._display = display

    async def run(self) -> None:
        """Goes on from the journal's step to the last."""
        manifest, journal = self._manifest, self._journal
        train = manifest.train
        playing: deque[asyncio.Task[list[Group]]] = deque()
        await self._publish(journal.step)
        try:
            await self._evaluate_if_due()
            for step in range(journal.step + 1, train.steps + 1):
                started = time.perf_counter()
                # Staleness is bounded by when a step's rollouts may start, so slow ones are never dropped.
                while step + len(playing) <= min(step + train.max_staleness, train.steps):
                    playing.append(asyncio.create_task(self._games.for_training(step + len(playing))))
                self._display.activity("playing", train.tasks_per_step * manifest.rl.group_size)
                groups, failure_reward = await playing.popleft(), manifest.rollout.failure_reward
                batch = make_batch(groups, manifest.rl, failure_reward, self._team.trained_as)
                journal.log_batch(step, batch)
                self._games.health.check(at_end=step == train.steps)
                if batch.spares_failures:
                    self._games.health.mention("spared", _FAILURES_SPARED)
                self._display.activity("learning")
                played = time.perf_counter()
                gradients = await self._accumulate(batch)
                await uninterrupted(self._apply(step, batch, gradients, started, played))
                if step % train.checkpoint_every == 0 or step == train.steps:
                    await uninterrupted(journal.save_checkpoint())
                await self._evaluate_if_due()
        finally:
            for rollouts in playing:
                rollouts.cancel()
            await asyncio.gather(*playing, return_exceptions=True)

    async def _accumulate(self, batch: Batch) -> dict[str, Accumulated]:
        loss = partial(grpo_loss, off_policy=self._manifest.train.max_staleness > 0)
        return {
            name: await self._team.learners[name].accumulate(
                examples, loss, self._manifest.sampling.temperature
            )
            for name, examples in batch.examples.items()
        }

    async def _apply(
        self, step: int, batch: Batch, gradients: dict[str, Accumulated], started: float, played: float
    ) -> None:
        """The weights and the log move together, so that a checkpoint always matches the log."""
        it = self._manifest.algorithm
        lr = (it.lr or 0.0) * rate_share(it.schedule, step, self._manifest.train.steps, it.warmup_steps)
        adam = AdamStep(lr, it.betas, it.eps, it.weight_decay, it.max_grad_norm)
        norms = {}
        for name in gradients:
            norms[name] = await self._team.learners[name].step(adam)
            if not math.isfinite(norms[name]):
                fix = "Try a lower algorithm.lr, or float32."
                raise RunError(f"The gradient of step {step} is not finite. {fix}")
            self._journal.weights_are_ahead = True
        await self._publish(step)
        update = Update(gradients, norms, lr, played - started, time.perf_counter() - played)
        self._display.step_finished(
            step, self._manifest.train.steps, self._journal.log_step(step, batch, update)
        )

    async def _publish(self, version: int) -> None:
        for learner in self._team.learners.values():
            await learner.publish(version)

    async def _evaluate_if_due(self) -> None:
        step, every = self._journal.step, self._manifest.eval.every
        is_due = step in (0, self._manifest.train.steps) or (every and step % every == 0)
        if is_due and self._games.can_evaluate and not self._journal.recall_evaluation():
            groups = await self._games.for_evaluation(step)
            self._journal.log_evaluation_episodes(groups)
            self._games.health.check()
            self._journal.log_evaluation(groups)
