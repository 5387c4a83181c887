"""Measures the latency that `sapwood record` adds to a call, and its memory over many episodes.

The provider answers at once, on loopback. Calls to it and through the proxy take turns.
"""

import asyncio
import json
import secrets
import statistics
import sys
import tempfile
import time
from typing import Any

import aiohttp
import psutil
from aiohttp import web

CALLS, EPISODES, AGENTS, TURNS, TOKENS = 200, 3000, 32, 3, 200
CASES = {"2 kB": (2_000, False), "200 kB": (200_000, False), "2 kB, streamed": (2_000, True)}


async def answer(request: web.Request) -> web.StreamResponse:
    body, id = await request.json(), secrets.token_hex(12)
    if not body["stream"]:
        choice = {"message": {"role": "assistant", "content": id + " word" * TOKENS}, "finish_reason": "stop"}
        return web.json_response({"id": id, "choices": [choice]})
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for left in reversed(range(TOKENS)):
        choice = {"delta": {"content": " word"}, "finish_reason": None if left else "stop"}
        await response.write(f"data: {json.dumps({'id': id, 'choices': [choice]})}\n\n".encode())
        await asyncio.sleep(0)
    await response.write(b"data: [DONE]\n\n")
    return response


async def call(
    http: aiohttp.ClientSession, url: str, messages: list[Any], stream: bool
) -> tuple[float, float, bytes]:
    """Return the milliseconds to the body's first and last bytes, and the body."""
    started = time.perf_counter()
    async with http.post(
        f"{url}/chat/completions", json={"messages": messages, "stream": stream}
    ) as response:
        body, first = await response.content.readany(), time.perf_counter()
        body += await response.content.read()
    return (first - started) * 1000, (time.perf_counter() - started) * 1000, body


def prompt(characters: int) -> list[Any]:
    return [{"role": "user", "content": secrets.token_hex(8) + " word" * (characters // 5)}]


async def latencies(http: aiohttp.ClientSession, direct: str, proxied: str) -> None:
    for name, (characters, stream) in CASES.items():
        added: dict[str, list[float]] = {"first byte": [], "last byte": []}
        for _ in range(CALLS):
            without, through = [
                await call(http, url, prompt(characters), stream) for url in (direct, proxied)
            ]
            added["first byte"].append(through[0] - without[0])
            added["last byte"].append(through[1] - without[1])
        for part, times in added.items():
            cuts = statistics.quantiles(times, n=100)
            print(
                f"{name}, {part}: {cuts[49]:.1f} ms more at the median, {cuts[98]:.1f} at the 99th percentile"
            )


async def load(http: aiohttp.ClientSession, url: str, proxy: psutil.Process) -> None:
    async def agent(episodes: Any) -> None:
        for _ in episodes:
            messages = prompt(2_000)
            for _ in range(TURNS):
                *_, body = await call(http, url, messages, False)
                messages += [json.loads(body)["choices"][0]["message"], *prompt(200)]

    for third in range(1, 4):
        episodes, cpu = iter(range(EPISODES // 3)), sum(proxy.cpu_times()[:2])
        await asyncio.gather(*(agent(episodes) for _ in range(AGENTS)))
        each = (sum(proxy.cpu_times()[:2]) - cpu) * 1000 / (EPISODES // 3 * TURNS)
        megabytes = proxy.memory_info().rss / 1e6
        print(f"after {third * EPISODES // 3} episodes: {each:.1f} ms of CPU a call, {megabytes:.0f} MB")
    async with http.get(f"{url}/recording") as response:
        print(await response.json())


async def main() -> None:
    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    direct = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    with tempfile.TemporaryDirectory() as out:
        words = ["-m", "sapwood", "record", "--to", direct, "--out", out, "--port", "0", "--json"]
        proxy = await asyncio.create_subprocess_exec(sys.executable, *words, stdout=asyncio.subprocess.PIPE)
        assert proxy.stdout
        try:
            proxied = json.loads(await proxy.stdout.readline())["base_url"]
            async with aiohttp.ClientSession() as http:
                await latencies(http, direct, proxied)
                await load(http, proxied, psutil.Process(proxy.pid))
        finally:
            proxy.terminate()
            await proxy.wait()
    await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(main())
