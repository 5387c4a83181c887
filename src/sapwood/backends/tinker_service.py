"""A session with a Tinker server, through the official SDK."""

import asyncio
import inspect
import logging
import os
import urllib.error
import urllib.request
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tinker

from sapwood.contracts.errors import InputError, RunError, suggest
from sapwood.contracts.keys import NO_KEY, read_key
from sapwood.manifest.backends import TINKER_POINTER, Tinker
from sapwood.runs.files import read_record

log = logging.getLogger(__name__)
WATCH_EVERY = 15.0
_NO_KEY = f"tml-{NO_KEY}"
"""A server of one's own may want no key. The hosted one does, and the SDK sends none without that prefix."""
_CLOSING_SECONDS, _LINK_SECONDS = 10, 3600


@dataclass(frozen=True)
class Server:
    service: tinker.ServiceClient
    rest: Any


async def call(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Some of the SDK's methods block and some give a future, and which do differs between its releases."""
    try:
        value = await asyncio.to_thread(method, *arguments, **options)
        if inspect.isawaitable(value):
            return await value
        return await asyncio.wrap_future(value) if isinstance(value, Future) else value
    except (tinker.TinkerError, ValueError, AssertionError) as error:
        raise RunError(f"The Tinker server's {method.__name__} failed: {error}") from error


@asynccontextmanager
async def connected(backend: Tinker) -> AsyncIterator[Server]:
    url = backend.base_url or os.environ.get("TINKER_BASE_URL") or None
    key = read_key(backend.api_key_env, "backend.api_key_env", _NO_KEY if url else "")
    if not key.startswith("tml-"):
        raise InputError(
            f"${backend.api_key_env} must hold a key that begins with tml-.", "backend.api_key_env"
        )
    if url:
        await asyncio.to_thread(_check_reachable, url)
    service = tinker.ServiceClient(base_url=url, api_key=key)
    watching = asyncio.create_task(_watch(url))
    try:
        # SkyRL's server needs an old release of the SDK, which has other ways to the same routes.
        if hasattr(tinker, "RestClient"):
            yield Server(service, await _opened(tinker.RestClient, base_url=url, api_key=key))
        else:
            yield Server(service, await _opened(service.create_rest_client))
    finally:
        watching.cancel()
        with suppress(RunError, TimeoutError, AttributeError):  # older releases cannot close
            await asyncio.wait_for(call(service.close, "success"), _CLOSING_SECONDS)


async def context_of(server: Server, model: str, key: str) -> int | None:
    """The server's limit for a model. Raises InputError if it lacks that model."""
    try:
        asked = server.rest if hasattr(server.rest, "get_server_capabilities") else server.service
        listed = (await call(asked.get_server_capabilities)).supported_models
    except RunError as error:
        raise InputError(str(error), "backend") from None
    offered = {it.model_name: getattr(it, "max_context_length", None) for it in listed}
    if model not in offered:
        raise InputError(f'the Tinker server has no "{model}". {suggest(model, offered)}', key)
    return offered[model]


def path_in(checkpoint: Path) -> str:
    """Where the server has this checkpoint's weights."""
    if not (checkpoint / TINKER_POINTER).exists():
        raise InputError(
            f"{checkpoint} was not trained with backend: tinker, which cannot take other weights."
        )
    return str(read_record(checkpoint / TINKER_POINTER)["path"])


async def download(backend: Tinker, checkpoint: Path, folder: Path) -> None:
    """The adapter's files, as the server writes them."""
    async with connected(backend) as server:
        client = await call(server.service.create_training_client_from_state, path_in(checkpoint))
        path = (await call(client.save_weights_external, "export", ttl_seconds=_LINK_SECONDS)).path
        for name, url in (await call(server.rest.get_external_weights_urls, path)).urls.items():
            if Path(name).name != name or not url.startswith(("http://", "https://")):
                raise RunError(
                    f"The Tinker server offers {name!r:.200}, which is not a plain file to download."
                )
            try:
                await asyncio.to_thread(urllib.request.urlretrieve, url, folder / name)
            except OSError as error:
                raise RunError(f"Downloading {name} from the Tinker server failed: {error}") from None
        await call(server.rest.delete_checkpoint_from_tinker_path, path)


async def _opened(make: Callable[..., Any], **options: Any) -> Any:
    """The first call to the server, which is the one that shows a wrong key."""
    try:
        return await call(make, **options)
    except RunError as error:
        raise InputError(f"the Tinker server refuses: {error.__cause__}", "backend") from None


async def _watch(url: str | None) -> None:
    """The SDK waits for a server that is down, and says nothing."""
    was_up = True
    while url:
        await asyncio.sleep(WATCH_EVERY)
        try:
            await asyncio.to_thread(_check_reachable, url)
            was_up = True
        except InputError as error:
            if was_up:
                log.warning("%s Waiting for it. To leave, press Ctrl-C twice, and --resume later.", error)
            was_up = False


def _check_reachable(url: str) -> None:
    """The SDK would try a wrong address for minutes."""
    try:
        urllib.request.urlopen(f"{url.rstrip('/')}/api/v1/healthz", timeout=30).close()
    except urllib.error.HTTPError as answer:
        answer.close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"no server answers at {url}: {getattr(error, 'reason', error)}.", "backend.base_url"
        ) from None
