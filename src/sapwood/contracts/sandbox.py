"""The sandbox seam: a folder, and commands that run in it under limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

Limit = Literal["time", "memory", "output"]


@dataclass(frozen=True)
class Ran:
    code: int
    """Its exit status. A signal gives 128 plus its number."""
    stdout: str
    stderr: str
    limit: Limit | None = None
    """The limit for which it was killed."""


class Process(Protocol):
    async def wait(self) -> Ran: ...

    async def stop(self) -> Ran:
        """Kills it, with all that it started."""


class Sandbox(Protocol):
    """Paths are relative to the working folder. Where the sandbox itself fails, a method raises Retry."""

    async def start(self, command: Sequence[str], *, stdin: str = "", timeout: float = 60) -> Process:
        """No shell reads the command. What it starts is killed when it ends."""

    async def put(self, path: str, data: bytes) -> None: ...

    async def get(self, path: str) -> bytes: ...

    async def close(self) -> None:
        """Ends every command, and removes the files."""

    async def run(self, command: Sequence[str], *, stdin: str = "", timeout: float = 60) -> Ran:
        process = await self.start(command, stdin=stdin, timeout=timeout)
        try:
            return await process.wait()
        finally:
            await process.stop()
