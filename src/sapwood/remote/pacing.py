"""Not asking too fast, and asking again."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from sapwood.contracts.errors import Retry

T = TypeVar("T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
# asyncio's own has a few threads, and a call may hold one for minutes. These are made as they are needed.
_THREADS = ThreadPoolExecutor(20_000, "sapwood-remote")


class Transient(Retry):
    """The same call may well work in a moment."""

    def __init__(self, message: str, is_unsure: bool = False) -> None:
        super().__init__(message)
        self.is_unsure = is_unsure
        """It may have been carried out."""


class Pace:
    def __init__(self, rate: float | None) -> None:
        self._gap, self._last = 1 / rate if rate else 0.0, -float("inf")
        self._line = asyncio.Lock()

    async def turn(self) -> None:
        if self._gap:
            async with self._line:
                await asyncio.sleep(max(self._last + self._gap - time.monotonic(), 0))
                self._last = time.monotonic()


async def patiently(call: Callable[[], Awaitable[T]], patience: float) -> T:
    """Pauses grow, and are random so that those who were refused together do not come back together."""
    deadline, pause = time.monotonic() + patience, _FIRST_PAUSE
    while True:
        try:
            return await call()
        except Transient as error:
            if (left := deadline - time.monotonic()) <= 0:
                raise Retry(f"{error} (tried for {patience:g} s)") from None
            await asyncio.sleep(min(pause * random.uniform(0.5, 1), left))
            pause = min(pause * 1.5, _LONGEST_PAUSE)


async def in_thread(function: Callable[..., T], *arguments: Any, hang_up: Callable[[], object] = int) -> T:
    """Cancelling waits for the call, which could otherwise start a session after that was stopped."""
    called = asyncio.wrap_future(_THREADS.submit(function, *arguments))
    try:
        return await asyncio.shield(called)
    except asyncio.CancelledError:
        hang_up()
        await asyncio.gather(called, return_exceptions=True)
        raise
