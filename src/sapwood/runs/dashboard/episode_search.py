"""Searching a run's stored episodes. There is no index: the newest are read first, in short time slices."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field
from pydantic_core import from_json

from sapwood.core.episodes import Split
from sapwood.core.errors import InputError
from sapwood.core.messages import text_of
from sapwood.runs.episodes import episode_file, stored_steps
from sapwood.runs.metrics import Row
from sapwood.runs.results import Run, is_run
from sapwood.runs.saved_manifest import read_settings

_SNIPPET = 160
_KEYS = {
    *("task_index", "member", "result", "reward", "parts", "role_rewards", "turn_rewards"),
    *("failure", "retried", "seconds", "calls"),
}
MISSHAPEN = (AttributeError, LookupError, TypeError, ValueError)
"""What reading a row raises if it is JSON, but has a field of the wrong shape."""
PAGE_SIZE, MAX_GROUP_EPISODES = 60, 32
SCAN_SECONDS = 0.25
_REWARD = re.compile(rb'"reward": (-?[0-9][0-9.e+-]*)')
_TASK_MARKER = b'"task_index": %d,'
_KIND_MARKERS = {
    "failed": b'"fault": "',
    "unscored": b'"fault": "unscored"',
    "cut_off": b'"finish_reason": "length"',
    "tools": b'"tool_calls": [{',
}


@dataclass(frozen=True)
class EpisodeSummary:
    """An episode's row in the list of search results."""

    address: str
    step: int
    """Of the whole run."""
    task: int
    reward: float | None
    kinds: list[str]
    """Any of failed, unscored, wrong, cut_off and tools."""
    prompt: str
    result: str
    eval_set: str | None
    """The name of its held-out set, if those have names."""


def parse_episode(line: bytes) -> Row | None:
    """Parse a stored episode, or return None if it is damaged."""
    for loads in (from_json, json.loads):  # the first is quicker, but refuses half of a surrogate pair
        try:
            row = loads(line)
        except (ValueError, RecursionError):
            continue
        return row if isinstance(row, dict) and row.keys() >= _KEYS else None
    return None


def parse_without_trees(line: bytes) -> Row | None:
    """Parse a stored episode without its token trees, which come last and are most of the work."""
    return parse_episode(line.rpartition(b', "trees": {')[0] + b"}") or parse_episode(line)


def summarize_episode(row: Row, address: str, step: int, pass_reward: float) -> EpisodeSummary:
    """Summarize a stored episode for the list of search results."""
    calls, failure = row["calls"], row["failure"]
    kinds = {
        "failed": failure and failure["fault"] != "unscored",
        "unscored": failure and failure["fault"] == "unscored",
        "wrong": row["reward"] is not None and row["reward"] < pass_reward,
        "cut_off": any(call["finish_reason"] == "length" for call in calls),
        "tools": any(call["tool_calls"] for call in calls),
    }
    opening = calls[0]["messages"] if calls else []
    prompts = [message["content"] for message in opening if message["role"] == "user"]
    prompt = text_of(prompts[-1], "[image] ") if prompts else ""
    result = failure["message"] if failure else row["result"]
    result = as_text(calls[-1]["reply"] if result is None and calls else result)[:_SNIPPET]
    names = [name for name, applies in kinds.items() if applies]
    task, reward = row["task_index"], row["reward"]
    return EpisodeSummary(address, step, task, reward, names, prompt[:_SNIPPET], result, row.get("eval_set"))


def as_text(value: Any) -> str:
    """Convert a result to text: a string as it is, None as nothing, and anything else as JSON."""
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def searchable_texts(row: Row) -> Iterator[str]:
    """Yield an episode's texts, but not the names of the fields that they are stored in."""
    yield from _texts([row["result"], *row.get("notes", {}).values()])
    for failure in filter(None, [row["failure"], *row["retried"]]):
        yield from (failure["message"], failure["traceback"])
    for call in row["calls"]:
        yield from (call["reply"], call["reasoning"])
        tools = [*call["tool_calls"]]
        for message in call["messages"]:
            yield from (text_of(message["content"]), message.get("reasoning_content", ""))
            tools += [tool_call["function"] for tool_call in message.get("tool_calls", ())]
        yield from _texts([[tool["name"], tool["arguments"]] for tool in tools])


def _texts(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), dict | list):
            pending += [*item, *item.values()] if isinstance(item, dict) else item
        else:
            yield as_text(item)


