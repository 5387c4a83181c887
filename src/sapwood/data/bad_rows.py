"""Collecting the rows that failed validation, grouped by cause so that one message names them all."""

import os
import tempfile
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

_MAX_CAUSES, _MAX_LOCATIONS = 100, 1000


@dataclass(frozen=True)
class UnreadableRow:
    """What a reader yields in place of a malformed row, when it can continue with the next."""

    problem: str


class BadRows:
    """The indices of rejected rows, grouped by the first cause of each."""

    def __init__(self) -> None:
        self._indices: set[int] = set()
        self._by_cause: dict[str, array[int]] = {}

    def __len__(self) -> int:
        return len(self._indices)

    def __contains__(self, index: int) -> bool:
        return index in self._indices

    def add(self, index: int, problem: str) -> None:
        """Record that a row is rejected, unless it already is."""
        if index not in self._indices:
            self._indices.add(index)
            if problem not in self._by_cause and len(self._by_cause) >= _MAX_CAUSES:
                problem = "refused for another cause, which is given once those above are mended."
            self._by_cause.setdefault(problem, array("Q")).append(index)

    def describe(self, where: Callable[[int], str]) -> Iterator[str]:
        """Yield one line for each cause, with the locations of its rows."""
        for problem, indices in self._by_cause.items():
            first, *others = map(where, sorted(indices)[:_MAX_LOCATIONS])
            if others:
                unlisted = len(indices) - len(others) - 1
                more = f" and {unlisted:,} more" if unlisted else ""
                locations = _join_locations(first, others)
                problem += f" The same holds for {locations}{more} ({len(indices):,} rows in all)."
            yield f"{first}: {problem}"
        if any(len(indices) > _MAX_LOCATIONS for indices in self._by_cause.values()):
            with suppress(OSError):  # the causes above matter more than a full disk
                yield f"Every one of these rows is named in {self._write_list(where)}."

    def _write_list(self, where: Callable[[int], str]) -> str:
        """Write each cause and the locations of all its rows to a temporary file, and return its path."""
        descriptor, path = tempfile.mkstemp(".txt", "sapwood-bad-rows-")
        with os.fdopen(descriptor, "w", encoding="utf-8", errors="backslashreplace") as file:
            for problem, indices in self._by_cause.items():
                file.write(f"{problem}\n")
                file.writelines(f"  {where(index)}\n" for index in sorted(indices))
        return path


def _join_locations(first: str, others: Sequence[str]) -> str:
    """Join row locations. Those in the same file as the first are given by number, as in `lines 3, 7`."""
    prefix = first.partition(" (span ")[0].rstrip("0123456789")
    if not prefix.endswith((" line ", " row ")):
        return ", ".join(others)
    unit = prefix.split()[-1] + ("s" if len(others) > 1 else "")
    return f"{unit} {', '.join(place.removeprefix(prefix) for place in others)}"
