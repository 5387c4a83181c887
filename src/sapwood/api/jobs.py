"""`sapwood.train` and `sapwood.evaluate`, and the same for the command line."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sapwood.api import classic
from sapwood.api.trained import Overrides, open_run, run_of
from sapwood.cluster.attaching import attached
from sapwood.contracts.errors import InputError, Problem
from sapwood.data.sources import keep
from sapwood.manifest.backends import Trainer
from sapwood.manifest.classic import ClassicManifest
from sapwood.manifest.launch import launched_ranks
from sapwood.manifest.loading import (
    PROJECT_MANIFEST,
    RUN_MANIFEST,
    Source,
    load_classic,
    load_manifest,
    load_plan,
    manifest_file,
)
from sapwood.manifest.schema import Manifest
from sapwood.manifest.stages import Plan, check_succession
from sapwood.rollout.placing import HERE, Placement
from sapwood.runs.folder import claim, numbered_folder
from sapwood.runs.origins import with_origin
from sapwood.runs.progress import open_display
from sapwood.runs.results import Evaluation, Run, is_run
from sapwood.runs.storage import fetched, is_url, kept_at, url_of
from sapwood.runs.trackers import tracking
from sapwood.training import jobs
from sapwood.training.handing_over import hand_over
from sapwood.training.inputs import read_inputs
from sapwood.training.interrupts import run_to_end
from sapwood.training.stages import train_stages

if TYPE_CHECKING:
    from sapwood.cluster.programs import OnRay


def train(
    manifest: Source = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    **manifest_keys: Any,
) -> Run:
    """Trains a model, and returns its run folder.

    `manifest` is a file, a project or run folder, a dictionary, or None. Manifest keys are laid over it,
    and take functions and lists of tasks where a file takes their names. `out` is `runs/<name>-<number>`
    unless given. Raises InputError for a mistake in the input, and RunError if the run cannot go on.
    """
    return train_with(
        manifest, [_listed(manifest_keys, "train")], out, resume=resume, overwrite=overwrite, quiet=quiet
    )


def evaluate(
    manifest: Source | Run = None,
    *,
    quiet: bool = False,
    video: classic.File = None,
    record: classic.File = None,
    **manifest_keys: Any,
) -> Evaluation:
    """Plays `tasks.eval` or `env` with a manifest's model as it is, or with a run's latest checkpoint.

    A classic policy's first episodes can go to a `video`, and all its steps to a `record` for `cql`.
    """
    return evaluate_with(manifest, [_listed(manifest_keys, "eval")], quiet=quiet, video=video, record=record)


def train_with(
    source: Source,
    overrides: Overrides,
    out: str | os.PathLike[str] | None,
    *,
    resume: bool,
    overwrite: bool,
    quiet: bool,
    skip: Collection[str] = (),
) -> Run:
    """`skip` has the folders that need not come back from a run that a cluster kept on S3."""
    _join_launched()
    if isinstance(source, str) and is_url(source):
        source, out = fetched(source), out or (source if resume or overwrite else None)
    settings = load_classic(source, *overrides) or _plan(source, overrides)
    out = out or _default_folder(source, again=resume or overwrite)
    if not (cluster := _manifests(settings)[0].cluster):
        return _train_here(settings, out, None, resume=resume, overwrite=overwrite, quiet=quiet)
    if launched_ranks():
        raise InputError("the cluster starts the ranks. Leave out torchrun.", "cluster")
    with attached(cluster.address):
        from sapwood.cluster.supervising import supervise

        out = url_of(out) or str(Path(out).expanduser().absolute())
        job = partial(_train_here, settings, out, quiet=quiet)
        supervise(_manifests(settings), job, out, resume=resume, overwrite=overwrite)
    return Run(fetched(out, skip=skip))


def _manifests(settings: Plan | ClassicManifest) -> Sequence[Manifest | ClassicManifest]:
    return settings.manifests if isinstance(settings, Plan) else [settings]


def _train_here(
    settings: Plan | ClassicManifest,
    out: str | os.PathLike[str],
    placement: "OnRay | None",
    *,
    resume: bool,
    overwrite: bool,
    quiet: bool,
) -> Run:
    how, trackers = (
        {"resume": resume, "overwrite": overwrite, "quiet": quiet},
        _manifests(settings)[0].trackers,
    )
    with kept_at(out, resume=resume, overwrite=overwrite) as path, tracking(trackers, path):
        if isinstance(settings, Plan):
            return _train(settings, path, placement or HERE, **how)
        return classic.train(settings, path, placement.holder if placement else None, **how)


def _train(
    plan: Plan, path: Path, placement: Placement, *, resume: bool, overwrite: bool, quiet: bool
) -> Run:
    has_checkpoint = resume and is_run(path) and bool(Run(path).checkpoint)
    stages = plan.each(
        lambda manifest: replace(read_inputs(manifest, "train", has_checkpoint), placement=placement)
    )

    async def job() -> None:
        # Held by the job itself, which may still be saving after a second Ctrl-C has ended the wait for it.
        with claim(path, resume=resume, overwrite=overwrite) as folder:
            if plan.has_stages:
                await train_stages(stages, folder, resume, display)
            elif isinstance(stages[0].manifest.backend, Trainer):
                display.bars.stop()  # the trainer writes to the terminal too
                await hand_over(stages[0], folder, resume)
            else:
                await jobs.train(stages[0], folder, resume, display)

    with open_display(quiet) as display:
        run_to_end(job())
    return Run(path.absolute())


def evaluate_with(
    source: Source,
    overrides: Overrides,
    *,
    quiet: bool,
    video: classic.File = None,
    record: classic.File = None,
) -> Evaluation:
    _join_launched()
    if found := classic.find_classic(source, overrides):
        return classic.evaluate(*found, quiet=quiet, video=video, record=record)
    if video or record:
        raise InputError("--video and --record are for classic runs, and this is a language model's.")
    if run := run_of(source):
        manifest, checkpoint = open_run(run, overrides)
    else:
        manifest, checkpoint = with_origin(load_manifest(source, *overrides)), None
    inputs = read_inputs(manifest, "eval", has_checkpoint=bool(checkpoint))
    with open_display(quiet) as display:
        return run_to_end(jobs.evaluate(inputs, checkpoint, display))


def validate_with(source: Source, overrides: Overrides) -> None:
    """Raises InputError with every problem that shows without loading torch."""
    if manifest := load_classic(source, *overrides):
        classic.validate(manifest)
    else:
        _plan(source, overrides).each(_validate)


def _join_launched() -> None:
    """Under torchrun, only the first rank comes back from this."""
    if launched_ranks():
        from sapwood.engine.joining import launched

        launched()


def _validate(manifest: Manifest) -> None:
    cannot_train = manifest.tasks.train is None or manifest.model.base_url is not None
    only_evaluates = cannot_train and manifest.tasks.eval is not None
    problems: list[Problem] = []
    for check in (
        lambda: read_inputs(manifest, "eval" if only_evaluates else "train"),
        lambda: run_to_end(jobs.check_user_code(manifest)),
    ):
        try:
            check()
        except InputError as error:
            problems += error.problems
    if problems:
        raise InputError.of(problems)


def _plan(source: Source, overrides: Overrides) -> Plan:
    plan = load_plan(source, *overrides)
    plan = replace(plan, manifests=plan.each(with_origin))
    check_succession(plan.manifests)
    for backend in (it.backend for it in plan.manifests if plan.has_stages):
        if isinstance(backend, Trainer) or backend.name != plan.manifests[0].backend.name:
            raise InputError("stages hand their weights on only within builtin, or within tinker.", "backend")
    if any(it.cluster != plan.manifests[0].cluster for it in plan.manifests):
        raise InputError("all stages run on one reservation. Give it outside stages.", "cluster")
    return plan


def _default_folder(source: Source, again: bool) -> Path:
    if again and (run := run_of(source)):
        return run.path
    if source is None or isinstance(source, Mapping):
        return numbered_folder("run", latest=again)
    file = manifest_file(source).resolve()
    name = file.parent.name if file.name in (PROJECT_MANIFEST, RUN_MANIFEST) else file.stem
    return numbered_folder(name or "run", latest=again)


def _listed(keys: Mapping[str, Any], bare: str) -> Mapping[str, Any]:
    """Tasks may come as any iterable of rows, and without a section they are the `bare` split."""
    if isinstance(stages := keys.get("stages"), list | tuple):
        keys = {**keys, "stages": [_listed(it, bare) if isinstance(it, Mapping) else it for it in stages]}
    if (tasks := keys.get("tasks")) is None:
        return keys
    splits = tasks if isinstance(tasks, Mapping) else {bare: tasks}
    # Kept at once, because a generator would be empty for the second manifest that is made of these keys.
    once = {
        split: keep(rows, f"tasks.{split}") for split, rows in splits.items() if isinstance(rows, Iterator)
    }
    return {**keys, "tasks": {**splits, **once}}
