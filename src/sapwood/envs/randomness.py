"""Python's and numpy's global generators, made private to each environment that runs in this process.

Many environments seed them in `reset` and draw from them in `step`. A lock would make episodes take turns.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import numpy as np

Generators = tuple[random.Random, np.random.RandomState]
_own: ContextVar[Generators | None] = ContextVar("generators", default=None)


def generators(seed: int) -> Generators:
    return random.Random(seed), np.random.RandomState(seed % 2**32)


@contextmanager
def drawing_from(own: Generators | None) -> Iterator[None]:
    token = _own.set(own)
    try:
        yield
    finally:
        _own.reset(token)


@cache
def install() -> None:
    """Before the environment is imported, since it may import these functions by name."""
    for place, (module, kind) in enumerate([(random, random.Random), (np.random, np.random.RandomState)]):
        for name in module.__all__:
            if hasattr(kind, name):
                private = _private(getattr(module, name), place, name)
                private.__module__, private.__qualname__ = module.__name__, name  # where pickle will look
                setattr(module, name, private)


def _private(shared: Callable[..., Any], place: int, name: str) -> Callable[..., Any]:
    @wraps(shared)
    def draw(*arguments: Any, **options: Any) -> Any:
        own = _own.get()
        return (getattr(own[place], name) if own else shared)(*arguments, **options)

    return draw
