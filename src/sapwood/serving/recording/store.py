"""A recording's folder: its episode files, and the SQLite index through which calls and rewards reach them.

An episode has no known end, and its reward may come days later. So a change is first committed to the index,
which is quick and survives a kill, and then applied to the episode's file, which is replaced in one step.
"""

import json
import sqlite3
import threading
import time
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from sapwood.core.episodes import Rollout
from sapwood.core.errors import HttpError, InputError
from sapwood.core.redaction import redact_values
from sapwood.core.transcripts import read_calls, store_calls
from sapwood.data.apis.exchanges import Exchange
from sapwood.data.apis.joining import EpisodeJoiner
from sapwood.data.formats.values import Json
from sapwood.runs.episodes import EPISODES, ImageStore, episode_file, stored_steps, transcript
from sapwood.runs.files import atomic_path, fsync, json_lines, read_record, write_record
from sapwood.serving.recording.capture import Capture

RECORD, INDEX, _LOCK = "recording.json", "index.sqlite", ".lock"
MAX_EPISODE_BYTES = 16 << 20
FILE_EPISODES, FILE_BYTES = 256, 1 << 20
"""A file takes no new episode past either of these, since every change writes it again."""
_CHANGES_AT_ONCE = 512
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
-- A checkpoint waits for the disk, and a call with it. By default one comes every few dozen calls.
PRAGMA wal_autocheckpoint = 10000;
CREATE TABLE IF NOT EXISTS episodes (
    number INTEGER PRIMARY KEY, file INTEGER, conversation INTEGER, reward REAL, bytes INTEGER DEFAULT 0
);
CREATE INDEX IF NOT EXISTS episodes_by_conversation ON episodes (conversation);
CREATE TABLE IF NOT EXISTS names (name TEXT PRIMARY KEY, episode INTEGER) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS changes (time_ns INTEGER PRIMARY KEY, file INTEGER, episode INTEGER, json TEXT);
CREATE TABLE IF NOT EXISTS responses (key TEXT PRIMARY KEY, json TEXT);
"""


class _Episode(NamedTuple):
    """An episode's row in the index."""

    number: int
    file: int
    conversation: int | None
    """Its number with the joiner, unless the agent named it."""
    reward: float | None
    bytes: int

    @property
    def is_open(self) -> bool:
        return self.reward is None and self.bytes < MAX_EPISODE_BYTES


