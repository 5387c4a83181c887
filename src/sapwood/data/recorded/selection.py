"""Opening a task source for one use: episodes become tasks or demonstrations, and rewards filter rows."""

import hashlib
import json
import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from sapwood.core.episodes import Task
from sapwood.core.errors import InputError
from sapwood.data.bad_rows import UnreadableRow
from sapwood.data.formats.field_paths import Fields, MissingFieldError, has_path, value_at
from sapwood.data.formats.values import is_present, parse_number
from sapwood.data.readers.arrow import is_saved_dataset
from sapwood.data.readers.harbor import is_harbor_folder
from sapwood.data.readers.sources import LocatedRow, RowSource, SpooledRows, open_source, raise_when_read
from sapwood.data.recorded.episodes import RecordedEpisode
from sapwood.data.recorded.logs import OUTCOMES, LogReader, is_log
from sapwood.data.recorded.request_logs import has_log_fields
from sapwood.data.recorded.snapshots import RecordingSnapshot, snapshot_rows
from sapwood.data.recorded.transcripts import episode_files, is_transcript, read_transcripts, warn_if_held_out

_JSON_FILE = re.compile(r"\.(json|jsonl|ndjson)(\.gz)?$", re.IGNORECASE)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RowUse:
    """What a source's rows are read for."""

    as_demonstrations: bool = False
    """Whether the rows' own replies are trained or measured on. Otherwise the rows are tasks to roll out."""
    min_reward: float | None = None
    is_held_out: bool = False
    has_own_agent: bool = False
    """Whether the user's code reads the tasks, and so may expect a log's own fields."""


def open_rows(source: Any, key: str, columns: Collection[str], fields: Fields, use: RowUse) -> RowSource:
    """Open a task source as `open_source` does, with its episodes as rows and `use.min_reward` applied."""
    selection = _Selection(key, fields, use)
    if isinstance(source, str) and _may_hold_episodes(folder := Path(source)):
        if files := episode_files(folder, key):
            rows = (
                snapshot_rows(source, key) if isinstance(source, RecordingSnapshot) else _rows_of(files, key)
            )
            folders = tuple(dict.fromkeys(file.absolute().parent for file in files))
            return selection.select(source, read_transcripts(rows), folders)
        if files := _log_files(folder, key):
            first_rows, rows = _first_rows(files[0], key), _rows_of(files, key)
            if _names_own_fields(key, fields, first_rows):
                return selection.select(source, rows, (folder.absolute(),))
            return selection.select(source, LogReader(source, key, fields, use.has_own_agent).read(rows), ())
    first_rows, opened = open_source(source, key, columns).peek()
    if any(map(is_transcript, first_rows)) and not _names_own_fields(key, fields, first_rows):
        if isinstance(source, str) and not use.is_held_out:
            warn_if_held_out(Path(source), key)
        return selection.select(opened.name, read_transcripts(opened.located()), opened.folders)
    if any(map(is_log, first_rows)) and not _names_own_fields(key, fields, first_rows):
        reader = LogReader(opened.name, key, fields, use.has_own_agent)
        return selection.select(opened.name, reader.read(opened.located()), opened.folders)
    if use.min_reward is None or (use.is_held_out and not use.as_demonstrations):
        return opened
    return selection.select(opened.name, opened.located(), opened.folders)


def _may_hold_episodes(path: Path) -> bool:
    return path.is_dir() and not (is_saved_dataset(path) or is_harbor_folder(path))


def _rows_of(files: Iterable[Path], key: str) -> Iterator[LocatedRow]:
    return chain.from_iterable(open_source(str(file), key, ()).located() for file in files)


def _first_rows(file: Path, key: str) -> list[Task]:
    return open_source(str(file), key, ()).peek()[0]


def _log_files(folder: Path, key: str) -> list[Path]:
    """List the logs under a folder, such as a day's exports, or a batch's input and output.

    Beside a log, a file of only failed calls or of only broken rows is one too.
    """
    files: list[Path] = []
    others: list[Path] = []
    has_log = False
    for file in sorted(folder.rglob("[!.]*")):
        if _JSON_FILE.search(file.name) and file.is_file():
            rows = _first_rows(file, key)
            has_log |= (is_one := any(map(is_log, rows)))
            (files if is_one or not rows or any(map(has_log_fields, rows)) else others).append(file)
    if others and has_log:
        log.warning("%s: leaving out %d files that are not logs, such as %s.", key, len(others), others[0])
    return files if has_log else []


def _names_own_fields(key: str, fields: Fields, rows: Sequence[Task]) -> bool:
    """Tell whether `tasks.fields` takes more than an outcome from rows that would otherwise be episodes."""
    for name, path in fields.items():
        if path and name not in OUTCOMES and any(has_path(row, path) for row in rows):
            log.info("%s: reading the rows as they are, since tasks.fields.%s names their own.", key, name)
            return True
    return False


