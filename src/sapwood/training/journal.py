"""What the loop writes to its run folder."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.contracts.learning import Accumulated, Learner
from sapwood.manifest.schema import Manifest
from sapwood.runs.folder import RunFolder
from sapwood.runs.results import Evaluation, Metrics
from sapwood.runs.transcripts import transcript
from sapwood.training.batches import Batch, describe
from sapwood.training.evaluation import summarise
from sapwood.training.games import Group

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    gradient: Accumulated
    grad_norm: float
    lr: float
    rollout_seconds: float
    learn_seconds: float


class Journal:
    def __init__(self, manifest: Manifest, folder: RunFolder, learner: Learner, step: int) -> None:
        self.step = self._saved_step = step
        """The last step that the weights have taken."""
        self._manifest = manifest
        self._folder = folder
        self._learner = learner

    def log_batch(self, step: int, batch: Batch) -> None:
        rows = [
            {"step": step, "group": place, "advantage": advantage, **transcript(rollout)}
            for place, (group, advantages) in enumerate(zip(batch.groups, batch.advantages, strict=True))
            for rollout, advantage in zip(group, advantages, strict=True)
        ]
        self._folder.log_episodes("train", step, rows)

    def log_step(self, step: int, batch: Batch, update: Update) -> Metrics:
        # If the log cannot be written, the weights are ahead of it and must not be saved as this step's.
        saved, self._saved_step = self._saved_step, step
        metrics: Metrics = {
            "step": step,
            "seconds": update.rollout_seconds + update.learn_seconds,
            **describe(batch, step, self._manifest.rollout.failure_reward),
            "tokens_computed": update.gradient.tokens_computed,
            "loss": update.gradient.loss,
            "grad_norm": update.grad_norm,
            "logprob_gap": None,
            **update.gradient.metrics,
            "lr": update.lr,
            "rollout_seconds": update.rollout_seconds,
            "learn_seconds": update.learn_seconds,
            **({"skipped": batch.skipped} if batch.skipped else {}),
        }
        self._folder.log_step(step, metrics)
        self.step, self._saved_step = step, saved
        return metrics

    async def save_checkpoint(self) -> None:
        """Saves the present step, unless that has been done or tried."""
        if self.step > self._saved_step:
            self._saved_step = self.step
            checkpoint = self._folder.checkpoints.begin(self.step)
            await self._learner.save(checkpoint.path)
            self._folder.checkpoints.commit(checkpoint, self._manifest.train.keep_checkpoints)

    def log_evaluation_episodes(self, groups: Sequence[Group]) -> None:
        rows = [{"step": self.step, **transcript(rollout)} for group in groups for rollout in group]
        self._folder.log_episodes("eval", self.step, rows)

    def log_evaluation(self, groups: Sequence[Group]) -> None:
        evaluation = summarise(groups, self._manifest.rollout.failure_reward)
        self._folder.log_evaluation(self.step, evaluation)
        self._report(evaluation)

    def recall_evaluation(self) -> bool:
        """Reports the present step's evaluation, if there was one before the run was resumed."""
        if evaluation := self._folder.evaluation_at(self.step):
            self._report(evaluation)
        return evaluation is not None

    def _report(self, evaluation: Evaluation) -> None:
        when = f"after step {self.step}" if self.step else "before training"
        log.info("Held-out tasks %s: %s", when, evaluation.summary())
        if key := {0: "baseline", self._manifest.train.steps: "final"}.get(self.step):
            self._folder.update(**{key: evaluation})
