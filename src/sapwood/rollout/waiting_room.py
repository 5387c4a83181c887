"""Where episodes wait for a server that is full or down, with no deadline running and no attempt used."""

import asyncio
import logging
import time
from contextlib import suppress

log = logging.getLogger(__name__)
_LOOK_EVERY, _MENTION_AFTER = 0.5, 15.0


class WaitingRoom:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._line = asyncio.Lock()
        self._moved = asyncio.Event()
        self._since: float | None = None
        self._is_mentioned = False

    def got_through(self) -> None:
        """An episode has ended, and so made room for another."""
        self._since = None
        self._moved.set()

    async def wait(self, why: str) -> bool:
        """Until it is worth trying again. False once no episode has got through for too long."""
        async with self._line:
            self._since = self._since or time.monotonic()
            waited = time.monotonic() - self._since
            if waited >= self._patience:
                return False
            if waited > _MENTION_AFTER and not self._is_mentioned:
                self._is_mentioned = True
                log.warning("Waiting for up to %g s (rollout.patience). %s", self._patience, why)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._moved.wait(), _LOOK_EVERY)
            self._moved.clear()
            return True
