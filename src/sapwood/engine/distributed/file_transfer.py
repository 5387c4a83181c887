"""Copying a folder's files to and from ranks on machines that do not share a file system."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sapwood.core.folder_transfer import Chunk, plan_chunks, read_chunk, read_chunks, write_chunk
from sapwood.engine.distributed.ranks import Ranks

FolderJob = Callable[[Path], object]


def read_on_all_ranks(ranks: Ranks, job: FolderJob, folder: Path) -> None:
    """Run the job on each rank, with the folder or with a local copy of the files at its top."""
    rank_folders = _rank_folders(ranks, folder)
    try:
        if {*rank_folders} != {folder}:
            for data in read_chunks(_files(folder)):
                _on_copies(ranks, partial(write_chunk, data), rank_folders, folder)
        ranks.run_each([partial(job, rank_folder) for rank_folder in rank_folders])
    finally:
        _discard(ranks, rank_folders, folder)


def write_on_all_ranks(ranks: Ranks, job: FolderJob, folder: Path) -> None:
    """Run the job on each rank, and gather what they wrote in the folder."""
    with tempfile.NamedTemporaryFile(dir=folder):  # or any empty folder would look like it
        rank_folders = _rank_folders(ranks, folder)
    try:
        ranks.run_each([partial(job, rank_folder) for rank_folder in rank_folders], together=True)
        for rank, chunks in enumerate(_on_copies(ranks, _plan_chunks, rank_folders, folder)):
            for chunk in chunks:
                jobs: list[Callable[[], bytes]] = [bytes] * ranks.world_size  # the others do nothing
                jobs[rank] = partial(read_chunk, chunk)
                write_chunk(ranks.run_each(jobs)[rank], folder)
    finally:
        _discard(ranks, rank_folders, folder)


def _rank_folders(ranks: Ranks, folder: Path) -> list[Path]:
    """Return for each rank the folder if it sees the same files there, or else a new temporary one."""
    return ranks.run_each([partial(_local_folder, folder, _listing(folder))] * ranks.world_size)


def _local_folder(folder: Path, listing: list[tuple[str, int, int]]) -> Path:
    return folder if _listing(folder) == listing else Path(tempfile.mkdtemp(prefix="sapwood-"))


def _files(folder: Path) -> dict[str, Path]:
    return {path.name: path for path in sorted(folder.glob("*")) if path.is_file()}


def _listing(folder: Path) -> list[tuple[str, int, int]]:
    statuses = {name: path.stat() for name, path in _files(folder).items()}
    return [(name, status.st_size, status.st_mtime_ns) for name, status in statuses.items()]


def _plan_chunks(folder: Path) -> list[Chunk]:
    return plan_chunks(_files(folder))


def _on_copies(ranks: Ranks, job: FolderJob, rank_folders: Sequence[Path], folder: Path) -> list[Any]:
    """Run the job on the ranks that have a copy of the folder. The others return an empty tuple."""
    return ranks.run_each([tuple if local == folder else partial(job, local) for local in rank_folders])


def _discard(ranks: Ranks, rank_folders: Sequence[Path], folder: Path) -> None:
    if {*rank_folders} != {folder} and not ranks.failure:
        _on_copies(ranks, shutil.rmtree, rank_folders, folder)
