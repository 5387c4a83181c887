"""Training, evaluating and loading classic runs, for Python and the command line alike."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sapwood.classic.trained import open_trained
from sapwood.config.classic import ClassicManifest
from sapwood.config.loading import RUN_MANIFEST, ManifestSource, load_any, load_classic
from sapwood.core.episodes import Rollout
from sapwood.core.errors import InputError
from sapwood.core.interrupts import signals_deferred
from sapwood.core.remote_objects import RemoteObjectFactory
from sapwood.runs.borrowing import removing_unused_copies, with_earlier_copies, with_own_copies
from sapwood.runs.callbacks import check_callbacks
from sapwood.runs.checkpoint_rule import describe_checkpoint
from sapwood.runs.checkpoint_selection import Overrides, no_run_error
from sapwood.runs.checkpoints import MARKER, Checkpoints
from sapwood.runs.episodes import transcript
from sapwood.runs.folder import lock_run_folder
from sapwood.runs.kept_evaluations import EvaluationOutput
from sapwood.runs.progress import ProgressDisplay, open_display
from sapwood.runs.reevaluation import (
    evaluation_fingerprint,
    replace_evaluations,
    reward_fingerprint,
    weights_to_reevaluate,
)
from sapwood.runs.results import EVALS, Run
from sapwood.runs.resuming import check_classic_resumable, check_has_manifest
from sapwood.runs.saved_manifest import as_plain, check_nothing_from_python

File = str | os.PathLike[str] | None


def find_classic(
    source: ManifestSource, overrides: Overrides, *, latest: bool
) -> tuple[ClassicManifest, Path | None] | None:
    """Return a classic manifest, with the checkpoint if `source` is a run or a checkpoint; else None."""
    if isinstance(source, str | os.PathLike):
        if found := open_trained(Path(source).expanduser().absolute(), *overrides, latest=latest):
            return found
        if (Path(source).expanduser() / MARKER).exists():
            return None
    if (manifest := load_classic(source, *overrides)) and latest:
        raise no_run_error()
    return (manifest, None) if manifest else None


def train(
    manifest: ClassicManifest,
    path: Path,
    remote_factory: RemoteObjectFactory | None,
    *,
    resume: bool,
    overwrite: bool,
    quiet: bool,
) -> Run:
    """Train a classic run in the folder `path`. Ctrl-C saves a checkpoint and stops it."""
    check_nothing_from_python(manifest)
    check_callbacks(manifest)
    with open_display(quiet) as display, signals_deferred() as stopping:
        _train(manifest, path, resume, overwrite, display, stopping, remote_factory)
    return Run(path.absolute())


def _train(
    manifest: ClassicManifest,
    path: Path,
    resume: bool,
    overwrite: bool,
    display: ProgressDisplay,
    stopping: Callable[[], bool],
    remote_factory: RemoteObjectFactory | None = None,
) -> None:
    """Train a run, after training each skill that is given as a manifest in a run beside it."""
    with lock_run_folder(path, resume=resume, overwrite=overwrite) as folder, removing_unused_copies(path):
        from sapwood.classic import jobs, validation

        if resume:
            check_has_manifest(path)
        if not manifest.cluster:  # whose other nodes may not see this folder
            manifest = with_own_copies(
                with_earlier_copies(manifest, path) if resume else manifest, path, resume
            )
        skills, home = {}, path.absolute()
        if manifest.skills and not (resume and folder.checkpoints.latest()):
            validation.validate(manifest)
            for name, skill in validation.untrained_skills(manifest).items():
                skills[name] = home.with_name(f"{home.name}.{name}")
                _train(skill, skills[name], resume, overwrite, display, stopping)
                display.copy_to(None)
                if stopping():
                    return
        folder.inputs = {"evaluation_fingerprint": evaluation_fingerprint(manifest)}
        if resume and (path / EVALS).exists():
            _reevaluate_if_changed(manifest, Run(path), folder.inputs["evaluation_fingerprint"])
        jobs.train(manifest, folder, resume, display, stopping, skills, remote_factory)


def _reevaluate_if_changed(manifest: ClassicManifest, run: Run, fingerprint: str) -> None:
    """After a change of environment, evaluate the first policy and the kept ones again."""
    from sapwood.classic import jobs
    from sapwood.classic.experiment import open_experiment

    # Format 1 kept only the settings.
    recorded = run.result.evaluation_fingerprint or evaluation_fingerprint(load_any(run.path / RUN_MANIFEST))
    if fingerprint == recorded:
        return
    check_classic_resumable(manifest, run.path)
    Checkpoints(run.path).latest()  # it refuses a damaged one before anything changes
    weights = weights_to_reevaluate(run)
    evaluations = {}
    if 0 in weights and not manifest.skills:  # only a checkpoint holds the skills that the run began with
        with open_experiment(manifest, None, 0, {}) as experiment:
            if experiment.evaluator:
                evaluations[0] = experiment.evaluator.evaluate(experiment.best_policy())
    evaluations |= {step: jobs.evaluate(manifest, saved)[0] for step, saved in weights.items() if saved}
    replace_evaluations(run, fingerprint, evaluations, {})


def evaluate(
    manifest: ClassicManifest, checkpoint: Path | None, *, quiet: bool, video: File, record: File
) -> EvaluationOutput:
    """Evaluate a checkpoint, and optionally write a video or an offline dataset of its episodes."""
    from sapwood.classic import jobs
    from sapwood.classic.video import check_video

    check_nothing_from_python(manifest.model_copy(update={"callbacks": []}))  # only training needs them
    video_path, data = (Path(file).expanduser().absolute() if file else None for file in (video, record))
    if video_path:
        check_video(video_path)
    if data and data.exists():
        raise InputError(f"{data} exists already. Remove it, or give --record another file.")
    for file in filter(None, (video_path, data)):
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
        if file.is_dir() or not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
            raise InputError(f"cannot write {file}. Name a file in a folder that may be written to.")
    with open_display(quiet) as display:
        if chosen := describe_checkpoint(checkpoint) if checkpoint else None:
            chosen.announce()
        display.activity("evaluating")
        evaluation, returns = jobs.evaluate(manifest, checkpoint, video_path, data)
    settings = as_plain(manifest)
    env = Path(str(settings["env"]["name"] or "table")).name  # a file counts by name, so that it may move
    episodes = (
        transcript(Rollout(index, 0, reward=float(reward), task={"env": env, "seed": seed}))
        for index, (seed, reward) in enumerate(returns.items())
    )
    algorithm = settings["algorithm"]["name"]
    return EvaluationOutput(evaluation, chosen, algorithm, reward_fingerprint(manifest), episodes)


def validate(manifest: ClassicManifest) -> None:
    """Check a classic manifest's environment, data and algorithm without training."""
    from sapwood.classic import validation

    check_nothing_from_python(manifest)
    check_callbacks(manifest)
    validation.validate(manifest)
