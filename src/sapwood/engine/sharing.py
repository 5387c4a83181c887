"""Sharing the compute thread by time. Job by job, a sampler would get one token for each micro-batch."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from sapwood.engine.backbone import compute

P = ParamSpec("P")
T = TypeVar("T")


class Share:
    def __init__(self) -> None:
        self._sampling: set[asyncio.Task[None]] = set()
        self._owed_until = 0.0

    def sample(self, passes: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Starts a sampler's passes, which must end when it has no request left."""
        task = asyncio.create_task(passes)
        self._sampling.add(task)
        task.add_done_callback(self._sampling.discard)
        return task

    async def learn(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs a long job once sampling has had as much time as the last one took, or has no use for it."""
        if self._sampling and (owed := self._owed_until - time.perf_counter()) > 0:
            await asyncio.wait(self._sampling, timeout=owed)

        def timed() -> T:
            started = time.perf_counter()
            result = job(*args, **kwargs)
            self._owed_until = 2 * time.perf_counter() - started
            return result

        return await compute(timed)


_shares: WeakKeyDictionary[asyncio.AbstractEventLoop, Share] = WeakKeyDictionary()


def share() -> Share:
    """One for a run, whose teacher and reference may be other models than the one that samples."""
    return _shares.setdefault(asyncio.get_running_loop(), Share())