class RecordingStore:
    """The one writer of a recording. One thread may add calls and rewards while another writes the files."""

    def __init__(self, folder: Path, provider: str) -> None:
        """Start a recording in a new or empty folder, or append to the one that is there."""
        self.folder, self._lock = folder, threading.Lock()
        with ExitStack() as stack:
            stack.enter_context(_claimed(folder, provider))
            self._database = database = sqlite3.connect(folder / INDEX, check_same_thread=False)
            stack.callback(database.close)
            try:
                database.executescript(_SCHEMA)
                self._joiner = EpisodeJoiner(database)
            except sqlite3.Error as error:
                raise InputError(f"{folder / INDEX} cannot be opened: {error}.") from None
            self._resources = stack.pop_all()
        [(indexed, self._time_ns)] = database.execute(
            "SELECT (SELECT max(file) FROM episodes), (SELECT coalesce(max(time_ns), 0) FROM changes)"
        )
        self._file = 1 + max([indexed or 0, *(number for _, number in stored_steps(folder))])
        self._episodes_in_file = 0

    def close(self) -> None:
        """Close the index, and unlock the folder."""
        self._resources.close()

    def add_call(self, capture: Capture) -> bool:
        """Commit a call to its episode, and return whether it began one."""
        with self._lock, self._database:
            exchange = capture.read(_StoredResponses(self._database))
            name = redact_values(capture.episode, capture.secrets) if capture.episode else None
            episode = self._named(name) if name else None
            conversation = None
            if not name or (episode and not episode.is_open):
                name, conversation = None, self._joiner.join(exchange.call, exchange.id, exchange.previous_id)
                episode = self._find("conversation = ?", conversation)
            number, file = episode[:2] if episode else self._begin_episode(conversation)
            if name:
                self._database.execute("INSERT OR IGNORE INTO names VALUES (?, ?)", [name, number])
            if exchange.id and exchange.id != name:
                self._database.execute("REPLACE INTO names VALUES (?, ?)", [exchange.id, number])
            self._add_change(file, number, self._call_change(exchange, name, capture.started))
            return episode is None

    def add_reward(self, name: str, reward: float) -> bool:
        """Commit the reward of the episode with this name or response id, and return whether it is new."""
        with self._lock, self._database:
            if not (episode := self._named(name)):
                raise HttpError(
                    404, f"No call of the episode {name!r:.200} was recorded.", "episode_not_found"
                )
            if episode.reward is None:
                self._database.execute(
                    "UPDATE episodes SET reward = ? WHERE number = ?", [reward, episode.number]
                )
                self._add_change(episode.file, episode.number, {"reward": reward})
                self._close_conversation(episode)
            elif episode.reward != reward:
                raise HttpError(
                    409, f"The episode already has the reward {episode.reward}.", "reward_conflict"
                )
            return episode.reward is None

    def write_files(self) -> None:
        """Apply every committed change to its episode's file, and wait until those are on the disk."""
        until = self._time_ns
        while changes := self._oldest_changes(until):
            by_episode: dict[int, list[Json]] = {}
            for time_ns, _, episode, text in changes:
                by_episode.setdefault(episode, []).append({**json.loads(text), "time_ns": time_ns})
            sizes = _update_file(episode_file(self.folder, "train", changes[0][1]), by_episode)
            with self._lock, self._database:
                self._database.executemany(
                    "DELETE FROM changes WHERE time_ns = ?", [row[:1] for row in changes]
                )
                for number, size in sizes.items():
                    if size >= MAX_EPISODE_BYTES and (full := self._find("number = ?", number)):
                        self._database.execute(
                            "UPDATE episodes SET bytes = ? WHERE number = ?", [size, number]
                        )
                        self._close_conversation(full)

    def _oldest_changes(self, until: int) -> list[tuple[int, int, int, str]]:
        """Return the first changes to the file that has waited longest."""
        oldest = "SELECT file FROM changes ORDER BY time_ns LIMIT 1"
        query = f"SELECT * FROM changes WHERE time_ns <= ? AND file = ({oldest}) ORDER BY time_ns LIMIT ?"
        with self._lock:
            return self._database.execute(query, [until, _CHANGES_AT_ONCE]).fetchall()

    def _call_change(self, exchange: Exchange, name: str | None, started: float) -> Json:
        stored = ImageStore(self.folder / EPISODES).without_data(store_calls([exchange.call]))
        return {**stored, "episode": name or exchange.id, "model": exchange.model, "time": started}

    def _add_change(self, file: int, episode: int, change: Json) -> None:
        self._time_ns = max(time.time_ns(), self._time_ns + 1)
        row = [self._time_ns, file, episode, json.dumps(change)]
        self._database.execute("INSERT INTO changes VALUES (?, ?, ?, ?)", row)

    def _begin_episode(self, conversation: int | None) -> tuple[int, int]:
        path = episode_file(self.folder, "train", self._file)
        if self._episodes_in_file >= FILE_EPISODES or (path.exists() and path.stat().st_size >= FILE_BYTES):
            self._file, self._episodes_in_file = self._file + 1, 0
        self._episodes_in_file += 1
        query = "INSERT INTO episodes (file, conversation) VALUES (?, ?)"
        return self._database.execute(query, [self._file, conversation]).lastrowid or 0, self._file

    def _close_conversation(self, episode: _Episode) -> None:
        if episode.conversation is not None:
            self._joiner.close(episode.conversation)

    def _named(self, name: str) -> _Episode | None:
        return self._find("number = (SELECT episode FROM names WHERE name = ?)", name)

    def _find(self, condition: str, value: str | int) -> _Episode | None:
        row = self._database.execute(f"SELECT * FROM episodes WHERE {condition}", [value]).fetchone()
        return _Episode(*row) if row else None


