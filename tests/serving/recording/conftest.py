import asyncio
from types import SimpleNamespace

import pytest
import uvicorn.server
from serving.recording.proxies import proxy_to, raw_provider

from sapwood.serving.recording import recorder


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    """Uvicorn sleeps for 0.2 s as it stops, which is longer than most of these tests take."""
    quick = {**vars(asyncio), "sleep": lambda seconds: asyncio.sleep(seconds / 20)}
    monkeypatch.setattr(uvicorn.server, "asyncio", SimpleNamespace(**quick))
    monkeypatch.setattr(recorder, "_WRITE_PAUSE_SECONDS", 0.01)


@pytest.fixture
async def provider():
    async with raw_provider() as provider:
        yield provider


@pytest.fixture
async def proxy(provider, tmp_path):
    async with proxy_to(f"{provider.url}/v1", tmp_path) as proxy:
        yield proxy
