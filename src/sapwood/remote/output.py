"""Reading what a program prints."""

import asyncio
import codecs
import sys
from collections.abc import Callable
from contextlib import suppress


class Tail:
    """The last `size` bytes of what was added."""

    def __init__(self, size: int = 1500) -> None:
        self._size, self._kept = size, b""

    def add(self, chunk: bytes) -> None:
        self._kept = (self._kept + chunk)[-self._size :]

    def __str__(self) -> str:
        return self._kept.decode(errors="replace").strip()


async def drain(stream: asyncio.StreamReader | None, keep: Callable[[bytes], None]) -> None:
    while stream and (chunk := await stream.read(1 << 16)):
        keep(chunk)


async def relay(stream: asyncio.StreamReader | None) -> None:
    """What user code prints goes to stderr, above the progress display and away from JSON output."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def show(chunk: bytes) -> None:
        with suppress(OSError):
            sys.stderr.write(decoder.decode(chunk))

    await drain(stream, show)
