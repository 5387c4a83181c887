"""Starting what a run needs: rollout workers, the gateway, and the engine or a remote endpoint."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from sapwood.backends.non_streaming import NO_IMAGES
from sapwood.config.backends import ExternalTrainerSettings, TinkerSettings
from sapwood.config.training import ParallelSettings, torchrun_world_size
from sapwood.core.episodes import DEFAULT_ROLE
from sapwood.core.importing import import_without_gc
from sapwood.core.interrupts import run_to_end
from sapwood.gateway.sampler_chat import SamplerChat
from sapwood.gateway.server import Gateway
from sapwood.gateway.templates.images import ImageLoader
from sapwood.rollout.runner import RolloutRunner
from sapwood.rollout.workers.pool import open_worker_pool
from sapwood.runs.progress import ProgressDisplay
from sapwood.training.collector import RolloutCollector
from sapwood.training.distillation.scoring import Teacher
from sapwood.training.distillation.startup import check_teacher, connect_teacher
from sapwood.training.inputs import RunInputs
from sapwood.training.rows import RowEncoder
from sapwood.training.supervised_data import SupervisedData

if TYPE_CHECKING:
    from sapwood.backends.tinker.learner_group import TinkerLearnerGroup
    from sapwood.engine.builder import Engine
    from sapwood.engine.model.files import ModelFiles

_ENGINE = "sapwood.engine.builder"


@asynccontextmanager
async def open_engine(
    inputs: RunInputs,
    display: ProgressDisplay,
    checkpoint: Path | None,
    resume: bool = False,
    files: "ModelFiles | None" = None,
) -> AsyncIterator[tuple[RolloutCollector, "Engine | TinkerLearnerGroup"]]:
    """Start the workers, the model and the gateway, with the quickest to find a mistake first."""
    manifest = inputs.manifest
    display.activity("loading the model")
    async with open_worker_pool(manifest, inputs.placement) as pool, AsyncExitStack() as stack:
        if manifest.rollout.mode == "inline":
            await pool.ready()  # two threads that import transformers at once see it half made
        importing = asyncio.create_task(asyncio.to_thread(import_without_gc, _ENGINE))
        await pool.ready()
        await importing
        files = files or await asyncio.to_thread(_open_model, inputs)
        await asyncio.to_thread(inputs.check_prompt_lengths, files.template, files.context)
        connect = None
        if manifest.servers:
            from sapwood.backends.servers.launch import open_servers

            placed = manifest.model_copy(update={"parallel": _parallel(inputs)})
            connect = await stack.enter_async_context(open_servers(placed, files, inputs.placement))
        # The weights may show that images cannot be taken after all.
        image_encoder = files.template.image_encoder
        engine = await stack.enter_async_context(_open_learners(inputs, files, checkpoint, resume))
        sampler = (
            await stack.enter_async_context(connect(cast("Engine", engine))) if connect else engine.sampler
        )
        if sampler.context < files.context or files.template.image_encoder is not image_encoder:
            await asyncio.to_thread(inputs.check_prompt_lengths, files.template, sampler.context)
        gateway = Gateway(manifest.model.name)
        async with gateway.listen_for_episodes(manifest.rollout.gateway, inputs.placement.host):
            open_chat = partial(SamplerChat, sampler, files.template)
            runner = RolloutRunner(pool, gateway, open_chat, manifest.rollout)
            yield RolloutCollector(inputs, runner, engine.adapters, display, sampler), engine


@asynccontextmanager
async def open_distillation(
    inputs: RunInputs, display: ProgressDisplay
) -> AsyncIterator[tuple["ModelFiles | None", Teacher | None]]:
    """Open a run's teacher, if it has one, with the student's files that it was checked against."""
    if not _has_teacher(inputs):
        yield None, None
        return
    display.activity("checking the teacher")
    files, manifest = await asyncio.to_thread(open_files, inputs, check=False), inputs.manifest
    async with connect_teacher(manifest, inputs.teacher, files, manifest.rollout.patience) as teacher:
        yield files, teacher


def _has_teacher(inputs: RunInputs) -> bool:
    return "train" in inputs.tasks and bool(inputs.teacher or inputs.manifest.algorithm.teacher_endpoint)


@asynccontextmanager
async def open_supervised(
    inputs: RunInputs,
    display: ProgressDisplay,
    checkpoint: Path | None,
    resume: bool = False,
    is_checked: bool = False,
) -> AsyncIterator[tuple[SupervisedData, RolloutCollector | None, "Engine | TinkerLearnerGroup"]]:
    """Start a supervised run's learners. Workers and a gateway start only for held-out rollouts."""
    display.activity("checking the rows")
    files = await asyncio.to_thread(open_files, inputs, check=not is_checked)
    encoder = RowEncoder(inputs.manifest, files.template, files.context)
    if inputs.has_rollouts:
        async with open_engine(inputs, display, checkpoint, resume, files) as (collector, learners):
            yield SupervisedData(inputs, encoder, learners), collector, learners
    else:
        display.activity("loading the model")
        async with _open_learners(inputs, files, checkpoint, resume) as engine:
            yield SupervisedData(inputs, encoder, engine), None, engine


