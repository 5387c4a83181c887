"""Rollout workers on other nodes. An actor there keeps ordinary worker processes, and passes messages on."""

import asyncio
import itertools
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError

from sapwood.contracts.errors import RunError
from sapwood.rollout.links import Functions, ProcessLink, packed_functions, packed_order
from sapwood.rollout.orders import Order, Ready, Report

_ASK_SECONDS = 1.0


class WorkerHost:
    def __init__(self) -> None:
        self._links: dict[int, tuple[ProcessLink, asyncio.Task[str], asyncio.Queue[Report | str]]] = {}

    async def is_there(self) -> None:
        """It answers once the actor is up."""

    async def start(self, id: int, functions: bytes) -> None:
        reports: asyncio.Queue[Report | str] = asyncio.Queue()
        life = asyncio.create_task((link := ProcessLink(functions, warm=True)).run(reports.put_nowait))
        life.add_done_callback(lambda _: reports.put_nowait("ended" if life.cancelled() else life.result()))
        self._links[id] = link, life, reports

    async def send(self, id: int, orders: Sequence[bytes]) -> None:
        for order in orders:
            self._links[id][0].send_packed(order)

    async def hear(self, id: int) -> bytes:
        """All that it has reported, and at last how it ended."""
        reports = self._links[id][2]
        return pickle.dumps([await reports.get(), *(reports.get_nowait() for _ in range(reports.qsize()))])

    async def end(self, id: int) -> None:
        if found := self._links.pop(id, None):
            found[1].cancel()
            await asyncio.wait([found[1]])


class WorkerHosts:
    """Ray restarts a lost host wherever it finds room. Meanwhile, the others take its workers."""

    def __init__(self, actors: Sequence[Any], patience: float) -> None:
        self.actors, self.ids = actors, itertools.count()
        self.loads = [0] * len(actors)
        self._patience, self._has_lost = patience, False

    def link(self, functions: Functions) -> "RayLink":
        return RayLink(self, packed_functions(functions))

    def note_loss(self) -> None:
        self._has_lost = True

    async def choose(self) -> int:
        """The least busy that answers."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                while True:
                    for number in sorted(range(len(self.actors)), key=self.loads.__getitem__):
                        self.loads[number] += 1
                        if not self._has_lost or await self._answers(number):
                            return number
                        self.loads[number] -= 1
        raise RunError(
            f"No node had room for a rollout worker within {self._patience:g} s (cluster.patience)."
        )

    async def _answers(self, number: int) -> bool:
        try:
            await asyncio.wait_for(self.actors[number].is_there.remote(), _ASK_SECONDS)
        except (RayError, TimeoutError):
            await asyncio.sleep(_ASK_SECONDS / 10)
            return False
        return True


class RayLink:
    def __init__(self, hosts: WorkerHosts, functions: bytes) -> None:
        self._hosts, self._functions, self._is_ready = hosts, functions, False
        self._orders: asyncio.Queue[bytes] = asyncio.Queue()

    def send(self, order: Order) -> None:
        self._orders.put_nowait(packed_order(order))

    async def run(self, hear: Callable[[Report], None]) -> str:
        while True:  # one that is lost as it starts has nothing to answer for
            number, id = await self._hosts.choose(), next(self._hosts.ids)
            host = self._hosts.actors[number]
            sending = asyncio.create_task(self._keep_sending(host, id))
            try:
                return await self._converse(host, id, hear)
            except RayError:
                self._hosts.note_loss()
                if self._is_ready:
                    return "was lost with its node"
            finally:
                sending.cancel()
                self._hosts.loads[number] -= 1
                ending = host.end.remote(id)
                if asyncio.current_task().cancelling():  # type: ignore[union-attr]
                    with suppress(RayError, TimeoutError):
                        await asyncio.wait_for(ending, 5)

    async def _converse(self, host: Any, id: int, hear: Callable[[Report], None]) -> str:
        await host.start.remote(id, self._functions)
        while True:
            for report in pickle.loads(await host.hear.remote(id)):
                if isinstance(report, str):
                    return report
                self._is_ready |= isinstance(report, Ready)
                hear(report)

    async def _keep_sending(self, host: Any, id: int) -> None:
        """One batch at a time, since Ray may reorder an actor's calls."""
        with suppress(RayError):
            while True:
                first = await self._orders.get()
                orders = [first, *(self._orders.get_nowait() for _ in range(self._orders.qsize()))]
                await host.send.remote(id, orders)
