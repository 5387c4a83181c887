import pytest
from serving.recording.proxies import proxy_to, raw_provider


@pytest.fixture
async def provider():
    async with raw_provider() as provider:
        yield provider


@pytest.fixture
async def proxy(provider, tmp_path):
    async with proxy_to(f"{provider.url}/v1", tmp_path) as proxy:
        yield proxy
