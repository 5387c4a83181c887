"""A sandbox on this machine, as its user holds it: orders to a warden, and the warden's answers."""

import asyncio
import base64
import itertools
import json
import os
import secrets
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from sapwood.contracts.errors import InputError, Retry
from sapwood.contracts.sandbox import Process, Ran, Sandbox, check_path, check_words
from sapwood.data.turns import Json
from sapwood.manifest.sandbox import SandboxSettings
from sapwood.sandbox import bubblewrap

_GRACE = 30.0
"""Seconds that the warden has to answer, beyond a command's own."""
_UNUSED_USERS = range(2**30, 2**30 + 2**29)
_CANNOT_RUN = 127


@asynccontextmanager
async def on_this_machine(settings: SandboxSettings) -> AsyncIterator[Sandbox]:
    with ExitStack() as held:
        if settings.name == "none":
            before, folder = [], held.enter_context(tempfile.TemporaryDirectory())
        else:
            before, folder = bubblewrap.command(settings), bubblewrap.TEMPORARY
        script = Path(__file__).with_name("warden.py").read_text()
        user = 0 if os.geteuid() else secrets.choice(_UNUSED_USERS)
        words = [*before, sys.executable, "-I", "-S", "-c", script, settings.model_dump_json(), str(user)]
        warden = await asyncio.create_subprocess_exec(
            *words,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            cwd=folder,
            env=_environment(folder),
            start_new_session=True,
            limit=sys.maxsize,
        )
        sandbox = _Local(warden)
        try:
            if problem := await sandbox.problem():
                raise InputError(f"it does not start here ({problem}). {bubblewrap.FIX}", "sandbox")
            yield sandbox
        finally:
            await sandbox.close()


def _environment(folder: str) -> dict[str, str]:
    path = os.pathsep.join([str(Path(sys.executable).parent), "/usr/local/bin", os.defpath])
    # A numeric library's thread for each core would pass the limit on processes.
    return {"PATH": path, "HOME": folder, "TMPDIR": folder, "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1"}


class _Local(Sandbox):
    def __init__(self, warden: asyncio.subprocess.Process) -> None:
        self._warden, self._ids = warden, itertools.count(1)
        self._ready: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self._awaited = {0: self._ready}
        self._listener: asyncio.Future[Any] = asyncio.create_task(self._listen())

    async def problem(self) -> str | None:
        """Why it did not start."""
        await asyncio.wait([self._ready, self._listener], return_when=asyncio.FIRST_COMPLETED)
        assert self._warden.stderr
        said = b"" if self._ready.done() else (await self._warden.stderr.read()).strip() or b"no reason given"
        return said.decode(errors="replace").rpartition("\n")[2] or None

    async def start(self, command: Sequence[str], *, stdin: str = "", timeout: float = 60) -> Process:
        check_words(command)
        data = _encoded(stdin.encode(errors="replace"))
        return _Process(self, *self.order(command=[*command], data=data, timeout=timeout), timeout)

    async def put(self, path: str, data: bytes) -> None:
        await self._copy(path, data=_encoded(data))

    async def get(self, path: str) -> bytes:
        return await self._copy(path)

    async def close(self) -> None:
        assert self._warden.stdin
        self._warden.stdin.close()
        if not (await asyncio.wait([self._listener], timeout=_GRACE / 10))[0]:
            with suppress(psutil.NoSuchProcess):
                first = psutil.Process(self._warden.pid)
                for process in (*first.children(), first):
                    process.kill()
        await self._warden.wait()

    def order(self, **order: Any) -> tuple[int, asyncio.Future[Json]]:
        id = next(self._ids)
        self._awaited[id] = asyncio.get_running_loop().create_future()
        self.send({"id": id, **order})
        return id, self._awaited[id]

    def send(self, order: Json) -> None:
        if self._warden.stdin and not self._warden.stdin.is_closing():
            self._warden.stdin.write(json.dumps(order).encode() + b"\n")

    async def answer(self, awaited: asyncio.Future[Json], timeout: float = 0) -> Json:
        await asyncio.wait([awaited, self._listener], timeout=timeout + _GRACE, return_when="FIRST_COMPLETED")
        if not awaited.done():
            await self.close()
            raise Retry("the sandbox has ended, or no longer answers")
        return awaited.result()

    async def _copy(self, path: str, **order: str) -> bytes:
        check_path(path)
        answer = await self.answer(self.order(path=path, **order)[1])
        if "errno" in answer:
            raise OSError(answer["errno"], answer["error"], path)
        return base64.b64decode(answer["data"])

    async def _listen(self) -> None:
        assert self._warden.stdout
        async for line in self._warden.stdout:
            if line.endswith(b"\n"):
                answer = json.loads(line)
                self._awaited.pop(answer.pop("id")).set_result(answer)


@dataclass(frozen=True)
class _Process:
    sandbox: _Local
    id: int
    ended: asyncio.Future[Json]
    timeout: float

    async def wait(self) -> Ran:
        answer = await self.sandbox.answer(self.ended, self.timeout)
        return Ran(_CANNOT_RUN, "", answer["error"]) if "errno" in answer else Ran(**answer)

    async def stop(self) -> Ran:
        if not self.ended.done():
            self.sandbox.send({"stop": self.id})
        return await self.wait()


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()