class EpisodeAddress(NamedTuple):
    """Where an episode is stored in a run's files."""

    stage: int
    """0 in a run without stages."""
    split: Split
    step: int
    """Within the stage."""
    line: int

    def __str__(self) -> str:
        return f"{self.stage}.{self.split}.{self.step}.{self.line}"

    @classmethod
    def parse(cls, text: str) -> "EpisodeAddress":
        """Parse an address from its text."""
        if not (found := re.fullmatch(r"([0-9]{1,9})\.(train|eval)\.([0-9]{1,12})\.([0-9]{1,12})", text)):
            raise InputError(f'"{text:.60}" is not the address of an episode.')
        return cls(int(found[1]), "train" if found[2] == "train" else "eval", int(found[3]), int(found[4]))


@dataclass(frozen=True)
class EpisodeFilter:
    """The conditions of a search for episodes."""

    text: Annotated[str, Field(max_length=1000)] = ""
    split: Split | None = None
    kind: Literal["failed", "unscored", "wrong", "cut_off", "tools"] | None = None
    first: int | None = None
    last: int | None = None
    """Steps of the whole run."""
    lowest: float | None = None
    highest: float | None = None
    task: int | None = None
    eval_set: str | None = None
    start: str | None = None
    """The address at which the page before ended."""
    backward: bool = False
    """Whether to search from just before `start` toward the top of the list."""

    def may_match(self, line: bytes) -> bool:
        """Tell whether a line could match. Ruling lines out by their bytes is far quicker than parsing."""
        if self._markers and not all(map(line.lower().__contains__, self._markers)):
            return False
        is_any = self.lowest is None and self.highest is None
        return is_any or any(self._is_in_range(float(reward)) for reward in _REWARD.findall(line))

    @cached_property
    def _markers(self) -> list[bytes]:
        """The byte strings, in lower case, that every matching line contains."""
        # JSON spells the two cases of a letter beyond ASCII with different numbers.
        plain = "".join(c if c.isascii() or c.lower() == c.upper() else "\0" for c in self.text)
        markers = [json.dumps(part)[1:-1].lower().encode() for part in plain.split("\0") if part]
        if self.kind in _KIND_MARKERS:
            markers.append(_KIND_MARKERS[self.kind])
        if self.task is not None:
            markers.append(_TASK_MARKER % self.task)
        return markers

    def matches(self, row: Row, episode: EpisodeSummary) -> bool:
        """Tell whether a parsed episode matches."""
        text = self.text.lower()
        return (
            (self.kind is None or self.kind in episode.kinds)
            and self.task in (None, episode.task)
            and self.eval_set in (None, episode.eval_set)
            and self._is_in_range(episode.reward)
            and (not text or any(text in words.lower() for words in searchable_texts(row)))
        )

    def _is_in_range(self, reward: float | None) -> bool:
        low, high = self.lowest, self.highest
        if reward is None:
            return low is None and high is None
        return (low is None or low <= reward) and (high is None or reward <= high)


@dataclass(frozen=True)
class SearchPage:
    """One page of a search's results."""

    episodes: list[EpisodeSummary]
    next: str | None
    """The address to go on from, unless there is no more."""
    searched: float
    """The share of the files that has been searched."""
    unreadable: list[str]
    """What is wrong with each file that could not be read whole."""


@dataclass(frozen=True)
class StageEpisodes:
    """The episodes of a run without stages, or of one stage."""

    run: Path
    steps_before: int

    def file(self, address: EpisodeAddress) -> Path:
        """Return the file that holds an episode."""
        return episode_file(self.run, address.split, address.step)

    @cached_property
    def pass_reward(self) -> float:
        """The reward below which an answer counts as wrong."""
        with suppress(InputError, TypeError, ValueError):
            return float(read_settings(self.run).get("eval.pass_reward", 1))
        return 1.0


def episodes_by_stage(folder: Path) -> list[StageEpisodes]:
    """Return the episodes of each of a run's stages, or of the folder itself."""
    if not (parts := Run(folder).stages if is_run(folder) else []):
        return [StageEpisodes(folder, 0)]
    steps_before = accumulate((part.result.steps for part in parts[:-1]), initial=0)
    return [StageEpisodes(part.path, steps) for part, steps in zip(parts, steps_before, strict=True)]


