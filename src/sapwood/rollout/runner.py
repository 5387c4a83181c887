"""Running one episode to its end: the agent, then the reward, with retries after an outage.

A *retry* follows a failure that may be an outage, and `RetryPolicy` decides on it. A *restart* follows a lost
worker or a busy server, and uses up no retry. Both keep the episode's seed, which gives the same replies
unless the weights have changed meanwhile, as they can in asynchronous training.
"""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sapwood.config.rollout import RolloutSettings
from sapwood.core.episode_clock import EpisodeClock
from sapwood.core.episodes import (
    INFRASTRUCTURE,
    Episode,
    Failure,
    PendingScore,
    Reward,
    Rollout,
    Split,
    Task,
)
from sapwood.core.errors import InvalidRewardError, Retry, ServerBusyError, suggest
from sapwood.core.outages import OutageKind, classify_error
from sapwood.core.retry import RateLimiter
from sapwood.core.seeds import derive_seed
from sapwood.gateway.protocol import ChatSession
from sapwood.gateway.sampler_chat import SamplerChat
from sapwood.gateway.server import Gateway
from sapwood.gateway.settings import ChatSettings
from sapwood.rollout.admission import BusyQueue, EpisodeSlots
from sapwood.rollout.agents.trl_rewards import TrainerState, completion_token_ids
from sapwood.rollout.group_scorer import GroupScorer
from sapwood.rollout.llm import LLM
from sapwood.rollout.retry_policy import RetryPolicy, RetryState, penalized
from sapwood.rollout.runtimes.remote import RemoteRuntime
from sapwood.rollout.workers.handle import NeedsOwnWorkerError, WorkerHandle, WorkerLostError
from sapwood.rollout.workers.messages import (
    PhaseResult,
    RunAgent,
    RunGroupReward,
    RunReward,
    attempt_ids,
)
from sapwood.rollout.workers.pool import WorkerPool
from sapwood.rollout.workers.results import failure_from, for_transcript

log = logging.getLogger(__name__)
# An episode that has lost its worker this often gets one to itself, where a crash can only be its own.
_RESTARTS_BEFORE_ISOLATION = 2
_ISOLATION_WARNING = (
    "%s, which would affect the other episodes in its process. Each such episode starts again in a process "
    "of its own, which is slower. Pass folders and keys as arguments to avoid that."
)


@dataclass(frozen=True)
class EpisodeRequest:
    """A request for one episode: its task, its place in the group, and its sampling settings."""

    task: Task
    task_index: int
    sample_index: int
    split: Split
    step: int
    chat: ChatSettings
    open_chat: Callable[[ChatSettings], ChatSession] | None = None
    """Opens this episode's chat, instead of the runner's `open_chat`."""


@dataclass(frozen=True)
class _AgentOutcome:
    """The outcome of an episode's agent phase."""

    chat: ChatSession
    phase_result: PhaseResult
    remote_result: tuple[Any] | None = None
    """The result of an agent that ran in an app. A worker keeps that of its own."""
    test_reward: Reward | None = None
    test_failure: Failure | None = None
    """What the terminal's tests gave, or why they gave nothing."""


@dataclass(frozen=True)
class _Attempt:
    """One attempt at an episode."""

    rollout: Rollout
    began: float
    reply_may_be_cause: bool
    """The model had replied, and had not failed a call itself, so a reply may have caused the failure."""