class _StoredResponses(MutableMapping[str, Any]):
    """What later requests to the Responses API may refer to, in the index."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute

    def __getitem__(self, key: str) -> Any:
        if not (row := self._execute("SELECT json FROM responses WHERE key = ?", [key]).fetchone()):
            raise KeyError(key)
        return json.loads(row[0])

    def __setitem__(self, key: str, value: Any) -> None:
        self._execute("REPLACE INTO responses VALUES (?, ?)", [key, json.dumps(value)])

    def __delitem__(self, key: str) -> None:
        self._execute("DELETE FROM responses WHERE key = ?", [key])

    def __iter__(self) -> Iterator[str]:
        return (key for (key,) in self._execute("SELECT key FROM responses"))

    def __len__(self) -> int:
        return sum(1 for _ in self)


@contextmanager
def _claimed(folder: Path, provider: str) -> Iterator[None]:
    """Lock a folder that is a recording or empty, and make it a recording."""
    if (folder / RECORD).exists():
        read_record(folder / RECORD)
    elif folder.is_file() or any(path.name != "lost+found" for path in folder.glob("[!.]*")):
        raise InputError(f"{folder} is not a recording, and is not empty. Give --out a new folder.")
    folder.mkdir(0o700, parents=True, exist_ok=True)  # it will hold users' conversations
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / _LOCK, timeout=0, thread_local=False))
        except Timeout:
            raise InputError(
                f"another process is recording to {folder}. Give each a folder of its own."
            ) from None
        if not (folder / RECORD).exists():
            write_record(folder / RECORD, {"provider": provider, "started": time.time()})
        (folder / EPISODES).mkdir(exist_ok=True)
        yield


def _update_file(path: Path, changes: dict[int, list[Json]]) -> dict[int, int]:
    """Apply changes to the episodes in a file, and return each one's size. Other lines are only copied."""
    lines, sizes = path.read_bytes().splitlines() if path.exists() else [], {}
    places = {line[: line.find(b",")]: place for place, line in enumerate(lines)}
    for number, episode_changes in changes.items():
        try:
            before = json.loads(lines[place := places[b'{"task_index": %d' % number]])
        except (KeyError, ValueError):  # the episode is new, or someone has deleted or damaged it
            before, place = None, len(lines)
        row = _changed(number, before, episode_changes)
        if row["calls"]:  # there are none if a reward comes after its episode was deleted
            line = json_lines([row]).encode().rstrip()
            lines[place : place + 1] = [line]
            sizes[number] = len(line)
    if sizes:
        with atomic_path(path) as draft:
            draft.write_bytes(b"\n".join([*lines, b""]))
        fsync(path.parent)
    return sizes


def _changed(number: int, row: Json | None, changes: Sequence[Json]) -> Json:
    """Apply to a transcript the changes that it lacks. After a kill, it may already have some."""
    row = row or {"calls": [], "reward": None, "seconds": 0.0, "updated_ns": 0}
    rollout = Rollout(number, 0, calls=tuple(read_calls(row)), reward=row["reward"], seconds=row["seconds"])
    labels: dict[str, Any] = {key: row[key] for key in ("episode", "model", "time") if key in row}
    for change in changes:
        if change["time_ns"] <= row["updated_ns"]:
            continue
        if "reward" in change:
            rollout = replace(rollout, reward=change["reward"])
        else:
            labels = labels or {key: change[key] for key in ("episode", "model", "time")}
            seconds = change["time_ns"] / 1e9 - labels["time"]
            rollout = replace(rollout, calls=(*rollout.calls, *read_calls(change)), seconds=seconds)
    updated_ns = max(row["updated_ns"], changes[-1]["time_ns"])
    return {"task_index": number, **labels, "updated_ns": updated_ns, **transcript(rollout)}
