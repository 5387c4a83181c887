"""Reading and atomically writing a run's files, so that a crash leaves the old content or the new."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sapwood.core.errors import InputError

FORMAT = 2
"""The version of all that a run stores. Every earlier one stays readable."""


def write_atomically(path: Path, text: str | Iterable[str]) -> None:
    """Replace a file's text in one step."""
    with atomic_path(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines([text] if isinstance(text, str) else text)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds."""
    draft = path.with_name(f".{path.stem}.draft{path.suffix}")
    try:
        yield draft
        fsync(draft)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    draft.replace(path)


@contextmanager
def new_folder_atomically(place: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty folder that becomes `place` if the block succeeds. `place` must be new or empty."""
    if "://" in str(place):
        raise InputError(f"{place} is a URL. Name a new folder on this machine.")
    folder = Path(place).expanduser().resolve()
    try:
        if folder == Path.cwd() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
            raise InputError(f"{folder} is already in use, and nothing is overwritten. Name a new folder.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".sapwood-draft-", dir=folder.parent)
    except OSError as error:
        raise InputError(f"cannot write to {folder.parent}: {error.strerror}.") from None
    with scratch:
        (draft := Path(scratch.name, "draft")).mkdir()
        yield draft
        for path in (*draft.rglob("*"), draft):
            fsync(path)
        draft.rename(folder)  # which fails if anything has been put there since


def fsync(path: Path) -> None:
    """Wait until a file, or a folder's listing, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Give a file that never changes a second name, or copy it where the disk does not allow that."""
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copy2(source, target)


def json_lines(rows: Iterable[Any]) -> str:
    """Format rows as JSON Lines."""
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows)


def escape_surrogates(value: Any) -> Any:
    """Escape lone surrogates in text, since most readers of JSON refuse them."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def append_row(path: Path, row: Mapping[str, Any]) -> None:
    """Append a row to a JSON Lines log, and wait until it is on the disk."""
    escaped = {escape_surrogates(key): escape_surrogates(value) for key, value in row.items()}
    with path.open("a", encoding="utf-8") as log:
        log.write(json_lines([escaped]))
    fsync(path)


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Read a JSON Lines log, without a last row that is still being written or was cut short."""
    if not path.exists():
        return []
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        if not line.strip():
            continue
        try:
            rows.append({**json.loads(line)})  # a value that is no object raises TypeError
        except (ValueError, TypeError):
            raise damaged_line_error(path, number) from None
    return rows


def damaged_line_error(path: Path, number: int) -> InputError:
    """Make the error for a line of a log that cannot be parsed."""
    return InputError(f"{path} line {number} is damaged. Remove that line to go on.")


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Write a JSON object atomically, with this version's format number."""
    write_atomically(path, json.dumps({"format": FORMAT, **record}, allow_nan=False))


def read_record(path: Path) -> dict[str, Any]:
    """Read a JSON object that carries a format number, which must be one that this version knows."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        newer = record["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged ({error}).") from None
    if newer:
        raise InputError(f"{path} has format {record['format']}, from a newer Sapwood. Upgrade to open it.")
    return record
