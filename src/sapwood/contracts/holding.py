"""An object that another process keeps."""

from collections.abc import Callable
from typing import Any, Protocol


class Holder(Protocol):
    """Each method starts the work, and returns what waits for its result. That may raise Lost."""

    def make(self, maker: Callable[..., Any], *arguments: Any) -> Callable[[], None]: ...

    def call(self, method: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """With that object as the first argument."""


Holders = Callable[[int], Holder]
"""From a learner's number, which counts from 1."""
