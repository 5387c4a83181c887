"""The supervised training loop: encode a batch of rows, forward and backward, optimizer step."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from sapwood.config.manifest import Manifest
from sapwood.core.interrupts import uninterrupted
from sapwood.core.learning import Accumulated
from sapwood.core.sampling import DEFAULT_ADAPTER
from sapwood.pbt.selection import EpisodeScores
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.progress import ProgressDisplay
from sapwood.runs.results import ALL_TOO_LONG, Metrics
from sapwood.training.collector import RolloutCollector
from sapwood.training.drift.monitor import DriftMonitor
from sapwood.training.drift.replay import add_replay
from sapwood.training.population import Member, Population, check_outputs
from sapwood.training.run_state import RunState
from sapwood.training.supervised_data import SupervisedBatch, SupervisedData
from sapwood.training.updates import scheduled_adam_step, step_learner


@dataclass(frozen=True)
class SupervisedLoop:
    """The loop of every algorithm that learns from a dataset's rows, such as SFT and DPO."""

    manifest: Manifest
    data: SupervisedData
    collector: RolloutCollector | None
    """With one, held-out tasks are rolled out for their reward. Without, their loss is measured."""
    population: Population
    state: RunState
    drift: DriftMonitor
    display: ProgressDisplay

    async def run(self) -> None:
        """Train from the last logged step to the end."""
        manifest, data = self.manifest, self.data
        count = manifest.train.tasks_per_step
        evaluate = self._evaluate if "eval" in data.tasks else None
        await self.drift.begin()
        await self.state.finish_step(evaluate, self.drift.record)
        for step in self.state.remaining_steps():
            self.display.activity("learning")
            started = time.perf_counter()
            indices = data.tasks["train"].sample_indices(manifest.seed, (step - 1) * count, count)
            batch = await data.batch("train", indices)
            passes = [await self._forward_backward(step, member, batch) for member in self.population]
            # An interrupt up to here discards the step. From here on, it waits until the step is logged.
            await uninterrupted(self._update_weights(step, batch, passes, started))
            await self.state.finish_step(evaluate, self.drift.record)

    async def _forward_backward(
        self, step: int, member: Member, batch: SupervisedBatch
    ) -> Accumulated | None:
        if not batch.rows:
            return None
        learner = member.learner_group.learners[DEFAULT_ADAPTER]
        accumulated = await batch.forward_backward(member.manifest.supervised, learner)
        return await add_replay(accumulated, learner, self.drift.replay(step))

    async def _update_weights(
        self, step: int, batch: SupervisedBatch, passes: Sequence[Accumulated | None], started: float
    ) -> None:
        """Step the optimizers, log and evolve, so that any checkpoint matches the log."""
        train = self.manifest.train
        optimizer_steps = [
            partial(self._optimizer_step, step, batch, member, accumulated)
            for member, accumulated in zip(self.population, passes, strict=True)
        ]
        by_member = [row or {} for row in await self.population.update_each(step, optimizer_steps)]
        metrics: Metrics = {
            "step": step,
            "seconds": time.perf_counter() - started,
            **self.population.merge_metrics(by_member),
            "epoch": step * train.tasks_per_step / len(self.data.tasks["train"]),
            "rows": len(batch.rows),
            "long_rows": train.tasks_per_step - len(batch.rows),
            "tokens": sum(len(row.trace.tokens) for row in batch.rows),
            "tokens_trained": batch.trained_tokens,
            "tokens_computed": sum(accumulated.tokens_computed for accumulated in passes if accumulated),
        }
        self.state.log_metrics(metrics | await self.drift.metrics(step))
        self.display.step_finished(step, train.steps, metrics)
        with self.state.block_checkpoint_on_error():
            await self.population.evolve_if_due(step, self._score_members)

    async def _optimizer_step(
        self, step: int, batch: SupervisedBatch, member: Member, accumulated: Accumulated | None
    ) -> Metrics:
        adam = scheduled_adam_step(member.manifest, step)
        if not accumulated:
            return {"loss": None, "skipped": ALL_TOO_LONG, "lr": adam.lr}
        learner = member.learner_group.learners[DEFAULT_ADAPTER]
        grad_norm = await step_learner(learner, adam, step, self.state)
        if self.manifest.population:
            await check_outputs(learner, [row.trace for row in batch.rows], step)
        return {"loss": accumulated.loss, **accumulated.metrics, "grad_norm": grad_norm, "lr": adam.lr}

    async def _score_members(
        self, members: Sequence[Member], step: int, seed: int, count: int
    ) -> list[EpisodeScores]:
        if not self.collector:
            return await self.data.score_members(members, step, seed, count)
        for member in members:
            await self.population.sync_weights(member, step)
        return await self.collector.score_members(members, step, seed, count)

    async def _evaluate(self) -> Evaluation:
        step, leader = self.state.step, self.population.leader
        if not self.collector:
            self.display.activity("evaluating")
            return await self.data.evaluate(leader.learner_group)
        await self.population.sync_weights(leader, step)
        groups = await self.collector.collect_evaluation(step, leader.learner_group)
        return self.state.record_evaluation_rollouts(groups)
