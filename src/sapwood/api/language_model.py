"""Training, evaluating and validating a language-model run, for Python and the command line alike."""

import asyncio
from dataclasses import replace
from pathlib import Path

from sapwood.config.backends import ExternalTrainerSettings
from sapwood.config.loading import ManifestSource
from sapwood.config.manifest import Manifest
from sapwood.config.stages import TrainingPlan
from sapwood.core.errors import InputError, Problem
from sapwood.core.interrupts import run_to_end, uninterrupted
from sapwood.rollout.placement import LOCAL_PLACEMENT, Placement
from sapwood.runs.borrowing import removing_unused_copies
from sapwood.runs.checkpoint_rule import ChosenCheckpoint
from sapwood.runs.checkpoint_selection import (
    Overrides,
    checkpoint_in_use,
    open_manifest_or_run,
    run_for_manifest,
)
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.folder import lock_run_folder
from sapwood.runs.progress import open_display
from sapwood.runs.results import Run, is_run
from sapwood.runs.resuming import check_has_manifest
from sapwood.training import jobs
from sapwood.training.external_trainers import train_externally
from sapwood.training.fingerprints import recorded_inputs
from sapwood.training.inputs import collect_problems, read_inputs
from sapwood.training.stages import train_stages
from sapwood.training.starting_weights import as_resumed, pin_starting_weights, with_origins


def train(
    plan: TrainingPlan, path: Path, placement: Placement | None, *, resume: bool, overwrite: bool, quiet: bool
) -> Run:
    """Train every stage of a plan in the run folder at `path`."""
    has_checkpoint = resume and is_run(path) and bool(Run(path).checkpoint)
    if resumed := path if resume and is_run(path) else None:
        check_has_manifest(path)
    requested = replace(plan, manifests=plan.map(lambda stage: as_resumed(stage, path))) if resumed else plan
    inputs = with_origins(requested, resumed).map(lambda stage: read_inputs(stage, "train", has_checkpoint))
    checked = [replace(stage, placement=placement or LOCAL_PLACEMENT) for stage in inputs]

    async def job() -> None:
        # Held by the job itself, which may still be saving after a second Ctrl-C has ended the wait for it.
        with (
            lock_run_folder(path, resume=resume, overwrite=overwrite) as folder,
            removing_unused_copies(path),
        ):
            stages = await uninterrupted(
                asyncio.to_thread(pin_starting_weights, checked, requested, path, bool(resumed))
            )
            if plan.has_stages:
                await train_stages(stages, folder, resume, display)
            elif isinstance(stages[0].manifest.backend, ExternalTrainerSettings):
                display.bars.stop()  # the trainer writes to the terminal too
                folder.inputs = recorded_inputs(stages[0])
                await train_externally(stages[0], folder, resume)
            else:
                await jobs.train(stages[0], folder, resume, display)

    with open_display(quiet) as display:
        run_to_end(job())
    return Run(path.absolute())


def evaluate(
    source: ManifestSource, overrides: Overrides, *, latest: bool, quiet: bool
) -> tuple[Evaluation, ChosenCheckpoint | None]:
    """Evaluate a manifest's model, a run or a checkpoint, and say which checkpoint it took."""
    manifest, checkpoint = open_manifest_or_run(source, overrides, latest=latest)
    chosen = checkpoint_in_use(manifest, checkpoint, latest=latest)
    inputs = read_inputs(manifest, "eval", has_checkpoint=bool(checkpoint))
    run = Run(source_run.path.absolute()).latest if (source_run := run_for_manifest(source)) else None
    with open_display(quiet) as display:
        if chosen:
            chosen.announce()
        return run_to_end(jobs.evaluate(inputs, checkpoint, display, run)), chosen


def validate(plan: TrainingPlan) -> None:
    """Raise InputError with every problem of every stage that can be found without loading torch."""
    with_origins(plan).map(_validate)


def _validate(manifest: Manifest) -> None:
    cannot_train = manifest.tasks.train is None or manifest.model.base_url is not None
    only_evaluates = cannot_train and manifest.tasks.eval is not None
    problems: list[Problem] = []
    with collect_problems(problems):
        read_inputs(manifest, "eval" if only_evaluates else "train", every_task=True)
    with collect_problems(problems):
        run_to_end(jobs.check_user_code(manifest))
    if problems:
        raise InputError.of(problems)
