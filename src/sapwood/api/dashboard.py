"""Serving the web page until the process is told to stop."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from sapwood.contracts.errors import InputError, RunError
from sapwood.dashboard.app import make_app
from sapwood.gateway.listening import listening
from sapwood.runs.listing import open_places
from sapwood.runs.storage import fetched, is_url

_UNUSED = ("checkpoints",)
_FETCH_SECONDS = 15
log = logging.getLogger(__name__)


async def serve(
    places: Sequence[str], host: str, port: int, key: str | None, announce: Callable[[str], None]
) -> None:
    folders = await asyncio.to_thread(open_places, places, skip=_UNUSED)
    async with listening(make_app(folders, key), host, port) as url:
        announce(url)
        while True:
            await asyncio.sleep(_FETCH_SECONDS)
            for place in filter(is_url, places):
                try:
                    await asyncio.to_thread(fetched, place, skip=_UNUSED)
                except (InputError, RunError, OSError) as error:
                    log.warning("%s is shown as it was: %s", place, error)
