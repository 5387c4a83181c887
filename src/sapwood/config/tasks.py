"""The `tasks` section: a run's training and evaluation datasets."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, ValidationError, field_validator, model_validator

from sapwood.config.section import STRING_IN_JSON_SCHEMA, Section
from sapwood.core.episodes import Split, Task
from sapwood.core.redaction import WITHHELD, redact_settings

TaskSource = Annotated[str | Iterable[Task], STRING_IN_JSON_SCHEMA]
DEFAULT_TASK_COUNTS: Mapping[Split, int] = {"train": 2000, "eval": 100}
MAX_GENERATED_TASKS = 1_000_000
UNNAMED = ""
"""What stands for the name of the held-out set, where there is one and it has none."""
_HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_SET_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_RESERVED_NAMES = ("train", "reward", "roles")
"""A set's metrics are logged as `eval/<name>/...`, where the last two have a meaning already."""


class HubDatasetSettings(Section):
    """A Hugging Face dataset, on the hub or in a local folder."""

    dataset: str = Field(min_length=1)
    """The name or folder of a Hugging Face dataset, in place of a file."""
    config: str | None = None
    """The dataset's configuration, if it has several."""
    split: str | None = None
    """The dataset's split; null is `train` for training, and `validation` or else `test` for evaluation."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""


def is_python_iterable(tasks: object) -> bool:
    """Return whether a task source is a Python iterable, and not a path, a number or a hub dataset."""
    return not isinstance(tasks, str | int | float | HubDatasetSettings | None)


def is_hub_dataset(value: object) -> bool:
    """Tell whether an unvalidated source names a hub dataset, and not held-out sets or a dataset's splits."""
    return isinstance(value, Mapping) and not HubDatasetSettings.model_fields.keys().isdisjoint(value)


def held_out_split(splits: Iterable[object]) -> str | None:
    """Choose the split to evaluate on. Validation comes first, since it goes on to choose a checkpoint."""
    return next(filter({*splits}.__contains__, _HELD_OUT_SPLITS), None)


def saved_held_out_split(train: object) -> HubDatasetSettings | None:
    """Return the held-out split of the `DatasetDict` that `save_to_disk` wrote at `train`, if it has one."""
    folder = train.dataset if isinstance(train, HubDatasetSettings) and not train.split else train
    if isinstance(folder, str) and folder.startswith("/"):
        with suppress(OSError, ValueError, LookupError, TypeError):  # reading its rows will say what is wrong
            if split := held_out_split(json.loads(Path(folder, "dataset_dict.json").read_bytes())["splits"]):
                return HubDatasetSettings(dataset=folder, split=split)
    return None


AnySource = HubDatasetSettings | int | float | TaskSource


