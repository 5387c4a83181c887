"""Where a run's other processes go: on this machine, unless a cluster places them."""

import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Literal

from sapwood.remote.output import Tail
from sapwood.rollout.links import Functions, Link, ProcessLink, packed_functions
from sapwood.rollout.programs import free_port, run_program

Kind = Literal["learner", "sampler", "worker"]
PYTHON = "{python}"
"""As a command's first word, the Python that Sapwood runs on there."""
_LAST_WORDS = 4000


class Site:
    """A place to run one program."""

    def __init__(self, host: str = "127.0.0.1") -> None:
        self.host = host

    async def free_port(self) -> int:
        return free_port(self.host)

    async def run(self, command: Sequence[str], variables: Mapping[str, str], quiet: bool) -> str:
        """Says how it ended, and if `quiet` what it last printed. Cancelling kills all that it started."""
        words, tail = [sys.executable if it == PYTHON else it for it in command], Tail(_LAST_WORDS)
        code = await run_program(words, None, {**os.environ, **variables}, tail if quiet else None)
        return f"exited with code {code}" + (f". It last said:\n{tail}" if str(tail) else "")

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
        """The link through which a new rollout worker is started and given orders."""
        return ProcessLink(packed_functions(functions), warm=True)


HERE = Placement()
