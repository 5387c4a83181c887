"""The dashboard's JSON endpoints, and the metric curves that they send incrementally."""

import re
import secrets
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pydantic import TypeAdapter

from sapwood.core.errors import InputError
from sapwood.runs.dashboard import episode_search
from sapwood.runs.dashboard.comparisons import Side, compare_sources
from sapwood.runs.dashboard.conversations import episode_view
from sapwood.runs.dashboard.details import RunDetails, read_details
from sapwood.runs.dashboard.episode_search import (
    EpisodeAddress,
    EpisodeFilter,
    SearchPage,
    StageEpisodes,
    episodes_by_stage,
)
from sapwood.runs.dashboard.sources import Source, SourceSummary, find_sources, summarize_sources
from sapwood.runs.dashboard.tokens import TreeSegment, find_tokenizer, token_trees
from sapwood.runs.doctor.diagnosis import diagnose_with_status
from sapwood.runs.doctor.findings import Finding
from sapwood.runs.episodes import EPISODES
from sapwood.runs.metrics import LogReader, Row, evaluation_rows, keys_of
from sapwood.runs.results import Metrics, Run

Columns = dict[str, list[float | None]]
Query = Mapping[str, str]
MAX_DECODED_TOKENS = 60_000
"""Sampled tokens in a group, beyond which only the chosen episode's are decoded."""
_FILTER = TypeAdapter(EpisodeFilter)
_IMAGE = re.compile(r"images/[0-9a-f]{32}\.(png|jpeg|gif|webp|bmp|tiff)")


@dataclass(frozen=True)
class Curves:
    """A run's metrics in columns, without the rows that the page already has."""

    edition: str
    """The version of the log, which changes when that is cut back or replaced."""
    start: int
    """How many of the rows that the page has are still true. `steps` has those after them."""
    steps: Columns
    evaluations: Columns
    unreadable: list[str]
    """What is wrong with each log that could not be read whole."""


class CurveReader:
    """An incremental reader of one run's metrics, which several requests may share."""

    def __init__(self, run: Path) -> None:
        self._logs = LogReader(run, skip_damaged=True)
        self._lock, self._reader_id = threading.Lock(), secrets.token_hex(4)

    def since(self, edition: str, count: int) -> Curves:
        """Return what a page lacks that has `count` rows of that edition of the log."""
        with self._lock:
            logs = self._logs
            logs.update()
            now = f"{self._reader_id}-{logs.revision}"
            start = count if edition == now and 0 <= count <= len(logs.steps) else 0
            evaluations = evaluation_rows(logs.evaluations)
            unreadable = [_left_out(file, lines) for file, lines in logs.damaged_lines.items()]
            return Curves(now, start, _columns(logs.steps[start:]), _columns(evaluations), unreadable)


def _left_out(file: Path, lines: Sequence[int]) -> str:
    others = f", as are {len(lines) - 1:,} more" if len(lines) > 1 else ""
    return f"{file} line {lines[0]} is damaged{others}. The other lines are shown."


def _columns(rows: Sequence[Metrics]) -> Columns:
    """Turn rows into columns, without those that hold no number."""
    columns = {
        key: [value if isinstance(value := row.get(key), int | float) else None for row in rows]
        for key in keys_of(rows)
    }
    return {key: values for key, values in columns.items() if values.count(None) < len(values)}


def _number(query: Query, key: str) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,12}", text := query.get(key, "")) else 0


@contextmanager
def _naming_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except episode_search.MISSHAPEN as error:
        raise InputError(f"{file} has a damaged episode, which cannot be shown ({error!r}).") from error


class DashboardEndpoints:
    """The `/api` endpoints for the runs in some folders. Each is a method that takes the request's query."""

    def __init__(self, folders: Mapping[str, Path]) -> None:
        self._folders = folders
        self._sources = find_sources(folders)
        self._reader = lru_cache(maxsize=16)(CurveReader)

    def runs(self, query: Query) -> list[SourceSummary]:
        """List the runs, kept evaluations and recordings."""
        self._sources = find_sources(self._folders)
        return summarize_sources(self._sources)

    def details(self, query: Query) -> RunDetails:
        """Return a run's result, settings and population lineages."""
        return read_details(self._source(query))

    def curves(self, query: Query) -> Curves:
        """Return the metrics that the page does not have yet."""
        return self._reader(self._source(query).path).since(query.get("edition", ""), _number(query, "count"))

    def findings(self, query: Query) -> list[Finding]:
        """Return the doctor's findings."""
        run = Run(self._source(query).path)
        try:
            return diagnose_with_status(run)
        except InputError as error:
            return [Finding("", "The run could not be examined", str(error), "")]

    def comparison(self, query: Query) -> Row:
        """Return the paired comparison of `a` and `b`, each at its step and on its held-out set."""
        a, b = (
            Side(self._source(query, side), _number(query, f"{side}_step"), query.get(f"{side}_set"))
            for side in "ab"
        )
        return compare_sources(a, b)

    def episodes(self, query: Query) -> SearchPage:
        """Return a page of the episodes that match the query."""
        return episode_search.search(self._stages(query), _FILTER.validate_python(query))

    def group(self, query: Query) -> Row:
        """Return the group of an episode, with each member's conversation."""
        stages, address = self._stages(query), EpisodeAddress.parse(query.get("episode", ""))
        rows, size = episode_search.read_group(stages, address)
        stage = stages[address.stage]
        tokenizer = find_tokenizer(stage.run)
        with _naming_damage(stage.file(address)):
            sampled = sum(len(tree["sampled"]) for row in rows.values() for tree in row["trees"].values())
            episodes = [
                episode_view(row, str(other), tokenizer, sampled <= MAX_DECODED_TOKENS or other == address)
                for other, row in rows.items()
            ]
        return {
            "step": stage.steps_before + address.step,
            "split": address.split,
            "task": next((row["task_index"] for row in rows.values()), None),
            "eval_set": next((row.get("eval_set") for row in rows.values()), None),
            "size": size,
            "has_tokenizer": tokenizer is not None,
            "episodes": episodes,
        }

    def tokens(self, query: Query) -> list[TreeSegment]:
        """Return an episode's token trees as text."""
        stages, address = self._stages(query), EpisodeAddress.parse(query.get("episode", ""))
        episode = episode_search.read_episode(stages, address)
        with _naming_damage(stages[address.stage].file(address)):
            return token_trees(episode, find_tokenizer(stages[address.stage].run))

    def image(self, query: Query) -> Path:
        """Return the file of an episode's image."""
        stages, address = self._stages(query), EpisodeAddress.parse(query.get("episode", ""))
        if _IMAGE.fullmatch(name := query.get("name", "")) and address.stage < len(stages):
            file = stages[address.stage].run / EPISODES / name
            if file.is_file() and not file.is_symlink():
                return file
        raise InputError("This image is not in the run's folder.")

    def _stages(self, query: Query) -> list[StageEpisodes]:
        return episodes_by_stage(self._source(query).path)

    def _source(self, query: Query, key: str = "run") -> Source:
        """Return the folder that a query names. A name is only ever looked up, and never made into a path."""
        if (name := query.get(key, "")) not in self._sources:
            self._sources = find_sources(self._folders)
        if not (source := self._sources.get(name)):
            raise InputError(f'There is no run "{name:.200}" here.')
        return source
