"""Running an ASGI app in a shared event loop, and reading its request bodies within limits."""

import asyncio
import resource
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.requests import Request
from starlette.types import ASGIApp

from sapwood.core.errors import HttpError, InputError
from sapwood.core.request_limits import JsonBudget, process_request
from sapwood.gateway.garbage_collection import periodic_gc

MAX_BODY_MEGABYTES = 32
MAX_BODY_SECONDS = 300


class _Server(uvicorn.Server):
    """A uvicorn server that leaves signal handling to its caller."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers."""
        yield


@asynccontextmanager
async def serve_asgi(app: ASGIApp, host: str, port: int, **options: Any) -> AsyncIterator[str]:
    """Serve an ASGI app, and yield its URL. Port 0 takes a free port, and `options` go to uvicorn."""
    _allow_many_connections()
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http="h11",  # it limits a request's headers, which httptools lets grow without end
        log_config=None,
        access_log=False,
        proxy_headers=False,
        lifespan="off",
        # Clients must be the ones to close an idle connection, or a call can race with its closing.
        timeout_keep_alive=24 * 3600,
        **{"ws": "none", "timeout_graceful_shutdown": 1, **options},
    )
    server, is_v6 = _Server(config), ":" in host
    # asyncio turns Nagle's delay off only on sockets that name their protocol.
    family = socket.AF_INET6 if is_v6 else socket.AF_INET
    with ExitStack() as stack:
        try:
            listener = stack.enter_context(socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
            listener.listen(config.backlog)
        except (OSError, OverflowError, TypeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"Cannot listen on {host!r}, port {port}: {reason}. Choose another.") from None
        stack.enter_context(periodic_gc())
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://{f'[{host}]' if is_v6 else host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await running


def _allow_many_connections() -> None:
    """Raise the limit on open files, which may be as low as 256. Each episode holds a connection."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (hard, 65_536, 10_240):  # macOS refuses its own hard limit
        with suppress(ValueError, OSError):
            if limit > soft >= 0:
                return resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return None


async def read_body(request: Request) -> bytes:
    """Read the body as bytes. One that is declared too large is refused unread."""
    limit, body = MAX_BODY_MEGABYTES << 20, bytearray()
    too_large = f"The request is larger than the limit of {MAX_BODY_MEGABYTES} MB."
    declared = request.headers.get("content-length", "").lstrip("0")[:20]
    if declared.isdecimal() and int(declared) > limit:
        raise HttpError(413, too_large)
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise HttpError(413, too_large)
    except TimeoutError:
        raise HttpError(408, f"The request did not arrive within {MAX_BODY_SECONDS} s.") from None
    return bytes(body)


async def read_json_body(request: Request) -> bytes:
    """Read a body that is to be parsed as JSON, and refuse one with too many values to parse quickly."""
    body = await read_body(request)
    await process_request(partial(JsonBudget().spend, body), len(body))
    return body
