"""Copying a run between a local folder and a bucket, in an order that can be cut off anywhere."""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from sapwood.contracts.errors import RunError
from sapwood.runs.bucket import Bucket, Missing
from sapwood.runs.checkpoints import MARKER
from sapwood.runs.files import drafted, write_atomically
from sapwood.runs.folder import BULK
from sapwood.runs.results import RESULT, STAGES

_PLACE = re.compile(rf"(?:{STAGES}/([0-9]+)/)?(checkpoints/step-[0-9]+/)?")
_ATTEMPTS = 10
Stamp = list[int]


class Mirror:
    def __init__(self, bucket: Bucket, folder: Path, desk: Path) -> None:
        """`desk` is a folder on the same disk, for the books."""
        self._bucket, self.folder, self._desk = bucket, folder, desk
        self._alike: dict[str, tuple[str, Stamp]] = {}
        """Of each file that was copied, its tag there and its stamp here."""
        self._there: set[str] = set()
        self._check: Callable[[], None] = lambda: None
        with suppress(OSError, ValueError):
            self._alike = json.loads((desk / "copied.json").read_bytes())

    def pull(self, skip: Collection[str] = ()) -> None:
        """Makes the folder like the bucket, but for what lies in folders of the names in `skip`."""
        for _ in range(_ATTEMPTS):
            with suppress(Missing), self._keeping_books():  # a writer has just removed a checkpoint
                return self._pull(skip)
        raise RunError(f"{self._bucket.url} changes faster than it can be copied. Try again.")

    def begin_pushing(self, check: Callable[[], None]) -> None:
        """`check` comes before every change to the bucket."""
        listing, self._check = self._bucket.listing(), check
        self._alike = {name: it for name, it in self._alike.items() if it[0] == listing.get(name, "-")[0]}
        self._there = {it for it in listing if it in self._alike or it.partition("/")[0] in BULK}

    def has_begun(self) -> bool:
        """Whether a run has written to the folder since it was pulled."""
        return (self.folder / RESULT).exists() and self._is_new(RESULT, _stamp(self.folder / RESULT))

    def clear(self) -> None:
        """Removes an earlier run's checkpoints, which must never be resumed as those of this one."""
        self._remove({it for it in self._there if it.partition("/")[0] in BULK})

    def push(self) -> None:
        """Makes the bucket like the folder. A stage is whole there before the next one shows."""
        with self._held() as (stamps, held):
            stages: dict[int, list[str]] = {-1: []}
            for name in filter(lambda it: self._is_new(it, stamps[it]), stamps):
                stages.setdefault(int(_place(name)[1] or -1), []).append(name)
            whole = stages.pop(-1)
            with self._keeping_books(), self._sending(whole, stamps, held):
                for _, names in sorted(stages.items()):
                    with self._sending(names, stamps, held):
                        pass
        with self._keeping_books():
            self._remove(self._there - stamps.keys())

    def _pull(self, skip: Collection[str]) -> None:
        listing, here = self._bucket.listing(), _stamps(self.folder)
        listing = {it: listing[it] for it in of_whole_checkpoints(listing)}
        stale = {it for it in here if it not in listing or self._alike.get(it, "-")[0] != listing[it][0]}
        stale |= {it for it in here if self._is_new(it, here[it])}
        stale |= {checkpoint_of(it) + MARKER for it in stale if checkpoint_of(it)}
        for name in sorted(stale, key=_is_marker, reverse=True):
            self._alike.pop(name, None)
            if name not in listing or _is_marker(name):
                (self.folder / name).unlink(missing_ok=True)
        for folder in sorted(self.folder.glob("*/**/"), reverse=True):
            with suppress(OSError):
                folder.rmdir()

        def download(name: str) -> None:
            (file := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            with drafted(file) as draft:
                self._bucket.download(name, draft, listing[name][1])
            self._alike[name] = (listing[name][0], _stamp(file))

        wanted = [it for it in listing if it in stale or it not in here]
        wanted = [it for it in wanted if not {*skip} & {*it.split("/")[:-1]}]
        _each(download, (it for it in wanted if not _is_marker(it)))
        _each(download, filter(_is_marker, wanted))

    @contextmanager
    def _sending(self, names: list[str], stamps: dict[str, Stamp], held: Path) -> Iterator[None]:
        """One run's logs go first, then the block's work, then its checkpoints, and how it ended last."""

        def upload(name: str) -> None:
            self._there.add(name)
            self._alike[name] = (self._bucket.upload(name, held / name, self._check), stamps[name])

        results = [it for it in names if it == f"{_place(it)[0]}{RESULT}"]
        markers, weights = [*filter(_is_marker, names)], [*filter(checkpoint_of, names)]
        self._remove(self._there.intersection(markers))
        for name in results:
            self._check()
            unfinished = json.loads((held / name).read_bytes()) | {"status": "running"}
            self._bucket.write(name, json.dumps(unfinished).encode())
        _each(upload, {*names} - {*weights, *results})
        yield
        for group in ({*weights} - {*markers}, markers, results):
            _each(upload, group)

    def _remove(self, names: set[str]) -> None:
        def remove(name: str) -> None:
            self._check()
            self._alike.pop(name, None)
            self._bucket.remove(name)
            self._there.remove(name)

        _each(remove, filter(_is_marker, names))
        _each(remove, (it for it in names if not _is_marker(it)))

    @contextmanager
    def _held(self) -> Iterator[tuple[dict[str, Stamp], Path]]:
        """The folder as it is now, with links to what is new, which so outlasts its removal by the run."""
        held = self._desk / "held"
        try:
            for _ in range(_ATTEMPTS):
                shutil.rmtree(held, ignore_errors=True)
                with suppress(FileNotFoundError):
                    before, stamps = _markers(self.folder), _stamps(self.folder)
                    stamps = {it: stamps[it] for it in of_whole_checkpoints(stamps)}
                    for name in filter(lambda it: self._is_new(it, stamps[it]), stamps):
                        (held / name).parent.mkdir(parents=True, exist_ok=True)
                        link_or_copy(self.folder / name, held / name)
                    if before == _markers(self.folder):  # or the logs might end before the last checkpoint
                        break
            else:
                raise RunError(f"{self.folder} changes faster than it can be read.")
            yield stamps, held
        finally:
            shutil.rmtree(held, ignore_errors=True)

    def _is_new(self, name: str, stamp: Stamp) -> bool:
        return name not in self._alike or self._alike[name][1] != stamp

    @contextmanager
    def _keeping_books(self) -> Iterator[None]:
        try:
            yield
        finally:
            write_atomically(self._desk / "copied.json", json.dumps(self._alike))


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copy2(source, target)


def _each(job: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(job, names))


def _place(name: str) -> re.Match[str]:
    """The beginning of a name that is a stage's folder (1 is its number) and a checkpoint's (2)."""
    found = _PLACE.match(name)
    assert found
    return found


def _is_marker(name: str) -> bool:
    return name == f"{_place(name)[0]}{MARKER}"


def checkpoint_of(name: str) -> str:
    """The checkpoint's folder that a run's file lies in, with a slash, or nothing."""
    return place[0] if (place := _place(name))[2] else ""


def of_whole_checkpoints(names: Collection[str]) -> list[str]:
    """And all that are of none."""
    return [it for it in names if not checkpoint_of(it) or checkpoint_of(it) + MARKER in names]


def _markers(folder: Path) -> set[Path]:
    return {it for run in ("", f"{STAGES}/*/") for it in folder.glob(f"{run}checkpoints/*/{MARKER}")}


def _stamp(file: Path) -> Stamp:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def _stamps(folder: Path) -> dict[str, Stamp]:
    """Hidden files are drafts and locks."""
    stamps = {}
    for home, folders, files in os.walk(folder):
        folders[:] = [it for it in folders if not it.startswith(".")]
        for file in (Path(home, it) for it in files if not it.startswith(".")):
            with suppress(FileNotFoundError):
                if file.is_file():
                    stamps[file.relative_to(folder).as_posix()] = _stamp(file)
    return stamps
