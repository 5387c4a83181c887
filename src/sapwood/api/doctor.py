"""`sapwood doctor`: diagnosing a run, or a short trial run of a manifest in a temporary folder."""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from sapwood.api import classic
from sapwood.config.classic import ClassicManifest
from sapwood.config.loading import load_classic, load_plan
from sapwood.config.stages import TrainingPlan
from sapwood.core.errors import InputError
from sapwood.core.interrupts import run_to_end, signals_deferred
from sapwood.runs.base_model import resolve_base_model
from sapwood.runs.checkpoint_selection import Overrides
from sapwood.runs.doctor.diagnosis import diagnose_run, diagnose_with_status
from sapwood.runs.doctor.findings import Finding
from sapwood.runs.doctor.forecast import Forecast, forecast_classic, forecast_language_model
from sapwood.runs.doctor.history import LogWindow
from sapwood.runs.errors import DiagnosedError
from sapwood.runs.folder import RunFolder
from sapwood.runs.progress import open_display
from sapwood.runs.results import Run, is_run
from sapwood.runs.s3.cache import download_run

# So few steps prove little, and a false alarm costs nothing before a run has begun.
_STEPS, _SIGNIFICANCE = 3, 0.2
_CLASSIC_ROW = 250
_FIRST_STAGE = "This is of stage 0. The later ones start from weights that do not exist yet."


@dataclass(frozen=True)
class Diagnosis:
    """The doctor's findings and, after a trial run, its forecast for the full run."""

    findings: list[Finding]
    steps: int
    """The number of steps that were examined."""
    forecast: Forecast | None = None


def diagnose(source: str, overrides: Overrides, groups: int, quiet: bool) -> Diagnosis:
    """Diagnose a run, or train a manifest for about `groups` groups and diagnose that trial."""
    path = download_run(source, skip=("checkpoints", "episodes"))
    if is_run(path):
        if overrides:
            raise InputError(
                f"{source} is a run, and is examined as it was. To try settings, name a manifest."
            )
        return Diagnosis(diagnose_with_status(run := Run(path)), run.result.steps)
    with tempfile.TemporaryDirectory(prefix="sapwood-trial-") as scratch:
        folder = RunFolder(Path(scratch), is_trial=True)
        try:
            if manifest := load_classic(path, *overrides):
                forecast = _try_classic(manifest, folder, quiet)
            else:
                forecast = _try_language_model(load_plan(path, *overrides), groups, folder, quiet)
        except DiagnosedError as fatal:
            folder.update(status="failed", error=str(fatal), cause=fatal.cause)
            forecast = None
        return Diagnosis(diagnose_run(Run(folder.path), _SIGNIFICANCE), folder.result.steps, forecast)


def _try_language_model(plan: TrainingPlan, groups: int, folder: RunFolder, quiet: bool) -> Forecast:
    from sapwood.training import jobs
    from sapwood.training.inputs import read_inputs
    from sapwood.training.leaks import guard_held_out

    first = replace(plan, manifests=plan.manifests[:1])
    read = first.map(lambda stage: read_inputs(resolve_base_model(stage), "train"))
    [inputs] = guard_held_out(read, first.manifests)
    manifest, tasks = inputs.manifest, inputs.tasks
    size = min(manifest.train.tasks_per_step, math.ceil(groups / _STEPS))
    length = {"steps": max(math.ceil(groups / size), _STEPS), "tasks_per_step": size, "max_staleness": 0}
    changes = {"train": manifest.train.model_copy(update=length), "population": None, "cluster": None}
    short = manifest.model_copy(update=changes | ({"parallel": None} if manifest.cluster else {}))
    with open_display(quiet) as display:
        trial = replace(inputs, manifest=short, tasks={"train": tasks["train"]}, other_sets={})
        run_to_end(jobs.train(trial, folder, False, display))
    forecast = forecast_language_model(manifest, size, LogWindow(Run(folder.path).metrics))
    return forecast.with_note(_FIRST_STAGE) if len(plan.manifests) > 1 else forecast


def _try_classic(manifest: ClassicManifest, folder: RunFolder, quiet: bool) -> Forecast:
    from sapwood.classic import validation
    from sapwood.classic.jobs import train

    classic.validate(manifest)
    if untrained := validation.untrained_skills(manifest):
        name, skill_manifest = next(iter(untrained.items()))
        note = f"This is of the skill {name}, which is trained first."
        return _try_classic(skill_manifest, folder, quiet).with_note(note)
    with open_display(quiet) as display, signals_deferred() as stopping:
        train(_shorten(manifest), folder, False, display, stopping, {})
    return forecast_classic(manifest, LogWindow(Run(folder.path).metrics))


def _shorten(manifest: ClassicManifest) -> ClassicManifest:
    """Shorten a classic run to a few logged rows that each include an update, and to one generation."""
    algorithm, population, rows = manifest.algorithm, manifest.population, _STEPS + 1
    copies = (manifest.env.count or 1) * (population.members if population else 1)
    algorithm, row = algorithm.for_trial(max(_CLASSIC_ROW, 4 * copies), copies)
    length = {manifest.unit: rows * row, "log_every": row, "checkpoint_every": rows * row}
    return manifest.model_copy(
        update={
            "algorithm": algorithm,
            "cluster": None,
            "population": population and population.model_copy(update={"generations": 1}),
            "train": manifest.train.model_copy(update=length),
            "eval": manifest.eval.model_copy(update={"episodes": 2, "every": None}),
        }
    )
