import pytest

from sapwood.contracts.errors import Busy
from sapwood.manifest.loading import load_manifest
from sapwood.rollout.pool import open_pool


async def test_a_single_worker_is_used_again_after_its_episode_met_a_busy_server():
    manifest = load_manifest({"model": "none", "env": "math", "rollout": {"mode": "inline"}})
    async with open_pool(manifest) as pool:
        with pytest.raises(Busy):
            async with pool.lease(alone=True) as first:
                raise Busy("it is full")
        async with pool.lease(alone=True) as second:
            assert second is first
