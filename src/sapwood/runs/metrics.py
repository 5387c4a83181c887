"""Reading a run's metrics: incrementally as they are logged, or as one table with `eval/` columns."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from sapwood.core.errors import InputError, suggest
from sapwood.runs.files import damaged_line_error
from sapwood.runs.results import EVALS, METRICS, Metrics, Run

Row = dict[str, Any]
PROGRESS_KEYS = ("env_steps", "updates")
"""The units in which a classic run's length is given."""
_SCORE_KEYS = ("reward", "eval/reward", "loss", "eval/loss")
_MAIN_KEYS = ("step", "stage", *PROGRESS_KEYS, *_SCORE_KEYS, "grad_norm", "seconds")
_EVALUATION_KEYS = ("reward", "loss", "accuracy", "margin")
_CAVEAT_KEYS = ("lost_episodes", "cut_off_replies", "skipped_tasks")


class LogReader:
    """An incremental reader of a run's metrics and evaluations, which may also be cut back or replaced."""

    def __init__(self, run: Path, *, skip_damaged: bool = False) -> None:
        self._tails = _LogTail(run / METRICS), _LogTail(run / EVALS)
        self._skip_damaged = skip_damaged
        self.steps: list[Row] = []
        self.evaluations: list[Row] = []
        self.revision = 0
        """Rises whenever rows that were read are no longer there. Until then they are only added to."""

    def update(self) -> None:
        """Read the rows that were added, or everything again if earlier rows have changed."""
        if not all(tail.is_unchanged() for tail in self._tails):
            self._tails = _LogTail(self._tails[0].path), _LogTail(self._tails[1].path)
            self.steps, self.evaluations, self.revision = [], [], self.revision + 1
        self.steps += self._tails[0].read_new_rows(self._skip_damaged)
        self.evaluations += self._tails[1].read_new_rows(self._skip_damaged)

    @property
    def damaged_lines(self) -> dict[Path, list[int]]:
        """The numbers of the lines that `skip_damaged` left out of each file."""
        return {tail.path: tail.damaged_lines for tail in self._tails if tail.damaged_lines}


class _LogTail:
    """An incremental reader of one JSON Lines file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._end = self._lines = 0
        self._last = b""
        self.damaged_lines: list[int] = []

    def is_unchanged(self) -> bool:
        """Tell whether the file still holds what was read.

        The last row stands for all, since no two attempts at a step take the same time.
        """
        return self._bytes(self._end - len(self._last), len(self._last)) == self._last

    def read_new_rows(self, skip_damaged: bool) -> list[Row]:
        """Read the new rows, and leave one that is still being written for the next time."""
        lines = self._bytes(self._end).split(b"\n")[:-1]
        rows = []
        for number, line in enumerate(lines, self._lines + 1):
            if row := self._row(line):
                rows.append(row)
            elif line.strip():
                if not skip_damaged:
                    raise damaged_line_error(self.path, number)
                self.damaged_lines.append(number)
        if lines:
            self._end += sum(map(len, lines)) + len(lines)
            self._lines, self._last = self._lines + len(lines), lines[-1] + b"\n"
        return rows

    def _bytes(self, start: int, count: int = -1) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                return file.read(count)
        except (FileNotFoundError, NotADirectoryError):
            return b""

    def _row(self, line: bytes) -> Row | None:
        """Parse a line, or return None if it is damaged."""
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            row: Row = from_json(line, allow_inf_nan=False)
            if self.path.name == EVALS:
                evaluation_rows([row])  # raises if a field has the wrong shape
            return row if type(row["step"]) is int else None
        return None


def read_metrics_table(run: Run) -> list[Metrics]:
    """Read a run's metrics as a row for each step, with that step's evaluation under `eval/`.

    Step 0 has a row if the run was evaluated before it began.
    """
    logs = LogReader(run.path)
    logs.update()
    rows = {row["step"]: row for row in logs.steps}
    start = {key: 0 for key in PROGRESS_KEYS if logs.steps and key in logs.steps[0]}
    for evaluation in evaluation_rows(logs.evaluations):
        step = evaluation["step"]
        rows[step] = rows.get(step, {"step": step, **start}) | evaluation
    return [rows[step] for step in sorted(rows)]


def evaluation_rows(evaluations: Iterable[Row]) -> list[Metrics]:
    """Flatten evaluations to one row of `eval/` metrics for each step, with later sets in `eval/<name>/`.

    Where a stage's last evaluation and the next stage's first differ, the earlier stage's is used.
    """
    rows: dict[int, Metrics] = {}
    for evaluation in evaluations:
        values = _evaluation_values(evaluation)
        for name, other in (evaluation.get("sets") or {}).items():
            values |= {f"{name}/{key}": value for key, value in _evaluation_values(other).items()}
        named = {f"eval/{key}": value for key, value in values.items() if value is not None}
        rows[evaluation["step"]] = {"step": evaluation["step"], **named, **rows.get(evaluation["step"], {})}
    return [*rows.values()]


def _evaluation_values(evaluation: Row) -> Metrics:
    values: Metrics = {key: evaluation.get(key) for key in _EVALUATION_KEYS}
    values |= dict(zip(("reward_low", "reward_high"), evaluation.get("interval") or (), strict=False))
    values |= {f"reward/{name}": value for name, value in (evaluation.get("parts") or {}).items()}
    values |= {f"roles/{role}/reward": value for role, value in (evaluation.get("roles") or {}).items()}
    values |= {f"pass@{k}": value for k, value in (evaluation.get("pass_at") or {}).items()}
    if evaluation.get("episodes"):
        values |= {key: evaluation.get(key) for key in ("episodes", "failed_episodes")}
    return values | {key: evaluation[key] for key in _CAVEAT_KEYS if evaluation.get(key)}


def keys_of(rows: Iterable[Metrics]) -> list[str]:
    """Return the keys of some rows, in the order of their first appearance."""
    merged: Metrics = {}
    for row in rows:
        merged.update(row)
    return [*merged]


def main_keys(rows: Sequence[Metrics]) -> list[str]:
    """Return the most informative keys that have a value in some row."""
    return [key for key in _MAIN_KEYS if any(row.get(key) is not None for row in rows)]


def matching_keys(keys: Sequence[str], patterns: Iterable[str]) -> list[str]:
    """Return the keys that match shell-style patterns, in the order of the patterns."""
    chosen: list[str] = []
    for pattern in patterns:
        if not (found := [key for key in keys if key == pattern or fnmatchcase(key, pattern)]):
            raise InputError(f'there is no metric "{pattern:.60}". {suggest(pattern, keys)}')
        chosen += found
    return [*dict.fromkeys(chosen)]
