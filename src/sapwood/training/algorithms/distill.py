"""On-policy distillation (Agarwal et al., 2023): https://arxiv.org/abs/2306.13649."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from sapwood.config.algorithms import RLAlgorithm
from sapwood.config.teacher import AnyTeacher
from sapwood.core.learning import LossInput, LossOutput

if TYPE_CHECKING:
    from torch import Tensor


class Distillation(RLAlgorithm):
    """A policy gradient on the reverse KL divergence to a teacher, estimated at the student's own tokens."""

    needs_reward = False
    gamma: ClassVar[float] = 1.0  # type: ignore[misc]  # not a setting here, since no reward is used

    name: str = "distill"
    teacher: AnyTeacher
    """The model to imitate: a Hugging Face name, a model's folder, a run, or these keys of an endpoint."""

    def token_advantages(self, batch: LossInput) -> Tensor:
        log_ratio = batch.columns["teacher_logprobs"] - batch.old_logprobs
        if (chunks := batch.columns.get("teacher_chunks")) is None:
            return log_ratio
        # A chunk is one action, so each of its tokens gets the whole chunk's log-ratio.
        keys = batch.episodes * (1 << 32) + chunks.long()
        _, groups = keys.unique(return_inverse=True)
        sums: Tensor = log_ratio.new_zeros(len(log_ratio)).index_add(0, groups, log_ratio)[groups]
        return sums * (chunks >= 0)

    def policy_loss(self, batch: LossInput) -> LossOutput:
        return LossOutput(-batch.ratio * batch.advantages)
