"""The RL training loop: rollout, advantages, forward and backward, optimizer step, weight sync."""

import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from sapwood.config.manifest import Manifest
from sapwood.core.interrupts import uninterrupted
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.progress import ProgressDisplay
from sapwood.runs.results import Metrics
from sapwood.training.batches import Batch, make_batch
from sapwood.training.collector import RolloutCollector, RolloutQueue
from sapwood.training.distillation.scoring import Teacher
from sapwood.training.drift.monitor import DriftMonitor
from sapwood.training.metrics import StepStats, idle_seconds
from sapwood.training.population import Population
from sapwood.training.returns import Group
from sapwood.training.run_state import RunState
from sapwood.training.updates import PendingStep, forward_backward, run_updates, scheduled_adam_step


@dataclass(frozen=True)
class RLLoop:
    """The loop of every algorithm that learns from rollouts, synchronous or asynchronous.

    Each list in it has one item for each member of the population. An ordinary run is a population of one.
    """

    manifest: Manifest
    collector: RolloutCollector
    population: Population
    state: RunState
    drift: DriftMonitor
    display: ProgressDisplay
    teacher: Teacher | None = None

    async def run(self) -> None:
        """Train from the last logged step to the end."""
        for member in self.population:
            await self.population.sync_weights(member, self.state.step)
        evaluate = self._evaluate if self.collector.can_evaluate else None
        await self.drift.begin()
        await self.state.finish_step(evaluate, self.drift.record)
        queue = RolloutQueue(self.manifest, self.collector, self.population, self.state)
        async with aclosing(queue):
            for step in self.state.remaining_steps():
                started = time.perf_counter()
                groups = await queue.rollout(step)
                batches = self._prepare_batches(step, groups)
                rollout_end = time.perf_counter()
                pending = await self._forward_backward(step, batches, queue.is_idle)
                # An interrupt up to here discards the step. From here on, it waits until the step is logged.
                await uninterrupted(self._update_weights(step, batches, pending, started, rollout_end))
                await self.state.finish_step(evaluate, self.drift.record)

    def _prepare_batches(self, step: int, groups: Sequence[Sequence[Group]]) -> list[Batch]:
        """Compute each member's advantages and minibatches, log them, and stop if too many episodes fail."""
        lowest_reward = self.state.lowest_reward
        batches = [
            make_batch(member_groups, member.manifest, member.learner_group.learner_for_role, lowest_reward)
            for member, member_groups in zip(self.population, groups, strict=True)
        ]
        self.state.log_batch(step, *batches)
        self.collector.failure_monitor.check(at_end=step == self.manifest.train.steps)
        return batches

    async def _forward_backward(
        self, step: int, batches: Sequence[Batch], sampler_is_idle: bool
    ) -> list[PendingStep]:
        self.display.activity("learning")
        pending, replay = [], self.drift.replay(step)
        for member, batch in zip(self.population, batches, strict=True):
            if sampler_is_idle:  # its KV cache is for weights that are about to change
                await member.learner_group.free_kv_cache()
            pending.append(
                await forward_backward(batch, member.learner_group, member.manifest, self.teacher, replay)
            )
        return pending

    async def _update_weights(
        self,
        step: int,
        batches: Sequence[Batch],
        pending: Sequence[PendingStep],
        started: float,
        rollout_end: float,
    ) -> None:
        """Step the optimizers, sync the weights, log and evolve, so that any checkpoint matches the log."""
        updates = [partial(run_updates, each, step, self.state) for each in pending]
        stats = await self.population.update_each(step, updates)
        for member, member_stats in zip(self.population, stats, strict=True):
            if member_stats is not None:  # one that diverged has been replaced, and synced
                await self.population.sync_weights(member, step)
        rollout_seconds, learn_seconds = rollout_end - started, time.perf_counter() - rollout_end
        idle = idle_seconds(batches, started, rollout_end)
        rows: list[Metrics] = []
        for batch, member_step, learners in zip(batches, pending, stats, strict=True):
            if learners is None:
                rows.append({})
                continue
            lr = scheduled_adam_step(member_step.manifest, step).lr
            step_stats = StepStats(learners, lr, rollout_seconds, learn_seconds, idle)
            rows.append(self.state.step_metrics(step, batch, step_stats))
        metrics = self.population.merge_metrics(rows)
        self.state.log_metrics(metrics | await self.drift.metrics(step))
        self.display.step_finished(step, self.manifest.train.steps, metrics)
        with self.state.block_checkpoint_on_error():
            score_members = partial(self.collector.score_members, lowest_reward=self.state.lowest_reward)
            await self.population.evolve_if_due(step, score_members)

    async def _evaluate(self) -> Evaluation:
        leader = self.population.leader
        groups = await self.collector.collect_evaluation(self.state.step, leader.learner_group)
        evaluation = self.state.record_evaluation_rollouts(groups)
        self.collector.failure_monitor.check()
        return evaluation
