"""The sandbox seam: a folder, and commands that run in it under limits."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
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


def check_words(command: Sequence[str]) -> None:
    if isinstance(command, str) or not command or any("\0" in word for word in command):
        raise ValueError(f'A command is a list of words, such as ["sh", "-c", "ls"], not {command!r:.80}.')


def check_path(path: str) -> None:
    if "\0" in path or PurePath(path).is_absolute() or os.pardir in PurePath(path).parts:
        raise ValueError(f"{path!r:.80} is not a path within the sandbox's folder.")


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
