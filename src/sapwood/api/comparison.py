"""`sapwood.compare`: finding each side's held-out scores, by evaluating it if it has kept none."""

import gc
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sapwood.api import classic
from sapwood.api.training import evaluate_with_overrides, normalize_tasks
from sapwood.config.classic import ClassicManifest
from sapwood.config.loading import RUN_MANIFEST, load_any, load_classic, load_manifest
from sapwood.core.errors import InputError
from sapwood.runs.checkpoint_rule import ChosenCheckpoint, choose_checkpoint, is_checkpoint
from sapwood.runs.checkpoint_selection import Overrides
from sapwood.runs.checkpoints import Checkpoints
from sapwood.runs.comparison import Comparison, compare_scores
from sapwood.runs.kept_evaluations import is_kept_evaluation
from sapwood.runs.results import TOLERATED_LEAK, Run, is_run, read_held_out_scores
from sapwood.runs.s3.cache import download_run
from sapwood.runs.task_scores import NotEvaluatedError, TaskScores, kept_scores, run_scores

Source = str | os.PathLike[str]
_KEEP_ANOTHER = "To compare any other model, keep its evaluation with `sapwood eval --out DIR`."


def compare(
    a: Source,
    b: Source | None = None,
    *,
    eval_set: str | None = None,
    latest: bool = False,
    quiet: bool = False,
    **manifest_keys: Any,
) -> Comparison:
    """Compare two models on the same held-out tasks, task by task.

    Args:
        a: The reference: a run, a checkpoint, a run's step as `RUN@STEP`, or a kept evaluation's folder.
        b: The other model, in the same forms. If it is None, `a` is compared with itself before training.
        eval_set: The name of the held-out set, if there are several. The default is the first that both have.
        latest: Whether a run stands for its latest checkpoint instead of its best.
        quiet: Whether to show only warnings, and no progress.
        **manifest_keys: Overrides, as for `evaluate`. With any, runs and checkpoints are evaluated anew.

    Returns:
        The mean difference B - A with its confidence interval, and the tasks that got better and worse.

    Raises:
        InputError: If a side cannot be read or evaluated, or the two have no tasks in common.
    """
    overrides = [normalize_tasks(manifest_keys, "eval")] if manifest_keys else []
    return compare_with_overrides(a, b, overrides, eval_set=eval_set, latest=latest, quiet=quiet)


def compare_with_overrides(
    a: Source, b: Source | None, overrides: Overrides, *, eval_set: str | None, latest: bool, quiet: bool
) -> Comparison:
    """Compare two models with a list of overrides."""
    second = _find_side(os.fspath(b or a), latest)
    first = _find_side(os.fspath(a), latest) if b else _before_training(second)
    runs = [side.run for side in (first, second) if side.run]
    if overrides and not runs:
        raise InputError("a kept evaluation cannot be made again with other settings. Name a run instead.")
    models = [override["model"] for override in overrides if isinstance(override.get("model"), Mapping)]
    if key := next((key for key in ("base_url", "adapter") for model in models if key in model), None):
        raise InputError(f"this would replace the weights of both sides. {_KEEP_ANOTHER}", f"model.{key}")
    manifest = load_any(runs[0].latest.path / RUN_MANIFEST) if len(runs) == 2 else None
    if isinstance(manifest, ClassicManifest):
        overrides = [{"seed": manifest.seed}, *overrides]  # so that both begin from the same states
    return compare_scores(_scores(first, overrides, quiet), _scores(second, overrides, quiet), eval_set)


@dataclass(frozen=True)
class _Side:
    """A kept evaluation, or else a step of a run or of a stage."""

    name: str
    folder: Path
    run: Run | None = None
    step: int = 0
    chosen: ChosenCheckpoint | None = None
    """The step's checkpoint, if it is kept."""


def _find_side(name: str, latest: bool) -> _Side:
    at_step = None if os.path.exists(name) else re.fullmatch(r"(.+)@([0-9]{1,12})", name)  # noqa: PTH110
    folder = download_run(at_step[1] if at_step else name).absolute()
    if is_kept_evaluation(folder) and not at_step:
        return _Side(name, folder)
    if at_step and is_run(folder):
        run, step = Run(folder), int(at_step[2])
        return _Side(name, folder, run, step, _checkpoint_at(run, step))
    if at_step or not (is_run(folder) or is_checkpoint(folder)):
        raise InputError(f"{name} is not a run, a checkpoint or a kept evaluation. {_KEEP_ANOTHER}")
    chosen = choose_checkpoint(folder, latest=latest, label=name)
    return _Side(name, folder, chosen.run, chosen.step, chosen)


