"""Ending all ranks at once, with the real cause, when one of them dies or cannot go on.

A rank inside an NCCL collective notices nothing until the collective times out, which takes many minutes.
So threads wait on a group of their own, on which a closed connection means that the other end has died.
"""

import os
import pickle
import subprocess
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sapwood.core.errors import InputError, ProcessLostError, RunError
from sapwood.core.processes import ChildProcess, describe_exit
from sapwood.engine.memory import ESTIMATE_HINT, is_out_of_memory
from sapwood.torch_compat import abort_process_group

_NO_TIMEOUT = timedelta(days=365)
_THREAD_NAME = "sapwood-watchdog"
_NOTICE_SECONDS = 2.0
"""How long one thread may take to learn of a death that another has noticed."""
_RESUME_HINT = "Its own output says why, unless it was killed, as for want of memory. Go on with --resume."
_aborting = threading.Lock()


def new_host_group() -> dist.ProcessGroup:
    """Create a gloo group of all ranks, which waits without limit. Every rank must call this."""
    return dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)  # type: ignore[no-any-return]


class Watchdog:
    """Rank 0 watches every other rank, and each of those watches rank 0, and exits when that says so."""

    def __init__(self, children: Sequence[ChildProcess] = ()) -> None:
        """Start watching. `children` are the processes of ranks 1 and up, if this one started them."""
        self.failure: BaseException | None = None
        self._group, self._rank, self._children = new_host_group(), dist.get_rank(), children
        self._others = range(1, dist.get_world_size())
        self._lock, self._has_ended = threading.Lock(), threading.Event()
        for rank in [0] if self._rank else self._others:
            watch = self._watch_other if rank else self._watch_first
            threading.Thread(target=watch, args=[rank], name=_THREAD_NAME, daemon=True).start()

    def fail(self, error: BaseException) -> None:
        """End all ranks because of this rank's error. Only rank 0 returns, and its `failure` says why."""
        if _is_lost_connection(error):  # a symptom, whose cause a watcher is about to learn
            if self._has_ended.wait(_NOTICE_SECONDS * (2 if self._rank else 1)):
                return
            error = ProcessLostError(f"Rank {self._rank} lost its connection to another: {error}")
        if not self._rank:
            self._end_all(_explained(error, 0))
            return
        with self._lock, suppress(RuntimeError):
            dist.send_object_list([_explained(error, self._rank)], 0, self._group)
        threading.Event().wait()  # if it exited now, the others might blame that first

    def stand_down(self) -> bool:
        """Expect the other ranks to exit. Return False if they have already failed."""
        return self._record(RunError("The ranks have been shut down."))

    def _record(self, failure: BaseException) -> bool:
        """Keep the failure and return True, if it is the first."""
        with self._lock:
            is_first = self.failure is None
            self.failure = self.failure or failure
        self._has_ended.set()
        return is_first

    def _end_all(self, failure: BaseException) -> None:
        if self._record(failure):
            for rank in self._others:
                with suppress(RuntimeError, ValueError):
                    dist.send(torch.zeros(1), rank, self._group)
            abort_device_collectives()  # gloo's end by themselves, as the others exit

    def _watch_other(self, rank: int) -> None:
        report: list[Any] = [None]
        with suppress(RuntimeError, ValueError):
            dist.recv_object_list(report, rank, self._group)
        if not self.failure:
            self._end_all(report[0] or self._death(rank))

    def _watch_first(self, rank: int) -> None:
        try:
            dist.recv(torch.zeros(1), rank, self._group)
        except RuntimeError:  # under torchrun, this is how every run ends
            os._exit(0)
        os._exit(1)

    def _death(self, rank: int) -> RunError:
        how = "has ended"
        if self._children:
            with suppress(subprocess.TimeoutExpired):
                how = describe_exit(self._children[rank - 1].wait(_NOTICE_SECONDS / 2))
        return ProcessLostError(f"Rank {rank} {how}. {_RESUME_HINT}")


def abort_device_collectives() -> None:
    """Abort NCCL's communicators, if there are any, which frees a thread that is waiting for one."""
    with _aborting:
        if dist.is_initialized() and "nccl" in dist.get_backend():
            abort_process_group()


def join_watchers() -> None:
    """Wait for the watching threads, which end when the other ranks have exited."""
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(_NOTICE_SECONDS)


def _is_lost_connection(error: BaseException) -> bool:
    is_torch_error = isinstance(error, RuntimeError) and not isinstance(error, RunError)
    return is_torch_error and (isinstance(error, dist.DistError) or "gloo" in str(error))


def _explained(error: BaseException, rank: int) -> BaseException:
    """Return the error that rank 0 is to raise for a rank's own."""
    if isinstance(error, Exception) and not isinstance(error, RunError) and is_out_of_memory(error):
        return RunError(f"Rank {rank} ran out of memory: {str(error).partition('. ')[0]}. {ESTIMATE_HINT}")
    if not rank:
        return error
    if isinstance(error, InputError | RunError):
        with suppress(Exception):  # not every error survives pickling
            return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    return RunError(f"Rank {rank} failed: {''.join(traceback.format_exception(error)).strip()}")
