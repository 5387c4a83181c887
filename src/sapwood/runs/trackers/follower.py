"""A tracker's process. It sends what the run has logged and the tracker lacks, until its stdin has a line."""

import hashlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from filelock import FileLock

from sapwood.manifest.trackers import Tracker
from sapwood.runs.following import Logs, Row
from sapwood.runs.results import Run
from sapwood.runs.series import evaluation_rows
from sapwood.runs.settings import read_settings, with_hosts_only, without_secrets
from sapwood.runs.trackers.launching import manifest_stamp
from sapwood.runs.trackers.sink import GRACE, Point, Reach, Sink, Tracked

_PAUSE, _LONGEST_PAUSE = 1.0, 300.0


class Copier:
    def __init__(self, tracker: Tracker, run: Path) -> None:
        self._tracker, self._run, self._logs = tracker, run, Logs(run)
        self._sink: Sink | None = None
        self._reach, self._edition, self._read = Reach(), 0, 0

    def copy(self) -> None:
        logs = self._logs
        logs.update()
        if logs.edition != self._edition:
            self._edition = logs.edition
            self.close("interrupted")
        if not logs.steps:
            return
        # It is put back only if all goes well.
        sink, self._sink = self._sink or self._open(), None
        points = [_point(row, False) for row in logs.steps[self._read :]]
        points += [_point(row, True) for row in evaluation_rows(logs.evaluations)]
        if points := sorted(filter(self._reach.lacks, points), key=lambda it: it.step):
            sink.send(points)
        self._sink, self._reach, self._read = sink, self._reach.after(points), len(logs.steps)

    def close(self, status: str) -> None:
        sink, self._sink = self._sink, None
        if sink:
            sink.close(status)

    def _open(self) -> Sink:
        # A step's row has the seconds that it took, and so is like no other run's.
        id = hashlib.sha256(json.dumps(self._logs.steps[0]).encode()).hexdigest()[:16]
        settings = without_secrets(read_settings(self._run))
        tracked = Tracked(self._tracker, self._run, self._run.resolve().name, id, settings)
        sink: Sink = import_module(f"{__package__}.to_{self._tracker.name}").Sink(tracked)
        self._reach, self._read = sink.reach, 0
        return sink


def _point(row: Row, is_evaluation: bool) -> Point:
    values = {key: it for key, it in row.items() if key != "step" and isinstance(it, int | float)}
    return Point(row["step"], values, is_evaluation)


def follow(tracker: Tracker, run: Path, ended: threading.Event, warn: Callable[[str], None]) -> bool:
    """Returns whether the tracker has everything."""
    copier, pause, warned = Copier(tracker, run), _PAUSE, set()
    while True:
        is_last = ended.is_set()
        try:
            copier.copy()
            if is_last:
                copier.close(Run(run).result.status)
                return True
            pause = _PAUSE
        except Exception as error:
            if type(error) not in warned:
                warned.add(type(error))
                warn(f"{with_hosts_only(' '.join(str(error).split())) or repr(error):.400}")
            if is_last:
                return False
            pause = min(2 * pause, _LONGEST_PAUSE)
        ended.wait(pause)


def _await_the_end(ended: threading.Event) -> None:
    """Nobody else would end this process after its run was killed."""
    os.read(0, 1)
    ended.set()
    time.sleep(GRACE)
    os.killpg(0, signal.SIGKILL)


def main() -> int:
    job, ended = json.loads(sys.argv.pop()), threading.Event()
    tracker, run = Tracker.model_validate(job["tracker"]), Path(job["run"])
    warnings = os.dup(1)
    os.dup2(2, 1)  # the packages print much

    def warn(message: str) -> None:
        with suppress(OSError):
            os.write(warnings, f"{json.dumps(message)}\n".encode())

    threading.Thread(target=_await_the_end, args=[ended], daemon=True).start()
    while True:
        is_last = ended.is_set()
        if manifest_stamp(run) not in (job["stamp"], None):
            break
        if is_last:
            return 0
        ended.wait(_PAUSE)
    # That of a run which was killed a moment ago may still be sending.
    with FileLock(run / f".{tracker.name}.lock"):
        return 0 if follow(tracker, run, ended, warn) else 1


if __name__ == "__main__":
    sys.exit(main())
