"""Launching or attaching to a manifest's inference servers, and making them an engine's sampler."""

import asyncio
import logging
import os
import secrets
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from sapwood.backends.non_streaming import NonStreamingSampler
from sapwood.backends.servers import logprob_check
from sapwood.backends.servers.api import ServerApi, ServerSpec
from sapwood.backends.servers.replica import DesiredState, ServerAddress, ServerFactory, ServerReplica
from sapwood.backends.servers.replica_pool import ReplicaPool
from sapwood.backends.servers.sglang import SglangApi
from sapwood.backends.servers.vllm import VllmApi
from sapwood.config.algorithms import RLAlgorithm
from sapwood.config.manifest import Manifest
from sapwood.config.samplers import InferenceServerSettings
from sapwood.core.api_keys import read_key
from sapwood.core.errors import InputError, RunError
from sapwood.core.interrupts import uninterrupted
from sapwood.core.sampling import Sampler
from sapwood.engine.builder import Engine
from sapwood.engine.model.files import ModelFiles
from sapwood.rollout.placement import PYTHON, Machine, Placement

log = logging.getLogger(__name__)
APIS: Mapping[str, ServerApi] = {"vllm": VllmApi(), "sglang": SglangApi()}
ConnectEngine = Callable[[Engine], AbstractAsyncContextManager[Sampler]]


@asynccontextmanager
async def open_servers(
    manifest: Manifest, files: ModelFiles, placement: Placement
) -> AsyncIterator[ConnectEngine]:
    """Launch or attach to the servers, and yield a function that connects an engine to them.

    Launched servers start while the engine loads.
    """
    settings = manifest.servers
    assert settings
    api, spec = APIS[settings.name], _server_spec(manifest, settings, files)
    desired = DesiredState(is_awake=not settings.colocate)
    factories = _server_factories(manifest, settings, spec, placement)
    replicas = [
        ServerReplica(name, api, spec, desired, start, settings.start_timeout)
        for name, start in factories.items()
    ]
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(_weights_folder(settings))
        supervising = [asyncio.create_task(replica.supervise()) for replica in replicas]
        stack.push_async_callback(_stop_replicas, replicas, supervising)
        if settings.urls:
            stack.push_async_callback(lambda: uninterrupted(_restore(replicas, desired)))
        if settings.urls or settings.colocate:  # a mistake shows at once, and they have left the device
            await asyncio.gather(*(replica.first_start for replica in replicas))
        yield partial(_connect_engine, manifest, replicas, desired, spec, Path(folder))


@asynccontextmanager
async def _connect_engine(
    manifest: Manifest,
    replicas: Sequence[ServerReplica],
    desired: DesiredState,
    spec: ServerSpec,
    folder: Path,
    engine: Engine,
) -> AsyncIterator[Sampler]:
    settings = manifest.servers
    assert settings
    api, files = APIS[settings.name], engine.backbone.files
    if engine.backbone.routers and manifest.model.experts.replay:
        problem = f"{api.title}'s routing is not replayed. Set this to false, or use sampler: builtin."
        raise InputError(problem, "model.experts.replay")
    infos = await asyncio.gather(*(replica.first_start for replica in replicas))
    context = min(files.context, *(info.context for info in infos))
    if context < (manifest.model.context or 0):
        fix = f"Start them with a larger {api.context_flag}, or lower this."
        raise InputError(f"the servers take only {context} tokens. {fix}", "model.context")
    request = logprob_check.probe_request(files.tokenizer.encode(logprob_check.PROBE_TEXT), context)
    tolerance = settings.tolerance or (0.002 if spec.dtype == "float32" else 0.1)
    pool = ReplicaPool(replicas, desired, spec, folder, request, tolerance, engine.backbones)
    for backbone in engine.backbones:
        backbone.external_sampler = pool
    sampler = NonStreamingSampler(
        pool.complete, files.template, context, api.supports_grammars, pool.sync_weights
    )
    try:
        for learner in {**engine.learners, **engine.frozen}.values():
            await sampler.update_weights(learner, 0)
        await pool.check_colocation()
        noun = "replica" if len(replicas) == 1 else "replicas"
        log.info("Sampling with %s, on %d %s.", api.title, len(replicas), noun)
        yield sampler
        await pool.release_device()  # for the last probe
    finally:
        if settings.urls:
            await uninterrupted(pool.offload_learner())


def _server_spec(manifest: Manifest, settings: InferenceServerSettings, files: ModelFiles) -> ServerSpec:
    model, algorithm = manifest.model, manifest.algorithm
    members = manifest.population.members if manifest.population else 1
    role_adapters = sum(role.adapter == "own" or role.frozen for role in manifest.roles.values())
    return ServerSpec(
        model=model.name,
        revision=model.revision,
        dtype=str(files.dtype).removeprefix("torch."),
        context=files.context,
        lora_rank=model.lora.rank if model.lora else None,
        adapters=members * (1 + role_adapters) * (2 if manifest.train.max_staleness else 1),
        top_logprobs=algorithm.top_logprobs if isinstance(algorithm, RLAlgorithm) else 0,
        gpus=settings.gpus,
        colocate=settings.colocate,
    )


