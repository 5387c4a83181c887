"""The worker's side: many episodes of user code at once, as tasks on one event loop or as threads."""

import asyncio
import contextvars
import inspect
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from sapwood.contracts.errors import InputError
from sapwood.rollout.orders import Blocker, Done, Order, Play, Ready, Report, Score, Stop, Stopping, WhoBlocks
from sapwood.rollout.outcomes import blame, for_transcript, read_reward
from sapwood.rollout.user_code import Function, UserCode

_episode: contextvars.ContextVar[int | None] = contextvars.ContextVar("episode", default=None)


class _NeedsMainThread(BaseException):
    """Not an Exception, so that a grader's own `except Exception` does not turn it into a score of 0."""


class Host:
    def __init__(self, report: Callable[[Report], None]) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_task_factory(self._make_task)
        self.threads: set[threading.Thread] = set()
        self._report = report
        self._running: dict[int, asyncio.Task[None]] = {}
        self._results: dict[int, Any] = {}
        self._owners: WeakKeyDictionary[asyncio.Task[Any], int | None] = WeakKeyDictionary()
        self._grading = threading.local()
        self._reward_uses_signals = False

    def serve(self, load: Callable[[], UserCode]) -> None:
        """Loads the user's code and runs the event loop, on the calling thread."""
        asyncio.set_event_loop(self.loop)
        try:
            self._code = load()
        except InputError as error:
            self._report(Ready(error.problems[0]))
            return
        self._report(Ready())
        self.loop.run_forever()

    def obey(self, order: Order) -> None:
        """Called from another thread, which still runs when an episode blocks the loop."""
        if isinstance(order, WhoBlocks):
            task = asyncio.current_task(self.loop)
            self._report(Blocker(self._owners.get(task) if task else None))
        else:
            self.loop.call_soon_threadsafe(self._begin, order)

    def watch_for_signals(self) -> None:
        """Moves a reward that sets a signal handler, as graders with a time limit do, to the main thread."""
        set_handler = signal.signal

        def watched(number: Any, handler: Any) -> Any:
            if getattr(self._grading, "in_thread", False):
                self._reward_uses_signals = True
                raise _NeedsMainThread
            return set_handler(number, handler)

        signal.signal = watched  # type: ignore[assignment]

    def _make_task(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
    ) -> asyncio.Task[Any]:
        """Remembers each task's episode, also for the tasks that an agent starts."""
        task = asyncio.Task(coroutine, loop=loop, **options)
        self._owners[task] = _episode.get()
        return task

    def _begin(self, order: Play | Score | Stop) -> None:
        if isinstance(order, Stop):
            self._results.pop(order.id, None)
            if task := self._running.get(order.id):
                self._report(Stopping(order.id))
                task.cancel()
        else:
            _episode.set(order.id)
            self._running[order.id] = self.loop.create_task(self._carry_out(order))

    async def _carry_out(self, order: Play | Score) -> None:
        try:
            if isinstance(order, Play):
                result = await self._call(self._code.agent, order.task, order.llm)
                done = Done(order.id, for_transcript(result))
                self._results[order.id] = result
            else:
                episode = [order.episode] if self._code.reward_takes_episode else []
                value = await self._grade(order.task, self._results.pop(order.id), *episode)
                done = Done(order.id, None, *read_reward(value))
        except BaseException as error:  # even sys.exit() ends only its own episode
            done = Done(order.id, failure=blame(error, order.phase))
        del self._running[order.id]
        self._report(done)

    async def _grade(self, *arguments: Any) -> Any:
        reward = self._code.reward

        def watched(*arguments: Any) -> Any:
            self._grading.in_thread = True
            return reward(*arguments)

        if not self._reward_uses_signals:
            with suppress(_NeedsMainThread):
                value = await self._call(
                    reward if inspect.iscoroutinefunction(reward) else watched, *arguments
                )
                if not self._reward_uses_signals:
                    return value
        value = reward(*arguments)
        return await value if inspect.isawaitable(value) else value

    async def _call(self, function: Function, *arguments: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*arguments)
        value = await self._in_thread(function, *arguments)
        return await value if inspect.isawaitable(value) else value

    async def _in_thread(self, function: Function, *arguments: Any) -> Any:
        """Cancelling waits for the thread, so that one which never ends is seen to be stuck."""
        ended: asyncio.Future[tuple[Any, BaseException | None]] = self.loop.create_future()

        def run() -> None:
            try:
                outcome: tuple[Any, BaseException | None] = (function(*arguments), None)
            except BaseException as error:
                outcome = (None, error)
            self.threads.discard(thread)
            with suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(ended.set_result, outcome)

        thread = threading.Thread(target=run, daemon=True)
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
