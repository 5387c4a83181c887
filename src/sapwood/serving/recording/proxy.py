"""The proxy's HTTP side: passing requests to the provider unchanged, and its own two routes."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable
from urllib.parse import unquote

import aiohttp
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from sapwood.core.errors import HttpError, InvalidRequestError
from sapwood.core.server_auth import check_key
from sapwood.gateway.apis import anthropic_messages, openai_types
from sapwood.gateway.apis.handler import ResponseWriter
from sapwood.gateway.apis.online_learning import RewardRequest, requested_episode
from sapwood.gateway.asgi import read_body
from sapwood.serving.recording.capture import BodyCopy, Capture
from sapwood.serving.recording.provider import CHAT_ROUTE, Provider, end_to_end
from sapwood.serving.recording.recorder import MAX_COMMIT_SECONDS, Recorder

_PATH = re.compile(r"(?:/episodes/(?P<episode>[^/]*)(?=/))?(?P<rest>.*)", re.DOTALL)


class RecordingProxy:
    """An ASGI app that stands for the provider, and records the chat calls that pass through it."""

    def __init__(
        self, provider: Provider, session: aiohttp.ClientSession, recorder: Recorder, key: str | None
    ) -> None:
        """`key` guards the proxy's own routes. The provider guards the rest."""
        self._provider, self._session, self._recorder, self._key = provider, session, recorder, key
        self._bases = ("", "/v1", "/v1/v1", provider.path, f"{provider.path}/v1")

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one HTTP request."""
        request, writer = Request(scope, receive), ResponseWriter(send)
        match = _PATH.fullmatch(scope["raw_path"].decode("latin-1"))
        assert match
        base, _, name = match["rest"].rpartition("/")
        route = (request.method, name) if base in self._bases else None
        try:
            if self._key is None or route in (("POST", "rewards"), ("GET", "recording")):
                check_key(self._key, request.headers)
            if route == ("POST", "rewards"):
                posted = RewardRequest.parse(await read_body(request))
                is_new = await self._recorder.post_reward(posted.episode, posted.reward)
                await writer.send_json(
                    {"episode": posted.episode, "reward": posted.reward, "duplicate": not is_new}
                )
            elif route == ("GET", "recording"):
                await writer.send_json(self._recorder.status())
            elif request.headers.get("upgrade", "").lower() == "websocket":
                raise HttpError(
                    501, "`sapwood record` passes no WebSocket. Open it to the provider's own URL."
                )
            else:
                await self._forward(request, match["rest"], match["episode"], send)
        except ClientDisconnect:
            pass
        except InvalidRequestError as error:
            api = anthropic_messages if "anthropic-version" in request.headers else openai_types
            await writer.send_json(api.error_body(error), error.status)

    async def _forward(self, request: Request, path: str, episode: str | None, send: Send) -> None:
        url = self._provider.url_for(path, request.scope["query_string"].decode("latin-1"))
        headers, capture = self._provider.headers_for(request.scope["headers"]), None
        if request.method == "POST" and CHAT_ROUTE.fullmatch(path):
            try:
                name = requested_episode(episode and unquote(episode), request.headers)
                secrets = [self._key or "", *self._provider.secrets(url, headers)]
                capture = Capture(name, request.headers, secrets)
            except InvalidRequestError:
                self._recorder.report("its episode's name is not valid, or its URL and header name two.")
        relay = _Relay(request, send, capture, self._recorder)
        data = relay.request_body() if relay.has_body else None
        try:
            await relay.run(
                self._session.request(request.method, url, headers=headers, data=data, allow_redirects=False)
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            # aiohttp's own words may hold the URL, and so a key.
            cause = (
                getattr(error, "strerror", None) if isinstance(error, aiohttp.ClientConnectorError) else None
            )
            problem = f"no whole response came from {self._provider.origin}: {cause or type(error).__name__}."
            relay.give_up(problem)
            if not relay.has_responded:  # or else the agent's connection is cut, as the provider's was
                raise HttpError(502, f"`sapwood record`: {problem}", "provider_unreachable") from None
        finally:
            relay.give_up("the agent hung up before the reply was whole.")


class _Relay:
    """The passage of one request and its response, with a copy of both if they are a chat call."""

    def __init__(self, request: Request, send: Send, capture: Capture | None, recorder: Recorder) -> None:
        self._request, self._send, self._capture, self._recorder = request, send, capture, recorder
        self.has_body = (
            "transfer-encoding" in request.headers or request.headers.get("content-length", "0") != "0"
        )
        self.has_responded = False
        self._is_uploaded = asyncio.Event()

    async def request_body(self) -> AsyncIterator[bytes]:
        """Yield the request's body as it arrives."""
        async for chunk in self._request.stream():
            if self._capture:
                self._capture.request.feed(chunk)
            yield chunk
        self._is_uploaded.set()

    async def run(self, sending: Awaitable[aiohttp.ClientResponse]) -> None:
        """Pass the response on. If the agent hangs up, close the connection to the provider."""

        async def watch() -> None:
            if self.has_body:
                await self._is_uploaded.wait()
            while (await self._request.receive())["type"] != "http.disconnect":
                pass

        tasks = [relaying := asyncio.create_task(self._respond(sending)), asyncio.create_task(watch())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if relaying.done():
            relaying.result()

    def give_up(self, cause: str) -> None:
        """Account for a call that has not been recorded. A stream may be whole before its last event."""
        capture, self._capture = self._capture, None
        if capture and capture.response.stream:
            self._recorder.submit(capture)
        elif capture:
            self._recorder.report(cause)

    async def _respond(self, sending: Awaitable[aiohttp.ClientResponse]) -> None:
        async with await sending as response:
            if response.status != 200:
                self.give_up(f"the provider answered with the status {response.status}.")
            elif self._capture:
                self._capture.response = BodyCopy("response", response.headers)
            self.has_responded, headers = True, end_to_end(response.raw_headers)
            await self._send({"type": "http.response.start", "status": response.status, "headers": headers})
            while chunk := await response.content.readany():
                if self._capture:
                    self._capture.response.feed(chunk)
                    stream = self._capture.response.stream
                    if response.content.at_eof() or (stream and stream.has_ended):
                        await self._record()
                await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
            await self._record()
            await self._send({"type": "http.response.body"})

    async def _record(self) -> None:
        """Commit the call before the agent has its end, so that not even a kill loses a reply in use."""
        capture, self._capture = self._capture, None
        if capture and (committed := self._recorder.submit(capture)):
            await asyncio.wait([committed], timeout=MAX_COMMIT_SECONDS)
