"""Opening any task source (a file, a folder, a dataset or a Python iterable) as random-access rows."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import cloudpickle

from sapwood.config.tasks import HubDatasetSettings, is_python_iterable
from sapwood.core.errors import InputError
from sapwood.data.readers.arrow import dataset_rows, is_dataset, is_saved_dataset, open_dataset, parquet_rows
from sapwood.data.readers.csv_files import CsvParser
from sapwood.data.readers.harbor import harbor_rows
from sapwood.data.readers.json_files import JsonParser
from sapwood.data.readers.text_files import TextRows

LocatedRow = tuple[str, Any]
MAX_ITERABLE_ROWS = 10_000_000
_PEEKED_ROWS = 20
_UNSUPPORTED_MAGIC = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
}


@dataclass(frozen=True)
class RowSource:
    """The rows of a task source, with random access and a name for each row's location."""

    name: str
    rows: Sequence[Any]
    first_pass: Iterable[Any]
    """The same rows, to iterate over first. A text file builds its index during that pass."""
    where: Callable[[int], str]
    folders: tuple[Path, ...] = ()
    """Where the files that a row names are looked for, before the working folder."""
    identities: Sequence[Any] | None = None
    """For rows that were made from episodes, the task that each row's episode was on."""

    def located(self) -> Iterator[LocatedRow]:
        """Make the first pass, and yield each row with its location."""
        return ((self.where(index), row) for index, row in enumerate(self.first_pass))

    def peek(self) -> tuple[list[dict[str, Any]], "RowSource"]:
        """Return the objects among the first rows, and a source whose first pass still begins with them."""
        rest: Iterator[Any] = iter(self.first_pass)
        first: list[Any] = []
        try:
            for row in islice(rest, _PEEKED_ROWS):
                first.append(row)
        except InputError as error:
            rest = raise_when_read(error)  # so that the bad rows before it are reported with it
        return [row for row in first if isinstance(row, dict)], replace(self, first_pass=chain(first, rest))


def raise_when_read(error: Exception) -> Iterator[Any]:
    """Return an iterator that raises an error in place of its first item."""
    yield from ()
    raise error


def make_rereadable(source: Any, key: str) -> Any:
    """Return a task source that can be read more than once, spooling a one-shot iterable to disk."""
    if not is_python_iterable(source) or isinstance(source, Sequence):
        return source
    return SpooledRows(_limit_rows(dataset_rows(source) if is_dataset(source) else source, key), key)


def open_source(source: Any, key: str, columns: Collection[str]) -> RowSource:
    """Open a task source for random access. `columns` are expected names, which help find a CSV header."""
    if is_python_iterable(source):
        rows = make_rereadable(source, key)
        name = "the list" if rows is source else "what was given"
        return RowSource(name, rows, rows, f"{key}[{{}}]".format)
    if isinstance(source, HubDatasetSettings):
        return _spool_source(source.dataset, dataset_rows(open_dataset(source, key)), key)
    try:
        return replace(_open_path(Path(source), key, columns), folders=(Path(source).absolute().parent,))
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}.", key) from None


def _open_path(path: Path, key: str, columns: Collection[str]) -> RowSource:
    if is_saved_dataset(path):
        return open_source(HubDatasetSettings(dataset=str(path.absolute())), key, columns)
    if path.is_dir():
        if tasks := harbor_rows(path):
            rows_found = [*tasks.values()]
            return RowSource(str(path), rows_found, rows_found, [*tasks].__getitem__)
        kinds = "a folder that save_to_disk wrote, nor one of Harbor's tasks, nor one with episodes or logs"
        raise InputError(f"{path} is not a file, nor {kinds}. Name a file.", key)
    if not path.is_file():
        hint = "" if path.suffix else " For a Hugging Face dataset, write {dataset: its name}."
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.{hint}", key)
    with path.open("rb") as file:
        magic, suffix = file.read(4), path.suffix.lower()
    if packed := next((kind for start, kind in _UNSUPPORTED_MAGIC.items() if magic.startswith(start)), None):
        raise InputError(f"{path} is {packed}. Save the tasks as plain JSONL, CSV or Parquet.", key)
    if suffix in (".parquet", ".pq"):
        return _spool_source(str(path), parquet_rows(path, key), key)
    suffix = path.with_suffix("").suffix.lower() if suffix == ".gz" else suffix
    rows = TextRows(path, CsvParser(str(path), columns) if suffix in (".csv", ".tsv") else JsonParser(), key)
    return RowSource(str(path), rows, rows.scan(), lambda index: f"{path} line {rows.lines[index]}")


def _spool_source(name: str, rows: Iterable[Any], key: str) -> RowSource:
    """Spool Arrow rows to disk. Arrow decodes rows by the thousand, which makes random access slow."""
    spool = SpooledRows(rows, key)
    return RowSource(name, spool, spool, lambda index: f"{name} row {index + 1}")


def _limit_rows(rows: Iterable[Any], key: str) -> Iterator[Any]:
    for index, row in enumerate(rows):
        if index == MAX_ITERABLE_ROWS:
            fix = "They are all read before training: end them sooner, or write them to a file."
            raise InputError(f"tasks from Python are limited to {MAX_ITERABLE_ROWS:,} rows. {fix}", key)
        yield row


class SpooledRows(Sequence[Any]):
    """Random access to rows that could only be iterated, through a temporary file of pickles.

    Pickles keep every value's type. The file has no name, so they never leave this process.
    """

    def __init__(self, rows: Iterable[Any], key: str) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("Q", [0])
        for row in rows:
            try:
                self._ends.append(self._ends[-1] + self._file.write(_pickle_row(row)))
            except (pickle.PicklingError, TypeError) as error:
                problem = f"row {len(self) + 1} cannot be stored: {error}. Pass the tasks as a list."
                raise InputError(problem, key) from None
            except OSError as error:
                problem = f"cannot keep the tasks in {tempfile.gettempdir()}: {error.strerror}."
                raise InputError(f"{problem} Set TMPDIR to a folder with room.", key) from None
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        start, end = self._ends[position], self._ends[position + 1]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))


def _pickle_row(row: Any) -> bytes:
    try:
        return pickle.dumps(row)
    except (pickle.PicklingError, AttributeError):
        return bytes(cloudpickle.dumps(row))  # slower, but it takes lambdas and local classes
