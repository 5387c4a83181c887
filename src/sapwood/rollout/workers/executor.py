"""The inside of a rollout worker: many episodes of user code at once, as asyncio tasks or threads."""

import asyncio
import contextvars
import copy
import inspect
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sapwood.config.user_code import Function
from sapwood.core.episode_clock import on_queued
from sapwood.core.episodes import Task
from sapwood.core.errors import InputError, StuckThreadError
from sapwood.rollout.agents.user_code import UserCode
from sapwood.rollout.workers.group_rewards import PartialScore, pickle_partial_score, score_group
from sapwood.rollout.workers.isolation import (
    EventLoopMonitor,
    ProcessGuard,
    current_episode,
    guard_process,
    guard_signals,
    install_process_guard,
    install_signal_guard,
)
from sapwood.rollout.workers.messages import (
    BlockerFound,
    CancelEpisode,
    CancelReceived,
    FindBlocker,
    PhaseResult,
    ReleaseTask,
    RunAgent,
    RunGroupReward,
    RunPhase,
    RunReward,
    StoreTask,
    WaitChanged,
    WorkerReady,
    WorkerReport,
    WorkerRequest,
)
from sapwood.rollout.workers.results import failure_from, for_transcript, read_terms, sum_terms


class EpisodeExecutor:
    """The executor that runs agents and reward functions on request, and reports their results."""

    def __init__(self, report: Callable[[WorkerReport], None]) -> None:
        self.loop = asyncio.new_event_loop()
        self.threads: set[threading.Thread] = set()
        self._report = report
        self._running: dict[int, asyncio.Task[None]] = {}
        self._tasks: dict[int, Task] = {}
        self._results: dict[int, Any] = {}
        self._loop_monitor = EventLoopMonitor(self.loop)
        self._needs_main_thread: set[int] = set()

    def serve(self, load: Callable[[], UserCode]) -> None:
        """Load the user's code and run the event loop, on the calling thread."""
        asyncio.set_event_loop(self.loop)
        install_signal_guard()
        install_process_guard()
        try:
            self._code = load()
        except InputError as error:
            self._report(WorkerReady(error.problems[0]))
            return
        self._folder = Path.cwd()
        threading.Thread(target=self._loop_monitor.run, daemon=True).start()
        self._report(WorkerReady())
        self.loop.run_forever()

    def handle(self, request: WorkerRequest) -> None:
        """Handle a request from the trainer.

        This is called from another thread, which still runs when an episode blocks the event loop.
        """
        match request:
            case FindBlocker():
                self._report(BlockerFound(self._loop_monitor.blocker()))
            case StoreTask():
                self._tasks[request.key] = request.task
            case ReleaseTask():
                del self._tasks[request.key]
            case CancelEpisode():
                self.loop.call_soon_threadsafe(self._cancel, request.id)
            case _:
                self._loop_monitor.begin(request.id)
                self.loop.call_soon_threadsafe(self._begin, request, self._tasks[request.task_key])

    def _cancel(self, id: int) -> None:
        self._results.pop(id, None)
        if running := self._running.get(id):
            self._report(CancelReceived(id, self._loop_monitor.blocked_seconds(id)))
            running.cancel()

    def _begin(self, request: RunPhase, task: Task) -> None:
        current_episode.set(request.id)
        on_queued.set(lambda is_waiting: self._report(WaitChanged(request.id, is_waiting)))
        self._running[request.id] = self.loop.create_task(self._execute(request, task))

    async def _execute(self, request: RunPhase, task: Task) -> None:
        key = request.llm.api_key if isinstance(request, RunAgent) else None
        guard = None if request.is_isolated else ProcessGuard(key)
        try:
            task = copy.deepcopy(task)  # the episode may change its copy, while long texts stay shared
            with guard_process(guard):
                if isinstance(request, RunAgent):
                    phase_result = await self._run_agent(request, task)
                elif isinstance(request, RunGroupReward):
                    phase_result = await score_group(self._code, self._call_reward, request, task)
                else:
                    phase_result = await self._run_rewards(request, task)
        except BaseException as error:  # even sys.exit() ends only its own episode
            failure, is_stuck = failure_from(error, request.phase), isinstance(error, StuckThreadError)
            phase_result = PhaseResult(request.id, failure=failure, is_stuck=is_stuck)
            if isinstance(error, InputError) and request.phase == "reward":
                phase_result = replace(phase_result, problems=error.problems)
        if guard and guard.violation:
            self._results.pop(request.id, None)
            phase_result = PhaseResult(request.id, needs_own_worker=guard.violation)
        del self._running[request.id]
        self._report(replace(phase_result, blocked_seconds=self._loop_monitor.end(request.id)))

    async def _run_agent(self, request: RunAgent, task: Task) -> PhaseResult:
        if request.is_isolated:  # the episode before may have moved it
            os.chdir(self._folder)
        result = await self._call(self._code.agent, task, request.llm)
        phase_result = PhaseResult(request.id, for_transcript(result))
        self._results[request.id] = result
        return phase_result

    async def _run_rewards(self, request: RunReward, task: Task) -> PhaseResult:
        [result] = request.remote_result or [self._results.pop(request.id)]
        rewards = self._code.rewards_for(request.episode.split, request.test_reward)
        values: dict[int, Any] = {}
        for position, reward in enumerate(rewards):
            if reward.kind == "episode":
                episode = [request.episode] if reward.takes_episode else []
                values[position] = await self._call_reward(reward.function, task, result, *episode)
        terms = read_terms(request.id, values, request.episode.calls)
        if len(terms) == len(rewards):
            return sum_terms(request.id, rewards, terms)
        score = PartialScore(result, request.test_reward, terms)
        return PhaseResult(request.id, partial_score=pickle_partial_score(score, rewards))

    async def _call_reward(self, reward: Function, /, *arguments: Any, **keywords: Any) -> Any:
        """Call a reward function. If it turns out to need signals, call it again on the main thread."""
        if id(reward) not in self._needs_main_thread:
            with guard_signals() as used_signals:
                value = await self._call(partial(reward, **keywords), *arguments)
            if not used_signals.is_set():
                return value
            self._needs_main_thread.add(id(reward))
        with guard_signals() as used_signals:
            value = await _maybe_await(reward(*arguments, **keywords))
        if used_signals.is_set():
            raise InputError("it uses signals, which need the main thread of rollout.mode=process.", "reward")
        return value

    async def _call(self, function: Function, *arguments: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*arguments)
        return await _maybe_await(await self._in_thread(function, *arguments))

    async def _in_thread(self, function: Function, *arguments: Any) -> Any:
        """Call a function in a thread. Cancelling waits for it, so that a stuck thread is noticed."""
        ended: asyncio.Future[tuple[Any, BaseException | None]] = self.loop.create_future()

        def run() -> None:
            try:
                outcome: tuple[Any, BaseException | None] = (function(*arguments), None)
            except BaseException as error:
                outcome = (None, error)
            self.threads.discard(thread)
            with suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(ended.set_result, outcome)

        thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
        self.threads.add(thread)
        thread.start()
        try:
            value, error = await asyncio.shield(ended)
        except asyncio.CancelledError:
            await asyncio.shield(ended)
            raise
        if error:
            raise error
        return value


async def _maybe_await(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
