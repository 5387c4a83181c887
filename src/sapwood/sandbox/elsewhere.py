"""Sandboxes that are a container, or a session of AgentCore Runtime."""

import asyncio
import base64
import math
import shlex
import uuid
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from sapwood.contracts.errors import InputError, Retry
from sapwood.contracts.sandbox import Sandbox
from sapwood.manifest.sandbox import SandboxSettings
from sapwood.remote import containers
from sapwood.remote.aws import LONGEST_COMMAND, AwsSession
from sapwood.remote.containers import ContainerSession
from sapwood.remote.ledger import recorded
from sapwood.remote.pacing import Transient, in_thread, patiently
from sapwood.sandbox.shell import GRACE, Execute, Output, ShellSandbox

START_TIMEOUT, PULL_TIMEOUT = 300.0, 3600.0
# It ends when its input does, and so with the process that holds that. Meanwhile it reaps orphans.
_FIRST_PROCESS = "until cat >/dev/null; do :; done"
_LONGEST_SCRIPT, _PIECE = 30_000, 45_000
"""Bytes. AgentCore takes a command of 64 KB."""
_ENGINE_FAILED = (125, 126, 127, 137, 255)


@asynccontextmanager
async def in_container(settings: SandboxSettings) -> AsyncIterator[Sandbox]:
    if not settings.image:
        raise InputError("a container needs an image.", "sandbox.image")
    session = ContainerSession.new(containers.find_engine(settings.engine, "sandbox.engine"))
    await containers.pull(session.engine, settings.image, PULL_TIMEOUT)
    words = [
        *(f"--memory={settings.memory_mb}m", f"--memory-swap={settings.memory_mb}m"),
        f"--pids-limit={settings.processes}",
        "--security-opt=no-new-privileges",
        *([] if settings.network else ["--network=none"]),
        *(["--http-proxy=false"] if containers.is_podman(session.engine) and not settings.network else []),
        *settings.args,
        *("--interactive", "--entrypoint=sh", settings.image, "-c", _FIRST_PROCESS),
    ]
    async with AsyncExitStack() as held:
        await held.enter_async_context(recorded(session))
        ended = await held.enter_async_context(session.running(words))

        async def look() -> None:
            found, said = await containers.ask(session.engine, "exec", session.id, "sh", "-c", ":")
            if not found:
                raise Retry(f"the container has ended: {ended.result()}") if ended.done() else Transient(said)

        async def execute(script: str, stdin: bytes, timeout: float, output: Output) -> int:
            limited = f"ulimit -f {settings.disk_mb * 2048}\n{script}"  # in blocks of 512 bytes
            code = await _exec(session, limited, stdin, output)
            if code in _ENGINE_FAILED:  # or else the command did
                await look()
            return code

        await patiently(look, START_TIMEOUT)
        async with _checked(execute, held, settings) as sandbox:
            yield sandbox


async def _exec(session: ContainerSession, script: str, stdin: bytes, output: Output) -> int:
    words = (session.engine, "exec", "--interactive", session.id, "sh", "-c", script)
    process = await containers.spawn(*words, stdin=PIPE, stderr=PIPE)

    async def feed() -> None:
        assert process.stdin
        with suppress(ConnectionError):
            process.stdin.write(stdin)
            await process.stdin.drain()
        process.stdin.close()

    async def read(number: int, stream: asyncio.StreamReader | None) -> None:
        while stream and (chunk := await stream.read(1 << 16)):
            output.add(number, chunk)

    try:
        await asyncio.gather(feed(), read(0, process.stdout), read(1, process.stderr))
        return await process.wait()
    finally:
        await containers.end(process)


@asynccontextmanager
async def on_agentcore(settings: SandboxSettings) -> AsyncIterator[Sandbox]:
    assert settings.arn
    session, loop = await AwsSession.new(settings.arn), asyncio.get_running_loop()
    # A session that died comes back empty under the same id.
    sign = f"/tmp/.sapwood-{session.id}"
    is_open = True

    async def run(script: str, timeout: float = GRACE, output: Output | None = None) -> int:
        kept = output or Output(0)

        def hear(*texts: str) -> None:
            for number, text in enumerate(texts):
                loop.call_soon_threadsafe(kept.add, number, text.encode(errors="replace"))

        async def call() -> int | None:
            if not is_open:
                raise Retry("the sandbox has ended")
            seconds = min(math.ceil(timeout), LONGEST_COMMAND)
            return await in_thread(session.run, shlex.join(["sh", "-c", script]), seconds, hear)

        code = await patiently(call, START_TIMEOUT)
        return 137 if code is None else code

    async def upload(data: bytes) -> str:
        path = f"{sign}/{uuid.uuid4().hex}"
        for start in range(0, len(data), _PIECE):
            piece = base64.b64encode(data[start : start + _PIECE]).decode()
            if await run(f"echo {piece} | base64 -d >> {path}"):
                raise Retry("the session has lost its files, or has no room for more")
        return path

    async def execute(script: str, stdin: bytes, timeout: float, output: Output) -> int:
        if len(shlex.quote(script).encode()) > _LONGEST_SCRIPT:
            script = f". {await upload(script.encode())}"
        given = f"exec < {(path := await upload(stdin))}; rm {path}" if stdin else "exec < /dev/null"
        code = await run(f"[ -d {sign} ] || exit 255\n{given}\n{script}", timeout, output)
        if code == 255 and await run(f"[ -d {sign} ]"):
            raise Retry("the session has ended, and its files are lost")
        return code

    def shut() -> None:
        nonlocal is_open
        is_open = False

    async with AsyncExitStack() as held:
        await held.enter_async_context(recorded(session))
        held.callback(shut)
        await run(f"mkdir {sign}")
        async with _checked(execute, held, settings) as sandbox:
            yield sandbox


@asynccontextmanager
async def _checked(
    execute: Execute, held: AsyncExitStack, settings: SandboxSettings
) -> AsyncIterator[Sandbox]:
    sandbox, missing = ShellSandbox(execute, held.aclose, settings), Output(1000)
    try:
        await execute(
            "for it in setsid grep base64; do command -v $it >/dev/null || echo $it; done",
            b"",
            GRACE,
            missing,
        )
        if names := missing.streams[0].decode(errors="replace").split():
            raise InputError(f"its image has no {' or '.join(names)}.", "sandbox")
        yield sandbox
    finally:
        await sandbox.close()
