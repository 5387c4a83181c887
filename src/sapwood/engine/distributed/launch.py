"""Launching ranks and joining them in a process group: torchrun's, or our own here or on a cluster."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import cache
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist
import transformers
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from sapwood.config.training import ParallelSettings, torchrun_world_size
from sapwood.core.errors import InputError, ProcessLostError, RunError
from sapwood.core.interrupts import uninterrupted
from sapwood.core.processes import ChildProcess, python_module
from sapwood.engine.compute_thread import on_compute_thread
from sapwood.engine.distributed.ranks import SINGLE_RANK, Ranks
from sapwood.engine.distributed.watchdog import Watchdog, abort_device_collectives, join_watchers
from sapwood.rollout.placement import LOCAL_PLACEMENT, PYTHON, Placement

log = logging.getLogger(__name__)
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def _local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@cache
def join_torchrun() -> Ranks:
    """Join the processes that torchrun started. Only rank 0 returns; the others serve it until it exits."""
    rank, local_rank = (int(os.environ.get(variable, 0)) for variable in ("RANK", "LOCAL_RANK"))
    ranks = _join(rank, torchrun_world_size(), local_rank, _local_world_size())
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # or an agent's libraries would take it for a rank
        os.environ.pop(name, None)
    return ranks


@asynccontextmanager
async def launch_ranks(
    settings: ParallelSettings | None, device: torch.device, placement: Placement = LOCAL_PLACEMENT
) -> AsyncIterator[Ranks]:
    """Start or join the ranks that the `parallel` settings ask for, and shut them down on exit."""
    gpus = torch.cuda.device_count() if device.type == "cuda" and placement.is_local else 0
    requested = settings.ranks if settings else None
    world_size = torchrun_world_size() or (settings and (requested or gpus)) or 1
    if requested and requested != world_size:
        raise InputError(f"torchrun has started {world_size}. Leave it out.", "parallel.ranks")
    if world_size > 1 and (device.index is not None or device.type == "mps"):
        raise InputError(f"ranks cannot share {device}. Use cuda or cpu.", "model.device")
    if 0 < gpus < (_local_world_size() if torchrun_world_size() else world_size):
        raise InputError(f"this machine has {gpus} GPUs, and each rank needs one.", "parallel.ranks")
    if torchrun_world_size():
        yield join_torchrun()
    elif world_size == 1:
        if settings and not requested:
            log.warning("There is one device, so parallel does nothing. Set parallel.ranks, or use torchrun.")
        yield SINGLE_RANK
    else:
        async with AsyncExitStack() as stack:
            if placement.is_local:
                rendezvous: AbstractContextManager[Ranks] = _start_locally(world_size)
            else:
                rendezvous = await _start_on_cluster(world_size, placement, stack)
            cleanup = ExitStack()
            stack.push_async_callback(lambda: uninterrupted(on_compute_thread(cleanup.close)))
            yield await on_compute_thread(cleanup.enter_context, rendezvous)


async def _start_on_cluster(
    world_size: int, placement: Placement, stack: AsyncExitStack
) -> AbstractContextManager[Ranks]:
    """Start a rank on each of a cluster's sites, and so on a GPU of its own.

    They listen only on the addresses that the cluster uses.
    """
    listener = socket.create_server((host := placement.host, 0))
    port = listener.getsockname()[1]
    store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())

    async def run(rank: int) -> str:
        async with placement.reserve("learner", rank) as site:
            command = [PYTHON, "-m", __name__, f"{host}:{port}", str(rank), str(world_size), site.host]
            return await site.run(command, {}, quiet=False)

    others = [asyncio.create_task(run(rank)) for rank in range(1, world_size)]
    stack.push_async_callback(lambda: asyncio.gather(*others, return_exceptions=True))
    for other in others:
        stack.callback(other.cancel)
    while not store.check([f"started/{rank}" for rank in range(1, world_size)]):
        for other in (await asyncio.wait(others, timeout=0.1, return_when=asyncio.FIRST_COMPLETED))[0]:
            raise ProcessLostError(f"Rank {others.index(other) + 1} {other.result()} as it started.")

    @contextmanager
    def rendezvous() -> Iterator[Ranks]:
        _use_interface_of(host)
        ranks = _join(0, world_size, 0, 1, store=store)
        try:
            yield ranks
        finally:
            _shutdown(ranks)

    return rendezvous()


def _use_interface_of(host: str) -> None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            for variable in _INTERFACES:
                os.environ.setdefault(variable, name)


@contextmanager
def _start_locally(world_size: int) -> Iterator[Ranks]:
    """Start ranks on this machine. They rendezvous through a file, and listen on loopback only."""
    threads = max(torch.get_num_threads() // world_size, 1)
    variables = {**os.environ, "OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
    interfaces = dict.fromkeys(_INTERFACES, _LOOPBACK)
    with ExitStack() as cleanup:
        path = f"{cleanup.enter_context(tempfile.TemporaryDirectory())}/store"
        store, others = FileStore(path, -1), []
        for rank in range(1, world_size):
            command = python_module(__name__, path, rank, world_size)
            other = ChildProcess(command, env=variables | interfaces, stdin=subprocess.DEVNULL, stdout=2)
            others.append(cleanup.enter_context(other))
        for rank, other in enumerate(others, 1):
            while not store.check([f"started/{rank}"]):
                if other.poll() is not None:
                    raise RunError(f"Rank {rank} exited with code {other.returncode} as it started.")
                time.sleep(0.02)
        for name, value in interfaces.items():
            cleanup.callback(_restore, name, os.environ.get(name))
            os.environ[name] = value
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        ranks = _join(0, world_size, 0, world_size, others, store=store)
        cleanup.callback(_shutdown, ranks)
        yield ranks


def _restore(name: str, value: str | None) -> None:
    if value is None:
        del os.environ[name]
    else:
        os.environ[name] = value


def _join(
    rank: int,
    world_size: int,
    local_rank: int,
    local_world_size: int,
    children: Sequence[ChildProcess] = (),
    **options: Any,
) -> Ranks:
    """Initialize the process group. On any rank but 0, serve it and never return."""
    if has_gpus := local_world_size <= torch.cuda.device_count():
        torch.cuda.set_device(local_rank)
    backend = "cpu:gloo,cuda:nccl" if has_gpus else "gloo"
    dist.init_process_group(backend, rank=rank, world_size=world_size, **options)
    ranks = Ranks(Watchdog(children))
    return _serve_until_exit(ranks) if rank else ranks


def _serve_until_exit(ranks: Ranks) -> NoReturn:
    # A signal reaches every rank, and the first needs the others to save its checkpoint.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    logging.disable(logging.WARNING)  # the first rank says the same
    transformers.logging.set_verbosity_error()
    # It leaves by os._exit, since a group that has lost a member may hang while it is torn down.
    try:
        ranks.serve()
        dist.destroy_process_group()
    except BaseException as error:  # rank 0 reports it
        ranks.fail(error)
    os._exit(0)


def _shutdown(ranks: Ranks) -> None:
    """Shut the ranks down. NCCL's group can be destroyed only by all ranks together, or else is aborted."""
    if not ranks.shutdown():
        abort_device_collectives()
    if dist.is_initialized():
        dist.destroy_process_group()
    join_watchers()


def _main(address: str, rank: str, world_size: str, own_host: str = "") -> None:
    """Run one rank, which finds the others through a file, or on a cluster at rank 0's address."""
    store: Store
    if own_host:
        _use_interface_of(own_host)
        host, _, port = address.rpartition(":")
        store, local = TCPStore(host, int(port)), (0, 1)
    else:
        store, local = FileStore(address, -1), (int(rank), int(world_size))
    store.set(f"started/{rank}", "")
    _join(int(rank), int(world_size), *local, store=store)


if __name__ == "__main__":
    _main(*sys.argv[1:])
