"""Running the doctor's checks on a run folder, afterwards or while the run trains."""

import logging
from dataclasses import replace
from pathlib import Path

from sapwood.config.backends import ExternalTrainerSettings
from sapwood.config.classic import ClassicManifest
from sapwood.config.loading import RUN_MANIFEST, load_any
from sapwood.config.manifest import Manifest
from sapwood.core.errors import InputError
from sapwood.runs.doctor import (
    classic_checks,
    drift_checks,
    episode_checks,
    evaluation_checks,
    population_checks,
    reward_checks,
    update_checks,
)
from sapwood.runs.doctor.findings import Finding
from sapwood.runs.doctor.history import SIGNIFICANCE_LEVEL, RunHistory
from sapwood.runs.folder import RunFolder
from sapwood.runs.results import METRICS, Run
from sapwood.runs.status import STOPPED, current_status, resume_command

_LANGUAGE_MODEL_CHECKS = (
    episode_checks.failing_episodes,
    episode_checks.failing_evaluation,
    episode_checks.model_not_called,
    episode_checks.cut_off,
    reward_checks.collapse_or_flat_groups,
    reward_checks.length_bias,
    update_checks.logprob_gap,
    update_checks.weights_not_moving,
    evaluation_checks.overfitting,
    evaluation_checks.shared_tasks,
    drift_checks.forgetting,
    episode_checks.waiting_on_tools,
    population_checks.uniform_population,
)
_CLASSIC_CHECKS = (
    classic_checks.diverging_values,
    classic_checks.collapsed_policy,
    population_checks.uniform_population,
)
# The checks read the whole log, so they run more rarely as that grows longer.
_STEPS_PER_EXTRA_GAP, _LONGEST_GAP = 20, 200
log = logging.getLogger(__name__)


def diagnose_run(run: Run, alpha: float = SIGNIFICANCE_LEVEL) -> list[Finding]:
    """Return a run's findings, beginning with why it failed if it did. Each stage is judged by itself.

    `alpha` is the significance level of each statistical test.
    """
    found, manifest = [], run.path / RUN_MANIFEST
    for number, stage in enumerate(stages := run.stages):
        for finding in diagnose_run(stage, alpha):
            found.append(replace(finding, title=f"Stage {number}: {finding.title}"))
    if not stages and manifest.exists():
        settings = load_any(manifest)
        if isinstance(settings, Manifest) and isinstance(settings.backend, ExternalTrainerSettings):
            trainer = settings.backend.name
            raise InputError(f"{run.path} is trained by {trainer}, which keeps its own metrics.")
        found = run_checks(settings, run.path, alpha)
    result = run.result
    if result.steps and (gone := [file for file in (manifest, run.path / METRICS) if not file.exists()]):
        raise InputError(f"{gone[0]} is missing, so the run cannot be examined.")
    if result.status != "failed" or (stages and stages[-1].result.status == "failed"):
        return found
    failure = Finding.of_cause(result.cause, result.error or "It left no error.")
    return [failure, *(finding for finding in found if finding.code != failure.code)]


def diagnose_with_status(run: Run) -> list[Finding]:
    """Return the findings of `diagnose_run`, after one that says so if the run was killed."""
    if current_status(run) != STOPPED:
        return diagnose_run(run)
    evidence = (
        f"No process has it, and it did not end in good order after step {run.result.steps}. "
        "It was killed, perhaps for lack of memory, or its machine went down."
    )
    fix = f"Go on from its last checkpoint with: {resume_command(run)}"
    return [Finding("run_stopped", "The run has stopped", evidence, fix), *diagnose_run(run)]


def run_checks(
    manifest: Manifest | ClassicManifest, path: Path, alpha: float = SIGNIFICANCE_LEVEL
) -> list[Finding]:
    """Run every check that applies to this kind of run on the logs in a folder."""
    if isinstance(manifest, ClassicManifest):
        classic_history = RunHistory(manifest, path, alpha)
        return [finding for check in _CLASSIC_CHECKS for finding in check(classic_history)]
    history = RunHistory(manifest, path, alpha)
    return [finding for check in _LANGUAGE_MODEL_CHECKS for finding in check(history)]


class DoctorMonitor:
    """The doctor during training, which warns of each finding once.

    It holds nothing of the run, and so sees just what `sapwood doctor` would.
    """

    def __init__(self, manifest: Manifest | ClassicManifest, folder: RunFolder) -> None:
        self._manifest, self._folder = manifest, folder
        self._reported: set[str] = set()
        self._next_step, self._is_enabled = 0, not folder.is_trial

    def check(self, step: int, is_last: bool = False) -> None:
        """Run the checks if they are due, and log each new finding."""
        if not self._is_enabled or (step < self._next_step and not is_last):
            return
        self._next_step = step + 1 + min(step // _STEPS_PER_EXTRA_GAP, _LONGEST_GAP)
        try:
            findings = run_checks(self._manifest, self._folder.path)
        except Exception as error:  # no reason to lose a run
            log.warning("The run cannot be examined, and goes on without: %r", error)
            findings, self._is_enabled = [], False
        for finding in findings:
            if finding.code not in self._reported:
                self._reported.add(finding.code)
                log.warning("%s", finding)
