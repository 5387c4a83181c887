"""Reading the episodes that a run, a recording or a kept evaluation has stored."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from sapwood.core.errors import InputError
from sapwood.core.transcripts import read_calls
from sapwood.data.bad_rows import UnreadableRow
from sapwood.data.formats.values import Json
from sapwood.data.readers.sources import LocatedRow
from sapwood.data.recorded.episodes import RecordedEpisode

RECORDING = "recording.json"
_EPISODES, _RUN_RESULT = "episodes", "result.json"
_HELD_OUT = "eval-"
_MARKERS = (_RUN_RESULT, RECORDING, "evaluation.json")
log = logging.getLogger(__name__)


class _ToolCall(BaseModel):
    """A tool call in a stored message."""

    id: str
    function: Json


class _Message(BaseModel):
    """What a stored message needs before its row can be made. The row's own check finds the rest."""

    role: str
    content: str | list[Json]
    tool_calls: list[_ToolCall] = []
    tool_call_id: str = ""


class _Call(BaseModel):
    """The new messages of a stored call."""

    messages: list[_Message]


class _Transcript(BaseModel):
    """The fields of a transcript that make a row. A file may have been edited by hand."""

    calls: list[_Call]
    task: Json | None = None
    reward: float | None
    role_rewards: dict[str, float | None] = {}
    failure: Any


def episode_files(folder: Path, key: str) -> list[Path]:
    """List the episode files that a folder gives as a dataset, or nothing if it is another kind of folder.

    A run gives the episodes that it trained on, in all stages, and never those of its held-out tasks.
    """
    if folder.name == _EPISODES and not (folder / _EPISODES).is_dir():
        folder = folder.parent
    elif not any((folder / name).exists() for name in (_EPISODES, *_MARKERS)):
        return []
    patterns = (f"{_EPISODES}/[!.]*.jsonl", f"stages/*/{_EPISODES}/[!.]*.jsonl")
    files = [file for pattern in patterns for file in sorted(folder.glob(pattern))]
    if usable := [file for file in files if not _is_held_out(file)]:
        return usable
    if files:
        problem = f"the run {folder} has only held-out episodes, which a run's folder never gives."
        raise InputError(f"{problem} To use them, name a file such as {files[-1]}.", key)
    if any((folder / name).exists() for name in _MARKERS):
        raise InputError(f"{folder} holds no episodes.", key)
    return []


def warn_if_held_out(file: Path, key: str) -> None:
    """Warn if a file that was named for training holds a run's episodes of its held-out tasks."""
    if _is_held_out(file):
        fix = "Evaluate on other tasks than that run did."
        log.warning("%s: %s holds a run's held-out episodes, which are now trained on. %s", key, file, fix)


def is_transcript(row: dict[str, Any]) -> bool:
    """Tell whether a row is a stored episode."""
    return isinstance(row.get("calls"), list) and row.keys() >= {"task_index", "reward", "failure"}


def read_transcripts(rows: Iterable[LocatedRow]) -> Iterator[RecordedEpisode | LocatedRow]:
    """Convert transcripts to episodes. A row that is none is yielded as unreadable."""
    for location, row in rows:
        if isinstance(row, UnreadableRow):
            yield location, row
            continue
        try:
            stored, calls = _Transcript.model_validate(row), [*read_calls(row)]
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc'])) or 'the row'}: {first['msg']}"
        except (AttributeError, LookupError, TypeError) as error:
            problem = f"{error!r:.100}"
        else:
            columns = {} if stored.reward is None else {"reward": stored.reward}
            yield RecordedEpisode(
                location, calls, stored.task, bool(stored.failure), columns, stored.role_rewards
            )
            continue
        yield location, UnreadableRow(f"not an episode as Sapwood stores them ({problem}).")


def _is_held_out(file: Path) -> bool:
    return file.name.startswith(_HELD_OUT) and (file.absolute().parent.parent / _RUN_RESULT).is_file()
