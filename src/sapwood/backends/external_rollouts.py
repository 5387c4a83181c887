"""Running Sapwood's rollouts inside verl or slime, which samples for them and trains on them."""

import asyncio
import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sapwood.backends.non_streaming import CompleteFunction, NonStreamingSampler
from sapwood.config.loading import load_manifest
from sapwood.core.episodes import Rollout
from sapwood.core.errors import HttpError, Retry
from sapwood.core.sampling import SampleRequest, Token
from sapwood.engine.learner.packing import split_into_branches
from sapwood.engine.model.files import ModelFiles, open_model
from sapwood.gateway.sampler_chat import SamplerChat
from sapwood.gateway.server import Gateway
from sapwood.gateway.settings import ChatSettings
from sapwood.rollout.failure_monitor import FailureMonitor
from sapwood.rollout.runner import EpisodeRequest, RolloutRunner
from sapwood.rollout.workers.pool import open_worker_pool


@dataclass(frozen=True)
class FlatBranch:
    """One branch of an episode's token tree, as the prompt and masked response that these trainers take."""

    prompt: list[int]
    response: list[int]
    mask: list[int]
    """1 for a token of the response that was sampled, unless another branch has it too and counts it."""
    logprobs: list[float]


class _Chat(SamplerChat):
    """A chat on the trainer's engine. A failure of that engine is an outage, and does not end the run."""

    def __init__(self, complete: CompleteFunction, files: ModelFiles, settings: ChatSettings) -> None:
        sampler = NonStreamingSampler(self._complete_or_fail, files.template, files.context)
        super().__init__(sampler, files.template, settings)
        self._complete = complete

    async def _complete_or_fail(self, request: SampleRequest) -> Sequence[Token]:
        try:
            if tokens := await self._complete(request):
                return tokens
            self.infra_error = Retry("The trainer's engine aborted a reply.")
        except Exception as error:
            self.infra_error = Retry(f"The trainer's engine failed: {error!r}")
        raise HttpError(424, str(self.infra_error))


class ExternalRollouts:
    """Sapwood's gateway and rollout workers inside one process of the trainer. They end with that process."""

    _started: dict[str, "asyncio.Task[ExternalRollouts]"] = {}  # noqa: RUF012

    def __init__(self, manifest: Path) -> None:
        self.manifest = load_manifest(manifest)
        self.files = open_model(self.manifest.model)
        self.stack = AsyncExitStack()
        self.failure_reward = self.manifest.rollout.failure_reward or 0.0
        """What a failed episode scores, which is never above a reward that this process has seen."""
        self._failure_monitor = FailureMonitor(self.manifest.rollout.max_failure_rate)

    @classmethod
    async def for_manifest(cls, manifest: str) -> "ExternalRollouts":
        """Return this process's instance for a manifest, and start it on first use."""
        if manifest not in cls._started:
            cls._started[manifest] = asyncio.create_task(cls(Path(manifest))._start())
        return await asyncio.shield(cls._started[manifest])

    async def run_episode(
        self, row: Mapping[str, Any], temperature: float, step: int, complete: CompleteFunction
    ) -> Rollout:
        """Run one episode, sampling with `complete`. `row` is a task's row in the launch's data file."""
        manifest, split = self.manifest, row["split"]
        settings = ChatSettings.from_manifest(manifest, seed=secrets.randbits(63), temperature=temperature)
        task, index = json.loads(row["task"]), int(row["index"])
        request = EpisodeRequest(task, index, 0, split, step, settings, partial(_Chat, complete, self.files))
        rollout = await self._runner.run_episode(request, manifest.train.steps)
        if rollout.reward is not None:
            self.failure_reward = min(self.failure_reward, rollout.reward)
        self._failure_monitor.observe([rollout], f"{split} task {index}")
        self._failure_monitor.check()
        return rollout

    async def _start(self) -> "ExternalRollouts":
        pool = await self.stack.enter_async_context(open_worker_pool(self.manifest))
        await pool.ready()
        gateway = Gateway(self.manifest.model.name)
        await self.stack.enter_async_context(gateway.listen_for_episodes(self.manifest.rollout.gateway))
        self._runner = RolloutRunner(pool, gateway, None, self.manifest.rollout)
        return self


def flat_branches(rollout: Rollout) -> Iterator[FlatBranch]:
    """Flatten an episode's token trees into one sequence for each branch."""
    for trace in rollout.traces.values():
        for branch in split_into_branches(trace, 0):
            tokens, start = [*branch.inputs.tolist(), int(branch.targets[-1])], int(branch.positions[0]) + 1
            mask, logprobs = np.zeros(len(tokens), int), np.zeros(len(tokens))
            mask[branch.positions + 1] = 1
            logprobs[branch.positions + 1] = np.array(trace.logprobs)[branch.sampled_indices]
            yield FlatBranch(tokens[:start], tokens[start:], mask[start:].tolist(), logprobs[start:].tolist())