class RolloutRunner:
    """The runner of episodes, which ties the worker pool, the gateway and the retry policy together."""

    def __init__(
        self,
        pool: WorkerPool,
        gateway: Gateway,
        open_chat: Callable[[ChatSettings], ChatSession] | None,
        settings: RolloutSettings,
    ) -> None:
        self._pool = pool
        self._gateway = gateway
        self._open_chat = open_chat
        self._settings = settings
        self._slots = EpisodeSlots(settings.concurrency)
        self._busy_queue = BusyQueue(settings.patience)
        self._rate_limiter = RateLimiter(settings.runtime.rate)
        self._retry_policy = RetryPolicy(settings)
        self._group_scorer = GroupScorer(pool, self._slots, settings)
        self._warned: set[str] = set()

    async def run_episode(self, request: EpisodeRequest, max_steps: int = 0) -> Rollout:
        """Run and score an episode that is a group by itself."""
        group = [await self.run_member(request)]
        [rollout] = await self.score_group(request, group, TrainerState(request.step, max_steps))
        return rollout

    async def score_group(
        self, request: EpisodeRequest, group: Sequence[Rollout], trainer_state: TrainerState
    ) -> list[Rollout]:
        """Add the terms that see a whole group to its episodes' rewards. `request` is its first episode's.

        Those terms do not see the episodes that have failed.
        """
        members = tuple(rollout.pending for rollout in group if rollout.pending)
        if not members:
            return [*group]
        message = RunGroupReward(members, derive_seed(request.chat.seed, "group"), trainer_state)
        scores = iter(await self._group_scorer.score(request.task, message, state := RetryState()))

        def finish(rollout: Rollout, scored: PhaseResult) -> Rollout:
            if failure := _unknown_role(scored, request.chat.adapters):
                scored = PhaseResult(scored.id, failure=failure)
            return replace(_with_score(rollout, scored), retried=(*rollout.retried, *state.failures))

        return [finish(rollout, next(scores)) if rollout.pending else rollout for rollout in group]

    async def run_member(self, request: EpisodeRequest) -> Rollout:
        """Run and score an episode, retrying it for as long as its failure may be an outage.

        Its reward is final only after `score_group`.
        """
        settings = replace(request.chat, seed=derive_seed(request.chat.seed, 0), response_cache={})
        request, state = replace(request, chat=settings), RetryState()
        with self._retry_policy.first_attempt():
            first = attempt = await self._attempt(request)
        rollout, intervals = attempt.rollout, attempt.rollout.generation_intervals
        while rollout.failure and rollout.failure.fault == INFRASTRUCTURE:
            decision = await self._retry_policy.decide(state, rollout, attempt.reply_may_be_cause)
            if decision != "retry":
                final = state.failures.pop()
                rollout = replace(rollout, failure=penalized(final) if decision == "penalize" else final)
                break
            attempt = await self._attempt(request)
            rollout = attempt.rollout
            intervals += rollout.generation_intervals
            if not rollout.failure or rollout.failure.fault != INFRASTRUCTURE:
                self._retry_policy.note_recovery(state)
        if not rollout.failure:
            self._retry_policy.add_canary(rollout, attempt.began, partial(self._replay_canary, request))
        seconds, retried = time.monotonic() - first.began, tuple(state.failures)
        return replace(rollout, retried=retried, seconds=seconds, generation_intervals=intervals)

    async def _replay_canary(self, request: EpisodeRequest, resample: bool) -> Rollout:
        """Replay an episode that passed, only to see whether it still does.

        `resample` drops an external endpoint's cached replies, with which it would pass while that is down.
        """
        cache = {} if resample else request.chat.response_cache
        chat = replace(request.chat, cache_activations=False, response_cache=cache)
        return (await self._attempt(replace(request, chat=chat))).rollout

    async def _attempt(self, request: EpisodeRequest) -> _Attempt:
        async with self._slots.acquire(request.step):
            began = time.monotonic()
            rollout, chat = await self._run_with_restarts(request)
        return _Attempt(rollout, began, bool(chat.calls) and not chat.infra_error)

    async def _run_with_restarts(self, request: EpisodeRequest) -> tuple[Rollout, ChatSession]:
        """Make one attempt, which restarts silently if it loses its worker or finds a server busy.

        An episode that disturbs or keeps losing a shared worker is *isolated* in a worker of its own. If that
        worker dies twice, the episode has failed.
        """
        open_chat = request.open_chat or self._open_chat
        assert open_chat
        restarts, isolated, has_died_isolated = 0, False, False
        agent_outcome: _AgentOutcome | None = None
        while True:
            chat = agent_outcome.chat if agent_outcome else open_chat(request.chat)
            try:
                if self._pool.runtime and not agent_outcome:  # its result outlives a worker
                    agent_outcome = await self._run_agent(self._pool.runtime, request, chat, isolated)
                async with self._pool.lease(isolated) as worker:
                    with worker.stored_task(request.task) as task_key:
                        agent_run = agent_outcome or await self._run_agent(worker, request, chat, isolated)
                        scored = await self._run_reward(worker, request, task_key, agent_run, isolated)
                if busy := chat.busy_error or _busy_error(scored.failure):
                    agent_outcome = None
                    raise busy
                if not scored.failure or scored.failure.fault != INFRASTRUCTURE:
                    self._busy_queue.note_progress()
                return _to_rollout(request, chat, scored, restarts), chat
            except Retry as error:
                self._gateway.raise_if_failed()
                if isinstance(error, ServerBusyError) and await self._busy_queue.wait(str(error)):
                    continue
                outage: OutageKind = "busy" if isinstance(error, ServerBusyError) else "set_up"
                failure = Failure(INFRASTRUCTURE, "agent", str(error), symptom=outage)
            except NeedsOwnWorkerError as change:
                self._warn_once(str(change))
                isolated = True
                continue
            except WorkerLostError as lost:
                failure = lost.failure
                if not has_died_isolated:  # one such death may still be the machine's fault
                    restarts, has_died_isolated = restarts + 1, isolated
                    isolated |= lost.needs_own_worker or restarts >= _RESTARTS_BEFORE_ISOLATION
                    continue
                failure = penalized(failure) if chat.calls else failure
            return _to_rollout(request, chat, PhaseResult(-1, failure=failure), restarts), chat

    async def _run_agent(
        self, host: WorkerHandle | RemoteRuntime, request: EpisodeRequest, chat: ChatSession, isolated: bool
    ) -> _AgentOutcome:
        """Run the agent under an API key of its own, and then the tests of its terminal, if it has one."""
        terminals = self._pool.terminals
        await self._rate_limiter.acquire()
        async with terminals.open_session(request.task) if terminals else nullcontext() as terminal:
            task = terminal.agent_task if terminal else request.task
            with self._gateway.episode_key(chat, terminal.execute if terminal else None) as key:
                if isinstance(host, WorkerHandle):
                    outcome = await self._run_in_worker(host, task, key, chat, isolated)
                else:
                    outcome = await self._run_remotely(host, task, key, chat)
            self._gateway.raise_if_failed()
            if not terminal or (outcome.phase_result.failure and not terminal.lost):
                return outcome
            try:
                return replace(outcome, test_reward=await terminal.verify())
            except Retry as error:
                failure = Failure(INFRASTRUCTURE, "agent", str(error), symptom="set_up")
            except InvalidRewardError as error:
                failure = failure_from(error, "reward")
            return replace(outcome, test_failure=failure)

    async def _run_in_worker(
        self, worker: WorkerHandle, task: Task, key: str, chat: ChatSession, isolated: bool
    ) -> _AgentOutcome:
        llm = LLM(self._gateway.local_url, key, self._gateway.model)
        # Revoking the key wakes a thread that is waiting on the model, which nothing else can.
        revoke_key = partial(self._gateway.revoke_key, key)
        with worker.stored_task(task) as task_key:
            message = RunAgent(next(attempt_ids), task_key, llm, isolated)
            phase_result = await worker.run_phase(message, self._settings.timeout, chat.clock, revoke_key)
        return _AgentOutcome(chat, phase_result)

    async def _run_remotely(
        self, runtime: RemoteRuntime, task: Task, key: str, chat: ChatSession
    ) -> _AgentOutcome:
        llm = LLM(self._gateway.url_from(runtime.app.host), key, self._gateway.model)
        result = await runtime.run_agent(task, llm, self._settings.timeout, chat.calls, chat.clock)
        if isinstance(result, Failure):
            return _AgentOutcome(chat, PhaseResult(next(attempt_ids), failure=result))
        return _AgentOutcome(chat, PhaseResult(next(attempt_ids), for_transcript(result)), (result,))

    async def _run_reward(
        self,
        worker: WorkerHandle,
        request: EpisodeRequest,
        task_key: int,
        outcome: _AgentOutcome,
        isolated: bool,
    ) -> PhaseResult:
        """Score the agent's result, and return the episode's reward or its failure."""
        scored, chat, id = outcome.phase_result, outcome.chat, outcome.phase_result.id
        if not scored.failure:
            # Also after a lost call: scoring is what frees the result that the worker holds.
            episode = Episode(tuple(chat.calls), request.split, request.step)
            message = RunReward(id, task_key, isolated, episode, outcome.remote_result, outcome.test_reward)
            timeout = self._settings.reward_timeout or self._settings.timeout
            scored = await worker.run_phase(message, timeout, EpisodeClock())
        failure = outcome.test_failure or _unknown_role(scored, request.chat.adapters)
        # An agent that catches an endpoint's failure, and answers anyway, has not been fairly tried.
        if error := chat.infra_error:
            failure = Failure(INFRASTRUCTURE, "agent", str(error), symptom=classify_error(error))
        if failure:
            scored = PhaseResult(id, failure=failure)
        return replace(scored, result=outcome.phase_result.result)

    def _warn_once(self, change: str) -> None:
        if change not in self._warned:
            self._warned.add(change)
            log.warning(_ISOLATION_WARNING, change)