def _server_factories(
    manifest: Manifest, settings: InferenceServerSettings, spec: ServerSpec, placement: Placement
) -> dict[str, ServerFactory]:
    api = APIS[settings.name]
    if settings.urls:
        key = read_key(settings.api_key_env, "sampler.api_key_env") if settings.api_key_env else ""
        return {f"{api.title} at {url}": partial(_attach, url, key) for url in settings.urls}
    if placement.is_local and not (settings.command or find_spec(settings.name)):
        fix = f"Install it, or name its Python in sampler.command: [/path/to/python, -m, {api.module}]."
        raise InputError(f"{api.title} is not installed here. {fix}", "sampler")
    devices = _assign_gpus(manifest, settings) if placement.is_local else [{}] * settings.replicas
    return {
        f"{api.title} replica {number}": partial(_launch, settings, spec, placement, number, variables)
        for number, variables in enumerate(devices)
    }


def _assign_gpus(manifest: Manifest, settings: InferenceServerSettings) -> Sequence[Mapping[str, str]]:
    """Assign GPUs to each replica.

    The learner has the first GPUs or the one that it names. The replicas get the same ones or the next.
    """
    count, per_replica = torch.cuda.device_count(), settings.gpus
    if not per_replica:
        return [{}] * settings.replicas
    ranks = (manifest.parallel.ranks or count) if manifest.parallel else 1
    first = int(manifest.model.device.partition(":")[2] or 0)
    first += 0 if settings.colocate or manifest.model.device == "cpu" else ranks
    if (needed := first + per_replica * settings.replicas) > count:
        fix = "Lower parallel.ranks or sampler.replicas, or set sampler.colocate."
        if not count:
            fix = "Set it to 0 for a build that runs on a CPU."
        problem = f"the learner and the replicas need {needed} GPUs, and there are {count}."
        raise InputError(f"{problem} {fix}", "sampler.gpus")
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    return [
        {"CUDA_VISIBLE_DEVICES": ",".join(names[index : index + per_replica])}
        for index in range(first, needed, per_replica)
    ]


@asynccontextmanager
async def _attach(url: str, key: str) -> AsyncIterator[ServerAddress]:
    yield ServerAddress(url, key, Machine())


@asynccontextmanager
async def _launch(
    settings: InferenceServerSettings,
    spec: ServerSpec,
    placement: Placement,
    number: int,
    devices: Mapping[str, str],
) -> AsyncIterator[ServerAddress]:
    api, key = APIS[settings.name], secrets.token_hex(24)
    async with (
        placement.reserve("sampler", number) as machine,
        _pass_api_key(settings, machine, key) as (key_flags, key_variables),
    ):
        port = await machine.free_port()
        flags, variables = api.launch_arguments(spec, machine.host, port)
        command = [*(settings.command or (PYTHON, "-m", api.module)), *flags, *key_flags, *settings.args]
        variables = {**variables, **devices, **key_variables}
        program = asyncio.create_task(machine.run(command, variables, quiet=True))
        weights_machine = Machine() if settings.folder else machine  # a shared folder needs no upload
        try:
            yield ServerAddress(f"http://{machine.host}:{port}", key, weights_machine, program)
        finally:
            program.cancel()
            await asyncio.wait([program])


@asynccontextmanager
async def _pass_api_key(
    settings: InferenceServerSettings, machine: Machine, key: str
) -> AsyncIterator[tuple[list[str], dict[str, str]]]:
    """Yield the flags and variables that give a replica its API key.

    The key stays off the command line where possible, since any user of a machine can read that.
    """
    if settings.name == "vllm":
        yield [], {"VLLM_API_KEY": key}
    elif "--config" in settings.args:  # SGLang has no variable for it, and takes only one such file
        yield [f"--api-key={key}"], {}
    else:
        with tempfile.TemporaryDirectory(prefix="sapwood-key-") as folder:
            Path(folder, "key.yaml").write_text(f'api-key: "{key}"\n')
            yield ["--config", f"{await machine.upload(Path(folder))}/key.yaml"], {}


def _weights_folder(settings: InferenceServerSettings) -> tempfile.TemporaryDirectory[str]:
    try:
        if settings.folder:
            Path(settings.folder).mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix="sapwood-weights-", dir=settings.folder)
    except OSError as error:
        raise InputError(f"cannot write to {settings.folder}: {error.strerror}.", "sampler.folder") from None
    Path(folder.name).chmod(0o755 if settings.urls else 0o700)  # an attached server may run as someone else
    return folder


async def _restore(replicas: Sequence[ServerReplica], desired: DesiredState) -> None:
    """Leave attached servers awake, and without this run's adapters."""
    desired.weights, desired.is_awake = [], True
    with suppress(InputError, RunError, TimeoutError):
        async with asyncio.timeout(30):
            await asyncio.gather(*(replica.reconcile() for replica in replicas))


async def _stop_replicas(replicas: Sequence[ServerReplica], tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await uninterrupted(asyncio.wait(tasks))
    for replica in replicas:
        if replica.first_start.done() and not replica.first_start.cancelled():
            replica.first_start.exception()  # the first has been raised, and the others are alike
