"""Reading labelled episodes, and grouping them as a judge would meet them in training."""

import json
import logging
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.core.errors import InputError, InvalidRequestError, Problem
from sapwood.data.bad_rows import BadRows, UnreadableRow
from sapwood.data.formats.conversations import Conversation
from sapwood.data.formats.field_paths import MissingFieldError, has_path, value_at
from sapwood.data.formats.row_fields import field_name, read_label
from sapwood.data.formats.rows import parse_demonstration, parse_preference
from sapwood.data.formats.values import RowFormatError, parse_number
from sapwood.data.readers.sources import open_source
from sapwood.data.recorded.episodes import RecordedEpisode
from sapwood.data.recorded.transcripts import episode_files, is_transcript, read_transcripts
from sapwood.envs.rewards.judge.questions import Candidate

log = logging.getLogger(__name__)
_LABEL_FIELDS = ("reward", "label", "score", "rating", "kto_tag")
_MAX_GROUP, _ENOUGH_GROUPS = 16, 30
_JUDGE_PARTS = {"judged", "judge/judged"}
_JUDGED_LABELS = (
    "the reward at {} came from a judge, which would be measured against itself. Name other labels, as in "
    "--label parts.exact, or write --label reward to compare two judges."
)


@dataclass(frozen=True)
class Labelled:
    """An episode with a label, of which higher is better."""

    location: str
    candidate: Candidate
    label: float
    group: str
    """Equal for episodes whose labels can be compared as those of one task."""


def read_labelled(source: Path, label: str | None, skip_bad_rows: bool) -> list[Labelled]:
    """Read a file of labelled rows or preference pairs, or a folder of scored episodes."""
    files = (episode_files(source, "") if source.is_dir() else []) or [source]
    found, bad, locations = list[Labelled](), BadRows(), list[str]()
    for file in files:
        for location, row in open_source(str(file), "", [label or "label", "chosen"]).located():
            locations.append(location)
            try:
                found += _read_row(row, location, file, label)
            except (RowFormatError, InvalidRequestError) as error:
                bad.add(len(locations) - 1, str(error))
    problems = [*bad.describe(locations.__getitem__)]
    if problems and not (skip_bad_rows and found):
        advice = [Problem("", "To go on with the other rows, add --skip-bad-rows.")] if found else []
        raise InputError.of([*(Problem("", line) for line in problems), *advice])
    if problems:
        log.warning("Skipping %d bad of %d rows.\n%s", len(bad), len(locations), "\n".join(problems))
    return found


def choose_groups(episodes: Sequence[Labelled], limit: int, seed: int) -> tuple[list[list[Labelled]], bool]:
    """Sample up to `limit` groups whose labels differ, and tell whether each is on one task.

    Where no task has such episodes, as in most KTO files, each low label is paired with another task's high.
    """
    rng, by_task = random.Random(seed), defaultdict[str, list[Labelled]](list)
    shuffled = rng.sample(episodes, len(episodes))
    for episode in shuffled:
        by_task[episode.group].append(episode)
    parts = (
        each[at : at + _MAX_GROUP] for each in by_task.values() for at in range(0, len(each), _MAX_GROUP)
    )
    groups = [*filter(_has_order, parts)]
    # A few repeated prompts in a file of single replies should not stand for the whole file.
    is_within_tasks = len(groups) >= _ENOUGH_GROUPS or 10 * sum(map(len, groups)) >= len(episodes)
    if not is_within_tasks:
        ordered = sorted(shuffled, key=lambda episode: episode.label)
        pairs = zip(ordered[: len(ordered) // 2], reversed(ordered), strict=False)
        groups = [*filter(_has_order, map(list, pairs))]
    return rng.sample(groups, min(limit, len(groups))), is_within_tasks


def _has_order(group: Iterable[Labelled]) -> bool:
    return len({episode.label for episode in group}) > 1


def _read_row(row: Any, location: str, file: Path, label: str | None) -> Iterator[Labelled]:
    if isinstance(row, UnreadableRow) or not isinstance(row, dict):
        raise RowFormatError(getattr(row, "problem", f"a row is an object, not {row!r:.60}."))
    if is_transcript(row):
        [episode] = read_transcripts([(location, row)])
        if not isinstance(episode, RecordedEpisode):
            raise RowFormatError(episode[1].problem)
        if not episode.has_failed and (label or row["reward"] is not None):
            candidate = Candidate.of_calls(episode.task or {}, row.get("result"), episode.calls)
            if not label and not _JUDGE_PARTS.isdisjoint(row.get("parts") or ()):
                raise InputError(_JUDGED_LABELS.format(location))
            group = f"{file} {row.get('task_hash')} {row['task_index']}"
            yield Labelled(location, candidate, _read_label(row, label), group)
    elif not label and field_name(row, "rejected") in row:
        pair = parse_preference(row)
        for conversation, value in ((pair.chosen, 1.0), (pair.rejected, 0.0)):
            yield Labelled(location, _candidate(conversation), value, location)
    else:
        value, conversation = _read_label(row, label), parse_demonstration(row, ignore_label=True)
        roles = [message["role"] for message in conversation.messages]
        end = max((index + 1 for index, role in enumerate(roles) if role == "user"), default=0)
        prompt = json.dumps(conversation.messages[:end], default=str)
        yield Labelled(location, _candidate(conversation), value, prompt)


def _candidate(conversation: Conversation) -> Candidate:
    """Show a judge only a row's conversation, since any other field may give the label away."""
    return Candidate.of({}, conversation.messages[-1], conversation.messages)


def _read_label(row: Mapping[str, Any], field: str | None) -> float:
    """Read a number, a Boolean, or a word such as good or bad."""
    path = field or next((name for name in _LABEL_FIELDS if has_path(row, name)), "label")
    try:
        value = value_at(row, path)
    except MissingFieldError as error:
        raise RowFormatError(f'no "{path}" field ({error}). Name the labels\' field with --label.') from None
    if math.isfinite(number := parse_number(value)):
        return number
    with suppress(RowFormatError):
        if (is_good := read_label({"label": value})) is not None:
            return float(is_good)
    raise RowFormatError(f'"{path}" is {value!r:.60}. It should be a number, or true or false.')