def _to_rollout(request: EpisodeRequest, chat: ChatSession, scored: PhaseResult, restarts: int) -> Rollout:
    rollout = Rollout(
        task_index=request.task_index,
        sample_index=request.sample_index,
        traces=chat.traces(),
        calls=tuple(chat.calls),
        result=scored.result,
        restarts=restarts,
        generation_intervals=tuple(chat.generation_intervals),
    )
    if not scored.partial_score:
        return _with_score(rollout, scored)
    episode = Episode(rollout.calls, request.split, request.step)
    last_reply = chat.decode_last_reply() if isinstance(chat, SamplerChat) else None
    return replace(
        rollout,
        pending=PendingScore(episode, scored.partial_score, completion_token_ids(rollout), last_reply),
    )


def _with_score(rollout: Rollout, scored: PhaseResult) -> Rollout:
    return replace(
        rollout,
        reward=scored.reward,
        parts=scored.parts,
        role_rewards=scored.role_rewards,
        turn_rewards=scored.turn_rewards,
        notes=scored.notes,
        pending=None,
        failure=scored.failure,
    )


def _busy_error(failure: Failure | None) -> ServerBusyError | None:
    """Rebuild the error behind a worker's report that a server was busy."""
    if failure and failure.symptom == "busy":
        return ServerBusyError(failure.message.removeprefix(f"{ServerBusyError.__name__}: "))
    return None


def _unknown_role(scored: PhaseResult, known: Collection[str] | None) -> Failure | None:
    for role in scored.role_rewards:
        if known is not None and role not in known:
            problem = f'the reward names the role "{role:.80}", which is not among the manifest\'s roles'
            return Failure("grader", "reward", f"{problem}. {suggest(role, known)}")
    return None
