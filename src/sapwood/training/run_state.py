"""The state of a language-model run between steps: its logs, checkpoints and evaluations."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from sapwood.config.manifest import Manifest
from sapwood.core.interrupts import run_in_thread, uninterrupted
from sapwood.core.learning import LearnerGroup
from sapwood.runs.episodes import transcript
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.files import read_rows
from sapwood.runs.lifecycle import RunLifecycle
from sapwood.runs.results import EVALS, METRICS, Metrics, Run
from sapwood.training.batches import Batch
from sapwood.training.evaluation import HeldOutGroups, evaluation_transcripts, summarize_sets
from sapwood.training.metrics import StepStats, step_metrics
from sapwood.training.population import Population


def lowest_reward_in(run: Path) -> float | None:
    """Return the lowest reward that a run has logged under its present grader, in training or evaluation."""
    since = Run(run).result.graded_since
    steps = (row for row in read_rows(run / METRICS) if row["step"] > since)
    rewards = (row.get("lowest_reward") for row in (*steps, *read_rows(run / EVALS)))
    return min((reward for reward in rewards if reward is not None), default=None)


class RunState:
    """The trainer's state in a language-model run: its step, its lowest reward, and what it has to save.

    It logs episodes and metrics, and saves and evaluates when the `RunLifecycle` says that either is due.
    """

    def __init__(
        self, manifest: Manifest, lifecycle: RunLifecycle, weights: LearnerGroup | Population
    ) -> None:
        self.has_unlogged_update = False
        """Weights have taken a step that is not in the log yet, and so are no step's checkpoint."""
        self._manifest, self._weights = manifest, weights
        self._lifecycle, self._folder = lifecycle, lifecycle.folder

    @property
    def step(self) -> int:
        """The last step in the log."""
        return self._lifecycle.step

    def remaining_steps(self) -> Iterator[int]:
        """Yield the number of each step to take, until the last is logged or a callback stops the run."""
        while not self._lifecycle.is_last_step:
            yield self.step + 1

    @cached_property
    def lowest_reward(self) -> float | None:
        """The lowest reward in the run's logs. A failed episode's reward is capped at it."""
        return lowest_reward_in(self._folder.path)

    def _track_lowest_reward(self, reward: object) -> None:
        if isinstance(reward, int | float):
            self.lowest_reward = reward if self.lowest_reward is None else min(self.lowest_reward, reward)

    def log_batch(self, step: int, *batches: Batch) -> None:
        """Write a step's episodes with their advantages. A population has one batch for each member."""
        rows = (
            {
                "step": step,
                **({"population_member": member} if len(batches) > 1 else {}),
                "group": number,
                "advantages": {role: values[index] for role, values in roles.items() if index in values},
                **transcript(rollout),
            }
            for member, batch in enumerate(batches)
            for number, (group, roles) in enumerate(zip(batch.groups, batch.advantages, strict=True))
            for index, rollout in enumerate(group)
        )
        self._folder.log_episodes("train", step, rows, self._manifest.train.keep_episodes)

    def step_metrics(self, step: int, batch: Batch, update: StepStats) -> Metrics:
        """Compute a step's metrics, without logging them."""
        metrics = step_metrics(step, batch, update, self._manifest.rollout.failure_reward, self.lowest_reward)
        if not self._manifest.has_reward:  # failures would otherwise make it 0
            metrics |= {key: None for key in metrics if key.endswith("reward")}
        return metrics

    def log_metrics(self, metrics: Metrics) -> None:
        """Log the next step, which the weights have taken."""
        self._lifecycle.log_step(metrics)
        self._track_lowest_reward(metrics.get("lowest_reward"))
        self.has_unlogged_update = False

    @contextmanager
    def block_checkpoint_on_error(self) -> Iterator[None]:
        """Keep the step from being saved if the block raises, so that a resumed run takes it again."""
        self.has_unlogged_update = True
        yield
        self.has_unlogged_update = False

    async def finish_step(
        self,
        evaluate: Callable[[], Awaitable[Evaluation]] | None,
        record_drift: Callable[[int], Awaitable[None]] | None = None,
    ) -> None:
        """Do what is due after a step, and before the first: callbacks, checkpoint, evaluation and doctor.

        The doctor runs health checks on the logs. `evaluate` is None if nothing is held out.
        Callbacks run in a thread, so that rollouts go on.
        """
        lifecycle = self._lifecycle
        await run_in_thread(lifecycle.call_on_step)
        if lifecycle.is_checkpoint_due(self._manifest.train.checkpoint_every):
            await uninterrupted(self.save_checkpoint())
        if record_drift and lifecycle.is_evaluation_due:
            await record_drift(self.step)
        if evaluate and lifecycle.is_evaluation_due:
            evaluation = lifecycle.stored_evaluation or await evaluate()
            self._track_lowest_reward(evaluation.lowest_reward)
            await run_in_thread(lifecycle.log_evaluation, evaluation)
        if lifecycle.should_save_best:
            await uninterrupted(self.save_checkpoint())
        await run_in_thread(lifecycle.run_doctor)

    async def save_checkpoint(self) -> None:
        """Save the last logged step, unless that has been done or tried, or the weights have moved on."""
        if self._lifecycle.is_unsaved and not self.has_unlogged_update:
            checkpoint = self._lifecycle.begin_checkpoint()
            await self._weights.save(checkpoint.path)
            self._lifecycle.commit_checkpoint(checkpoint)

    def record_evaluation_rollouts(self, groups: HeldOutGroups) -> Evaluation:
        """Write the episodes of an evaluation, and return its summary."""
        manifest = self._manifest
        rows = evaluation_transcripts(self.step, groups)
        self._folder.log_episodes("eval", self.step, rows, manifest.train.keep_episodes)
        return summarize_sets(groups, manifest, self.lowest_reward, self._folder.result.skipped_tasks)
