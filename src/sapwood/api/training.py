"""`sapwood.train` and `sapwood.evaluate`, and their counterparts for the command line.

This chooses between `classic` and `language_model`, and imports the second only for a run that needs it.
"""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sapwood.api import classic
from sapwood.cluster.placement.connection import connect_to_ray
from sapwood.config.backends import ExternalTrainerSettings
from sapwood.config.classic import ClassicManifest
from sapwood.config.loading import (
    PROJECT_MANIFEST,
    RUN_MANIFEST,
    ManifestSource,
    load_classic,
    load_plan,
    manifest_file,
)
from sapwood.config.manifest import Manifest
from sapwood.config.stages import TrainingPlan
from sapwood.config.training import torchrun_world_size
from sapwood.core.errors import InputError
from sapwood.core.importing import import_without_gc
from sapwood.data.readers.sources import make_rereadable
from sapwood.runs.checkpoint_selection import Overrides, open_manifest_or_run, run_for_manifest
from sapwood.runs.default_folder import last_folder, last_folder_from_before_a_move, new_folder
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.files import new_folder_atomically
from sapwood.runs.kept_evaluations import EvaluationOutput
from sapwood.runs.results import Run
from sapwood.runs.s3.cache import download_run, is_url, url_of, writable_folder
from sapwood.runs.trackers import tracking

if TYPE_CHECKING:
    from sapwood.cluster.placement.actors import RayPlacement


def train(
    manifest: ManifestSource = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    **manifest_keys: Any,
) -> Run:
    """Train a language model or a classic RL policy.

    Args:
        manifest: A manifest file, the folder of a project or a run, or a dictionary. It may be None if
            `manifest_keys` holds all the settings.
        out: The run folder, or an `s3://` URL. The default is `runs/<name>-<number>`.
        resume: Whether to continue the run in that folder from its last checkpoint, if there is one.
        overwrite: Whether to replace the run in that folder.
        quiet: Whether to show only warnings, and no progress.
        **manifest_keys: Overrides of the manifest, such as `train={"steps": 5}`. Where a file holds the name
            of a function or a dataset, these also accept the function or the rows themselves.

    Returns:
        The run, with its result, metrics and checkpoints.

    Raises:
        InputError: If the manifest, the tasks or the user's code is invalid.
        RunError: If the run cannot continue.
    """
    overrides = [normalize_tasks(manifest_keys, "train")]
    return train_with_overrides(manifest, overrides, out, resume=resume, overwrite=overwrite, quiet=quiet)


def evaluate(
    manifest: ManifestSource | Run = None,
    *,
    out: str | os.PathLike[str] | None = None,
    latest: bool = False,
    quiet: bool = False,
    video: classic.File = None,
    record: classic.File = None,
    **manifest_keys: Any,
) -> Evaluation:
    """Evaluate a manifest's model as it is, or a run's best checkpoint, on `tasks.eval` or `env`.

    Args:
        manifest: A manifest file, the folder of a project, a run or a checkpoint, an `s3://` URL, a `Run`,
            or a dictionary. It may be None if `manifest_keys` holds all the settings.
        out: A new folder in which to keep the result and the episodes, for `compare` or as demonstrations.
        latest: Whether to take a run's latest checkpoint instead of its best.
        quiet: Whether to show only warnings, and no progress.
        video: For classic RL, an `.mp4` or `.gif` file to render the first episodes to.
        record: For classic RL, an HDF5 file to write every transition to, as a dataset for offline RL.
        **manifest_keys: Overrides of the manifest, as for `train`.

    Returns:
        The mean reward with its confidence interval, and the evaluation's other statistics.

    Raises:
        InputError: If the manifest, the tasks or the user's code is invalid.
        RunError: If the evaluation cannot continue.
    """
    overrides = [normalize_tasks(manifest_keys, "eval")]
    return evaluate_with_overrides(
        manifest, overrides, out=out, latest=latest, quiet=quiet, video=video, record=record
    ).evaluation


def train_with_overrides(
    source: ManifestSource,
    overrides: Overrides,
    out: str | os.PathLike[str] | None,
    *,
    resume: bool,
    overwrite: bool,
    quiet: bool,
    skip: Collection[str] = (),
) -> Run:
    """Train a manifest with a list of overrides, locally or on its cluster.

    `skip` names the folders that need not be downloaded from a run that a cluster kept on S3.
    """
    _join_torchrun()
    if isinstance(source, str) and is_url(source):
        source, out = download_run(source), out or (source if resume or overwrite else None)
    settings = load_classic(source, *overrides) or _plan(source, overrides)
    with nullcontext(out) if out else _default_folder(source, resume, overwrite) as place:
        # Absolute from here on, since an agent or an environment may change the working folder.
        out = url_of(place) or str(Path(place).expanduser().absolute())
        job = partial(_train_in_process, settings, out, quiet=quiet)
        if not (cluster := _manifests(settings)[0].cluster):
            return job(None, resume=resume, overwrite=overwrite)
        if torchrun_world_size():
            raise InputError("the cluster starts the ranks. Leave out torchrun.", "cluster")
        with connect_to_ray(cluster.address):
            from sapwood.cluster.placement.supervisor import train_on_cluster

            train_on_cluster(_manifests(settings), job, out, resume=resume, overwrite=overwrite)
        return Run(download_run(out, skip=skip))


