"""Training as a Ray task, watched from here: it is stopped in good order, and resumed when it is lost."""

import _thread
import asyncio
import logging
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import cloudpickle
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sapwood.cluster.demands import check_possible, demands_of
from sapwood.cluster.placement import OnRay, Surroundings
from sapwood.cluster.reservations import Reservation, possible_nodes, reserved
from sapwood.contracts.errors import InputError, Lost, RunError
from sapwood.contracts.interrupts import Interrupted, signals_deferred
from sapwood.manifest.classic import ClassicManifest
from sapwood.manifest.cluster import ClusterOfAnyRun
from sapwood.manifest.schema import Manifest
from sapwood.runs.folder import BULK
from sapwood.runs.results import RESULT, Run
from sapwood.runs.storage import fetched, is_url

log = logging.getLogger(__name__)
_LAST_LINES_SECONDS = 0.5


class Training(Protocol):
    def __call__(self, placement: OnRay, *, resume: bool, overwrite: bool) -> object: ...


def supervise(
    manifests: Sequence[Manifest | ClassicManifest], job: Training, out: str, *, resume: bool, overwrite: bool
) -> None:
    """Ray is connected. `out` is a URL or an absolute path."""
    settings = manifests[0].cluster
    assert settings
    demands = demands_of(manifests, nodes := possible_nodes())
    check_possible(demands, nodes)
    surroundings, packed, first = _surroundings(settings), _packed(job), _state_of(out)
    furthest, losses = -1, 0
    with signals_deferred() as stopping, _marker_beside(out) as marker:
        while True:
            with reserved(demands, marker, settings.patience, stopping) as reservation:
                if not reservation:
                    return
                arguments = (packed, surroundings, settings.patience, marker, resume, overwrite)
                if not (lost := _attempt(reservation, arguments, stopping)) or stopping():
                    return
            if (state := _state_of(out)) != first and state:  # it has begun, in place of any run before
                resume, overwrite = True, False
                furthest, losses = (state[0], 0) if state[0] > furthest else (furthest, losses)
            if (losses := losses + 1) > settings.restarts:
                raise RunError(
                    f"{lost} That was once more than cluster.restarts allows. Go on with --resume."
                )
            log.warning("%s The run starts again from its last checkpoint.", lost)


def _attempt(reservation: Reservation, arguments: Sequence[Any], stopping: Callable[[], bool]) -> str | None:
    """Says how the learner was lost, if it was."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    stop: Any = ray.remote(_StopSignal).options(num_cpus=0, scheduling_strategy=here).remote()
    learn = ray.remote(max_calls=1, max_retries=0)(_learn).options(**reservation.options("learner", 0))
    outcome, is_sent = learn.remote(reservation, stop, *arguments), False
    try:
        while not ray.wait([outcome], timeout=0.2)[0]:
            if stopping() and not is_sent:
                is_sent = bool(stop.send.remote())
        time.sleep(_LAST_LINES_SECONDS)  # Ray brings what it printed by another way
        error = ray.get(outcome)
    except RayTaskError as failure:
        raise failure.cause from failure
    except RayError as loss:
        return f"The learner was lost ({type(loss).__name__})."
    finally:
        ray.kill(stop)
    if error and not isinstance(error, Lost):
        raise error
    return f"{str(error).partition('.')[0]}." if error else None


class _StopSignal:
    def __init__(self) -> None:
        self._sent = asyncio.Event()

    async def send(self) -> None:
        self._sent.set()

    async def wait(self) -> None:
        await self._sent.wait()


def _learn(
    reservation: Reservation,
    stop: Any,
    job: bytes,
    surroundings: Surroundings,
    patience: float,
    marker: Path | None,
    resume: bool,
    overwrite: bool,
) -> Exception | None:
    def stop_when_told() -> None:
        with suppress(RayError):  # with nobody left to watch it, it stops too
            ray.get(stop.wait.remote())
        _thread.interrupt_main(signal.SIGINT)

    surroundings.adopt()
    placement = OnRay(reservation, surroundings, patience)
    if marker and not marker.exists():
        fix = "Give --out a folder that the nodes share, or an s3:// URL."
        return InputError(f"the learner is on {placement.host}, which cannot see {marker.parent}. {fix}")
    try:
        threading.Thread(target=stop_when_told, daemon=True).start()
        cloudpickle.loads(job)(placement, resume=resume, overwrite=overwrite)
    except (InputError, RunError, OSError) as error:
        return error
    except (Interrupted, KeyboardInterrupt):
        return Lost("The learner was told to stop.")
    return None


def _packed(job: Training) -> bytes:
    try:
        return bytes(cloudpickle.dumps(job))
    except Exception as error:
        fix = "Name the code as file.py:name, and the tasks as files."
        raise InputError(
            f"what was given in Python cannot be sent there ({error}). {fix}", "cluster"
        ) from None


def _surroundings(settings: ClusterOfAnyRun) -> Surroundings:
    if missing := [it for it in settings.env if it not in os.environ]:
        raise InputError(f"${missing[0]} is not set here.", "cluster.env")
    return Surroundings({it: os.environ[it] for it in settings.env}, str(Path.cwd()), [*sys.path])


def _state_of(out: str) -> tuple[int, int] | None:
    """The run's steps, and when its result was written."""
    with suppress(InputError, RunError, OSError):
        folder = fetched(out, skip=BULK)
        return Run(folder).result.steps, (folder / RESULT).stat().st_mtime_ns
    return None


@contextmanager
def _marker_beside(out: str) -> Iterator[Path | None]:
    """A file by which the learner can tell that it sees the same disk."""
    with ExitStack() as stack:
        marker = None
        with suppress(OSError):  # the learner says why it cannot write there
            if not is_url(out):
                folder = next(filter(Path.is_dir, [Path(out), *Path(out).parents]))
                marker = Path(
                    stack.enter_context(tempfile.NamedTemporaryFile(prefix=".sapwood-", dir=folder)).name
                )
        yield marker
