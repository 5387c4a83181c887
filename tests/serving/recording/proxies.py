"""A proxy that records into a folder, and a provider whose every byte a test chooses."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import h11

from sapwood.core.transcripts import read_calls
from sapwood.runs.files import read_rows
from sapwood.serving.recording.server import recording_proxy

HI = [{"role": "user", "content": "hi"}]
JSON, EVENTS = [("content-type", "application/json")], [("content-type", "text/event-stream")]


def completion(text="Hello", id="chatcmpl-1"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return json.dumps({"id": id, "model": "large", "choices": [choice]}).encode()


def event(text, finish_reason=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}
    return f"data: {json.dumps({'id': 'chatcmpl-1', 'choices': [choice]})}\n\n".encode()


def rows_in(folder):
    return [row for file in sorted(folder.glob("episodes/train-*.jsonl")) for row in read_rows(file)]


def replies_in(folder):
    return [[call.reply for call in read_calls(row)] for row in rows_in(folder)]


@dataclass
class Reply:
    """Each piece is bytes to send, an event to wait for, or None to drop the connection."""

    pieces: list
    status: int = 200
    headers: list = field(default_factory=lambda: JSON)


@dataclass
class RawProvider:
    """Gives the queued replies, and then numbered completions."""

    url: str = ""
    replies: list = field(default_factory=list)
    requests: list = field(default_factory=list)
    hung_up: asyncio.Event = field(default_factory=asyncio.Event)

    async def serve(self, reader, writer):
        connection, head, body = h11.Connection(h11.SERVER), None, b""
        while not isinstance(part := connection.next_event(), h11.EndOfMessage):
            if part is h11.NEED_DATA:
                connection.receive_data(await reader.read(1 << 16))
            head = part if isinstance(part, h11.Request) else head
            body += part.data if isinstance(part, h11.Data) else b""
        self.requests.append((head, body))
        number = len(self.requests)
        reply = (
            self.replies.pop(0) if self.replies else Reply([completion(f"Reply {number}", f"id-{number}")])
        )
        sending = asyncio.create_task(self._send(reply, connection, writer))
        with suppress(ConnectionError):
            await reader.read()
        if sending.cancel():
            self.hung_up.set()
        writer.close()

    async def _send(self, reply, connection, writer):
        start = h11.Response(status_code=reply.status, headers=[*reply.headers, ("connection", "close")])
        for piece in reply.pieces:
            if isinstance(piece, asyncio.Event):
                await piece.wait()
                continue
            if piece is None:
                return writer.close()
            if connection.our_state is h11.SEND_RESPONSE:
                writer.write(connection.send(start))
            writer.write(connection.send(h11.Data(piece)))
        return writer.write(connection.send(h11.EndOfMessage()))


@asynccontextmanager
async def raw_provider():
    provider = RawProvider()
    async with await asyncio.start_server(provider.serve, "127.0.0.1", 0) as server:
        provider.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield provider


@dataclass
class Proxy:
    base_url: str
    folder: Path
    http: Any

    def post(self, route, **options):
        return self.http.post(f"{self.base_url}/{route}", allow_redirects=False, **options)

    async def chat(self, messages=HI, episode=None):
        """Make a call, and return the conversation that follows it."""
        headers = {"Sapwood-Episode": episode} if episode else {}
        async with self.post("chat/completions", json={"messages": messages}, headers=headers) as response:
            return [*messages, (await response.json())["choices"][0]["message"], *HI]

    async def reward(self, episode, reward, **options):
        async with self.post("rewards", json={"episode": episode, "reward": reward}, **options) as response:
            body = await response.json()
            return response.status, body["error"]["code"] if "error" in body else body["duplicate"]

    async def status(self):
        async with self.http.get(f"{self.base_url}/recording") as response:
            return await response.json()


def plain_client():
    skipped = ("Accept", "Accept-Encoding", "User-Agent")
    return aiohttp.ClientSession(auto_decompress=False, skip_auto_headers=skipped)


@asynccontextmanager
async def proxy_to(url, folder, **options):
    async with recording_proxy(url, folder, **options) as base_url, plain_client() as http:
        yield Proxy(base_url, folder, http)
