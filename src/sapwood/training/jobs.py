"""Whole jobs, from validated inputs to a result: training, evaluating and checking the user's code."""

import asyncio
import gc
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from sapwood.config.loading import RUN_MANIFEST, load_manifest
from sapwood.config.manifest import Manifest
from sapwood.core.errors import InputError
from sapwood.core.interrupts import uninterrupted
from sapwood.rollout.workers.pool import open_worker_pool
from sapwood.runs.evaluations import Evaluation
from sapwood.runs.folder import TRAINER, RunFolder
from sapwood.runs.lifecycle import RunLifecycle
from sapwood.runs.progress import ProgressDisplay
from sapwood.runs.reevaluation import replace_evaluations, weights_to_reevaluate
from sapwood.runs.results import EVALS, STAGES, Run
from sapwood.runs.resuming import check_resumable
from sapwood.training.drift.monitor import DriftMonitor
from sapwood.training.evaluation import HeldOutGroups, evaluation_transcripts, summarize_sets
from sapwood.training.fingerprints import (
    recorded_inputs,
    scoring_fingerprint,
    tasks_fingerprint,
)
from sapwood.training.inputs import RunInputs
from sapwood.training.loop import RLLoop
from sapwood.training.population import make_population
from sapwood.training.run_state import RunState, lowest_reward_in
from sapwood.training.starting_weights import for_all_nodes
from sapwood.training.startup import open_distillation, open_endpoint, open_engine, open_supervised
from sapwood.training.supervised import SupervisedLoop

log = logging.getLogger(__name__)


async def train(
    inputs: RunInputs,
    folder: RunFolder,
    resume: bool,
    display: ProgressDisplay,
    is_checked: bool = False,
    later_stages: Sequence[Manifest] = (),
) -> None:
    """Assemble a run's loop and train it. `is_checked` says that every row is known to encode."""
    manifest = inputs.manifest
    if not resume:
        check_replaceable(inputs, folder)
    lifecycle = RunLifecycle(manifest, folder, resume)
    resume, weights = lifecycle.resume, lifecycle.checkpoint.path if lifecycle.checkpoint else None
    if resume:
        check_same_run(inputs, folder)
    if lifecycle.step > manifest.train.steps:
        raise InputError(f"{folder.path} has already taken {lifecycle.step} steps.", "train.steps")
    # Other ranks are sent the manifest, and a callback may hold what cannot be pickled.
    inputs = replace(inputs, manifest=manifest.model_copy(update={"callbacks": []}))
    folder.inputs = await asyncio.to_thread(recorded_inputs, inputs)
    if resume:
        await reevaluate_if_grader_changed(inputs, Run(folder.path), display)
    manifest, inputs = inputs.manifest, for_all_nodes(inputs)
    loop: RLLoop | SupervisedLoop
    make_monitor = partial(DriftMonitor, [manifest, *later_stages], folder, lifecycle.step)
    async with AsyncExitStack() as stack:
        if manifest.has_rollouts("train"):
            files, teacher = await stack.enter_async_context(open_distillation(inputs, display))
            collector, learners = await stack.enter_async_context(
                open_engine(inputs, display, weights, resume, files)
            )
            population = await make_population(manifest, learners, collector.sampler, weights, folder.path)
            state = RunState(manifest, lifecycle, population)
            drift = make_monitor(population, collector.sampler or learners.sampler, learners.template)
            loop = RLLoop(manifest, collector, population, state, drift, display, teacher)
        else:
            started = open_supervised(inputs, display, weights, resume, is_checked)
            data, held_out, learners = await stack.enter_async_context(started)
            sampler = held_out.sampler if held_out else None
            population = await make_population(manifest, learners, sampler, weights, folder.path)
            state = RunState(manifest, lifecycle, population)
            drift = make_monitor(population, sampler or learners.sampler, learners.template)
            loop = SupervisedLoop(manifest, data, held_out, population, state, drift, display)
        lifecycle.begin(display)
        if shared := next(iter(inputs.shared_tasks.values()), None):
            folder.update(shared_tasks=shared)
        population.write_lineage()
        try:
            with lifecycle.recording_status():
                await loop.run()
        finally:  # however it ends, the last whole step is saved
            await uninterrupted(state.save_checkpoint())


async def evaluate(
    inputs: RunInputs, checkpoint: Path | None, display: ProgressDisplay, run: Run | None = None
) -> tuple[Evaluation, HeldOutGroups]:
    """Evaluate some weights. Under their `run`'s own grader, a failure scores as low as it does there."""
    recorded = run.result.evaluation_fingerprint if run else None
    is_own_grader = recorded and recorded == await asyncio.to_thread(scoring_fingerprint, inputs)
    lowest = lowest_reward_in(run.path) if run and is_own_grader else None
    return await _evaluation_and_groups(inputs, checkpoint, display, lowest)


