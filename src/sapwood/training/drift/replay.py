"""Replay against forgetting: self-distillation from the starting model on general prompts, in each update.

This is Learning without Forgetting (Li and Hoiem, 2016, https://arxiv.org/abs/1606.09282), on prompts that
are not the task's. The loss is zero at the start, so it only pulls back what training has moved.
"""

from collections.abc import Sequence
from dataclasses import replace

from sapwood.core.learning import Accumulated, Example, Learner
from sapwood.training.drift.replies import top_k_kl


async def add_replay(task: Accumulated, learner: Learner, replay: Sequence[Example]) -> Accumulated:
    """Add the gradient of the replayed examples to the task's. The loss that is logged stays the task's."""
    if not replay:
        return task
    replayed = await learner.accumulate(replay, top_k_kl)
    metrics = {**task.metrics, "replay_kl": replayed.metrics["kl"]}
    return replace(task, metrics=metrics, tokens_computed=task.tokens_computed + replayed.tokens_computed)
