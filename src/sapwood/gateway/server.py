"""The HTTP server that agents call. A request's key says which episode it belongs to."""

import asyncio
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from sapwood.contracts.errors import Refused, RunError
from sapwood.gateway.chat import Chat
from sapwood.gateway.openai_chat import error_body, parse_request, respond

MAX_BODY_MEGABYTES = 32
log = logging.getLogger(__name__)


@dataclass
class _Admitted:
    chat: Chat
    calls: set[asyncio.Task[Any]] = field(default_factory=set)


class Gateway:
    def __init__(self, model: str) -> None:
        self.model = model
        self.base_url = ""
        self._episodes: dict[str, _Admitted] = {}
        self._said: set[str] = set()
        self._broken: BaseException | None = None
        self._app = FastAPI(openapi_url=None)
        self._app.add_route("/v1/chat/completions", self._chat_completions, methods=["POST"])
        self._app.add_route("/v1/models", self._models, methods=["GET"])
        self._app.add_exception_handler(HTTPException, _http_error)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Listens on a free loopback port."""
        config = uvicorn.Config(
            self._app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            # Clients must be the ones to close an idle connection, or a call can race with its closing.
            timeout_keep_alive=24 * 3600,
            timeout_graceful_shutdown=1,
        )
        server = _Server(config)
        with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
            listener.bind(("127.0.0.1", 0))
            listener.listen(config.backlog)
            self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            running = asyncio.create_task(server.serve([listener]))
            try:
                yield
            finally:
                server.should_exit = True
                await running

    @contextmanager
    def admit(self, chat: Chat) -> Iterator[str]:
        """A secret key for one episode. Leaving ends the key, and any call that is still running."""
        key = f"sk-{secrets.token_urlsafe(24)}"
        self._episodes[key] = _Admitted(chat)
        try:
            yield key
        finally:
            self.dismiss(key)

    def dismiss(self, key: str) -> None:
        if episode := self._episodes.pop(key, None):
            for call in episode.calls:
                call.cancel()

    def check(self) -> None:
        """Raises if the server has failed a call through a fault of its own, which no retry would mend."""
        if isinstance(self._broken, RunError):
            raise self._broken
        if self._broken:
            raise RunError(f"Sampling failed: {self._broken!r}") from self._broken

    def _episode(self, request: Request) -> _Admitted:
        key = request.headers.get("authorization", "").partition(" ")[2].strip()
        if key not in self._episodes:
            raise HTTPException(401, "The API key is wrong, or its episode has ended. Use llm.api_key.")
        return self._episodes[key]

    async def _models(self, request: Request) -> Response:
        self._episode(request)
        entry = {"id": self.model, "object": "model", "created": 0, "owned_by": "sapwood"}
        return JSONResponse({"object": "list", "data": [entry]})

    async def _chat_completions(self, request: Request) -> Response:
        try:
            self._episode(request)
            parsed = parse_request(await _read_body(request))
            episode = self._episode(request)  # it may have ended while the body came in
            for notice in set(parsed.overridden(episode.chat.settings.temperature)) - self._said:
                self._said.add(notice)
                log.warning(notice)
            call = asyncio.create_task(respond(parsed, episode.chat, self.model))
            hung_up = asyncio.ensure_future(request.receive())
            hung_up.add_done_callback(lambda _: call.cancel())
            episode.calls.add(call)
            try:
                await asyncio.wait([call])
            finally:
                episode.calls.discard(call)
                hung_up.cancel()
            if call.cancelled():
                raise HTTPException(401, "The episode ended before this call was answered.")
            return JSONResponse(call.result())
        except Refused as refusal:
            return JSONResponse(error_body(str(refusal), 400, refusal.code, refusal.param), 400)
        except ClientDisconnect:
            return Response(status_code=400)
        except HTTPException:
            raise
        except Exception as error:
            self._broken = error
            return JSONResponse(error_body(f"Sampling failed: {error}", 500), 500)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the run's to handle."""
        yield


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_MEGABYTES << 20:
            raise HTTPException(413, f"The request is larger than the limit of {MAX_BODY_MEGABYTES} MB.")
    return bytes(body)


async def _http_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message, status = error.detail, error.status_code
    if status in (404, 405):
        message = f"No route {request.method} {request.url.path}. Chat is at POST /v1/chat/completions."
    return JSONResponse(error_body(message, status, "invalid_api_key" if status == 401 else None), status)