async def _evaluation_and_groups(
    inputs: RunInputs, checkpoint: Path | None, display: ProgressDisplay, lowest_reward: float | None
) -> tuple[Evaluation, HeldOutGroups]:
    if inputs.manifest.has_rollouts("eval"):
        groups = await rollout_held_out(inputs, checkpoint, display)
        return summarize_sets(groups, inputs.manifest, lowest_reward, inputs.skipped), groups
    async with open_supervised(inputs, display, checkpoint) as (data, _, _):
        return await data.evaluate(), {}


async def reevaluate_if_grader_changed(inputs: RunInputs, run: Run, display: ProgressDisplay) -> None:
    """After a change of grader, evaluate the first weights and the kept ones again, so that all compare."""
    if not (run.path / EVALS).exists():
        return
    fingerprint = await asyncio.to_thread(scoring_fingerprint, inputs)
    if not (recorded := run.result.evaluation_fingerprint):  # format 1 kept only the settings
        saved = load_manifest(run.path / RUN_MANIFEST)
        recorded = await asyncio.to_thread(scoring_fingerprint, inputs, saved)
    if fingerprint == recorded:
        return
    evaluations: dict[int, Evaluation] = {}
    episodes, first = {}, inputs.manifest.model.adapter
    for step, checkpoint in weights_to_reevaluate(run).items():
        if checkpoint is None and first and not Path(first).exists():
            continue
        lows = (earlier.lowest_reward for earlier in evaluations.values())
        lowest = min((reward for reward in lows if reward is not None), default=None)
        evaluations[step], groups = await _evaluation_and_groups(
            for_all_nodes(inputs), checkpoint, display, lowest
        )
        for summary in evaluations[step].summaries():
            log.info("Held-out tasks at step %d, measured anew: %s", step, summary)
        if groups and inputs.manifest.train.keep_episodes != 0:
            episodes[step] = evaluation_transcripts(step, groups)
        gc.collect()  # a model refers to itself, and would stay while the next one loads
    replace_evaluations(run, fingerprint, evaluations, episodes)


async def rollout_held_out(
    inputs: RunInputs, checkpoint: Path | None, display: ProgressDisplay
) -> HeldOutGroups:
    """Roll out the held-out tasks with a checkpoint's weights, or on the manifest's endpoint."""
    if inputs.manifest.model.base_url:
        async with open_endpoint(inputs, display) as collector:
            groups = await collector.collect_evaluation(0)
    else:
        async with open_engine(inputs, display, checkpoint) as (collector, _):
            groups = await collector.collect_evaluation(0)
    collector.failure_monitor.check(at_end=True)
    return groups


async def check_user_code(manifest: Manifest, *, apart: bool = True) -> None:
    """Import the agent and the reward. `apart` does so in another process, even if they are to run inline."""
    if manifest.has_rollouts("train") or manifest.has_rollouts("eval"):
        only_to_check = apart or manifest.rollout.mode != "inline"
        async with open_worker_pool(manifest, only_to_check=only_to_check) as pool:
            await pool.ready()


def check_replaceable(inputs: RunInputs, folder: RunFolder) -> None:
    """Refuse to overwrite a run folder that holds weights which the new run starts from."""
    cleared = [(folder.path / name).resolve() for name in ("checkpoints", STAGES, TRAINER)]
    model, teacher = inputs.manifest.model, inputs.teacher
    teacher_path = teacher and (teacher.adapter or teacher.name)
    paths = {"model.name": model.name, "model.adapter": model.adapter, "algorithm.teacher": teacher_path}
    for key, path in paths.items():
        if path and Path(path).is_absolute() and any(map(Path(path).resolve().is_relative_to, cleared)):
            raise InputError(f"overwriting {folder.path} would delete {path}. Choose another --out.", key)


def check_same_run(inputs: RunInputs, folder: RunFolder, also_fixed: tuple[str, ...] = ()) -> None:
    """Refuse to resume with other tasks, or with settings that would make it another run."""
    check_resumable(inputs.manifest, folder.path, also_fixed)
    if Run(folder.path).result.tasks_fingerprint not in (inputs.fingerprint(), tasks_fingerprint(inputs)):
        raise InputError(
            f"they have changed since {folder.path} began. Restore them, or start a new run.", "tasks"
        )
