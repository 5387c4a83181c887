"""The gradient updates of an RL step: `forward_backward`, and then `run_updates`.

No weight moves in `forward_backward`, so an interrupt up to its end discards the step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from statistics import fmean
from typing import Literal

from sapwood.config.algorithms import ActorCriticAlgorithm
from sapwood.config.manifest import Manifest
from sapwood.core.errors import LOWER_LR_HINT
from sapwood.core.learning import Accumulated, AdamStep, Example, Learner, LearnerGroup, LossFunction
from sapwood.training.algorithms.losses import total_loss
from sapwood.training.algorithms.user_code import loss_function, policy_loss_function
from sapwood.training.batches import Batch
from sapwood.training.distillation.scoring import Teacher
from sapwood.training.drift.replay import add_replay
from sapwood.training.metrics import LearnerStats, count_sampled_tokens, weighted_means
from sapwood.training.population import DivergedError, check_outputs
from sapwood.training.run_state import RunState

Minibatches = Sequence[Sequence[Example]]


@dataclass(frozen=True)
class MinibatchUpdate:
    """One gradient update of one learner, or of its critic."""

    name: str
    """The learner's name. A critic has its policy's."""
    learner: Learner
    examples: Sequence[Example]
    loss: LossFunction
    peak_lr: float | None = None
    """In place of `algorithm.lr`."""
    temperature: float = 1.0
    entropy: bool = False
    is_critic: bool = False
    replay: Sequence[Example] = ()
    """General prompts, on which the policy is held to the starting model."""

    async def forward_backward(self) -> Accumulated:
        """Add this minibatch's gradient to the learner's."""
        task = await self.learner.accumulate(self.examples, self.loss, self.temperature, entropy=self.entropy)
        return await add_replay(task, self.learner, self.replay)


@dataclass(frozen=True)
class PendingStep:
    """An RL step that has gone as far as it can without moving a weight."""

    manifest: Manifest
    updates: Sequence[Sequence[MinibatchUpdate]]
    """For each minibatch of each epoch, the updates on it: at most one for each learner and critic."""
    first_outputs: Sequence[Accumulated]
    """The outputs of the first minibatch's backward passes, whose gradients wait in the learners."""


async def forward_backward(
    batch: Batch,
    learner_group: LearnerGroup,
    manifest: Manifest,
    teacher: Teacher | None = None,
    replay: Sequence[Example] = (),
) -> PendingStep:
    """Compute the old policy's and other models' log-probs, and the gradients of the first minibatch."""
    updates = await plan_updates(batch, learner_group, manifest, teacher, replay)
    first_outputs = [await update.forward_backward() for update in updates[0]] if updates else []
    return PendingStep(manifest, updates, first_outputs)


async def run_updates(pending: PendingStep, step: int, state: RunState) -> dict[str, LearnerStats]:
    """Apply the waiting gradients, and then run the updates of any further minibatches and epochs."""
    manifest, results = pending.manifest, []
    outputs = pending.first_outputs
    for number, updates in enumerate(pending.updates):
        if number > 0:
            outputs = [await update.forward_backward() for update in updates]
        diverged = None
        for update, accumulated in zip(updates, outputs, strict=True):
            adam = scheduled_adam_step(manifest, step, update.peak_lr)
            try:
                results.append((update, accumulated, await step_learner(update.learner, adam, step, state)))
            except DivergedError as error:
                if not manifest.population:
                    raise
                # The other learners step too, or the member's successor would inherit their gradients.
                diverged = error
        if diverged:
            raise diverged
    if manifest.population:
        last_updates = {update.learner: update for update, _, _ in results}
        for learner, update in last_updates.items():
            await check_outputs(learner, [example.trace for example in update.examples], step)
    return _stats_by_learner(results)


