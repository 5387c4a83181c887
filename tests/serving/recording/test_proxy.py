"""What the agent and the provider see of each other through the proxy."""

import asyncio
import base64
import gzip
import json
import zlib

import aiohttp
import brotli
import pytest
import zstandard
from serving.recording.proxies import (
    EVENTS,
    HI,
    JSON,
    Reply,
    completion,
    event,
    proxy_to,
    raw_provider,
    replies_in,
)
from support.scripted import until
from yarl import URL

from sapwood.core.errors import InputError
from sapwood.core.network import free_port
from sapwood.serving.recording import capture
from sapwood.serving.recording.provider import Provider

ASK = {"messages": HI}
COMPRESSORS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": brotli.compress,
    "zstd": zstandard.compress,
}


def without_framing(headers):
    framing = (b"host", b"connection", b"transfer-encoding")
    return [(name.lower(), value) for name, value in headers if name.lower() not in framing]


@pytest.mark.parametrize("status", [200, 307, 400, 429, 529])
async def test_both_sides_see_what_they_would_without_the_proxy(provider, proxy, status):
    seen = []
    async with raw_provider() as elsewhere:
        answer = [("set-cookie", "a=1"), ("set-cookie", "b=2"), ("location", elsewhere.url), *JSON]
        headers = [("Authorization", "Bearer k"), ("X-Twice", "1"), ("X-Twice", "é"), ("Content-Type", "a/b")]
        for base_url in (proxy.base_url, proxy.base_url, f"{provider.url}/v1"):
            provider.replies.append(Reply([completion()], status, answer))
            url = URL(f"{base_url}/chat/completions?a=%2f+&b&a=2", encoded=True)
            body = json.dumps(ASK, indent=3).encode()
            async with proxy.http.post(url, data=body, headers=headers, allow_redirects=False) as response:
                received = (response.status, without_framing(response.raw_headers), await response.read())
            head, sent = provider.requests[-1]
            seen.append((received, head.method, head.target, without_framing(head.headers), sent))
        assert not elsewhere.requests
    assert seen[0] == seen[1] == seen[2]
    unrecorded = {} if status == 200 else {f"the provider answered with the status {status}.": 2}
    assert (await proxy.status())["unrecorded"] == unrecorded


@pytest.mark.parametrize(
    ("to", "path", "expected"),
    [
        ("https://a.example/v1", "/v1/responses", "/v1/responses"),
        ("https://a.example/v1/", "/responses", "/v1/responses"),
        ("https://a.example", "/v1/messages", "/v1/messages"),
        ("https://a.example/anthropic", "/v1/messages", "/anthropic/v1/messages"),
        ("https://a.example/v1beta/openai", "/v1/models", "/v1beta/openai/models"),
        ("https://a.example/api/v1?x=1", "/api/v1/models/a%2Fb", "/api/v1/models/a%2Fb?x=1"),
        ("https://a.example", "//b.example/x", "//b.example/x"),
        ("https://a.example", "@b.example/x", "/@b.example/x"),
    ],
)
def test_a_path_is_mapped_under_the_providers_url_and_never_to_another_host(to, path, expected):
    url = Provider(to).url_for(path, "")
    assert (url.host, url.raw_path_qs) == ("a.example", expected)


async def test_other_routes_pass_unrecorded_and_an_upload_is_streamed(provider, proxy):
    async def upload():
        for _ in range(50):
            yield bytes(range(256)) * 100

    async with proxy.post("files", data=upload()) as response:
        assert await response.read() == completion("Reply 1", "id-1")
    async with proxy.http.delete(f"{proxy.base_url}/responses/resp_1") as response:
        assert response.status == 200
    [(_, uploaded), (head, _)] = provider.requests
    assert uploaded == bytes(range(256)) * 5000
    assert (head.method, head.target) == (b"DELETE", b"/v1/responses/resp_1")
    assert await proxy.status() == {"calls": 0, "episodes": 0, "rewards": 0, "unrecorded": {}, "error": None}


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
async def test_each_chunk_arrives_before_the_next_is_sent_and_the_last_after_the_commit(
    provider, proxy, encoding
):
    pieces = [event("Hel"), event("lo", "stop"), b"data: [DONE]\n\n"]
    if encoding == "gzip":
        packer = zlib.compressobj(wbits=31)
        pieces = [packer.compress(piece) + packer.flush(zlib.Z_SYNC_FLUSH) for piece in pieces]
    gates = [asyncio.Event() for _ in pieces]
    steps = [step for pair in zip(pieces, gates, strict=True) for step in pair]
    provider.replies.append(Reply(steps, headers=[*EVENTS, ("content-encoding", encoding)]))
    async with proxy.post("chat/completions", json=ASK) as response:
        for piece, gate in zip(pieces, [None, *gates], strict=False):
            if gate:
                gate.set()
            assert await response.content.readexactly(len(piece)) == piece
        assert await proxy.reward("chatcmpl-1", 1) == (200, False)
    assert replies_in(proxy.folder) == [["Hello"]]


