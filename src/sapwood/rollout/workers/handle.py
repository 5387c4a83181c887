"""The trainer's handle on one rollout worker: requests with timeouts, and who caused a missed one."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sapwood.core.episode_clock import EpisodeClock
from sapwood.core.episodes import FAULT_BY_PHASE, INFRASTRUCTURE, Failure, Task
from sapwood.core.errors import InputError
from sapwood.rollout.workers.messages import (
    BlockerFound,
    CancelEpisode,
    CancelReceived,
    FindBlocker,
    PhaseResult,
    ReleaseTask,
    RunPhase,
    StoreTask,
    WaitChanged,
    WorkerReady,
    WorkerReport,
)
from sapwood.rollout.workers.transport import WorkerTransport

GRACE = 1.0
"""Seconds that an overdue episode has to end before its worker is killed."""
START_TIMEOUT = 600.0
# An overdue episode that spent more than this share of its time behind others is not to blame.
_MAX_BLOCKED_SHARE = 0.25
_SHORTEST_WAIT = 0.05


class WorkerLostError(Exception):
    """The worker died or stalled under an episode that may not have caused it."""

    def __init__(self, failure: Failure, needs_own_worker: bool) -> None:
        self.failure, self.needs_own_worker = failure, needs_own_worker


class NeedsOwnWorkerError(Exception):
    """An episode was about to change process-wide state, and needs a worker of its own."""


class WorkerHandle:
    """A handle that starts one worker, sends it requests and enforces their timeouts."""

    def __init__(self, transport: WorkerTransport) -> None:
        self.episodes = 0
        """How many episodes have leased it now."""
        self.tainted = False
        """An episode timed out here, and threads, tasks or programs that it started may still run."""
        self._transport = transport
        loop = asyncio.get_running_loop()
        self._ready: asyncio.Future[WorkerReady] = loop.create_future()
        self._blocker: asyncio.Future[int | None] = loop.create_future()
        self._pending: dict[int, asyncio.Future[PhaseResult]] = {}
        self._clocks: dict[int, EpisodeClock] = {}
        self._task_users: Counter[int] = Counter()
        self._cancel_receipts: dict[int, CancelReceived] = {}
        self._is_killed = False
        self._running = asyncio.create_task(transport.run(self._on_report))

    @property
    def alive(self) -> bool:
        """Whether the worker is running and is not being killed."""
        return not (self._is_killed or self._running.done())

    @property
    def accepts_episodes(self) -> bool:
        """Whether new episodes may be given to the worker."""
        return self.alive and not self.tainted

    @property
    def ended(self) -> bool:
        """Whether the worker has exited."""
        return self._running.done()

    async def ready(self) -> None:
        """Wait until the user's code is loaded. Raise InputError if it cannot be."""
        await self._wait(self._ready, START_TIMEOUT)
        if self._ready.done():
            if problem := self._ready.result().problem:
                raise InputError.of([problem])
        elif self._running.done():
            raise InputError(f"the worker {self._running.result()} while it imported the agent and reward.")
        else:
            raise InputError(f"importing the agent and reward did not end within {START_TIMEOUT:g} s.")

    @contextmanager
    def stored_task(self, task: Task) -> Iterator[int]:
        """Keep a task in the worker for a block, and yield the key by which requests name it.

        One copy is sent, however many episodes share it.
        """
        key = id(task)
        if not self._task_users[key] and self.alive:
            self._transport.send(StoreTask(key, task))
        self._task_users[key] += 1
        try:
            yield key
        finally:
            self._task_users[key] -= 1
            if not self._task_users[key]:
                del self._task_users[key]
                if self.alive:
                    self._transport.send(ReleaseTask(key))

    async def run_phase(
        self,
        request: RunPhase,
        timeout: float | None,
        clock: EpisodeClock,
        on_timeout: Callable[[], None] = lambda: None,
    ) -> PhaseResult:
        """Run one phase of an episode, with `timeout` seconds on `clock`, which starts now."""
        if not self.alive:
            raise self._lost_error(request)
        done: asyncio.Future[PhaseResult] = asyncio.get_running_loop().create_future()
        self._pending[request.id], self._clocks[request.id] = done, clock
        try:
            clock.restart()
            self._transport.send(request)
            while not (done.done() or self.ended) and (timeout is None or clock.elapsed < timeout):
                await self._wait(done, timeout and max(timeout - clock.elapsed, _SHORTEST_WAIT))
            if done.done():
                return self._check_result(request, done.result())
            if self.ended or timeout is None:
                raise self._lost_error(request)
            on_timeout()
            await self._cancel(request, timeout)
            late = f"the {request.phase} did not finish within {timeout:g} s"
            failure = Failure(FAULT_BY_PHASE[request.phase], request.phase, late)
            return PhaseResult(request.id, failure=failure)
        finally:
            del self._pending[request.id], self._clocks[request.id]  # from here on, a late answer is dropped
            self._cancel_receipts.pop(request.id, None)

    def _check_result(self, request: RunPhase, done: PhaseResult) -> PhaseResult:
        self.tainted |= done.is_stuck
        if done.problems:
            raise InputError.of(done.problems)
        if done.needs_own_worker:
            raise NeedsOwnWorkerError(f"The {request.phase} {done.needs_own_worker}")
        return done

    async def kill(self) -> None:
        """Kill the worker, and wait until it has ended."""
        if self.alive:
            self._is_killed = True
            self._running.cancel()
        await asyncio.wait([self._running])

    async def _cancel(self, request: RunPhase, timeout: float) -> None:
        """Cancel an episode that timed out. Raise WorkerLostError unless it caused the delay itself."""
        id, done = request.id, self._pending[request.id]
        self.tainted = True
        self._transport.send(CancelEpisode(id))
        await self._wait(done, GRACE)
        if not (done.done() or id in self._cancel_receipts or not self.alive):
            self._transport.send(FindBlocker())
            await self._wait(self._blocker, GRACE)
        isolated = self.alive and self.episodes == 1
        if not done.done() or self._blocker.done():
            await self.kill()
        answer = self._cancel_receipts.get(id) or (done.result() if done.done() else None)
        if answer and answer.blocked_seconds > _MAX_BLOCKED_SHARE * timeout:
            raise self._lost_error(request, crowded=True)
        if not (answer or self._blocks(id) or isolated):
            raise self._lost_error(request)

    def _lost_error(self, request: RunPhase, crowded: bool = False) -> WorkerLostError:
        end = "was held up by other episodes" if self._is_killed or crowded else self._running.result()
        failure = Failure(INFRASTRUCTURE, request.phase, f"the worker {end}", symptom="set_up")
        return WorkerLostError(failure, needs_own_worker=crowded or self._blocks(request.id))

    def _blocks(self, id: int) -> bool:
        return self._blocker.done() and self._blocker.result() == id

    async def _wait(self, future: asyncio.Future[Any], timeout: float | None) -> None:
        await asyncio.wait([future, self._running], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)

    def _on_report(self, report: WorkerReport) -> None:
        with suppress(KeyError, asyncio.InvalidStateError):
            match report:
                case WorkerReady():
                    self._ready.set_result(report)
                case PhaseResult():
                    self._pending[report.id].set_result(report)
                case CancelReceived():
                    self._cancel_receipts[report.id] = report
                case WaitChanged():
                    self._clocks[report.id].set_paused(report.is_waiting)
                case BlockerFound():
                    self._blocker.set_result(report.id)
