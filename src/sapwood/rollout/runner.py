"""Playing one episode to its end: the agent, then the reward, again if the plumbing fails."""

import asyncio
import itertools
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sapwood.contracts.episodes import Episode, Failure, Reward, Rollout, Split, Task
from sapwood.contracts.errors import Busy, NotAReward, Retry, suggest
from sapwood.contracts.seeds import derive_seed
from sapwood.gateway.calls import Chat
from sapwood.gateway.server import Gateway
from sapwood.gateway.settings import ChatSettings
from sapwood.manifest.rollout import RolloutSettings
from sapwood.remote.pacing import Pace
from sapwood.rollout.admission import Slots, WaitingRoom
from sapwood.rollout.llm import LLM
from sapwood.rollout.orders import Done, Play, Score
from sapwood.rollout.outcomes import blame, for_transcript
from sapwood.rollout.pool import Pool
from sapwood.rollout.runtime import Runtime
from sapwood.rollout.worker import Displaced, Worker

# An episode that has lost its worker this often gets one to itself, where the blame is plain.
_RESTARTS_BEFORE_ALONE = 2
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 30.0
_ids = itertools.count()
"""Numbers the attempts of all runners, since they may share a pool whose workers go by this alone."""


@dataclass(frozen=True)
class Assignment:
    task: Task
    task_index: int
    member: int
    split: Split
    step: int
    chat: ChatSettings
    open_chat: Callable[[ChatSettings], Chat] | None = None
    """Opens this episode's chat, in place of the runner's own way."""


@dataclass(frozen=True)
class _Played:
    chat: Chat
    done: Done
    given: tuple[Any] | None
    """The result of an agent that ran in an app. A worker keeps that of its own."""
    verdict: Reward | None = None
    failure: Failure | None = None
    """Why the terminal's tests gave no verdict."""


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
        self._slots = Slots(settings.concurrency)
        self._waiting_room = WaitingRoom(settings.patience)
        self._pace = Pace(settings.runtime.rate)

    async def play(self, assignment: Assignment) -> Rollout:
        retried: list[Failure] = []
        async with self._slots.taken(assignment.step):
            started, waits = time.perf_counter(), list[tuple[float, float]]()
            while True:
                rollout = await self._attempt(assignment, len(retried))
                failure = rollout.failure
                waits += rollout.waits
                if not failure or failure.fault != "plumbing" or len(retried) == self._settings.retries:
                    seconds = time.perf_counter() - started
                    return replace(rollout, retried=tuple(retried), seconds=seconds, waits=tuple(waits))
                await asyncio.sleep(min(_FIRST_BACKOFF * 2 ** len(retried), _LONGEST_BACKOFF))
                retried.append(failure)

    async def _attempt(self, assignment: Assignment, attempt: int) -> Rollout:
        """Starting again for another episode's fault, or a busy server's, is free, and keeps the seed."""
        settings = replace(assignment.chat, seed=derive_seed(assignment.chat.seed, attempt))
        restarts, alone, open_chat = 0, False, assignment.open_chat or self._open_chat
        assert open_chat
        played: _Played | None = None
        while True:
            try:
                if self._pool.runtime and not played:  # its result outlives a worker
                    played = await self._play(self._pool.runtime, assignment, open_chat(settings))
                async with self._pool.lease(alone) as worker:
                    own = played or await self._play(worker, assignment, open_chat(settings))
                    rollout = await self._score(worker, assignment, own)
                if starved := own.chat.starved:
                    played = None
                    raise starved
                if not rollout.failure or rollout.failure.fault != "plumbing":
                    self._waiting_room.got_through()
                return replace(rollout, restarts=restarts)
            except Retry as error:
                self._gateway.check()
                if not (isinstance(error, Busy) and await self._waiting_room.wait(str(error))):
                    failure = Failure("plumbing", "agent", str(error))
                    return Rollout(assignment.task_index, assignment.member, failure=failure)
            except Displaced as displacement:
                if alone:
                    return Rollout(assignment.task_index, assignment.member, failure=displacement.failure)
                restarts += 1
                alone = displacement.needs_own_worker or restarts >= _RESTARTS_BEFORE_ALONE

    async def _play(self, place: Worker | Runtime, assignment: Assignment, chat: Chat) -> _Played:
        id, timeout, terminals = next(_ids), self._settings.timeout, self._pool.terminals
        await self._pace.turn()
        async with terminals.opened(assignment.task) if terminals else nullcontext() as terminal:
            task, given = terminal.brief if terminal else assignment.task, None
            with self._gateway.admit(chat, terminal.execute if terminal else None) as key:
                if isinstance(place, Worker):
                    llm = LLM(self._gateway.local_url, key, self._gateway.model)
                    # Ending the key wakes a thread that is waiting on the model, which nothing else can.
                    done = await place.carry_out(
                        Play(id, task, llm), timeout, partial(self._gateway.dismiss, key)
                    )
                else:
                    llm = LLM(self._gateway.url_from(place.app.host), key, self._gateway.model)
                    if isinstance(found := await place.play(task, llm, timeout, chat.calls), Failure):
                        done = Done(id, failure=found)
                    else:
                        done, given = Done(id, for_transcript(found)), (found,)
            self._gateway.check()
            if done.is_busy and done.failure:
                raise Busy(done.failure.message.removeprefix("Busy: "))
            played = _Played(chat, done, given)
            if not terminal:
                return played
            try:
                verdict = None if done.failure and not terminal.lost else await terminal.verify()
            except (Retry, NotAReward) as error:
                return replace(played, failure=blame(error, "reward"))
            return replace(played, verdict=verdict)

    async def _score(self, worker: Worker, assignment: Assignment, played: _Played) -> Rollout:
        scored, chat, id, settings = played.done, played.chat, played.done.id, self._settings
        calls, traces = tuple(chat.calls), chat.traces()
        if not scored.failure:
            # Also after a lost call: scoring is what frees the result that the worker holds.
            episode = Episode(calls, assignment.split, assignment.step)
            order = Score(id, assignment.task, episode, played.given, played.verdict)
            scored = await worker.carry_out(order, settings.reward_timeout or settings.timeout)
        # An agent that catches an endpoint's failure, and answers anyway, has not been fairly tried.
        if chat.lost:
            scored = Done(id, failure=Failure("plumbing", "agent", chat.lost))
        elif failure := played.failure or _unknown_role(scored, assignment.chat.adapters):
            scored = Done(id, failure=failure)
        return Rollout(
            task_index=assignment.task_index,
            member=assignment.member,
            traces=traces,
            calls=calls,
            result=played.done.result,
            reward=scored.reward,
            parts=scored.parts,
            role_rewards=scored.role_rewards,
            turn_rewards=scored.turn_rewards,
            failure=scored.failure,
            waits=tuple(chat.waits),
        )


def _unknown_role(scored: Done, known: Collection[str] | None) -> Failure | None:
    for role in scored.role_rewards:
        if known is not None and role not in known:
            problem = f'the reward names the role "{role:.80}", which is not among the manifest\'s roles'
            return Failure("grader", "reward", f"{problem}. {suggest(role, known)}")
    return None
