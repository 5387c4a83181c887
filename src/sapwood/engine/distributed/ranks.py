"""Several processes as one engine: rank 0 runs the program, and the others only do the jobs that it sends.

What `Ranks.create` builds exists on every rank, and in a job's arguments it stands for each rank's own copy.
"""

import io
import pickle
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, ParamSpec, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

from sapwood.core.errors import InputError, RunError
from sapwood.engine.distributed.watchdog import Watchdog, new_host_group

P = ParamSpec("P")
T = TypeVar("T")
_BUCKET_CELLS = 1 << 24
_GRACE_SECONDS = 3.0
"""If all ranks raise or finish within this time of the first that raises, they are still in step."""


class Ranks:
    """The process group, with remote calls from rank 0 and collectives for use inside them."""

    def __init__(self, watchdog: Watchdog | None = None) -> None:
        """Join the default process group, which the watchdog guards. Without one, this is the only rank."""
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if watchdog else (0, 1)
        self._watchdog = watchdog
        # Two groups, since a rank whose job has raised reports that while the others may still be reducing.
        self._group = new_host_group() if watchdog else None
        self._reducing_group = new_host_group() if watchdog else None
        self._next_handle = count(1)
        self._handles: dict[int, int] = {id(self): 0}
        self._objects: dict[int, Any] = {0: self}
        self._released: list[int] = []

    @property
    def failure(self) -> BaseException | None:
        """What left the ranks out of step, after which they can do nothing together."""
        return self._watchdog.failure if self._watchdog else None

    def fail(self, error: BaseException) -> None:
        """End all ranks because of this rank's error, unless they have already ended for another."""
        if self._watchdog:
            self._watchdog.fail(error)

    def run_each(self, jobs: Sequence[Callable[[], T]], together: bool = False) -> list[T]:
        """Run one job on each rank at once. If any raises, the lowest rank's error is raised here.

        Jobs that may call collectives must run `together`. Then a rank that raises does not wait long for
        the others, which may be waiting for it, and ends them all.
        """
        if not self._group:
            return [jobs[0]()]
        if self.failure:
            raise self.failure
        pickled = {key: self._dumps(job) for key, job in {id(job): job for job in jobs[1:]}.items()}
        released = [self._released.pop() for _ in range(len(self._released))]
        messages = [(released, pickled[id(job)], together) for job in jobs[1:]]
        self._collective(dist.scatter_object_list, [None], [None, *messages])
        own_outcome = _call_catching(jobs[0])
        answers = [b""] * self.world_size
        self._gather(None, answers, own_outcome[1] if together else None)
        outcomes = [own_outcome, *map(pickle.loads, answers[1:])]
        for _, error in outcomes:
            if error:
                raise error
        return [result for result, _ in outcomes]

    def run_on_all(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run the same job on every rank, and return rank 0's result."""
        return self.run_each([partial(job, *args, **kwargs)] * self.world_size, together=True)[0]

    def create(self, factory: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Build an object on every rank, and return rank 0's."""
        build = partial(factory, *args, **kwargs)
        return self.create_with(build, build)

    def create_with(self, build_here: Callable[[], T], build_elsewhere: Callable[[], T]) -> T:
        """Build an object on every rank as `create` does, but with another function on rank 0."""
        if not self._group:
            return build_here()
        handle = next(self._next_handle)
        register: Callable[[], Any] = partial(self._register, handle, build_elsewhere)
        built = self.run_each([build_here] + [register] * (self.world_size - 1), together=True)[0]
        self._handles[id(built)] = handle
        weakref.finalize(built, lambda key: self._released.append(self._handles.pop(key, -1)), id(built))
        return built

    def shutdown(self) -> bool:
        """Tell the other ranks to exit, and return whether they could be told."""
        if not (self._watchdog and self._watchdog.stand_down()):
            return False
        try:
            dist.scatter_object_list([None], [None] * self.world_size, 0, self._group)
        except RuntimeError:
            return False
        return True

    def serve(self) -> None:
        """Run rank 0's jobs until it shuts this rank down. If the ranks fail, the watchdog exits."""
        while True:
            message: list[Any] = [None]
            self._collective(dist.scatter_object_list, message, None)
            if message[0] is None:
                return
            released, job, together = message[0]
            for handle in released:
                self._objects.pop(handle, None)
            result, error = _call_catching(partial(self._run, job))
            self._gather(_pickle_outcome(result, error, self.rank), None, error if together else None)

    def all_reduce_max(self, numbers: Sequence[int]) -> list[int]:
        """Return the maximum of each number over the ranks. A job must call this on every rank."""
        return self._all_reduce(numbers, dist.ReduceOp.MAX)

    def all_reduce_min(self, numbers: Sequence[int]) -> list[int]:
        """Return the minimum of each number over the ranks. A job must call this on every rank."""
        return self._all_reduce(numbers, dist.ReduceOp.MIN)

    def all_reduce_sum(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks. A job must call this on every rank."""
        if not self._group:
            return
        bucket, cells = [], 0
        for number, tensor in enumerate(tensors, 1):
            bucket.append(tensor)
            cells += tensor.numel()
            if cells >= _BUCKET_CELLS or number == len(tensors):
                flat = torch.cat([part.flatten() for part in bucket])
                dist.all_reduce(flat)
                for part, total in zip(bucket, flat.split([part.numel() for part in bucket]), strict=True):
                    part.copy_(total.view(part.shape))
                bucket, cells = [], 0

    def _all_reduce(self, numbers: Sequence[int], operation: Any) -> list[int]:
        if not self._group:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(tensor, operation, self._reducing_group)
        return tensor.tolist()

    def _register(self, handle: int, build: Callable[[], Any]) -> None:
        self._objects[handle] = build()

    def _gather(self, answer: bytes | None, answers: list[bytes] | None, error: Exception | None) -> None:
        """Gather the jobs' outcomes. With an error, end all ranks unless the others soon get here too."""
        deadline = threading.Timer(_GRACE_SECONDS, self.fail, [error]) if error else None
        if deadline:
            deadline.start()
        try:
            self._collective(dist.gather_object, answer, answers)
        finally:
            if deadline:
                deadline.cancel()

    def _collective(self, collective: Callable[..., Any], *objects: Any) -> None:
        try:
            if not self.failure:
                collective(*objects, 0, self._group)
        except (RuntimeError, ValueError) as error:  # the latter once the group has been aborted
            self.fail(error)
        if self.failure:
            raise self.failure from None

    def _dumps(self, job: Callable[[], Any]) -> bytes:
        pickler = cloudpickle.Pickler(file := io.BytesIO())
        pickler.persistent_id = lambda value: self._handles.get(id(value))
        try:
            pickler.dump(job)
        except (TypeError, pickle.PicklingError) as error:
            fix = "If it is a loss that was given in Python, name it as file.py:name."
            raise InputError(f"a job cannot be sent to the other ranks: {error}. {fix}", "parallel") from None
        return file.getvalue()

    def _run(self, job: bytes) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(job))
        unpickler.persistent_load = self._objects.__getitem__  # type: ignore[method-assign]
        return unpickler.load()()


def _call_catching(job: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return job(), None
    except Exception as error:
        return None, error


def _pickle_outcome(result: Any, error: Exception | None, rank: int) -> bytes:
    try:
        pickle.loads(answer := pickle.dumps((result, error)))
    except Exception as unsent:
        return pickle.dumps((None, RunError(f"Rank {rank} failed: {error or unsent!r}")))
    return answer


SINGLE_RANK = Ranks()
