"""The agent for a program that knows nothing of Sapwood: the task goes to stdin, and stdout is the result."""

import asyncio
import json
import os
import shutil
import sys
import tempfile
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO

from sapwood.contracts.episodes import Task
from sapwood.contracts.errors import InputError, Retry
from sapwood.manifest.rollout import Command
from sapwood.rollout.environment import for_program
from sapwood.rollout.llm import LLM

MAX_RESULT_BYTES = 8 << 20
_STDERR_BYTES = 1500
_KEEPER = Path(__file__).with_name("keeper.py")


class ProgramFailed(Exception):
    pass


def check_command(agent: Command, key: str = "agent.command") -> None:
    folder, program = Path(agent.folder or "."), agent.command[0]
    if not os.path.isdir(folder):  # noqa: PTH112
        raise InputError(f"there is no folder {folder}.", "agent.folder")
    if found := shutil.which(folder / program if os.sep in program else program):
        if not _is_bare_script(Path(found)):
            return
        fix = "Put its interpreter first, or begin it with a line such as #!/bin/sh."
    elif os.path.isfile(folder / program):  # noqa: PTH113
        fix = "Put its interpreter first, or make it executable and write it as a path, such as ./agent."
    elif " " in program:
        fix = "No shell reads the command: make each argument an item of the list."
    else:
        fix = f"It is not in {folder}." if os.sep in program else "It is not on the PATH."
    raise InputError(f'cannot run "{program}". {fix}', key)


def _is_bare_script(path: Path) -> bool:
    """A shell would run it by guessing, but the system will not."""
    with suppress(OSError), path.open("rb") as file:
        return not (start := file.read(256)).startswith(b"#!") and b"\0" not in start
    return False


@asynccontextmanager
async def kept(
    command: Sequence[str], folder: str | None, variables: Mapping[str, str], stdin: IO[bytes] | int
) -> AsyncIterator[tuple[asyncio.subprocess.Process, Callable[[], None]]]:
    """A program, and how to end it with all that it started. Leaving does so too, as does being killed."""
    lifeline, held = (os.fdopen(end, mode) for end, mode in zip(os.pipe(), ("rb", "wb"), strict=True))
    with held:
        with lifeline:
            keeper = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", str(_KEEPER), str(lifeline.fileno()), *command),
                stdin=stdin,
                stdout=PIPE,
                stderr=PIPE,
                cwd=folder,
                env=variables,
                pass_fds=[lifeline.fileno()],
                start_new_session=True,  # it must outlive a worker that is killed, to tidy up
            )
        try:
            yield keeper, held.close
        finally:
            held.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(keeper.wait(), 0.5)


async def run_command(agent: Command, task: Task, llm: LLM) -> str:
    result, complaints = bytearray(), bytearray()

    def keep_result(chunk: bytes) -> None:
        if len(result) <= MAX_RESULT_BYTES:
            result.extend(chunk)
        else:
            end()

    def keep_complaints(chunk: bytes) -> None:
        complaints[:] = (complaints + chunk)[-_STDERR_BYTES:]

    # Unlike a pipe, a file does not mind whether or when the program reads it.
    with tempfile.TemporaryFile() as stdin:
        stdin.write(json.dumps(task).encode() + b"\n")
        stdin.seek(0)
        async with kept(agent.command, agent.folder, for_program(llm), stdin) as (keeper, end):
            ended = asyncio.gather(
                _read(keeper.stdout, keep_result), _read(keeper.stderr, keep_complaints), keeper.wait()
            )
            *_, code = await asyncio.shield(ended)
    if len(result) > MAX_RESULT_BYTES:
        raise ProgramFailed(f"{agent.command[0]} printed more than {MAX_RESULT_BYTES >> 20} MB")
    if code:
        report = f"{agent.command[0]} exited with code {code}\n{complaints.decode(errors='replace')}".rstrip()
        raise Retry(report) if code == os.EX_TEMPFAIL else ProgramFailed(report)
    return result.decode(errors="replace").rstrip("\r\n")


async def _read(stream: asyncio.StreamReader | None, keep: Callable[[bytes], None]) -> None:
    while stream and (chunk := await stream.read(1 << 16)):
        keep(chunk)
