"""The limit on episodes that run at once, under which those that the learner needs soonest go first."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Places:
    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    @asynccontextmanager
    async def taken(self, step: int) -> AsyncIterator[None]:
        """A place that comes free goes to the earliest step, and in it to the first that asked."""
        given: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (step, next(self._arrivals), given))
        self._hand_out()
        try:
            await given
            yield
        finally:
            if not given.cancelled():
                self._free += 1
                self._hand_out()

    def _hand_out(self) -> None:
        while self._free and self._waiting:
            *_, given = heapq.heappop(self._waiting)
            if not given.cancelled():
                self._free -= 1
                given.set_result(None)
