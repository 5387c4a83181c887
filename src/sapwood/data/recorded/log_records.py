"""The unit that every log is split into: a request, a response, both, a span, or one of a span's events."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from sapwood.data.formats.values import Json, parse_number

RecordKind = Literal["call", "agent", "tool", "other"]
BodyReader = Callable[[Sequence[Json], Json], tuple[Json, Any]]
"""Takes the `data` of a call's records and of its agent's, and returns an API's request and response."""


class NotChatError(Exception):
    """Raised for a logged call that is no chat, such as one for embeddings."""


@dataclass(frozen=True)
class LogRecord:
    """One record of a log."""

    kind: RecordKind
    data: Json
    read_bodies: BodyReader
    columns: Json
    """What `tasks.fields` may name: a row's own fields, or a span's attributes."""
    id: str = ""
    """Shared by the records of one call. A call in one record needs none."""
    is_fragment: bool = False
    """Whether it only adds to the record with the same id, as an event does to its span."""
    parent: str = ""
    trace: str = ""
    time: float | None = None
    size: int = 0
    """The request's number of messages, which orders calls that have the same time."""
    row: Json = field(default_factory=dict)
    """The row of a request log that it came from."""


def parse_time(value: Any) -> float | None:
    """Parse an ISO 8601 time or a number, in whatever unit. Return None for anything else."""
    if math.isfinite(number := parse_number(value)):
        return number
    with suppress(TypeError, ValueError):
        moment = datetime.fromisoformat(value)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None
