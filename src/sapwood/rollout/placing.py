"""Where a run's other processes go: on this machine, unless a cluster places them."""

import asyncio
import os
import socket
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Literal

from sapwood.rollout.command_agent import kept
from sapwood.rollout.links import Functions, Link, ProcessLink, packed_functions, relay

Kind = Literal["learner", "sampler", "worker"]
PYTHON = "{python}"
"""As a command's first word, the Python that Sapwood runs on there."""
_LAST_WORDS = 4000


class Site:
    """A place to run one program."""

    def __init__(self, host: str = "127.0.0.1") -> None:
        self.host = host

    async def free_port(self) -> int:
        with socket.create_server((self.host, 0)) as listener:
            return int(listener.getsockname()[1])

    async def run(self, command: Sequence[str], variables: Mapping[str, str], quiet: bool) -> str:
        """Says how it ended, and if `quiet` what it last printed. Cancelling kills all that it started."""
        words, tail = [sys.executable if it == PYTHON else it for it in command], bytearray()

        async def keep_tail(output: asyncio.StreamReader) -> None:
            while chunk := await output.read(1 << 16):
                tail[:] = (tail + chunk)[-_LAST_WORDS:]

        async with kept(words, None, {**os.environ, **variables}, asyncio.subprocess.DEVNULL) as (program, _):
            await asyncio.gather(*map(keep_tail if quiet else relay, (program.stdout, program.stderr)))  # type: ignore[arg-type]
            code = await program.wait()
        said = tail.decode(errors="replace").strip()
        return f"exited with code {code}" + f". It last said:\n{said}" * bool(said)

    async def bring(self, folder: Path) -> str:
        """Where the program can read the files that are here in `folder`."""
        return str(folder)

    async def discard(self, folder: Path) -> None:
        """Removes any copy that `bring` has made."""


class Placement:
    host = "127.0.0.1"
    """This process's address, as the others know it."""
    is_local = True

    @asynccontextmanager
    async def site(self, kind: Kind, number: int) -> AsyncIterator[Site]:
        yield Site()

    def link(self, functions: Functions) -> Link:
        """To a new rollout worker."""
        return ProcessLink(packed_functions(functions), warm=True)


HERE = Placement()
