"""Requests whose answers a client comes back for. None is carried out twice."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from sapwood.contracts.errors import InputError, Refused
from sapwood.gateway.parameters import Json

Answer = Json | bytes
"""Bytes are protobuf."""
Work = Callable[[], Awaitable[Answer]]
log = logging.getLogger(__name__)


def failure(message: str, category: str = "user") -> Json:
    return {"error": message, "category": category}


class Futures:
    """One session's."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._tasks: dict[str, asyncio.Task[Answer]] = {}
        self._last: dict[str, asyncio.Task[Answer]] = {}
        self._fetched: dict[str, float] = {}

    def submit(self, id: str, work: Work, line: str | None = None) -> None:
        """The requests of one `line` are carried out in turn, as they came."""
        if id in self._seen:
            return
        self._seen.add(id)
        self._tasks[id] = asyncio.create_task(_answered(work, self._last.get(line or "")))
        if line:
            self._last[line] = self._tasks[id]

    async def fetch(self, id: str, patience: float) -> Answer | None:
        """None if it is not ready in time."""
        if not (task := self._tasks.get(id)):
            return failure(f"The request {id!r:.200} was never made, or its answer was fetched long ago.")
        await asyncio.wait([task], timeout=patience)
        if not task.done():
            return None
        self._fetched.setdefault(id, time.monotonic())
        return (
            failure("The request was cancelled, or its session has ended.")
            if task.cancelled()
            else task.result()
        )

    def cancel(self, id: str) -> None:
        if task := self._tasks.get(id):
            task.cancel()
            self._fetched.setdefault(id, time.monotonic())

    def forget(self, before: float) -> None:
        """An answer is kept for a while, since it may have been lost on its way."""
        for id in [id for id, when in self._fetched.items() if when < before]:
            del self._fetched[id]
            self._tasks.pop(id, None)

    async def close(self, patience: float | None) -> None:
        """What is in line may save weights, and so has that long to finish."""
        if self._last:
            await asyncio.wait(self._last.values(), timeout=patience)
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)


async def _answered(work: Work, before: asyncio.Task[Answer] | None) -> Answer:
    if before:
        await asyncio.wait([before])
    try:
        return await work()
    except (Refused, InputError) as error:
        return failure(str(error))
    except Exception as error:
        log.error("A Tinker request failed.", exc_info=error)
        return failure(f"{type(error).__name__}: {error}", "server")
