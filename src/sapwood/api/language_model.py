"""Training, evaluating and validating a language-model run, for Python and the command line alike."""

import asyncio
from dataclasses import replace
from pathlib import Path

from sapwood.config.backends import ExternalTrainerSettings
from sapwood.config.manifest import Manifest
from sapwood.config.stages import TrainingPlan
from sapwood.core.errors import InputError, Problem
from sapwood.core.interrupts import run_to_end, uninterrupted
from sapwood.rollout.placement import LOCAL_PLACEMENT, Placement
from sapwood.runs.borrowing import removing_unused_copies
from sapwood.runs.checkpoint_selection import (
    checkpoint_in_use,
)
from sapwood.runs.folder import lock_run_folder
from sapwood.runs.kept_evaluations import EvaluationOutput
from sapwood.runs.progress import open_display
from sapwood.runs.recording_snapshots import with_snapshots
from sapwood.runs.reevaluation import reward_fingerprint
from sapwood.runs.results import Run, is_run
from sapwood.runs.resuming import check_has_manifest
from sapwood.runs.saved_manifest import with_hosts_only
from sapwood.training import jobs
from sapwood.training.evaluation import evaluation_transcripts
from sapwood.training.external_trainers import train_externally
from sapwood.training.fingerprints import recorded_inputs
from sapwood.training.held_out import announce_held_out, warn_if_share_was_trained_on
from sapwood.training.inputs import RunInputs, collect_problems, read_inputs
from sapwood.training.leaks import check_stages_keep_shares, guard_held_out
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
    resolved = with_origins(requested, resumed)
    resolved = replace(resolved, manifests=with_snapshots(resolved, resumed))
    read = resolved.map(lambda stage: read_inputs(stage, "train", has_checkpoint))
    inputs = guard_held_out(read, resolved.manifests)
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
        announce_held_out(inputs)
        run_to_end(job())
    return Run(path.absolute())


def evaluate(
    manifest: Manifest,
    checkpoint: Path | None,
    run: Run | None,
    *,
    latest: bool = False,
    quiet: bool,
    needs_episodes: bool,
) -> EvaluationOutput:
    """Evaluate a manifest's model, or a checkpoint. `run` is the run that the settings are from, if any."""
    chosen = checkpoint_in_use(manifest, checkpoint, latest=latest)
    inputs = read_inputs(manifest, "eval", has_checkpoint=bool(checkpoint))
    if needs_episodes and not manifest.has_rollouts("eval"):
        problem = "the held-out rows are measured by their loss, so there are no episodes to keep or compare."
        raise InputError(f"{problem} Give a reward, and tasks that it can grade.", "reward")
    grader = reward_fingerprint(manifest)
    stage = Run(run.path.absolute()).latest if run else None
    with open_display(quiet) as display:
        if chosen:
            chosen.announce()
        announce_held_out([inputs])
        if stage and chosen:
            warn_if_share_was_trained_on(manifest, stage)
        evaluation, groups = run_to_end(jobs.evaluate(inputs, checkpoint, display, stage))
    model = manifest.model
    place = f"at {with_hosts_only(str(model.base_url))}" if model.base_url else None
    adapter = f"with {model.adapter}" if model.adapter and not (chosen or place) else None
    episodes = evaluation_transcripts(chosen.step if chosen else 0, groups) if needs_episodes else []
    name = " ".join(filter(None, [model.name, adapter, place]))
    return EvaluationOutput(evaluation, chosen, name, grader, episodes)


def validate(plan: TrainingPlan) -> None:
    """Raise InputError with every problem of every stage that can be found without loading torch."""
    check_stages_keep_shares(with_origins(plan).map(_validate))


def _validate(manifest: Manifest) -> RunInputs:
    cannot_train = manifest.tasks.train is None or manifest.model.base_url is not None
    only_evaluates = cannot_train and manifest.tasks.eval is not None
    problems: list[Problem] = []
    with collect_problems(problems):
        inputs = read_inputs(manifest, "eval" if only_evaluates else "train", every_task=True)
    with collect_problems(problems):
        run_to_end(jobs.check_user_code(manifest))
    if problems:
        raise InputError.of(problems)
    return inputs
