"""Noticing a grader that sets a signal handler off the main thread, where Python does not allow it.

Graders with a time limit do this, and some turn the error into a score of 0.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

_noticed: ContextVar[threading.Event | None] = ContextVar("noticed", default=None)


class _NeedsMainThread(BaseException):
    """Not an Exception, so that it passes a grader's own `except Exception`."""


@cache
def install_signal_watch() -> None:
    """Before user code is imported. Outside `watching_signals`, `signal.signal` does what it always did."""
    set_handler = signal.signal

    def watched(signalnum: Any, handler: Any) -> Any:
        if (noticed := _noticed.get()) and threading.current_thread() is not threading.main_thread():
            noticed.set()
            raise _NeedsMainThread
        return set_handler(signalnum, handler)

    signal.signal = watched


@contextmanager
def watching_signals() -> Iterator[threading.Event]:
    """Ends the block, and sets the event, if its code tries."""
    noticed = threading.Event()
    token = _noticed.set(noticed)
    try:
        with suppress(_NeedsMainThread):
            yield noticed
    finally:
        _noticed.reset(token)
