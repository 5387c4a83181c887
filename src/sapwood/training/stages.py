"""Training in stages, such as SFT, DPO and then RL: each is an ordinary run from the last one's weights."""

import asyncio
import gc
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sapwood.config.loading import RUN_MANIFEST, load_plan
from sapwood.config.manifest import Manifest
from sapwood.config.stages import for_each_stage, in_stage
from sapwood.core.errors import InputError
from sapwood.runs.base_model import model_keys_for_checkpoint
from sapwood.runs.folder import RunFolder
from sapwood.runs.progress import ProgressDisplay
from sapwood.runs.results import Result, Run
from sapwood.runs.stages import StageFolder
from sapwood.training import jobs
from sapwood.training.inputs import RunInputs
from sapwood.training.startup import open_files

log = logging.getLogger(__name__)


async def train_stages(
    stages: Sequence[RunInputs], whole: RunFolder, resume: bool, display: ProgressDisplay
) -> None:
    """Check every stage, and then train those that are not finished, in order."""
    begun = _count_begun(stages, whole, resume)
    display.activity("checking the stages")
    await _check(stages, max(begun - 1, 0))
    manifests, inputs = [stage.manifest for stage in stages], stages[0]
    results: list[Result] = []
    for number in range(len(stages)):
        is_known = results and _evaluates_alike(stages[number - 1], stages[number])
        folder = StageFolder(whole, manifests, results, results[-1].final if is_known else None)
        with in_stage(number):
            if number < begun - 1:
                # The next stage has built on it, so how it was trained cannot change any more.
                jobs.check_same_run(inputs, folder, also_fixed=("algorithm", "train.steps"))
                await jobs.reevaluate_if_grader_changed(inputs, Run(folder.path), display)
            else:
                log.info("Stage %d: %s.", number, inputs.manifest.algorithm.name)
                await _train(inputs, folder, whole, number < begun, display, manifests[number + 1 :])
        if folder.skips_later_stages:
            return
        run = Run(Path(os.path.normpath(folder.path.absolute())))
        results.append(run.result)
        if number + 1 < len(stages):
            gc.collect()  # a model refers to itself, and would stay while the next one loads
            inputs = _with_weights_of(stages[number + 1], inputs, run)


async def _train(
    inputs: RunInputs,
    folder: StageFolder,
    whole: RunFolder,
    resume: bool,
    display: ProgressDisplay,
    later_stages: Sequence[Manifest],
) -> None:
    try:
        await jobs.train(inputs, folder, resume, display, is_checked=True, later_stages=later_stages)
    except BaseException as error:
        # Until its model has loaded, a stage has no result of its own to say this in.
        if whole.result.stages and whole.result.status == "running":
            if isinstance(error, asyncio.CancelledError):
                whole.update(status="interrupted")
            else:
                whole.update(status="failed", error=str(error) or repr(error))
        raise


def _count_begun(stages: Sequence[RunInputs], whole: RunFolder, resume: bool) -> int:
    """Count the stages that a resumed run has begun."""
    if not (resume and (whole.path / RUN_MANIFEST).exists()):
        for_each_stage(stages, lambda inputs: jobs.check_replaceable(inputs, whole))
        return 0
    if not load_plan(whole.path / RUN_MANIFEST).has_stages:
        raise InputError(
            f"{whole.path} was trained without. Start a new run, with it as the model.", "stages"
        )
    begun = len(Run(whole.path).stages)
    if begun > len(stages):
        raise InputError(f"{whole.path} has already begun {begun} stages.", "stages")
    return begun


async def _check(stages: Sequence[RunInputs], first: int) -> None:
    checked = []
    for number, inputs in enumerate(stages[first:], first):
        code = inputs.manifest.agent_source, inputs.manifest.reward
        with in_stage(number):
            if inputs.has_rollouts and code not in checked:
                await jobs.check_user_code(inputs.manifest, apart=False)
                checked.append(code)
    for number, inputs in enumerate(stages[first:], first):
        with in_stage(number):
            await asyncio.to_thread(open_files, inputs, check=True)


def _with_weights_of(stage: RunInputs, before: RunInputs, run: Run) -> RunInputs:
    if run.checkpoint is None:
        raise InputError(f"{run.path} has lost its checkpoint, from which the next stage starts.")
    weights = model_keys_for_checkpoint(before.manifest.model, run.checkpoint)
    model = stage.manifest.model.model_copy(update=weights)
    return replace(stage, manifest=stage.manifest.model_copy(update={"model": model}))


def _evaluates_alike(before: RunInputs, after: RunInputs) -> bool:
    """Tell whether the same weights would get the same evaluation in both stages."""

    def settings(inputs: RunInputs) -> tuple[object, ...]:
        manifest = inputs.manifest
        common = manifest.model, manifest.rollout, manifest.eval.model_copy(update={"every": None})
        data = [(name, tasks.fingerprint()) for name, tasks in inputs.held_out.items()]
        if not manifest.has_rollouts("eval"):
            return *common, data, manifest.algorithm.name, manifest.supervised.loss_settings()
        agent = manifest.agent_source, manifest.terminal, manifest.roles
        return *common, data, *agent, manifest.reward, manifest.sampling, manifest.seed

    is_absolute = after.manifest.has_rollouts("eval") or not after.manifest.algorithm.needs_reference
    has_frozen = any(role.frozen for role in after.manifest.roles.values())  # each stage freezes them anew
    was_guided = before.manifest.algorithm.value_heads is not None
    return is_absolute and not (has_frozen or was_guided) and settings(before) == settings(after)