@dataclass(frozen=True)
class _Column(Sequence[Any]):
    """One item of each of a sequence's tuples."""

    tuples: Sequence[tuple[Any, ...]]
    position: int

    def __len__(self) -> int:
        return len(self.tuples)

    def __getitem__(self, index: Any) -> Any:
        return self.tuples[index][self.position]


class _Selection:
    """The choice of the rows that a use keeps, with a count of what it leaves out and why."""

    def __init__(self, key: str, fields: Fields, use: RowUse) -> None:
        self._key, self._use, self._reward_path = key, use, fields.get("reward", "reward")
        self._left_out: Counter[str] = Counter()
        self._count, self._unit = 0, "rows"
        self._lowest, self._highest = math.inf, -math.inf
        self._seen_tasks: set[bytes] = set()
        self._locations: list[str] = []
        self._damage: InputError | None = None

    def select(
        self, name: str, items: Iterable[RecordedEpisode | LocatedRow], folders: tuple[Path, ...]
    ) -> RowSource:
        """Spool the rows that are kept, and report the others."""
        pairs = SpooledRows(self._until_damage(self._kept_pairs(items)), self._key)
        rows, identities = _Column(pairs, 0), _Column(pairs, 1) if self._unit == "episodes" else None
        first_pass: Iterable[Any] = rows
        if self._damage:  # it is reported with the bad rows before it
            first_pass = chain(rows, raise_when_read(self._damage))
        else:
            self._report(name)
        return RowSource(name, rows, first_pass, self._locations.__getitem__, folders, identities)

    def _until_damage(self, pairs: Iterable[Any]) -> Iterator[Any]:
        try:
            yield from pairs
        except InputError as error:
            self._damage = error

    def _reward_of(self, row: Task) -> Any:
        """Return a row's reward as it is written, or None."""
        with suppress(MissingFieldError):
            return value_at(row, self._reward_path) if self._reward_path else None
        return None

    def _kept_pairs(self, items: Iterable[RecordedEpisode | LocatedRow]) -> Iterator[tuple[Any, Task | None]]:
        """Yield each row that is kept, with what identifies it if that is not the row itself."""
        for item in items:
            self._count += 1
            if isinstance(item, RecordedEpisode):
                self._unit, location, rows = "episodes", item.location, self._episode_rows(item)
                identity = item.identity() if rows else None
            else:
                location, identity = item[0], None
                rows = self._with_enough_reward([item[1]]) if isinstance(item[1], dict) else [item[1]]
            self._locations += [location] * len(rows)
            yield from ((row, identity) for row in rows)

    def _episode_rows(self, episode: RecordedEpisode) -> list[Any]:
        use = self._use
        needs_replies = use.as_demonstrations or episode.task is None
        if needs_replies and episode.flaw:
            self._left_out[episode.flaw] += 1
            return []
        if use.as_demonstrations:
            return self._with_enough_reward([*episode.as_demonstrations()])
        # Holding out only the tasks that were solved before would flatter the score.
        is_filtered = needs_replies or not use.is_held_out
        if is_filtered and not self._with_enough_reward([episode.columns]):
            return []
        task = episode.as_task()
        digest = hashlib.sha256(json.dumps(task, sort_keys=True, default=repr).encode()).digest()
        if digest in self._seen_tasks:
            self._left_out["repeat an earlier task"] += 1
            return []
        self._seen_tasks.add(digest)
        return [task]

    def _with_enough_reward(self, rows: list[Task]) -> list[Any]:
        """Filter the rows of one episode, or one plain row, by `min_reward`."""
        kept: list[Any] = []
        reason = "have no role to train"
        for row in rows:
            if not math.isnan(reward := parse_number(written := self._reward_of(row))):
                self._lowest, self._highest = min(self._lowest, reward), max(self._highest, reward)
            # Held-out rows may come from another source, which need not have rewards.
            is_exempt = self._use.is_held_out and not is_present(written)
            if self._use.min_reward is None or is_exempt or reward >= self._use.min_reward:
                kept.append(row)
            elif not is_present(written):
                reason = "have no reward"
            elif math.isnan(reward):
                kept.append(
                    UnreadableRow(f'"{self._reward_path}" is {written!r:.60}. It should be a number.')
                )
            else:
                reason = f"have a reward below {self._use.min_reward:g}"
        if not kept:
            self._left_out[reason] += 1
        return kept

    def _report(self, name: str) -> None:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self._left_out.most_common())
        has_rewards = self._lowest <= self._highest
        if "have no reward" in self._left_out and not has_rewards:
            fix = "Remove it, or if the rewards have another name, set tasks.fields: {reward: that name}."
            raise InputError(f"nothing in {name} has a reward to filter by. {fix}", "tasks.min_reward")
        if self._left_out and not self._locations:
            highest = f" The highest reward is {self._highest:g}." if has_rewards else ""
            problem = f"none of the {self._count:,} {self._unit} in {name} is left: {reasons}.{highest}"
            raise InputError(problem, self._key)
        if self._left_out:
            counts = f"{self._left_out.total():,} of the {self._count:,} {self._unit}"
            log.warning("%s: leaving out %s in %s: %s.", self._key, counts, name, reasons)
