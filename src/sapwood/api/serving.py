"""Serving a model over HTTP until the process is told to stop."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable
from pathlib import Path

from sapwood.api.weights import Weights
from sapwood.contracts.cancelling import uninterrupted
from sapwood.contracts.errors import InputError
from sapwood.gateway.server import Gateway


def check_address(host: str, key: str | None) -> None:
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise InputError("the API key must be printable ASCII, without spaces, and not empty.")
    if key is None and not _is_loopback(host):
        fix = "Give one with --api-key or SAPWOOD_API_KEY."
        raise InputError(f'"{host}" is not a loopback address, so the server needs a key. {fix}')


async def check_port(host: str, port: int) -> None:
    """A trial finds a taken port before the model loads. Holding on would make /health answer too early."""
    async with Gateway("").serving(host, port):
        pass


async def serve(
    weights: Weights, host: str, port: int, key: str | None, state: Path, announce: Callable[[Gateway], None]
) -> None:
    await check_port(host, port)
    gateway = Gateway(weights.manifest.model.name)
    engine, chat = await weights.open()
    from sapwood.tinker_api.app import TinkerApp

    gateway.open_to(chat, key)
    gateway.tinker = tinker = TinkerApp(engine, state, key)
    try:
        async with gateway.serving(host, port):
            announce(gateway)
            await asyncio.Event().wait()
    finally:
        await uninterrupted(tinker.close())


def _is_loopback(host: str) -> bool:
    """No name but localhost counts: any other might come to mean another address before it is bound."""
    if host == "localhost":
        return all(_is_loopback(str(found[4][0])) for found in socket.getaddrinfo(host, None))
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
