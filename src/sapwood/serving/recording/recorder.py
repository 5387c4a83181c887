"""Recording calls and rewards off the event loop, so that no fault of the disk's reaches a request."""

import asyncio
import logging
import re
import time
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from sapwood.core.errors import HttpError, InvalidRequestError, RunError
from sapwood.core.redaction import redact_values
from sapwood.data.formats.values import Json, RowFormatError
from sapwood.serving.recording.capture import Capture
from sapwood.serving.recording.store import RecordingStore

MAX_COMMIT_SECONDS = 0.25
"""How long the end of a response waits for its call to be committed."""
MAX_WAITING_MEGABYTES = 256
_WRITE_PAUSE_SECONDS, _MAX_WRITING_FRACTION, _MAX_WRITE_PAUSE_SECONDS = 0.2, 0.1, 5.0
_MAX_CAUSES = 100
_POSITION = re.compile(r"(?<=[a-z])\.\d+\b| at line \d+ column \d+")
"""Where in a call its fault is, as in `messages.3.content`. It would make each call's cause a new one."""
log = logging.getLogger(__name__)


class Recorder:
    """Commits calls and rewards in order, writes the episode files, and counts what is not recorded."""

    def __init__(self, store: RecordingStore) -> None:
        self._store = store
        self._committer = ThreadPoolExecutor(1, "sapwood-record")
        self._writer = ThreadPoolExecutor(1, "sapwood-record-files")
        self._has_changes, self._waiting_bytes = asyncio.Event(), 0
        self._counts = {"calls": 0, "episodes": 0, "rewards": 0}
        self._unrecorded: Counter[str] = Counter()
        self._write_error: str | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep the episode files up to date. On entry and on exit, write all that is committed."""
        with self._committer, self._writer:
            await self._write_files()
            writing = asyncio.create_task(self._keep_writing())
            try:
                yield
            finally:
                writing.cancel()
                await asyncio.wrap_future(self._committer.submit(lambda: None))
                await self._write_files()
        if self._write_error:
            raise RunError(f"{self._write_error} Record to this folder again to finish writing it.")

    def status(self) -> Json:
        """Return the body of `GET /v1/recording`, which counts from the start of this process."""
        return {**self._counts, "unrecorded": dict(self._unrecorded), "error": self._write_error}

    def submit(self, capture: Capture) -> asyncio.Future[bool] | None:
        """Start committing a call, and return what to wait for, if anything."""
        size = capture.request.size + capture.response.size
        if self._waiting_bytes + size > MAX_WAITING_MEGABYTES << 20:
            self.report(f"{MAX_WAITING_MEGABYTES} MB of calls are waiting for the disk.")
            return None

        def count(done: asyncio.Future[bool]) -> None:
            self._waiting_bytes -= size
            if error := done.exception():
                self.report(redact_values(_cause(error), capture.secrets))
            else:
                self._counts["calls"] += 1
                self._counts["episodes"] += done.result()
                self._has_changes.set()

        self._waiting_bytes += size
        committed = asyncio.wrap_future(self._committer.submit(self._store.add_call, capture))
        committed.add_done_callback(count)
        return committed

    async def post_reward(self, episode: str, reward: float) -> bool:
        """Put a reward in its episode's file, after every call so far, and return whether it is new."""
        try:
            is_new = await asyncio.wrap_future(
                self._committer.submit(self._store.add_reward, episode, reward)
            )
        except HttpError:
            raise
        except Exception as error:
            log.error("A reward was not stored: %s", _cause(error))
            raise _disk_failed(_cause(error)) from None
        self._counts["rewards"] += is_new
        await self._write_files()
        if self._write_error:
            raise _disk_failed(self._write_error)
        return is_new

    def report(self, cause: str) -> None:
        """Count a call that was not recorded. Each cause is logged at its 1st, 10th, 100th call and so on."""
        cause = _POSITION.sub("", cause)
        if cause not in self._unrecorded and len(self._unrecorded) >= _MAX_CAUSES:
            cause = "another cause."
        self._unrecorded[cause] += 1
        if str(count := self._unrecorded[cause]).rstrip("0") == "1":
            log.warning("%s not recorded: %s", "A call was" if count == 1 else f"{count:,} calls were", cause)

    async def _keep_writing(self) -> None:
        while await self._has_changes.wait():
            self._has_changes.clear()
            started = time.monotonic()
            await self._write_files()
            pause = (time.monotonic() - started) / _MAX_WRITING_FRACTION
            await asyncio.sleep(min(max(pause, _WRITE_PAUSE_SECONDS), _MAX_WRITE_PAUSE_SECONDS))

    async def _write_files(self) -> None:
        try:
            await asyncio.wrap_future(self._writer.submit(self._store.write_files))
            self._write_error = None
        except Exception as error:
            if not self._write_error:
                log.error(
                    "The episode files cannot be written, and calls wait in the index: %s", _cause(error)
                )
            self._write_error = _cause(error)
            self._has_changes.set()


def _cause(error: BaseException) -> str:
    is_in_the_call = isinstance(error, RowFormatError | InvalidRequestError)
    return str(error) if is_in_the_call else f"{type(error).__name__}: {error}."


def _disk_failed(cause: str) -> HttpError:
    return HttpError(503, f"The reward is not on the disk: {cause} Post it again.", "disk_failed")
