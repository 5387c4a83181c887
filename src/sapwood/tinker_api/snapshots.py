"""Weights to sample from. All are on the disk, and only those that were used lately in memory."""

import asyncio
import shutil
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from sapwood.contracts.errors import Refused
from sapwood.engine.adapter_files import load_adapter
from sapwood.engine.backbone import Backbone, Published
from sapwood.engine.thread import compute
from sapwood.manifest.model import Lora

IDLE_IN_MEMORY, MOST_IN_A_SESSION = 4, 64


@dataclass(frozen=True)
class Snapshot:
    session: str
    folder: Path
    """Its own, which goes with it."""
    lora: Lora


class Snapshots:
    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._known: dict[str, Snapshot] = {}
        """The longest unused first."""
        self._loaded: dict[str, Snapshot] = {}
        self._users: Counter[str] = Counter()
        self._changing = asyncio.Lock()

    def __contains__(self, name: str) -> bool:
        return name in self._known

    async def put(self, name: str, snapshot: Snapshot) -> None:
        """Requests that are running under this name go on with the new weights."""
        async with self._changing:
            if older := self._known.pop(name, None):
                shutil.rmtree(older.folder)
            self._known[name] = snapshot
            if name in self._loaded:
                await self._load(name)
            # A client never says that it has done with one.
            for unused in self._idle_of(snapshot.session)[:-MOST_IN_A_SESSION]:
                await self._drop(unused)

    async def drop_all(self, session: str) -> None:
        async with self._changing:
            for name in self._idle_of(session):
                await self._drop(name)

    @asynccontextmanager
    async def using(self, name: str | None) -> AsyncIterator[None]:
        """Meanwhile the sampler has it under this name. None is the base model."""
        if name is None:
            yield
            return
        self._users[name] += 1
        try:
            async with self._changing:
                if name not in self._known:
                    fix = "To keep weights for longer, save them under a name and make a new sampling client"
                    raise Refused(
                        f"A session keeps its {MOST_IN_A_SESSION} last used samplers' weights. {fix}."
                    )
                self._known[name] = self._known.pop(name)
                if name not in self._loaded:
                    idle = [it for it in self._known if it in self._loaded and not self._users[it]]
                    for unused in idle[: 1 - IDLE_IN_MEMORY]:
                        await self._unload(unused)
                    await self._load(name)
            yield
        finally:
            self._users -= Counter([name])

    def _idle_of(self, session: str) -> list[str]:
        return [name for name, it in self._known.items() if it.session == session and not self._users[name]]

    async def _load(self, name: str) -> None:
        backbone, snapshot = self._backbone, self._known[name]

        def load() -> None:
            assert backbone.layers
            load_adapter(adapter := backbone.layers.new_adapter(snapshot.lora, 0), snapshot.folder)
            backbone.published[name] = Published(0, adapter.snapshot(backbone.model.dtype))
            self._loaded[name] = snapshot

        await compute(load)

    async def _unload(self, name: str) -> None:
        def unload() -> None:
            self._backbone.published.pop(name, None)
            self._loaded.pop(name, None)

        await compute(unload)  # after any pass that a cancelled request is still in

    async def _drop(self, name: str) -> None:
        await self._unload(name)
        shutil.rmtree(self._known.pop(name).folder)
