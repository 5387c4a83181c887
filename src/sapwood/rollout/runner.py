"""Playing one episode to its end: the agent, then the reward, again if the plumbing fails."""

import asyncio
import itertools
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from sapwood.contracts.episodes import Episode, Failure, Rollout, Split, Task
from sapwood.contracts.errors import Busy, suggest
from sapwood.contracts.seeds import derive_seed
from sapwood.gateway.calls import Chat
from sapwood.gateway.chat import ChatSettings
from sapwood.gateway.server import Gateway
from sapwood.manifest.schema import RolloutSettings
from sapwood.rollout.llm import LLM
from sapwood.rollout.orders import Done, Play, Score
from sapwood.rollout.places import Places
from sapwood.rollout.pool import Pool
from sapwood.rollout.waiting_room import WaitingRoom
from sapwood.rollout.worker import Displaced, Worker

# An episode that has lost its worker this often gets one to itself, where the blame is plain.
_RESTARTS_BEFORE_ALONE = 2
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 30.0


@dataclass(frozen=True)
class Assignment:
    task: Task
    task_index: int
    member: int
    split: Split
    step: int
    chat: ChatSettings
    open_chat: Callable[[ChatSettings], Chat] | None = None
    """In place of the runner's."""


class Runner:
    def __init__(
        self,
        pool: Pool,
        gateway: Gateway,
        open_chat: Callable[[ChatSettings], Chat] | None,
        settings: RolloutSettings,
    ) -> None:
        self._pool = pool
        self._gateway = gateway
        self._open_chat = open_chat
        self._settings = settings
        self._places = Places(settings.concurrency)
        self._waiting_room = WaitingRoom(settings.patience)
        self._ids = itertools.count()

    async def play(self, assignment: Assignment) -> Rollout:
        retried: list[Failure] = []
        async with self._places.taken(assignment.step):
            started = time.perf_counter()
            while True:
                rollout = await self._attempt(assignment, len(retried))
                failure = rollout.failure
                if not failure or failure.fault != "plumbing" or len(retried) == self._settings.retries:
                    return replace(rollout, retried=tuple(retried), seconds=time.perf_counter() - started)
                await asyncio.sleep(min(_FIRST_BACKOFF * 2 ** len(retried), _LONGEST_BACKOFF))
                retried.append(failure)

    async def _attempt(self, assignment: Assignment, attempt: int) -> Rollout:
        """Starting again for another episode's fault, or a busy server's, is free, and keeps the seed."""
        settings = replace(assignment.chat, seed=derive_seed(assignment.chat.seed, attempt))
        restarts, alone, open_chat = 0, False, assignment.open_chat or self._open_chat
        assert open_chat
        while True:
            try:
                async with self._pool.lease(alone) as worker:
                    rollout = await self._on(worker, assignment, open_chat(settings))
                if not rollout.failure or rollout.failure.fault != "plumbing":
                    self._waiting_room.got_through()
                return replace(rollout, restarts=restarts)
            except Busy as busy:
                if not await self._waiting_room.wait(str(busy)):
                    failure = Failure("plumbing", "agent", str(busy))
                    return Rollout(assignment.task_index, assignment.member, failure=failure)
            except Displaced as displacement:
                if alone:
                    return Rollout(assignment.task_index, assignment.member, failure=displacement.failure)
                restarts += 1
                alone = displacement.needs_own_worker or restarts >= _RESTARTS_BEFORE_ALONE

    async def _on(self, worker: Worker, assignment: Assignment, chat: Chat) -> Rollout:
        id, settings = next(self._ids), self._settings
        with self._gateway.admit(chat) as key:
            llm = LLM(self._gateway.base_url, key, self._gateway.model)
            # Ending the key wakes a thread that is waiting on the model, which nothing else can cancel.
            end_key = partial(self._gateway.dismiss, key)
            played = await worker.carry_out(Play(id, assignment.task, llm), settings.timeout, end_key)
        self._gateway.check()
        if played.is_busy and played.failure:
            raise Busy(played.failure.message.removeprefix("Busy: "))
        calls, traces = tuple(chat.calls), chat.traces()
        scored = played
        if not played.failure:
            # Also after a lost call: scoring is what frees the result that the worker holds.
            order = Score(id, assignment.task, Episode(calls, assignment.split, assignment.step))
            scored = await worker.carry_out(order, settings.reward_timeout or settings.timeout)
        # An agent that catches an endpoint's failure, and answers anyway, has not been fairly tried.
        if lost := getattr(chat, "lost", None):
            scored = Done(id, failure=Failure("plumbing", "agent", lost))
        elif failure := _unknown_role(scored, assignment.chat.adapters):
            scored = Done(id, failure=failure)
        return Rollout(
            task_index=assignment.task_index,
            member=assignment.member,
            traces=traces,
            calls=calls,
            result=played.result,
            reward=scored.reward,
            parts=scored.parts,
            role_rewards=scored.role_rewards,
            turn_rewards=scored.turn_rewards,
            failure=scored.failure,
        )


def _unknown_role(scored: Done, known: Collection[str] | None) -> Failure | None:
    for role in scored.role_rewards:
        if known is not None and role not in known:
            problem = f'the reward names the role "{role:.80}", which is not among the manifest\'s roles'
            return Failure("grader", "reward", f"{problem}. {suggest(role, known)}")
    return None
