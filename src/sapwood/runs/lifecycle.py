"""The lifecycle that every training loop shares: resuming, status, checkpoints, keep-best and callbacks.

A loop does the work, which may be asynchronous, and asks the lifecycle what is due. After each step, and once
before the first, it goes through these in order:

1. `call_on_step`
2. save, if `is_checkpoint_due`
3. `log_evaluation`, if `is_evaluation_due`
4. save, if `should_save_best`
5. `run_doctor`
"""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sapwood.config.classic import ClassicManifest
from sapwood.config.loading import RUN_MANIFEST
from sapwood.config.manifest import Manifest
from sapwood.config.user_code import user_traceback
from sapwood.runs.callbacks import CallbackError, TrainingState, make_callbacks
from sapwood.runs.checkpoints import Checkpoint
from sapwood.runs.doctor.diagnosis import DoctorMonitor
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.folder import LOG, RunFolder
from sapwood.runs.progress import ProgressDisplay
from sapwood.runs.results import METRICS, Metrics, Run
from sapwood.runs.saved_manifest import save_manifest
from sapwood.runs.status import resume_command

log = logging.getLogger(__name__)


class RunLifecycle:
    """One run, or one stage, from its start or resume to its final status.

    A step is a row of metrics.jsonl. Lengths and intervals count steps for a language model, and environment
    steps or updates in a classic run.
    """

    def __init__(
        self, manifest: Manifest | ClassicManifest, folder: RunFolder, resume: bool, is_online: bool = False
    ) -> None:
        """Find the checkpoint to resume from and make the callbacks, without changing the folder.

        An online run has no last step.
        """
        has_run = any((folder.path / name).exists() for name in (RUN_MANIFEST, METRICS, "checkpoints"))
        if resume and not has_run:
            log.info("There is no run in %s to resume, so it starts from the beginning.", folder.path)
        self.folder, self.resume = folder, resume and has_run
        self.checkpoint = folder.checkpoints.latest() if self.resume else None
        """The checkpoint that the run resumes from."""
        self.step = self._saved_step = self.checkpoint.step if self.checkpoint else 0
        """The last step in the log."""
        self.stop_reason: str | None = None
        """Why a callback has asked to stop, once one has."""
        self._manifest = manifest
        self._unit, self._length = "step", math.inf
        if isinstance(manifest, ClassicManifest):
            self._unit, self._length = manifest.unit, manifest.length
        elif not is_online:
            self._length = manifest.train.steps
        self._done_before, self._done = max(self.step - 1, 0), self.step
        """How far the run had come before the last step and after it, in `_unit`."""
        self._unannounced_metrics: Metrics | None = None
        self._callbacks = [] if folder.is_trial else make_callbacks(manifest)
        self._doctor = DoctorMonitor(manifest, folder)

    def begin(self, display: ProgressDisplay) -> None:
        """Clear the folder or cut it back to the checkpoint. Call it once no input can still prove wrong."""
        folder = self.folder
        if self.resume:
            self.rewind(self.step)
            origin = f"the checkpoint of step {self.step}" if self.checkpoint else "the start"
            log.info("Resuming %s from %s.", folder.path, origin)
        else:
            folder.start(folder.inputs.get("tasks_fingerprint", ""))
            log.info("Training in %s.", folder.path)
        save_manifest(self._manifest, folder.path, folder.root)
        display.copy_to(folder.root / LOG)

    def rewind(self, step: int) -> None:
        """Cut the logs back to a step, from which the run goes on."""
        self.folder.rewind(step)
        self.step = self._saved_step = step
        self._unannounced_metrics = None
        if self._unit == "step":
            self._done_before, self._done = max(step - 1, 0), step
        else:
            done = [int(row[self._unit] or 0) for row in Run(self.folder.path).metrics[-2:]]
            self._done_before, self._done = [0, 0, *done][-2:]

    @contextmanager
    def recording_status(self) -> Iterator[None]:
        """Record in the run's result how the block ends: completed, interrupted or failed."""
        try:
            yield
        except (asyncio.CancelledError, KeyboardInterrupt):
            self.mark_interrupted()
            raise
        except Exception as error:
            self.folder.update(status="failed", error=str(error) or repr(error))
            raise
        if self.folder.result.status == "running":
            self.folder.update(status="completed", stop_reason=self.stop_reason)

    def mark_interrupted(self) -> None:
        """Record that a signal has stopped the run, and say how to resume it."""
        self.folder.update(status="interrupted")
        log.warning("Stopped after step %d. Go on with: %s", self.step, resume_command(Run(self.folder.path)))

    @property
    def is_last_step(self) -> bool:
        """Whether training is over: its length is reached, or a callback has asked to stop."""
        return self._done >= self._length or self.stop_reason is not None

    def log_step(self, metrics: Metrics) -> None:
        """Append the next step's metrics to the log."""
        self.folder.log_step(self.step + 1, metrics)
        self.step += 1
        self._done_before, self._done = self._done, int(metrics[self._unit] or 0)
        self._unannounced_metrics = metrics

    def call_on_step(self) -> None:
        """Show the callbacks the step that was just logged, if there is one."""
        metrics, self._unannounced_metrics = self._unannounced_metrics, None
        if metrics is not None:
            for callback in self._callbacks:
                self._call(callback.on_step, dict(metrics))

    @property
    def is_evaluation_due(self) -> bool:
        """Whether this step is to be evaluated: the baseline, the last one, and by `eval.every`."""
        return self.step == 0 or self.is_last_step or self._has_crossed(self._manifest.eval.every)

    @property
    def stored_evaluation(self) -> Evaluation | None:
        """This step's evaluation, if it is known from before a resume or from the stage before."""
        return self.folder.evaluation_at(self.step)

    def log_evaluation(self, evaluation: Evaluation) -> None:
        """Record this step's evaluation unless it is stored already, and show it to the callbacks."""
        if not self.stored_evaluation:
            self.folder.log_evaluation(self.step, evaluation)
        if isinstance(self._manifest, ClassicManifest):
            subject, position = "Evaluation", f"{self._done:,} {self._unit.replace('_', ' ')}"
        else:
            subject, position = "Held-out tasks", f"step {self.step}"
        when = f"after {position}" if self.step else "before training"
        for summary in evaluation.summaries():
            log.info("%s %s: %s", subject, when, summary)
        if self.step == 0:
            self.folder.update(baseline=evaluation)
        for callback in self._callbacks:
            self._call(callback.on_evaluation, evaluation)
        if self.is_last_step:
            self.folder.update(final=evaluation)
        self.folder.checkpoints.prune(self._manifest.train.keep_checkpoints, self._manifest.train.keep_best)

    @property
    def is_unsaved(self) -> bool:
        """Whether no checkpoint of this step has been written or tried. The doctor's trial needs none."""
        return self.step > self._saved_step and not self.folder.is_trial

    def is_checkpoint_due(self, every: int) -> bool:
        """Tell whether this step is to be saved, as the last one or because an interval has passed."""
        return self.is_unsaved and (self.is_last_step or self._has_crossed(every))

    @property
    def should_save_best(self) -> bool:
        """Whether this step's evaluation calls for a checkpoint: it is among the best, or ended the run."""
        if not (self.is_unsaved and self.stored_evaluation):
            return False
        keep_best = self._manifest.train.keep_best
        return self.is_last_step or self.folder.checkpoints.would_be_among_best(self.step, keep_best)

    def begin_checkpoint(self) -> Checkpoint:
        """Create the empty folder of this step's checkpoint, for the loop to fill."""
        self._saved_step = self.step
        return self.folder.checkpoints.begin(self.step)

    def commit_checkpoint(self, checkpoint: Checkpoint, *, prune: bool = True) -> None:
        """Mark a filled checkpoint as complete, and keep only the latest and the best."""
        train = self._manifest.train
        self.folder.checkpoints.commit(checkpoint, train.keep_checkpoints if prune else None, train.keep_best)

    def run_doctor(self) -> None:
        """Run the doctor's checks if they are due, and warn of each new finding."""
        self._doctor.check(self.step, self.is_last_step)

    def _has_crossed(self, every: int | None) -> bool:
        """Tell whether the last step reached or passed a multiple of an interval."""
        return every is not None and self._done // every > self._done_before // every

    def _call(self, method: Callable[[TrainingState, Any], None], argument: object) -> None:
        run, progress = Run(self.folder.path), min(self._done / self._length, 1.0)
        state = TrainingState(run, self.step, progress, self.folder.stage, self._request_stop)
        try:
            method(state, argument)
        except (Exception, SystemExit) as error:
            raise CallbackError(f"A callback failed:\n{user_traceback(error).rstrip()}") from error

    def _request_stop(self, reason: str, skips_later_stages: bool) -> None:
        self.folder.skips_later_stages |= skips_later_stages
        if self.stop_reason is None:
            self.stop_reason = str(reason)
            log.info("Stopping after step %d: %s", self.step, self.stop_reason)
        if self.step == 0 and not self.checkpoint:
            self._saved_step = -1  # a completed run always has a checkpoint, if only of its first weights
