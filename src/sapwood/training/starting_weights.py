"""Pinning the weights that a run starts from, and its teacher's, so that they stay the same for its life."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sapwood.config.backends import ExternalTrainerSettings, TinkerSettings
from sapwood.config.loading import RUN_MANIFEST, load_any
from sapwood.config.manifest import Manifest
from sapwood.config.stages import TrainingPlan, check_stage_continuity
from sapwood.config.tasks import saved_held_out_split
from sapwood.runs.base_model import resolve_base_model, with_commit
from sapwood.runs.borrowing import with_earlier_copies, with_originals, with_own_copies
from sapwood.training.inputs import RunInputs
from sapwood.training.teacher import find_teacher


def as_resumed(manifest: Manifest, run: Path) -> Manifest:
    """Return the manifest with the weights that a run began with: its copies, and its commit on the hub.

    A run that began without its `DatasetDict`'s held-out split goes on without it.
    """
    if not (run / RUN_MANIFEST).exists() or not isinstance(saved := load_any(run / RUN_MANIFEST), Manifest):
        return manifest
    manifest, tasks = with_earlier_copies(manifest, run), manifest.tasks
    if saved.tasks.eval is None and (split := saved_held_out_split(tasks.train)) and tasks.eval == split:
        manifest = manifest.model_copy(update={"tasks": tasks.model_copy(update={"eval": None})})
    if manifest.model.name == saved.model.name and saved.model.revision and not manifest.model.revision:
        model = manifest.model.model_copy(update={"revision": saved.model.revision})
        return manifest.model_copy(update={"model": model})
    return manifest


def with_origins(plan: TrainingPlan, resumed: Path | None = None) -> TrainingPlan:
    """Return the plan with base models and adapters in place of the runs that `model.name` names."""

    def resolved(manifest: Manifest) -> Manifest:
        return as_resumed(resolve_base_model(manifest), resumed) if resumed else resolve_base_model(manifest)

    plan = replace(plan, manifests=plan.map(resolved))
    check_stage_continuity(plan.manifests)
    return plan


def pin_starting_weights(
    stages: Sequence[RunInputs], asked: TrainingPlan, run: Path, resume: bool
) -> list[RunInputs]:
    """Copy other runs' weights into `run` and fix a hub model's commit. `asked` still names those runs."""
    return [_pin_stage(*pair, run, resume) for pair in zip(stages, asked.manifests, strict=True)]


def for_all_nodes(inputs: RunInputs) -> RunInputs:
    """On a cluster, load the original of a borrowed model, since not every node may see the run's folder."""
    if not inputs.manifest.cluster:
        return inputs
    manifest, teacher = with_originals(inputs.manifest), inputs.teacher
    teacher = teacher and with_originals(manifest.model_copy(update={"model": teacher})).model
    return replace(inputs, manifest=manifest, teacher=teacher)


def _pin_stage(inputs: RunInputs, asked: Manifest, run: Path, resume: bool) -> RunInputs:
    # An adapter's folder may name a base that is a checkpoint too, which shows only once it is resolved.
    resolved = resolve_base_model(with_own_copies(asked, run, resume), warn=False)
    resolved = with_own_copies(as_resumed(resolved, run) if resume else resolved, run)
    # verl and slime load the model themselves, by its name alone.
    is_external = isinstance(resolved.backend, ExternalTrainerSettings)
    model = resolved.model if is_external else with_commit(resolved.model)
    algorithm, teacher = inputs.manifest.algorithm, None
    if name := resolved.algorithm.teacher_name:
        algorithm = algorithm.model_copy(update={"teacher": name})
        teacher = find_teacher(name, model, isinstance(resolved.backend, TinkerSettings))
    manifest = inputs.manifest.model_copy(update={"model": model, "algorithm": algorithm})
    return replace(inputs, manifest=manifest, teacher=teacher)
