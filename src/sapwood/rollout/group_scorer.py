"""Scoring a group whose reward has terms that see all its episodes, under the rules for failures.

A failure of the whole call is traced to its cause where possible. Otherwise a reply that breaks the reward
would make its group flat, and so escape its penalty.
"""

import asyncio
import time
from dataclasses import replace
from functools import partial

from sapwood.config.rollout import RolloutSettings
from sapwood.core.episode_clock import EpisodeClock
from sapwood.core.episodes import INFRASTRUCTURE, Rollout, Task
from sapwood.rollout.admission import EpisodeSlots
from sapwood.rollout.retry_policy import RetryPolicy, RetryState, penalized
from sapwood.rollout.workers.handle import NeedsOwnWorkerError, WorkerLostError
from sapwood.rollout.workers.messages import PhaseResult, RunGroupReward, attempt_ids
from sapwood.rollout.workers.pool import WorkerPool


class GroupScorer:
    """Runs group rewards in workers. It waits out an outage without running any agent again."""

    def __init__(self, pool: WorkerPool, slots: EpisodeSlots, settings: RolloutSettings) -> None:
        self._pool, self._slots = pool, slots
        self._timeout = settings.reward_timeout or settings.timeout
        self._retry_policy = RetryPolicy(settings)

    async def score(self, task: Task, request: RunGroupReward, state: RetryState) -> list[PhaseResult]:
        """Return the reward or the failure of each member. `state` receives the outages that were met."""
        whole, members = await self._retrying(task, request, state), request.members
        if not whole.failure:
            return [*whole.members]
        if len(members) == 1 or not whole.failure.is_penalized:
            return [whole] * len(members)
        # Each is given twice, since a function that compares episodes may not work on only one.
        singles = (replace(request, members=(member, member)) for member in members)
        alone = await asyncio.gather(*(self._retrying(task, single, RetryState()) for single in singles))
        others = tuple(member for member, result in zip(members, alone, strict=True) if not result.failure)
        if 0 < len(others) < len(members):
            whole = await self._retrying(task, replace(request, members=others), RetryState())
        rest = iter(whole.members or [whole] * len(others))
        return [result if result.failure else next(rest) for result in alone]

    async def _retrying(self, task: Task, request: RunGroupReward, state: RetryState) -> PhaseResult:
        """Make one call, and retry it for as long as its failure may be an outage."""
        began = time.monotonic()
        with self._retry_policy.first_attempt():
            scored = await self._attempt(task, request)
        while scored.failure and scored.failure.fault == INFRASTRUCTURE:
            decision = await self._retry_policy.decide(state, _as_rollout(scored), reply_may_be_cause=True)
            if decision != "retry":
                final = state.failures.pop()
                return replace(scored, failure=penalized(final) if decision == "penalize" else final)
            began, scored = time.monotonic(), await self._attempt(task, request)
        self._retry_policy.note_recovery(state)
        if not scored.failure:
            self._retry_policy.add_canary(_as_rollout(scored), began, partial(self._replay, task, request))
        return scored

    async def _replay(self, task: Task, request: RunGroupReward, _resample: bool) -> Rollout:
        return _as_rollout(await self._attempt(task, request))

    async def _attempt(self, task: Task, request: RunGroupReward) -> PhaseResult:
        """Make one attempt. One that loses a shared worker gets its own, where a second loss is its fault."""
        isolated, has_died_isolated = False, False
        while True:
            try:
                async with (
                    self._slots.acquire(request.members[0].episode.step),
                    self._pool.lease(isolated) as worker,
                ):
                    with worker.stored_task(task) as key:
                        message = replace(request, id=next(attempt_ids), task_key=key, is_isolated=isolated)
                        return await worker.run_phase(message, self._timeout, EpisodeClock())
            except NeedsOwnWorkerError:
                isolated = True
            except WorkerLostError as lost:
                if has_died_isolated:
                    return PhaseResult(-1, failure=penalized(lost.failure))
                isolated, has_died_isolated = True, isolated


def _as_rollout(scored: PhaseResult) -> Rollout:
    """Present a call to the retry policy, which knows only episodes."""
    return Rollout(-1, -1, failure=scored.failure)