async def plan_updates(
    batch: Batch,
    learner_group: LearnerGroup,
    manifest: Manifest,
    teacher: Teacher | None = None,
    replay: Sequence[Example] = (),
) -> list[list[MinibatchUpdate]]:
    """List the updates on each of a step's minibatches, with the log-probs and values that they read.

    Without `teacher`, an algorithm's teacher is the learner group's, and reads the student's own tokens.
    """
    algorithm, temperature = manifest.rl_algorithm, manifest.sampling.temperature
    is_async = manifest.train.max_staleness > 0
    loss = partial(
        total_loss, algorithm=algorithm, is_async=is_async, policy_loss=policy_loss_function(algorithm)
    )
    with_logprobs = partial(_with_logprobs, temperature=temperature)
    by_model: list[list[MinibatchUpdate]] = []
    for name, minibatches in batch.minibatches.items():
        if isinstance(algorithm, ActorCriticAlgorithm):
            critic, value_loss = learner_group.critic(name), loss_function(algorithm, "value_loss")
            minibatches = await _with_critic_advantages(minibatches, critic, algorithm)
            by_model.append(
                [
                    MinibatchUpdate(name, critic, examples, value_loss, algorithm.critic_lr, is_critic=True)
                    for examples in minibatches
                ]
            )
        if teacher:
            minibatches = await teacher.add_logprobs(minibatches, batch.groups, learner_group, temperature)
        policy, updates = learner_group.learners[name], []
        for number, examples in enumerate(minibatches):
            if algorithm.needs_reference:
                examples = await with_logprobs(examples, "reference_logprobs", learner_group.reference(name))
            if algorithm.teacher_name and not teacher:
                examples = await with_logprobs(examples, "teacher_logprobs", learner_group.teacher())
            if number > 0 or algorithm.epochs > 1:  # a first update's own forward pass is the old policy's
                examples = await with_logprobs(examples, "old_logprobs", policy)
            entropy = algorithm.entropy_bonus > 0
            updates.append(
                MinibatchUpdate(name, policy, examples, loss, None, temperature, entropy, replay=replay)
            )
        by_model.append(updates)
    # Transpose to a list for each minibatch. A learner may have fewer minibatches than another.
    one_epoch = [[update for update in updates if update] for updates in zip_longest(*by_model)]
    return one_epoch * algorithm.epochs


async def step_learner(learner: Learner, adam: AdamStep, step: int, state: RunState) -> float:
    """Take one learner's AdamW step, and return the gradient's norm before clipping."""
    grad_norm = await learner.step(adam)
    if not math.isfinite(grad_norm):
        raise DivergedError(f"The gradient of step {step} is not finite. {LOWER_LR_HINT}, or float32.")
    state.has_unlogged_update = True
    return grad_norm


def scheduled_adam_step(manifest: Manifest, step: int, peak_lr: float | None = None) -> AdamStep:
    """Return AdamW's hyperparameters at a step. `peak_lr` takes the place of `algorithm.lr`."""
    algorithm = manifest.algorithm
    multiplier = lr_multiplier(algorithm.schedule, step, manifest.train.steps, algorithm.warmup_steps)
    if peak_lr is None:
        peak_lr = algorithm.lr or 0.0
    return AdamStep(
        lr=peak_lr * multiplier,
        betas=algorithm.betas,
        eps=algorithm.eps,
        weight_decay=algorithm.weight_decay,
        max_grad_norm=algorithm.max_grad_norm,
        head_lr=algorithm.value_heads.lr * multiplier if algorithm.value_heads else 0.0,
    )


def lr_multiplier(
    schedule: Literal["constant", "linear", "cosine"], step: int, steps: int, warmup: int
) -> float:
    """Return the fraction of the peak learning rate at a step, counted from 1. It is never zero."""
    if step <= warmup:
        return step / warmup
    progress = (step - warmup - 1) / max(steps - warmup, 1)
    multipliers = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return multipliers[schedule]


async def _with_critic_advantages(
    minibatches: Minibatches, critic: Learner, algorithm: ActorCriticAlgorithm
) -> Minibatches:
    """Have the critic value every token, and the algorithm compute advantages over the whole batch."""
    examples: list[Example] = []
    values: list[list[float]] = []
    for minibatch in minibatches:
        examples += minibatch
        values += await critic.score([example.trace for example in minibatch])
    with_advantages = iter(algorithm.add_advantages(examples, values))
    return [[next(with_advantages) for _ in minibatch] for minibatch in minibatches]


async def _with_logprobs(
    examples: Sequence[Example], column: str, model: Learner, temperature: float
) -> list[Example]:
    logprobs = await model.score([example.trace for example in examples], temperature)
    return [example.with_columns(**{column: row}) for example, row in zip(examples, logprobs, strict=True)]


def _stats_by_learner(
    results: Sequence[tuple[MinibatchUpdate, Accumulated, float]],
) -> dict[str, LearnerStats]:
    """Average each learner's updates. Its critic adds metrics and computed tokens, but no loss or norm."""
    stats = {}
    for name in dict.fromkeys(update.name for update, _, _ in results):
        losses, grad_norms, metrics, tokens_computed = [], [], [], 0
        for update, accumulated, grad_norm in results:
            if update.name != name:
                continue
            metrics.append((accumulated.metrics, count_sampled_tokens(update.examples)))
            tokens_computed += accumulated.tokens_computed
            if not update.is_critic:
                losses.append(accumulated.loss)
                grad_norms.append(grad_norm)
        stats[name] = LearnerStats(fmean(losses), fmean(grad_norms), weighted_means(metrics), tokens_computed)
    return stats
