"""`sapwood serve --learn`: its settings, its run folder, and the server."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.config.loading import RUN_MANIFEST, import_algorithm, load_manifest
from sapwood.config.manifest import Manifest
from sapwood.core.errors import InputError, Problem
from sapwood.gateway.server import Gateway
from sapwood.runs.base_model import (
    model_keys_for_checkpoint,
    resolve_base_model,
    weights_checksum,
    with_commit,
)
from sapwood.runs.borrowing import removing_unused_copies, with_own_copies
from sapwood.runs.checkpoint_rule import ChosenCheckpoint
from sapwood.runs.checkpoint_selection import Overrides
from sapwood.runs.default_folder import last_folder, new_folder
from sapwood.runs.files import fsync
from sapwood.runs.folder import RunFolder, lock_run_folder
from sapwood.runs.lifecycle import RunLifecycle
from sapwood.runs.progress import ProgressDisplay
from sapwood.runs.results import LIVE_TRAFFIC, Run, is_run
from sapwood.runs.resuming import check_resumable
from sapwood.runs.trackers import tracking
from sapwood.serving.model_source import INFERENCE_KEYS, ModelSource, check_override_keys, locate_model
from sapwood.serving.online.reward_log import RewardLog
from sapwood.serving.online.service import OnlineLearningService
from sapwood.serving.online.trainer import OnlineTrainer, rewards_used
from sapwood.serving.server import check_port
from sapwood.training.algorithms.user_code import check_functions
from sapwood.training.conflicts import role_problems
from sapwood.training.starting_weights import as_resumed

log = logging.getLogger(__name__)
# In place of a reward's name, which the algorithm requires. Clients post the rewards.
_POSTED_REWARD = ""
_OVERRIDE_KEYS = (
    *INFERENCE_KEYS,
    *("seed.", "algorithm.", "trackers.", "callbacks.", "train.tasks_per_step.", "train.micro_batch_tokens."),
    *("train.checkpoint_every.", "train.keep_checkpoints.", "train.keep_episodes."),
)
_DEFAULTS: dict[str, Any] = {
    "population": None,
    "callbacks": [],
    "algorithm": {"name": "llm_reinforce", "group_size": 1, "correction": "truncate"},
    "train": {"tasks_per_step": 32, "keep_checkpoints": 10},
}


@dataclass(frozen=True)
class OnlineRun:
    """The settings and folder of an online-learning run that is about to start."""

    manifest: Manifest
    path: Path
    resume: bool
    chosen: ChosenCheckpoint | None = None
    """The checkpoint of another run that this one starts from."""


def default_folder(source: str, resume: bool) -> AbstractContextManager[Path]:
    """Choose the folder of a server that was given none: the run to resume, or a new one."""
    origin = Path(source).expanduser().absolute()
    last = (origin if _is_online_run(origin) else last_folder("live")) if resume else None
    return nullcontext(last) if last else new_folder("live")


def plan_run(
    source: str, overrides: Overrides, out: Path | None, resume: bool, *, latest: bool = False
) -> OnlineRun:
    """Validate the settings of an online-learning run, without loading torch or writing anything.

    Without `out`, the source is the run to resume.
    """
    check_override_keys(overrides, _OVERRIDE_KEYS, "a server that learns")
    origin = Path(source).expanduser().absolute()
    path = out.expanduser().absolute() if out else origin
    in_place = resume and _is_online_run(origin) and path.resolve() == origin.resolve()
    if is_run(path) and not (resume and _is_online_run(path)):
        fix = "Continue it with --resume, or choose" if _is_online_run(path) else "Choose"
        raise InputError(f"{path} already holds a run. {fix} another folder with --out.")
    was_begun = resume and is_run(path)
    # A run of format 1 began with its source's latest checkpoint.
    latest = latest or (was_begun and Run(path).result.format == 1 and is_run(origin))
    weights = None if in_place else locate_model(source, latest=latest)
    settings = _manifest_from(weights) if weights else origin / RUN_MANIFEST
    manifest = resolve_base_model(import_algorithm(load_manifest(settings, *overrides)))
    if problems := [*_problems(manifest), *role_problems(manifest, "train")]:
        raise InputError.of(problems)
    if manifest.rl_algorithm.correction == "auto":  # live traffic is always stale
        algorithm = manifest.algorithm.model_copy(update={"correction": "truncate"})
        manifest = manifest.model_copy(update={"algorithm": algorithm})
    return OnlineRun(manifest, path, resume, weights.chosen if weights and not was_begun else None)


async def serve(
    run: OnlineRun,
    host: str,
    port: int,
    key: str | None,
    display: ProgressDisplay,
    announce: Callable[[Gateway], None],
) -> None:
    """Serve the model and train it until cancelled. `announce` is called once the server listens."""
    await check_port(host, port)
    with (
        tracking(run.manifest.trackers, run.path),
        lock_run_folder(run.path, resume=run.resume, overwrite=False) as folder,
        removing_unused_copies(run.path),
    ):
        lifecycle, service, trainer = await _start(run.manifest, folder, display)
        gateway = Gateway(run.manifest.model.name)
        gateway.serve_chat(service.default_chat, key, service)
        training = asyncio.create_task(trainer.run())
        with lifecycle.recording_status():
            try:
                async with gateway.listen(host, port):
                    announce(gateway)
                    await asyncio.shield(training)
            finally:  # only now, so that no reward or rollback comes after the last checkpoint
                training.cancel()
                await asyncio.wait([training])


async def _start(
    manifest: Manifest, folder: RunFolder, display: ProgressDisplay
) -> tuple[RunLifecycle, OnlineLearningService, OnlineTrainer]:
    manifest = with_own_copies(as_resumed(manifest, folder.path), folder.path)
    manifest = manifest.model_copy(update={"model": with_commit(manifest.model)})
    folder.inputs = {
        "tasks_fingerprint": LIVE_TRAFFIC,
        "base_checksum": weights_checksum(manifest.model.name),
    }
    lifecycle = RunLifecycle(manifest, folder, resume=bool(folder.checkpoints.kept()), is_online=True)
    if checkpoint := lifecycle.checkpoint:
        check_resumable(manifest, folder.path, also_fixed=("algorithm.score_centering",))
    weights = ModelSource(manifest, checkpoint.path if checkpoint else None)
    weights.check()
    check_functions(manifest.algorithm)
    engine, open_chat = await weights.load(training=True)
    lifecycle.begin(display)
    log.info("Drift is not measured in online learning, and nothing is replayed.")
    fsync(folder.path.parent)
    used = rewards_used(checkpoint.path) if checkpoint else 0
    reward_log = RewardLog(folder.path, used, open_chat().settings.top_logprobs)
    trainer = OnlineTrainer(manifest, lifecycle, engine, reward_log)
    await trainer.start()
    return lifecycle, OnlineLearningService(open_chat, reward_log, trainer), trainer


def _is_online_run(path: Path) -> bool:
    return is_run(path) and Run(path).result.tasks_fingerprint == LIVE_TRAFFIC


def _manifest_from(weights: ModelSource) -> dict[str, Any]:
    """Derive a manifest from the source. A run's agent, reward and tasks are kept for evaluation."""
    settings, model = weights.manifest.model_dump(mode="json"), weights.manifest.model
    if weights.checkpoint:
        settings["model"] |= model_keys_for_checkpoint(model, weights.checkpoint)
    if not settings["model"]["adapter"]:
        del settings["model"]["lora"]
    return {**settings, **_DEFAULTS, "reward": settings["reward"] or _POSTED_REWARD}


def _problems(manifest: Manifest) -> Iterator[Problem]:
    """Yield the settings that online learning cannot honour."""
    algorithm = manifest.algorithm
    if not algorithm.needs_reward or algorithm.compares_groups or algorithm.needs_critic:
        yield Problem("algorithm.name", "live traffic has one episode a task, and takes llm_reinforce.")
    elif manifest.rl_algorithm.group_size != 1:
        yield Problem("algorithm.group_size", "live traffic has one episode a task. Leave it at 1.")
    if algorithm.schedule != "constant":
        yield Problem("algorithm.schedule", "a server has no last step to decay toward. Leave it constant.")
    if manifest.train.tasks_per_step < 2:
        yield Problem("train.tasks_per_step", "a step compares its rewards, so it needs at least 2.")
    if manifest.sampling.temperature == 0:
        yield Problem("sampling.temperature", "greedy replies teach nothing. Set it above 0.")
    if manifest.model.lora is None:
        yield Problem("model.lora", "only an adapter can be trained apart from what is served. Keep one.")
