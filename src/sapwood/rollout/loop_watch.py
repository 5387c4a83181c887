"""Knowing which episode holds a worker's event loop, so that none is blamed for waiting behind another."""

import asyncio
import time
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

_LOOK_EVERY = 0.02
current_episode: ContextVar[int | None] = ContextVar("episode", default=None)


class LoopWatch:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._owners: WeakKeyDictionary[asyncio.Task[Any], int | None] = WeakKeyDictionary()
        self._waited: dict[int, list[float]] = {}
        loop.set_task_factory(self._make_task)

    def holder(self) -> int | None:
        task = asyncio.current_task(self._loop)
        return self._owners.get(task) if task else None

    def begin(self, id: int) -> None:
        self._waited[id] = [0.0]

    def waited(self, id: int) -> float:
        """About how many seconds other episodes have held the loop since `begin`."""
        return self._waited[id][0]

    def end(self, id: int) -> float:
        return self._waited.pop(id)[0]

    def keep_looking(self) -> None:
        """Runs on a thread of its own until the loop closes."""
        while not self._loop.is_closed():
            before = time.monotonic()
            time.sleep(_LOOK_EVERY)
            if (holder := self.holder()) is not None:
                passed = time.monotonic() - before
                for id, seconds in self._waited.copy().items():
                    seconds[0] += passed if id != holder else 0.0

    def _make_task(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
    ) -> asyncio.Task[Any]:
        """Remembers each task's episode, also for the tasks that an agent starts."""
        task = asyncio.Task(coroutine, loop=loop, **options)
        self._owners[task] = current_episode.get()
        return task