@asynccontextmanager
async def _open_learners(
    inputs: RunInputs, files: "ModelFiles", checkpoint: Path | None, resume: bool
) -> AsyncIterator["Engine | TinkerLearnerGroup"]:
    from sapwood.engine.builder import start_engine
    from sapwood.engine.distributed.launch import launch_ranks
    from sapwood.engine.learner.teacher import open_teacher

    manifest = inputs.manifest
    # A held-out loss may need the reference model too.
    training = "train" in inputs.tasks or not inputs.has_rollouts
    teacher = await asyncio.to_thread(open_teacher, inputs.teacher, files) if inputs.teacher else None
    if isinstance(manifest.backend, TinkerSettings):
        from sapwood.backends.tinker.learner_group import open_tinker_group

        async with open_tinker_group(manifest, files, checkpoint, resume, training, inputs.teacher) as group:
            yield group
    else:
        async with launch_ranks(_parallel(inputs), files.device, inputs.placement) as ranks:
            yield await start_engine(manifest, files, checkpoint, resume, training, teacher, ranks=ranks)


def _parallel(inputs: RunInputs) -> ParallelSettings | None:
    """Return the multi-GPU settings, or None in evaluation, which may run where those devices are not."""
    return inputs.manifest.parallel if "train" in inputs.tasks or torchrun_world_size() else None


def _open_model(inputs: RunInputs) -> "ModelFiles":
    from sapwood.engine.model.files import open_model

    files, backend = open_model(inputs.manifest.model), inputs.manifest.backend
    is_elsewhere = isinstance(backend, TinkerSettings) or (inputs.manifest.servers and inputs.has_rollouts)
    if is_elsewhere or (isinstance(backend, ExternalTrainerSettings) and "train" in inputs.tasks):
        files.template.refuse_images(NO_IMAGES)
    return files


def open_files(inputs: RunInputs, check: bool) -> "ModelFiles":
    """Open the model without its weights, which is enough to `check` every prompt and row."""
    import_without_gc(_ENGINE)
    files = _open_model(inputs)
    if check:
        if _has_teacher(inputs):
            run_to_end(check_teacher(inputs.manifest, inputs.teacher, files))
        inputs.check_prompt_lengths(files.template, files.context)
        for split, tasks in inputs.all_sets:
            if not inputs.manifest.has_rollouts(split):
                RowEncoder(inputs.manifest, files.template, files.context).check(split, tasks)
    return files


@asynccontextmanager
async def open_endpoint(inputs: RunInputs, display: ProgressDisplay) -> AsyncIterator[RolloutCollector]:
    """Start rollouts against an OpenAI-compatible endpoint.

    The agent still calls the gateway, so that it may use any API and its calls are recorded.
    """
    from sapwood.core.openai_clients import async_endpoint_client
    from sapwood.gateway.endpoint_chat import EndpointChat

    manifest, model = inputs.manifest, inputs.manifest.model
    client = async_endpoint_client(str(model.base_url), model.api_key_env, "model.api_key_env")
    roles = dict.fromkeys([*manifest.roles, DEFAULT_ROLE]) if manifest.roles else None
    gateway = Gateway(model.name)
    async with open_worker_pool(manifest) as pool:
        await pool.ready()
        async with client, gateway.listen_for_episodes(manifest.rollout.gateway):
            timeout = manifest.rollout.timeout or math.inf
            open_chat = partial(
                EndpointChat, client, model.name, timeout=timeout, image_loader=ImageLoader(model.images)
            )
            runner = RolloutRunner(pool, gateway, open_chat, manifest.rollout)
            yield RolloutCollector(inputs, runner, roles, display)
