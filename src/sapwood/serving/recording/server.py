"""Running the recording proxy until the process is told to stop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from sapwood.core.errors import InputError
from sapwood.core.network import is_loopback
from sapwood.core.server_auth import check_address
from sapwood.gateway.asgi import serve_asgi
from sapwood.serving.recording.provider import Provider
from sapwood.serving.recording.proxy import RecordingProxy
from sapwood.serving.recording.recorder import Recorder
from sapwood.serving.recording.store import RecordingStore

DRAIN_SECONDS = 60
"""How long requests that are under way may go on after Ctrl-C or SIGTERM."""
log = logging.getLogger(__name__)


@asynccontextmanager
async def recording_proxy(
    to: str, out: Path, host: str = "127.0.0.1", port: int = 0, key: str | None = None
) -> AsyncIterator[str]:
    """Pass requests to the provider at `to`, record them in `out`, and yield the agent's new base URL."""
    provider = Provider(to)
    check_address(host, key)
    if provider.has_key and not is_loopback(host):
        raise InputError(
            "--to holds a key, which anyone who can reach --host could use. Let the agent send it."
        )
    if provider.local_port == port:
        raise InputError(f"--to names the proxy's own port, {port}. Give --port another.")
    if out.parts[:1] == ("s3:",):
        raise InputError("a recording is kept in a local folder, not on S3.")
    with closing(RecordingStore(out, provider.origin)) as store:
        recorder = Recorder(store)
        async with recorder.running(), provider.open_session() as session:
            app = RecordingProxy(provider, session, recorder, key).handle
            options = {
                "server_header": False,
                "date_header": False,
                "timeout_graceful_shutdown": DRAIN_SECONDS,
            }
            async with serve_asgi(app, host, port, **options) as url:
                yield url + provider.path
    status = recorder.status()
    totals = [status["calls"], status["episodes"], status["rewards"], sum(status["unrecorded"].values())]
    log.info("Recorded calls: %d, new episodes: %d, rewards: %d. Calls not recorded: %d.", *totals)


async def record(
    to: str, out: Path, host: str, port: int, key: str | None, announce: Callable[[str], None]
) -> None:
    """Record until cancelled. `announce` is called with the agent's new base URL once the proxy listens."""
    # uvicorn takes a connection that is cut on purpose, as the provider's was, for a fault of the app's.
    logging.getLogger("uvicorn.error").addFilter(lambda entry: "without completing" not in entry.getMessage())
    async with recording_proxy(to, out, host, port, key) as base_url:
        announce(base_url)
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