@pytest.mark.parametrize("encoding", COMPRESSORS)
async def test_compressed_bodies_pass_as_they_are_and_are_recorded(provider, proxy, encoding):
    text = " ".join(map(str, range(2000)))
    asked, answered = map(COMPRESSORS[encoding], (json.dumps(ASK).encode(), completion(text)))
    headers = [*JSON, ("content-encoding", encoding)]
    provider.replies.append(Reply([answered], headers=[*headers, ("content-length", str(len(answered)))]))
    async with proxy.post("chat/completions", data=asked, headers=headers) as response:
        assert (provider.requests[0][1], await response.read()) == (asked, answered)
    await until(lambda: replies_in(proxy.folder) == [[text]])


@pytest.mark.parametrize("first", [[], [event("Hel")]], ids=["before the response", "in a stream"])
async def test_an_agent_that_hangs_up_closes_the_providers_connection(provider, proxy, first):
    provider.replies.append(Reply([*first, asyncio.Event()], headers=EVENTS))
    asking = asyncio.ensure_future(proxy.post("chat/completions", json=ASK))
    await until(lambda: provider.requests)
    if first:
        (await asking).close()
    asking.cancel()
    await until(provider.hung_up.is_set)
    await proxy.reward("chatcmpl-1", 1)  # which waits for the calls before it
    status = await proxy.status()
    assert (status["calls"], sum(status["unrecorded"].values())) == (0, 1)


async def test_a_stream_that_the_provider_cuts_is_cut_for_the_agent(provider, proxy):
    provider.replies.append(Reply([event("Hel"), cut := asyncio.Event(), None], headers=EVENTS))
    async with proxy.post("chat/completions", json=ASK) as response:
        assert await response.content.readany() == event("Hel")
        cut.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
    assert await proxy.reward("chatcmpl-1", 1) == (404, "episode_not_found")


@pytest.mark.parametrize(
    ("asked", "answered", "headers", "cause"),
    [
        (b"{", completion(), JSON, "the request is not a JSON object."),
        (json.dumps(ASK), b"<html>", JSON, "the response is not a JSON object."),
        (json.dumps(ASK), b"data: {\n\n", EVENTS, "an event of the response's stream is not a JSON object."),
        (json.dumps(ASK), b"plain", [("content-encoding", "gzip")], "the response is not valid gzip."),
        (
            json.dumps(ASK),
            completion("x" * (1 << 20)),
            JSON,
            "the response is larger than the limit of 1 MB.",
        ),
    ],
    ids=range(5),
)
async def test_a_call_that_cannot_be_read_passes_and_is_reported(
    provider, proxy, caplog, monkeypatch, asked, answered, headers, cause
):
    monkeypatch.setattr(capture, "MAX_BODY_MEGABYTES", 1)
    provider.replies.append(Reply([answered], headers=headers))
    async with proxy.post("chat/completions", data=asked) as response:
        assert (response.status, await response.read()) == (200, answered)
    await until(lambda: f"A call was not recorded: {cause}" in caplog.text)
    assert (await proxy.status())["unrecorded"] == {cause: 1}


async def test_no_key_is_stored_or_logged(provider, tmp_path, caplog, monkeypatch):
    keys = {place: f"sk-{place}-0123456789" for place in ("login", "base", "query", "header", "azure", "env")}
    monkeypatch.setenv("SOME_API_KEY", keys["env"])
    to = provider.url.replace("//", f"//me:{keys['login']}@") + f"/v1?key={keys['base']}"
    text, headers = " ".join(keys.values()), {"x-api-key": keys["header"], "api-key": keys["azure"]}
    said = {"type": "message", "id": "msg_1", "role": "assistant", "content": text}
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": keys["header"]}]}]
    calls = [
        ("chat/completions", {"messages": HI}, Reply([*map(event, text), event("", "stop")], headers=EVENTS)),
        ("responses", {"input": text}, Reply([json.dumps({"id": "resp_1", "output": [said]}).encode()])),
        ("chat/completions", {"messages": picture}, Reply([completion()])),
        ("chat/completions", ASK, Reply([text.encode()], 401)),
        ("chat/completions", ASK, Reply([None])),
    ]
    with caplog.at_level("DEBUG"):
        async with proxy_to(to, tmp_path) as proxy:
            for route, body, reply in calls:
                provider.replies.append(reply)
                async with proxy.post(
                    f"{route}?api_key={keys['query']}", json=body, headers=headers
                ) as response:
                    last = await response.read()
            stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
            shown = json.dumps(await proxy.status()) + proxy.base_url
    assert replies_in(tmp_path) == [[" ".join(["<withheld>"] * 5) + " ${SOME_API_KEY}"]] * 2
    stored += b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"0123456789" not in stored + last + (shown + caplog.text).encode()
    head, _ = provider.requests[0]
    assert head.target.decode().endswith(f"?key={keys['base']}&api_key={keys['query']}")
    assert (b"authorization", b"Basic " + base64.b64encode(f"me:{keys['login']}".encode())) in head.headers


