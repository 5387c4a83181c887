"""The parts of an RL loss that algorithms share: PPO's clip, and the terms around any policy loss."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pydantic import Field

from sapwood.config.algorithms import RLAlgorithm, UnitInterval
from sapwood.config.section import Section
from sapwood.core.learning import LossFunction, LossInput, LossOutput
from sapwood.training.algorithms.off_policy import (
    Weighting,
    masked_weights,
    score_centered_loss,
    truncated_weights,
    unit_weights,
)

if TYPE_CHECKING:
    from torch import Tensor


class ClipSettings(Section):
    """The clip range of PPO's surrogate objective, for the algorithms that use it."""

    clip_low: UnitInterval = 0.2
    """How far below 1 the importance ratio to the old policy is clipped."""
    clip_high: float = Field(default=0.2, ge=0)
    """How far above 1 the importance ratio to the old policy is clipped."""


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> LossOutput:
    """Compute PPO's clipped loss (https://arxiv.org/abs/1707.06347). Both tensors are [tokens]."""
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - clip_low, 1 + clip_high) * advantages
    is_clipped = clipped < unclipped
    return LossOutput(-clipped.where(is_clipped, unclipped), {"clipped": is_clipped.float()})


def total_loss(
    batch: LossInput, algorithm: RLAlgorithm, is_async: bool = False, policy_loss: LossFunction | None = None
) -> LossOutput:
    """Compute the algorithm's policy loss with its off-policy correction, KL penalty and entropy bonus.

    `is_async` says that the run is asynchronous, so samples may be stale. `policy_loss` replaces the
    algorithm's.
    """
    batch = replace(batch, advantages=algorithm.token_advantages(batch))
    importance_weights = _off_policy_correction(algorithm, is_async)
    log_ratio_to_sampler = batch.old_logprobs - batch.sampler_logprobs
    metrics = {"logprob_gap": log_ratio_to_sampler.abs()}
    if algorithm.teacher_name or algorithm.teacher_endpoint:
        metrics["teacher_kl"] = batch.old_logprobs - batch.columns["teacher_logprobs"]
    if "teacher_chunks" in batch.columns:
        metrics["teacher_scored"] = (batch.columns["teacher_chunks"] >= 0).float()
    if algorithm.score_centering:
        losses = score_centered_loss(batch, importance_weights).losses
    else:
        output = (policy_loss or algorithm.policy_loss)(batch)
        losses = output.losses * importance_weights(log_ratio_to_sampler)
        metrics |= output.metrics
    if algorithm.kl:
        # The k3 estimator of KL(policy || reference). Its gradient alone is that of KL(reference || policy),
        # so it is multiplied by the importance ratio, whose gradient makes up the difference.
        log_ratio = batch.columns["reference_logprobs"] - batch.logprobs
        metrics["kl"] = batch.ratio * (log_ratio.expm1() - log_ratio)
        losses = losses + algorithm.kl * metrics["kl"]
    if batch.entropy is not None:
        metrics["entropy"] = batch.entropy
        losses = losses - algorithm.entropy_bonus * batch.entropy
    return LossOutput(losses, metrics)


def _off_policy_correction(algorithm: RLAlgorithm, is_async: bool) -> Weighting:
    by_default = algorithm.correction == "auto" and (is_async or algorithm.score_centering)
    if by_default or algorithm.correction == "truncate":
        return partial(truncated_weights, high=algorithm.truncate_at)
    if algorithm.correction == "mask":
        return partial(masked_weights, low=algorithm.mask_outside[0], high=algorithm.mask_outside[1])
    return unit_weights