def search(stages: list[StageEpisodes], episode_filter: EpisodeFilter) -> SearchPage:
    """Return the next page of matching episodes: the newest step first, or backward from `start`."""
    start = EpisodeAddress.parse(episode_filter.start) if episode_filter.start else None
    files, found, has_begun = _files(stages, episode_filter), list[EpisodeSummary](), False
    deadline, unreadable = time.monotonic() + SCAN_SECONDS, dict[EpisodeAddress, str]()
    backward = episode_filter.backward
    for done, file in enumerate(files[::-1] if backward else files):
        if start and (_order(file) < _order(start) if backward else _order(file) > _order(start)):
            continue
        stage, edge = stages[file.stage], start.line if start and _order(file) == _order(start) else None
        try:
            path = stage.file(file)
            lines = reversed([*islice(_lines(path, 0), edge)]) if backward else _lines(path, edge or 0)
            for number, line in lines:
                if has_begun and (len(found) == PAGE_SIZE or time.monotonic() > deadline):
                    rest = str(file._replace(line=number + 1 if backward else number))
                    return SearchPage(found, rest, done / len(files), [*unreadable.values()])
                has_begun = True
                try:
                    if not (line.strip() and episode_filter.may_match(line)):
                        continue
                    if episode := _match(line, stage, file._replace(line=number), episode_filter):
                        found.append(episode)
                except MISSHAPEN:
                    unreadable.setdefault(file, _damaged(path, number))
        except OSError as error:
            unreadable[file] = f"{stage.file(file)} cannot be read: {error.strerror}."
    return SearchPage(found, None, 1.0, [*unreadable.values()])


def _match(
    line: bytes, stage: StageEpisodes, address: EpisodeAddress, episode_filter: EpisodeFilter
) -> EpisodeSummary | None:
    """Summarize a line's episode if it matches. A damaged line raises one of `MISSHAPEN`."""
    if not (row := parse_without_trees(line)):
        raise ValueError("not an episode")
    episode = summarize_episode(row, str(address), stage.steps_before + address.step, stage.pass_reward)
    return episode if episode_filter.matches(row, episode) else None


def read_episode(stages: list[StageEpisodes], address: EpisodeAddress) -> Row:
    """Read one stored episode."""
    for stage in stages[address.stage : address.stage + 1]:
        for number, line in _lines(stage.file(address), address.line):
            if not (row := parse_episode(line)):
                raise InputError(_damaged(stage.file(address), number))
            return row
    raise InputError("This episode is no longer in the run's folder.")


def read_group(stages: list[StageEpisodes], address: EpisodeAddress) -> tuple[dict[EpisodeAddress, Row], int]:
    """Read the episodes of one episode's group, and count them.

    Of a very large group, only those that are stored nearest to it are read.
    """

    def group_of(row: Row | None) -> object:
        return row and (
            row.get("population_member"),
            row.get("group"),
            row.get("eval_set"),
            row["task_index"],
        )

    episode = read_episode(stages, address)
    marker, file = _TASK_MARKER % episode["task_index"], stages[address.stage].file(address)
    lines = {
        number: line
        for number, line in _lines(file, 0)
        if marker in line and group_of(parse_without_trees(line)) == group_of(episode)
    }
    nearest = sorted(sorted(lines, key=lambda line: abs(line - address.line))[:MAX_GROUP_EPISODES])
    rows = {address._replace(line=number): parse_episode(lines[number]) for number in nearest}
    return {other: row for other, row in rows.items() if row}, len(lines)


def _files(stages: list[StageEpisodes], episode_filter: EpisodeFilter) -> list[EpisodeAddress]:
    """Return the address of each file that a filter's steps and split allow, newest first."""
    first, last, files = episode_filter.first or 0, episode_filter.last, []
    for stage, stored in enumerate(stages):
        for split, stage_step in stored_steps(stored.run):
            step = stored.steps_before + stage_step
            if first <= step and (last is None or step <= last) and episode_filter.split in (None, split):
                files.append(EpisodeAddress(stage, split, stage_step, 0))
    return sorted(files, key=_order, reverse=True)


def _damaged(file: Path, line: int) -> str:
    return f"{file} line {line + 1} is damaged, and cannot be shown."


def _order(address: EpisodeAddress) -> tuple[int, int, bool]:
    return address.stage, address.step, address.split == "eval"


def _lines(file: Path, start: int) -> Iterator[tuple[int, bytes]]:
    """Yield a file's numbered lines from `start`.

    A run that keeps only its latest episodes may have just removed the file.
    """
    with suppress(FileNotFoundError), file.open("rb", buffering=1 << 17) as lines:
        yield from islice(enumerate(lines), start, None)