class TaskSettings(Section):
    """The sources of training and evaluation tasks, and how their rows are read."""

    train: HubDatasetSettings | int | TaskSource | None = None
    """A data file, a log, a folder with episodes, a Hugging Face dataset, or how many tasks `env` makes."""
    eval: HubDatasetSettings | int | float | dict[str, AnySource] | TaskSource | None = None
    """The held-out tasks in the same forms, a share of `train` such as 0.2, or several sets by name."""
    eval_from: HubDatasetSettings | TaskSource | None = None
    """The tasks that a share is taken from, if not `train`, which still loses that share of its rows."""
    group_by: str | list[str] = []
    """The fields that tell tasks apart in a share. By default it is a row's prompt, or its main text."""
    fields: dict[str, str | None] = {}
    """Maps expected field names to the rows' own names or dotted paths; null hides a field."""
    min_reward: FiniteFloat | None = None
    """Train only on the episodes or rows whose `reward` is at least this."""
    skip_bad_rows: bool = False
    """Skip and count the rows that cannot be read, trained on or graded, instead of failing."""

    @property
    def held_out(self) -> dict[str, Any]:
        """The source or the share of each held-out set, by name. The first chooses the best checkpoint."""
        if isinstance(self.eval, dict):
            return self.eval
        return {} if self.eval is None else {UNNAMED: self.eval}

    @property
    def held_out_share(self) -> float:
        """The share of the tasks that all sets together hold out."""
        return _sum_of_shares(self.held_out)

    @property
    def group_fields(self) -> list[str]:
        """`group_by` as a list."""
        return [self.group_by] if isinstance(self.group_by, str) else self.group_by

    def with_sources(self, change: Callable[[str, Any], Any]) -> "TaskSettings":
        """Return a copy with each source changed. `change` also gets its key, such as `eval.main`."""
        sources = {key: change(key, getattr(self, key)) for key in ("train", "eval_from")}
        sets = {name: change(held_out_key(name), source) for name, source in self.held_out.items()}
        return self.model_copy(update={**sources, "eval": sets.get(UNNAMED, sets or None)})

    @model_validator(mode="before")
    @classmethod
    def _take_splits(cls, value: Any) -> Any:
        """Take a `DatasetDict`, as the whole section or as `train`, for the tasks of both sides."""
        if not isinstance(value, Mapping):
            return value
        settings = {
            key: item for key, item in value.items() if key in cls.model_fields or not _is_dataset(item)
        }
        if len(settings) < len(value):
            splits = {key: item for key, item in value.items() if _is_dataset(item)}
            if not (name := held_out_split(splits)) and "train" not in splits:
                raise _unknown_splits_error(splits)
            return ({"eval": splits[name]} if name else {}) | settings
        train: Any = value.get("train")
        if _is_dataset_dict(train) and (name := held_out_split(train)):
            settings.setdefault("eval", train[name])
        return settings

    @field_validator("train", "eval_from", mode="before")
    @classmethod
    def _check_training_source(cls, value: Any) -> Any:
        if isinstance(value, float):
            raise ValueError(
                f"expected a file name or a list of tasks. To hold some out, set tasks.eval={value}."
            )
        return _check_source(value, is_held_out=False)

    @field_validator("eval", mode="before")
    @classmethod
    def _check_held_out(cls, value: Any) -> Any:
        is_dataset_dict = _is_dataset_dict(value) and (type(value) is not dict or "train" in value)
        if not isinstance(value, Mapping) or is_hub_dataset(value) or is_dataset_dict:
            return _check_source(value, is_held_out=True)
        sets = {}
        for name, source in value.items():
            if not (isinstance(name, str) and _SET_NAME.fullmatch(name)) or name in _RESERVED_NAMES:
                rule = f"Use letters, digits, _ and -, and none of {', '.join(_RESERVED_NAMES)}."
                raise ValueError(f"{name!r:.80} cannot name a held-out set. {rule}")
            if redact_settings("held_out.jsonl", name) == WITHHELD:  # a run would not keep the file's name
                raise ValueError(f'"{name}" reads as the name of a secret. Give the set another.')
            try:
                if source is not None:
                    sets[name] = _check_source(source, is_held_out=True)
            except ValidationError as error:
                first = error.errors()[0]
                raise ValueError(f"{'.'.join(map(str, [name, *first['loc']]))}: {first['msg']}.") from None
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        if (total := _sum_of_shares(sets)) >= 1:
            raise ValueError(f"the shares add up to {total:g}, which leaves nothing to train on.")
        return sets or None


def held_out_key(name: str) -> str:
    """Return a held-out set's key under `tasks`."""
    return f"eval.{name}" if name else "eval"


def _sum_of_shares(sets: Mapping[str, Any]) -> float:
    return round(sum(source for source in sets.values() if isinstance(source, float)), 12)


def _check_source(value: Any, *, is_held_out: bool) -> Any:
    if _is_dataset_dict(value):
        if (name := held_out_split(value) if is_held_out else "train") not in value:
            raise _unknown_splits_error(value)
        return value[name]
    if isinstance(value, Mapping):
        return HubDatasetSettings.model_validate(value)
    if type(value) is int:
        if not 0 < value <= MAX_GENERATED_TASKS:
            raise ValueError(
                f"an environment generates from 1 to {MAX_GENERATED_TASKS:,} tasks, not {value}."
            )
    elif isinstance(value, float):
        if not 0 < value < 1:
            raise ValueError(f"a share is above 0 and below 1, as in 0.2, and not {value}.")
    elif isinstance(value, bytes) or not isinstance(value, Iterable | None):
        raise ValueError(f"expected a file name or a list of tasks, got {type(value).__name__}")
    return value


def _is_dataset(value: object) -> bool:
    return hasattr(value, "features")


def _is_dataset_dict(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(map(_is_dataset, value.values()))


def _unknown_splits_error(splits: Iterable[object]) -> ValueError:
    return ValueError(f"this dataset has the splits {', '.join(map(str, splits))}. Pass one.")
