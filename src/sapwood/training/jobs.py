"""Whole jobs, from a checked manifest to a result: training, evaluating and validating."""

import asyncio
import importlib
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from sapwood.contracts.errors import InputError
from sapwood.contracts.learning import Learner
from sapwood.gateway.chat import Chat
from sapwood.gateway.server import Gateway
from sapwood.manifest.loading import RUN_MANIFEST
from sapwood.manifest.schema import Manifest
from sapwood.rollout.pool import open_pool
from sapwood.rollout.runner import Runner
from sapwood.runs.checkpoints import Checkpoint
from sapwood.runs.folder import LOG, RunFolder
from sapwood.runs.progress import Display
from sapwood.runs.results import METRICS, Evaluation, Run
from sapwood.runs.saved_manifest import check_resumable, save_manifest
from sapwood.training.evaluation import summarise
from sapwood.training.games import Games
from sapwood.training.inputs import Inputs
from sapwood.training.interrupts import uninterrupted
from sapwood.training.journal import Journal
from sapwood.training.loop import Loop

log = logging.getLogger(__name__)


async def train(inputs: Inputs, folder: RunFolder, resume: bool, display: Display) -> None:
    manifest = inputs.manifest
    if not resume:
        _check_replaceable(manifest, folder)
    elif not any((folder.path / name).exists() for name in (RUN_MANIFEST, METRICS, "checkpoints")):
        log.info("There is no run in %s to resume, so it starts from the beginning.", folder.path)
        resume = False
    checkpoint = _resume_point(inputs, folder) if resume else None
    step = checkpoint.step if checkpoint else 0
    weights = checkpoint.path if checkpoint else None
    async with _started(inputs, display, weights, resume=resume) as (games, learner):
        # The folder is touched only now that nothing in the input can still turn out to be wrong.
        if resume:
            folder.rewind(step)
            log.info(
                "Resuming %s from %s.", folder.path, f"the checkpoint of step {step}" if step else "the start"
            )
        else:
            folder.start(inputs.fingerprint())
            log.info("Training in %s.", folder.path)
        save_manifest(manifest, folder.path)
        display.copy_to(folder.path / LOG)
        journal = Journal(manifest, folder, learner, step)
        try:
            await Loop(manifest, games, learner, journal, display).run()
        except asyncio.CancelledError:
            await uninterrupted(journal.save_checkpoint())
            folder.update(status="interrupted")
            log.warning(
                "Stopped after step %d. Go on with: sapwood train %s --resume", journal.step, folder.path
            )
            raise
        except Exception as error:
            await uninterrupted(journal.save_checkpoint())
            folder.update(status="failed", error=str(error) or repr(error))
            raise
        folder.update(status="completed")


async def evaluate(inputs: Inputs, checkpoint: Path | None, display: Display) -> Evaluation:
    async with _started(inputs, display, checkpoint) as (games, _):
        groups = await games.for_evaluation(0)
        games.health.check(at_end=True)
        return summarise(groups, inputs.manifest.rollout.failure_reward)


async def check_user_code(manifest: Manifest) -> None:
    async with open_pool(manifest, only_to_check=True) as pool:
        await pool.ready()


@asynccontextmanager
async def _started(
    inputs: Inputs, display: Display, checkpoint: Path | None, *, resume: bool = False
) -> AsyncIterator[tuple[Games, Learner]]:
    """Starts the workers, the model and the gateway, so that the quickest to find a mistake goes first."""
    manifest = inputs.manifest
    display.activity("loading the model")
    async with open_pool(manifest) as pool:
        if manifest.rollout.mode == "inline":
            await pool.ready()  # two threads that import transformers at once see it half made
        importing = asyncio.create_task(asyncio.to_thread(importlib.import_module, "sapwood.engine.assembly"))
        await pool.ready()
        await importing
        from sapwood.engine.assembly import start_engine
        from sapwood.engine.loading import open_model

        files = await asyncio.to_thread(open_model, manifest.model)
        await asyncio.to_thread(inputs.check_prompt_lengths, files.template, files.context)
        engine = await start_engine(manifest, files, checkpoint, resume=resume)
        if engine.sampler.context < files.context:
            await asyncio.to_thread(inputs.check_prompt_lengths, files.template, engine.sampler.context)
        gateway = Gateway(manifest.model.name)
        async with gateway.serving():
            runner = Runner(pool, gateway, partial(Chat, engine.sampler, files.template), manifest.rollout)
            yield Games(inputs, runner, display), engine.learner


def _check_replaceable(manifest: Manifest, folder: RunFolder) -> None:
    checkpoints = (folder.path / "checkpoints").resolve()
    for key, path in (("model.name", manifest.model.name), ("model.adapter", manifest.model.adapter)):
        if path and Path(path).is_absolute() and Path(path).resolve().is_relative_to(checkpoints):
            raise InputError(f"overwriting {folder.path} would delete {path}. Choose another --out.", key)


def _resume_point(inputs: Inputs, folder: RunFolder) -> Checkpoint | None:
    check_resumable(inputs.manifest, folder.path)
    if Run(folder.path).result.tasks_fingerprint != inputs.fingerprint():
        raise InputError(
            f"they have changed since {folder.path} began. Restore them, or start a new run.", "tasks"
        )
    checkpoint = folder.checkpoints.latest()
    if checkpoint and checkpoint.step > inputs.manifest.train.steps:
        raise InputError(f"{folder.path} has already taken {checkpoint.step} steps.", "train.steps")
    return checkpoint
