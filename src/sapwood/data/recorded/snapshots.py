"""A recording as it was at one moment, so that a run reads the same episodes while the recording grows.

A recording only ever gains episodes, calls and rewards. So a snapshot counts them, and copies no message.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sapwood.data.readers.sources import LocatedRow, open_source
from sapwood.data.recorded.transcripts import episode_files, is_transcript


class RecordingSnapshot(str):
    """The path of a recording, which stands in a manifest as any path does, with what it held."""

    id: str
    """Tells the recording from others, wherever its folder is moved."""
    files: dict[str, list[tuple[int, bool]]]
    """By file name, each episode's number of calls and whether it had its reward."""


def count_episodes(folder: Path, key: str) -> dict[str, list[tuple[int, bool]]]:
    """Return the `files` of a snapshot of a recording as it is now."""
    return {
        file.name: [
            (len(row["calls"]), row["reward"] is not None) if _is_whole(row) else (0, False)
            for row in open_source(str(file), key, ()).first_pass
        ]
        for file in episode_files(folder, key)
    }


def snapshot_rows(snapshot: RecordingSnapshot, key: str) -> Iterator[LocatedRow]:
    """Yield a recording's rows, without the episodes, calls and rewards that came after the snapshot."""
    for file in episode_files(Path(snapshot), key):
        if counts := snapshot.files.get(file.name):
            rows = open_source(str(file), key, ()).located()
            for (calls, had_reward), (location, row) in zip(counts, rows, strict=False):
                if _is_whole(row):
                    row |= {"calls": row["calls"][:calls], "reward": row["reward"] if had_reward else None}
                yield location, row


def _is_whole(row: Any) -> bool:
    return isinstance(row, dict) and is_transcript(row)