def _before_training(side: _Side) -> _Side:
    if side.run is None:
        raise InputError(f"{side.name} is one evaluation. Name another to compare it with.")
    return _Side(side.name, side.folder, Run(side.folder) if is_run(side.folder) else side.run)


def _checkpoint_at(run: Run, step: int) -> ChosenCheckpoint | None:
    """Find a step's checkpoint. With stages, steps count from the first stage's start."""
    for stage in run.stages or [run]:
        for kept in Checkpoints(stage.path).kept():
            if kept.step == step:
                return choose_checkpoint(kept.path)
        step -= stage.result.steps
    return None


def _scores(side: _Side, overrides: Overrides, quiet: bool) -> TaskScores:
    if side.run is None:
        return kept_scores(side.folder, side.name)
    description = side.chosen.name if side.chosen else f"step {side.step}" if side.step else "before training"
    notes = _doubts(side.chosen) if side.chosen and not any(map(_names_tasks, overrides)) else []
    with suppress(NotEvaluatedError):
        if not overrides and (side.step or _starts_as_it_ends(side.run)):
            return replace(run_scores(side.run, side.step, side.name), description=description, notes=notes)
    if side.step and not side.chosen:
        raise InputError(
            f"{side.folder} has kept neither the checkpoint nor the evaluation of step {side.step}."
        )
    with tempfile.TemporaryDirectory(prefix="sapwood-compare-") as scratch:
        if side.chosen:
            evaluate_with_overrides(side.chosen.path, overrides, out=scratch, quiet=quiet)
        else:
            _evaluate_untrained(side.run, overrides, Path(scratch), quiet)
        gc.collect()  # a model refers to itself, and would stay while the next one loads
        return replace(kept_scores(Path(scratch), side.name), description=description, notes=notes)


def _names_tasks(override: Mapping[str, Any]) -> bool:
    return isinstance(tasks := override.get("tasks"), Mapping) and "eval" in tasks


def _starts_as_it_ends(run: Run) -> bool:
    """Tell whether a run's first stage has the held-out tasks and the reward of its latest."""
    results = (stage.result for stage in _first_and_latest(run))
    return len({(each.tasks_fingerprint.partition("-")[2], each.reward_fingerprint) for each in results}) == 1


def _first_and_latest(run: Run) -> tuple[Run, Run]:
    """Return a run's first stage, and the latest that has a checkpoint. Without stages, both are the run."""
    first = (run.stages or [run])[0]
    return first, first if run.latest == run else run.latest


def _evaluate_untrained(run: Run, overrides: Overrides, out: Path, quiet: bool) -> None:
    """Evaluate the weights that a run began with, as its latest stage evaluates its own."""
    first, last = _first_and_latest(run)
    if settings := load_classic(first.path / RUN_MANIFEST, *overrides):
        classic.evaluate(settings, None, quiet=quiet, video=None, record=None).write(out)
    else:
        from sapwood.api import language_model

        start, manifest = (load_manifest(stage.path / RUN_MANIFEST, *overrides) for stage in (first, last))
        manifest = manifest.model_copy(update={"model": start.model})
        language_model.evaluate(manifest, None, last, quiet=quiet, needs_episodes=True).write(out)


def _doubts(chosen: ChosenCheckpoint) -> list[str]:
    """Say why a checkpoint's score on its run's first held-out set may be too high."""
    doubts = []
    shared, count = chosen.run.result.shared_tasks or (0, 0)
    if shared > TOLERATED_LEAK * count:
        doubts.append(f"{shared} of the run's {count} held-out tasks were also trained on.")
    scores = {step: score for step, score in read_held_out_scores(chosen.run.path).items() if step}
    if len(scores) > 1 and scores.get(chosen.step) == max(scores.values()):  # the winner's curse
        doubts.append(
            f"this is the best of {len(scores)} steps on these tasks, so its score may be lucky. "
            "Confirm it on other tasks."
        )
    return doubts