def _manifests(settings: TrainingPlan | ClassicManifest) -> Sequence[Manifest | ClassicManifest]:
    return settings.manifests if isinstance(settings, TrainingPlan) else [settings]


def _train_in_process(
    settings: TrainingPlan | ClassicManifest,
    out: str | os.PathLike[str],
    placement: "RayPlacement | None",
    *,
    resume: bool,
    overwrite: bool,
    quiet: bool,
) -> Run:
    options = {"resume": resume, "overwrite": overwrite, "quiet": quiet}
    trackers = _manifests(settings)[0].trackers
    with writable_folder(out, resume=resume, overwrite=overwrite) as path, tracking(trackers, path):
        if isinstance(settings, TrainingPlan):
            import_without_gc("sapwood.api.language_model")
            from sapwood.api import language_model

            return language_model.train(settings, path, placement, **options)
        return classic.train(settings, path, placement.holder if placement else None, **options)


def evaluate_with_overrides(
    source: ManifestSource,
    overrides: Overrides,
    *,
    out: str | os.PathLike[str] | None = None,
    latest: bool = False,
    quiet: bool,
    video: classic.File = None,
    record: classic.File = None,
) -> EvaluationOutput:
    """Evaluate a manifest's model or a run with a list of overrides, and keep the episodes in `out`."""
    _join_torchrun()
    if isinstance(source, str) and is_url(source):
        source = download_run(source, skip=["episodes"])
    with new_folder_atomically(out) if out else nullcontext() as draft:
        if found := classic.find_classic(source, overrides, latest=latest):
            output = classic.evaluate(*found, quiet=quiet, video=video, record=record)
        elif video or record:
            raise InputError("--video and --record are for classic runs, and this is a language model's.")
        else:
            from sapwood.api import language_model

            manifest, checkpoint = open_manifest_or_run(source, overrides, latest=latest)
            output = language_model.evaluate(
                manifest,
                checkpoint,
                run_for_manifest(source),
                latest=latest,
                quiet=quiet,
                needs_episodes=bool(out),
            )
        if draft:
            output.write(draft)
    return output


def validate_with_overrides(source: ManifestSource, overrides: Overrides) -> None:
    """Raise InputError with every problem that can be found without loading a model."""
    if manifest := load_classic(source, *overrides):
        classic.validate(manifest)
    else:
        from sapwood.api import language_model

        language_model.validate(_plan(source, overrides))


def _join_torchrun() -> None:
    """Under torchrun, join the process group. Only rank 0 returns from this."""
    if torchrun_world_size():
        from sapwood.engine.distributed.launch import join_torchrun

        join_torchrun()


def _plan(source: ManifestSource, overrides: Overrides) -> TrainingPlan:
    plan = load_plan(source, *overrides)
    for backend in (manifest.backend for manifest in plan.manifests if plan.has_stages):
        if isinstance(backend, ExternalTrainerSettings) or backend.name != plan.manifests[0].backend.name:
            raise InputError("stages hand their weights on only within builtin, or within tinker.", "backend")
    if any(manifest.cluster != plan.manifests[0].cluster for manifest in plan.manifests):
        raise InputError("all stages run on one reservation. Give it outside stages.", "cluster")
    return plan


def _default_folder(source: ManifestSource, resume: bool, overwrite: bool) -> AbstractContextManager[Path]:
    """Choose the folder of a run that was given none: the last one to resume or overwrite, or a new one."""
    if (resume or overwrite) and (run := run_for_manifest(source)):
        return nullcontext(run.path)
    name, is_own_project = "run", False
    if not (source is None or isinstance(source, Mapping)):
        file = manifest_file(source).resolve()
        name = (file.parent.name if file.name in (PROJECT_MANIFEST, RUN_MANIFEST) else file.stem) or name
        is_own_project = file == Path.cwd() / PROJECT_MANIFEST
    last = last_folder(name) if resume or overwrite else None
    if resume and is_own_project:
        last = last or last_folder_from_before_a_move()
    return nullcontext(last) if last else new_folder(name)


def normalize_tasks(keys: Mapping[str, Any], split: str) -> Mapping[str, Any]:
    """Normalize the `tasks` keyword. Rows that are given without a split belong to `split`."""
    if isinstance(stages := keys.get("stages"), list | tuple):
        stages = [normalize_tasks(stage, split) if isinstance(stage, Mapping) else stage for stage in stages]
        keys = {**keys, "stages": stages}
    if (tasks := keys.get("tasks")) is None:
        return keys
    return {
        **keys,
        "tasks": _without_iterators({**tasks} if isinstance(tasks, Mapping) else {split: tasks}, "tasks"),
    }


def _without_iterators(value: Any, key: str) -> Any:
    """Spool each generator at once, since it would be empty for the second manifest that is made of it."""
    if type(value) is dict:
        return {name: _without_iterators(item, f"{key}.{name}") for name, item in value.items()}
    return make_rereadable(value, key) if isinstance(value, Iterator) else value
