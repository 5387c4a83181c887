"""Dotted paths to the values inside a row, such as `response.choices.0.message.content`."""

import re
from collections.abc import Mapping
from typing import Any

from sapwood.data.formats.values import RowFormatError, parse_if_encoded

Fields = Mapping[str, str | None]
"""`tasks.fields`: for each name, the path to its value, or None to hide it."""
_INDEX = re.compile(r"-?[0-9]{1,18}")


class MissingFieldError(RowFormatError):
    """Raised when a row has nothing at a path. The message says what is there instead."""


def value_at(row: Mapping[str, Any], path: str) -> Any:
    """Return the value at a dotted path, which leads through objects, lists and JSON that is held as text.

    A negative index counts from a list's end. At any depth, a key with dots in its own name comes first.
    """
    value: Any = row
    names, start = path.split("."), 0
    while start < len(names):
        value = parse_if_encoded(value)
        if (step := _step(value, names[start:])) is None:
            raise MissingFieldError(f"found: {_describe(value):.300}")
        value, start = value[step[0]], start + step[1]
    return value


def has_path(row: Mapping[str, Any], path: str) -> bool:
    """Tell whether a row has a value, which may be null, at a dotted path."""
    try:
        value_at(row, path)
    except MissingFieldError:
        return False
    return True


def _step(value: Any, names: list[str]) -> tuple[str | int, int] | None:
    """Return the key or index with which a path begins, and how many of its names that takes."""
    if isinstance(value, Mapping):
        keys = ((".".join(names[:count]), count) for count in range(len(names), 0, -1))
        return next((step for step in keys if step[0] in value), None)
    is_index = isinstance(value, list | tuple) and _INDEX.fullmatch(names[0])
    return (int(names[0]), 1) if is_index and -len(value) <= int(names[0]) < len(value) else None


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(map(str, value))
    return f"a list of {len(value)}" if isinstance(value, list | tuple) else repr(value)
