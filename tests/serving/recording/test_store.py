"""Episodes, rewards and their files, across restarts, kills and a failing disk."""

import asyncio
import json
import signal
import sqlite3
import sys
import threading

import pytest
from serving.recording.proxies import (
    EVENTS,
    HI,
    Proxy,
    Reply,
    event,
    plain_client,
    proxy_to,
    replies_in,
    rows_in,
)
from support.scripted import until

from sapwood.core.errors import InputError
from sapwood.serving.recording import recorder, store


def rewards_in(folder):
    return {row["episode"]: row["reward"] for row in rows_in(folder)}


async def test_an_episode_is_named_by_header_url_or_any_response_and_its_reward_ends_it(provider, proxy):
    await proxy.chat(episode="ticket-7")
    by_url = proxy.base_url.replace("/v1", "/episodes/ticket-7/v1")
    named = await Proxy(by_url, proxy.folder, proxy.http).chat([{"role": "user", "content": "unrelated"}])
    assert all(head.target == b"/v1/chat/completions" for head, _ in provider.requests)
    assert b"sapwood-episode" not in dict(provider.requests[0][0].headers)
    joined = await proxy.chat(await proxy.chat())
    assert await proxy.reward("ticket-7", 0.5) == await proxy.reward("id-4", -1) == (200, False)
    assert rewards_in(proxy.folder) == {"ticket-7": 0.5, "id-3": -1}
    assert await proxy.reward("id-2", 0.5) == (200, True)
    assert await proxy.reward("id-3", 1) == (409, "reward_conflict")
    assert await proxy.reward("unknown", 1) == (404, "episode_not_found")
    assert (await proxy.reward("id-3", "high"))[0] == 400
    await proxy.chat(named, episode="ticket-7")
    await proxy.chat(joined)
    await proxy.chat(episode="no spaces")
    expected = [["Reply 1", "Reply 2"], ["Reply 3", "Reply 4"], ["Reply 5"], ["Reply 6"]]
    await until(lambda: replies_in(proxy.folder) == expected)
    assert sum((await proxy.status())["unrecorded"].values()) == 1


async def test_a_restart_appends_and_goes_on_with_old_episodes(provider, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "FILE_EPISODES", 2)
    async with proxy_to(f"{provider.url}/v1", tmp_path) as proxy:
        first, *_ = [await proxy.chat() for _ in range(3)]
        with pytest.raises(InputError, match="another process"):
            store.RecordingStore(tmp_path, provider.url)
    async with proxy_to(f"{provider.url}/v1", tmp_path) as proxy:
        await proxy.chat(first)
        await proxy.chat()
        await proxy.reward("id-3", 1)
    assert replies_in(tmp_path) == [["Reply 1", "Reply 4"], ["Reply 2"], ["Reply 3"], ["Reply 5"]]
    assert rewards_in(tmp_path) == {"id-1": None, "id-2": None, "id-3": 1, "id-5": None}
    assert len(list(tmp_path.glob("episodes/*"))) == 3


async def test_an_episode_that_is_full_takes_no_more_calls(provider, proxy, monkeypatch):
    monkeypatch.setattr(store, "MAX_EPISODE_BYTES", 10)
    conversations = [await proxy.chat(), await proxy.chat(episode="named"), await proxy.chat()]
    await proxy.reward("id-3", 1)
    await proxy.chat(conversations[0])
    await proxy.chat(conversations[1], episode="named")
    await until(lambda: replies_in(proxy.folder) == [[f"Reply {number}"] for number in range(1, 6)])


async def test_a_failing_disk_fails_no_call_and_acknowledges_no_reward(provider, proxy, monkeypatch, caplog):
    def fail(path):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(store, "fsync", fail)  # by then the file has the changes, as after a kill
        await proxy.chat(await proxy.chat())
        assert await proxy.reward("id-1", 1) == (503, "disk_failed")
        assert "No space left" in (await proxy.status())["error"]
        assert caplog.text.count("No space left") == 1
    assert await proxy.reward("id-1", 1) == (200, True)
    assert (replies_in(proxy.folder), rewards_in(proxy.folder)) == ([["Reply 1", "Reply 2"]], {"id-1": 1})
    assert (await proxy.status())["error"] is None


