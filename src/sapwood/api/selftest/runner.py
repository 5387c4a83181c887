"""Running the self-test's parts in a child process, each within its share of one deadline."""

import asyncio
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from subprocess import PIPE
from typing import Any

from sapwood.api.selftest.plan import DEVICE_PART, Part, plan_parts
from sapwood.api.selftest.report import PartResult, Report, describe_environment, scrub
from sapwood.core.errors import InputError
from sapwood.core.process_output import OutputTail, drain
from sapwood.core.processes import child_process, describe_exit, python_module

WORKER_COMMAND = python_module("sapwood.api.selftest.worker")
_CLOSING_FRACTION = 0.02
"""The share of the time that is kept for ending the last process and printing the report."""
_OUTPUT_BYTES, _MAX_MESSAGE_BYTES, _MAX_OUTPUT_LINES = 1 << 16, 1 << 24, 40
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_STACK = re.compile(r'(?:  File ".*\n){4,}')


async def run_selftest(
    device: str,
    seconds: float,
    small: bool | None,
    only: Sequence[str],
    on_result: Callable[[PartResult], None],
) -> Report:
    """Run the self-test, which ends within `seconds`.

    Unless `small` says otherwise, it is small on a CPU only. With `only`, it runs just the parts whose names
    hold one of those words.
    """
    started = time.monotonic()
    deadline = started + seconds * (1 - _CLOSING_FRACTION)
    _select(plan_parts(True) + plan_parts(False), only)
    with tempfile.TemporaryDirectory(prefix="sapwood-selftest-", ignore_cleanup_errors=True) as folder:
        async with AsyncExitStack() as stack:
            runner = _PartRunner(device, Path(folder), deadline)
            stack.push_async_callback(runner.stop_worker)
            # It gets up to a third of the time, since it also imports torch, perhaps from a cold disk.
            on_result(first := await runner.run(DEVICE_PART, True, 4 * DEVICE_PART.share))
            if "is_cpu" in first.figures:  # or else there is no device to test
                small = bool(first.figures["is_cpu"]) if small is None else small
                parts = _select(plan_parts(small), only)
                for index, part in enumerate(parts):
                    on_result(await runner.run(part, small, sum(later.share for later in parts[index + 1 :])))
    is_ok = all(result.status != "failed" for result in runner.results)
    return Report(is_ok, time.monotonic() - started, describe_environment(), runner.results)


def _select(parts: list[Part], words: Sequence[str]) -> list[Part]:
    for word in words:
        if not any(word.lower() in part.name.lower() for part in parts):
            names = ", ".join(dict.fromkeys(part.name for part in parts))
            raise InputError(f'no part is called "{word}". The parts are: {names}.', "--only")
    return [part for part in parts if not words or any(word.lower() in part.name.lower() for word in words)]


class _PartRunner:
    """Hands parts to a worker process, and starts a new one after any that fails."""

    def __init__(self, device: str, folder: Path, deadline: float) -> None:
        self._device, self._folder, self._deadline = device, folder, deadline
        self.results: list[PartResult] = []
        self._worker: asyncio.subprocess.Process | None = None
        self._cleanup = AsyncExitStack()
        self._output = OutputTail(_OUTPUT_BYTES)

    async def run(self, part: Part, is_small: bool, later_shares: float) -> PartResult:
        """Run a part. It aims at its share of the time that is left, and is killed at twice that weight."""
        started, result = time.monotonic(), PartResult(part.name)
        left = self._deadline - started
        allowed = left * 2 * part.share / (2 * part.share + later_shares)
        order: dict[str, Any] = {
            "kind": part.kind,
            "shape": part.shape,
            "device": self._device,
            "is_small": is_small,
            "folder": tempfile.mkdtemp(dir=self._folder),
            "ends_at": started + min(left * part.share / (part.share + later_shares), allowed * 2 / 3),
            "killed_at": started + allowed,
            "earlier": {earlier.name: earlier.figures for earlier in self.results},
        }
        self._output = OutputTail(_OUTPUT_BYTES)
        try:
            async with asyncio.timeout(allowed):
                is_reusable = await self._follow(order, result)
        except TimeoutError:
            result.reason = f"It did not end within its {allowed:.0f} s.\n{self._last_output()}"
            is_reusable = False
        if not is_reusable:
            await self.stop_worker()
        result.seconds = time.monotonic() - started
        result.reason = scrub(result.reason, order["folder"]).strip()
        result.log = [scrub(line, order["folder"]) for line in result.log]
        self.results.append(result)
        return result

    async def stop_worker(self) -> None:
        """Kill the worker, with whatever it has started."""
        self._worker = None
        await self._cleanup.aclose()

    async def _follow(self, order: dict[str, Any], result: PartResult) -> bool:
        """Send an order, record what comes back, and return whether the worker can take another."""
        worker = self._worker = self._worker or await self._start_worker()
        assert worker.stdin and worker.stdout
        worker.stdin.write(json.dumps(order).encode() + b"\n")
        async for line in worker.stdout:
            with suppress(ValueError, TypeError):  # a library printed as it was imported
                message = dict(json.loads(line))
                if "status" in message:
                    result.status, result.reason = message["status"], message.get("reason", "")
                    return bool(message["is_reusable"])
                result.add(message)
        ending = describe_exit(await worker.wait())
        await asyncio.wait([self._reading_output], timeout=1)
        hint = " The system does that when its memory runs out." if "SIGKILL" in ending else ""
        result.reason = f"Its process {ending}.{hint}\n{self._last_output()}"
        return False

    async def _start_worker(self) -> asyncio.subprocess.Process:
        pipes: dict[str, Any] = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "limit": _MAX_MESSAGE_BYTES}
        child = child_process(WORKER_COMMAND, env=os.environ | _OFFLINE, cwd=self._folder, **pipes)
        worker, _ = await self._cleanup.enter_async_context(child)
        self._reading_output = asyncio.create_task(
            drain(worker.stderr, lambda chunk: self._output.add(chunk))
        )
        self._cleanup.callback(self._reading_output.cancel)
        return worker

    def _last_output(self) -> str:
        """Return the end of the worker's output, with each thread's stack cut short."""

        def shorten(stack: re.Match[str]) -> str:
            frames = stack[0].splitlines(keepends=True)  # the innermost comes first
            return "".join(frames[:3] + [frame for frame in frames[3:] if "/sapwood/" in frame][:3])

        text = _STACK.sub(shorten, f"{self._output}\n").partition("\nExtension modules:")[0]
        return "\n".join([*filter(str.strip, text.splitlines())][-_MAX_OUTPUT_LINES:])
