"""Programs that were written against a release keep working."""

import httpx
import pytest
from compatibility import surface

from sapwood.envs.server import EnvServer
from sapwood.gateway.server import Gateway
from sapwood.serving.classic_policy import ClassicPolicyApp
from sapwood.serving.recording.server import recording_proxy


@pytest.fixture(scope="module")
def present():
    return surface.present()


def test_nothing_public_is_removed_or_changed(present):
    broken = [*surface.breaks(surface.promised(), present)]
    assert not broken, "\n".join(["Users' programs rely on these. Keep the old form working:", *broken])


def test_the_listing_has_every_addition(present):
    fix = "If the addition is meant to be public for good, run: python tests/compatibility/surface.py"
    assert surface.text(present) == surface.LISTING.read_text(), fix


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"python f()": ["1:a!", "2:b=1", "3:c=2", "d=3"], "python g()": ["1:a!"]}, None),
        ({"python f()": ["1:a=0", "2:b=1"]}, None),
        ({"python f()": ["1:a!", "2:c=2", "3:b=1"]}, "python f() has lost or changed 2:b=1"),
        ({"python f()": ["1:a!", "2:b=2"]}, "python f() has lost or changed 2:b=1"),
        ({"python f()": ["1:a!", "2:b=1", "c!"]}, "python f() has come to require c!"),
        ({"command go": ["--fast="]}, "command go has lost or changed --fast"),
        ({"command go": None}, "command go is gone"),
    ],
)
def test_a_break_is_told_from_an_addition(change, problem):
    old = {"python f()": ["1:a!", "2:b=1"], "command go": ["--fast"]}
    new = {subject: words for subject, words in (old | change).items() if words is not None}
    assert [*surface.breaks(old, new)] == [problem] * bool(problem)


async def test_every_promised_route_is_served(tmp_path):
    async def is_served(method, path):
        statuses = [(await client.request(method, path)).status_code for client in clients]
        return any(status not in (404, 405) for status in statuses)

    def client_of(app):
        return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")

    gateway, promised = Gateway("model"), surface.promised()
    async with (
        gateway.listen(),
        httpx.AsyncClient(base_url=(origin := gateway.base_url.removesuffix("/v1"))) as chat,
        recording_proxy(origin, tmp_path) as proxy_url,
        httpx.AsyncClient(base_url=proxy_url) as proxy,
    ):
        clients = [
            chat,
            proxy,
            client_of(ClassicPolicyApp(None, "key")),
            client_of(EnvServer("env", None, {}, 1, None)),
        ]
        for method in ("GET", "POST"):
            assert not await is_served(method, "/v1/nothing")
            for path in promised[f"routes {method}"]:
                assert await is_served(method, path), f"{method} {path} is gone"
        for prefix in ("/v1", "/roles/judge", "/episodes/name"):
            assert await is_served("POST", f"{prefix}/v1/messages"), f"{prefix}/v1 is gone"