async def test_a_full_index_fails_no_call_and_recording_goes_on_afterwards(provider, tmp_path, monkeypatch):
    databases, connect = [], sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda *a, **k: databases.append(connect(*a, **k)) or databases[-1]
    )
    long = [{"role": "user", "content": "x" * 100_000}]
    async with proxy_to(f"{provider.url}/v1", tmp_path) as proxy:
        databases[0].execute("PRAGMA max_page_count = 1").fetchall()
        assert (await proxy.chat(long))[1]["content"] == "Reply 1"
        assert await proxy.reward("id-1", 1) == (404, "episode_not_found")
        assert (await proxy.status())["unrecorded"] == {"OperationalError: database or disk is full.": 1}
        databases[0].execute("PRAGMA max_page_count = 100000").fetchall()
        await proxy.chat(long)
    assert replies_in(tmp_path) == [["Reply 2"]]


async def test_a_disk_that_hangs_holds_up_no_reply_and_fills_no_memory(provider, proxy, monkeypatch):
    resumed, add_call = threading.Event(), store.RecordingStore.add_call
    monkeypatch.setattr(store.RecordingStore, "add_call", lambda *given: resumed.wait() and add_call(*given))
    monkeypatch.setattr(recorder, "MAX_WAITING_MEGABYTES", 1)
    for _ in range(2):
        await proxy.chat([{"role": "user", "content": "x" * 600_000}])
    resumed.set()
    assert (await proxy.status())["unrecorded"] == {"1 MB of calls are waiting for the disk.": 1}
    await until(lambda: replies_in(proxy.folder) == [["Reply 1"]])


async def test_deleting_or_damaging_an_episode_file_stops_nothing(provider, proxy):
    conversation = await proxy.chat()
    await proxy.chat(episode="other")
    await proxy.reward("other", 1)
    [file] = proxy.folder.glob("episodes/*.jsonl")
    file.write_bytes(file.read_bytes()[:50])
    await proxy.chat(conversation)
    await until(lambda: b"Reply 3" in file.read_bytes())
    file.unlink()
    await proxy.chat()
    await until(lambda: replies_in(proxy.folder) == [["Reply 4"]])


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").touch()
    for out in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(InputError, match="not a recording"):
            store.RecordingStore(out, "http://127.0.0.1:9")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.outside
async def test_the_command_loses_nothing_to_a_kill_and_finishes_its_streams_on_sigterm(provider, tmp_path):
    async def start():
        words = ["record", "--to", f"{provider.url}/v1", "--out", str(tmp_path), "--port", "0", "--json"]
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(sys.executable, "-m", "sapwood", *words, **pipes)
        return process, Proxy(json.loads(await process.stdout.readline())["base_url"], tmp_path, http)

    async with plain_client() as http:
        process, proxy = await start()
        try:
            await proxy.chat()
            await proxy.reward("id-1", 1)
            conversation = await proxy.chat(await proxy.chat())
        finally:
            process.kill()
            await process.communicate()
        assert rewards_in(tmp_path)["id-1"] == 1
        process, proxy = await start()
        try:
            provider.replies.append(
                Reply([event("Go"), rest := asyncio.Event(), event("od", "stop")], 200, EVENTS)
            )
            response = await proxy.post("chat/completions", json={"messages": [*conversation, *HI]})
        finally:
            process.send_signal(signal.SIGTERM)
        assert b"Stopping" in await process.stderr.readline()
        rest.set()
        assert await response.read() == event("Go") + event("od", "stop")
        _, errors = await process.communicate()
    assert (process.returncode, b"Recorded calls: 1," in errors) == (0, True)
    assert replies_in(tmp_path) == [["Reply 1"], ["Reply 2", "Reply 3", "Good"]]