async def test_only_the_headers_that_hold_keys_are_withheld_from_messages(provider, tmp_path):
    words = {"x-portkey-provider": "anthropic", "Idempotency-Key": "ticket-12345", "X-Author": "customer"}
    keys = {"Authorization": "Bearer sk-a/0123456789", "Cookie": "a=first-0123456789; b=2"}
    call = {"id": "1", "function": {"name": "f", "arguments": r'{"key": "sk-a\/0123456789"}'}}
    messages = [
        {"role": "user", "content": " ".join([*words.values(), "first-0123456789", "ours-0123456789"])},
        {"role": "assistant", "tool_calls": [call]},
    ]
    async with proxy_to(f"{provider.url}/v1", tmp_path, key="ours-0123456789") as proxy:
        headers = {**words, **keys, "Sapwood-Episode": "ticket-12345"}
        await (await proxy.post("chat/completions", json={"messages": messages}, headers=headers)).read()
        assert await proxy.reward("ticket-12345", 1, headers={"x-api-key": "ours-0123456789"}) == (200, False)
        stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"anthropic ticket-12345 customer <withheld> <withheld>" in stored and b"0123456789" not in stored


async def test_the_environments_proxy_is_used_unless_the_provider_is_on_loopback(
    provider, tmp_path, monkeypatch
):
    monkeypatch.setenv("http_proxy", provider.url)
    monkeypatch.setenv("no_proxy", "other.invalid")
    for to in ("http://provider.invalid/v1", f"{provider.url}/v1"):
        async with proxy_to(to, tmp_path) as proxy:
            await proxy.chat()
    targets = [head.target for head, _ in provider.requests]
    assert targets == [b"http://provider.invalid/v1/chat/completions", b"/v1/chat/completions"]


async def test_a_websocket_is_refused_with_what_to_do(provider, proxy):
    headers = {"connection": "upgrade", "upgrade": "websocket"}
    async with proxy.http.get(f"{proxy.base_url}/realtime", headers=headers) as response:
        assert (response.status, "provider's own URL" in await response.text()) == (501, True)


async def test_a_provider_that_is_down_is_a_502(tmp_path):
    async with proxy_to(f"http://127.0.0.1:{free_port('127.0.0.1')}/v1", tmp_path) as proxy:
        response = await proxy.post("messages", json=ASK, headers={"anthropic-version": "2023-06-01"})
        assert (response.status, (await response.json())["error"]["type"]) == (502, "api_error")
        [cause] = (await proxy.status())["unrecorded"]
        assert cause.startswith("no whole response came from http://127.0.0.1:")


async def test_a_key_guards_the_proxys_own_routes_and_without_one_web_pages_are_refused(
    provider, proxy, tmp_path
):
    async with proxy.post("chat/completions", json=ASK, headers={"origin": "https://a.example"}) as response:
        assert (response.status, provider.requests) == (403, [])
    async with proxy_to(f"{provider.url}/v1", tmp_path / "keyed", key="ours") as keyed:
        await keyed.chat()
        assert await keyed.reward("id-1", 1) == (401, "invalid_api_key")
        assert await keyed.reward("id-1", 1, headers={"x-api-key": "ours"}) == (200, False)


@pytest.mark.parametrize(
    ("to", "options", "problem"),
    [
        ("api.example/v1", {}, "base URL"),
        ("ftp://127.0.0.1", {}, "base URL"),
        ("http://127.0.0.1:port", {}, "base URL"),
        ("http://127.0.0.1:9/v1/chat/completions", {}, "without /chat/completions"),
        ("http://localhost:8100/v1", {"port": 8100}, "own port"),
        ("http://127.0.0.1:9", {"host": "0.0.0.0"}, "needs a key"),
        ("http://me:secret@127.0.0.1:9", {"host": "0.0.0.0", "key": "ours"}, "holds a key"),
    ],
)
async def test_bad_options_are_refused_before_a_folder_is_made(tmp_path, to, options, problem):
    with pytest.raises(InputError, match=problem):
        async with proxy_to(to, tmp_path / "new", **options):
            pass
    assert not (tmp_path / "new").exists()
