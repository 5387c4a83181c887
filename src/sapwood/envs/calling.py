"""Calling one environment's methods: plain ones on a thread of its own, each with a deadline."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from sapwood.contracts.errors import Stuck
from sapwood.envs.randomness import Generators, drawing_from


class Caller:
    """Every plain method runs on one thread, which a database connection or a browser insists on."""

    def __init__(self, timeout: float | None, generators: Generators | None = None) -> None:
        self._timeout, self._generators = timeout, generators
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._last: Future[Any] | None = None

    @property
    def is_held_up(self) -> bool:
        return self._last is not None and self._last.running()

    async def call(self, what: str, function: Callable[[], Any]) -> Any:
        try:
            with drawing_from(self._generators):
                async with asyncio.timeout(self._timeout) as limit:
                    if inspect.iscoroutinefunction(function):
                        return await function()
                    value = await asyncio.wrap_future(self.submit(function))
                    return await value if inspect.isawaitable(value) else value
        except TimeoutError:
            if limit.expired():
                raise Stuck(f"{what} did not return within its timeout, {self._timeout:g} s") from None
            raise

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        if self._last is None:
            threading.Thread(target=self._work, daemon=True).start()
        self._last = Future()
        self._jobs.put((partial(contextvars.copy_context().run, function), self._last))
        return self._last

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for job, future in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except (StopIteration, SystemExit) as error:  # asyncio can hand on neither
                    future.set_exception(failure := RuntimeError(repr(error)))
                    failure.__cause__ = error
                except BaseException as error:
                    future.set_exception(error)
