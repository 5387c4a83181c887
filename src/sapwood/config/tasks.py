"""The `tasks` section: a run's training and evaluation datasets."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, field_validator

from sapwood.config.section import STRING_IN_JSON_SCHEMA, Section
from sapwood.core.episodes import Split, Task

TaskSource = Annotated[str | Iterable[Task], STRING_IN_JSON_SCHEMA]
DEFAULT_TASK_COUNTS: Mapping[Split, int] = {"train": 2000, "eval": 100}
MAX_GENERATED_TASKS = 1_000_000


class HubDatasetSettings(Section):
    """A Hugging Face dataset, on the hub or in a local folder."""

    dataset: str = Field(min_length=1)
    """The name or folder of a Hugging Face dataset, in place of a file."""
    config: str | None = None
    """The dataset's configuration, if it has several."""
    split: str | None = None
    """The dataset's split; null is `train` for training. Evaluation must name one."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""


def is_python_iterable(tasks: object) -> bool:
    """Return whether a task source is a Python iterable, and not a path, a count or a hub dataset."""
    return not isinstance(tasks, str | int | HubDatasetSettings | None)


class TaskSettings(Section):
    """The sources of training and evaluation tasks, and how their rows are read."""

    train: HubDatasetSettings | int | TaskSource | None = None
    """A data file, a log, a folder with episodes, a Hugging Face dataset, or how many tasks `env` makes."""
    eval: HubDatasetSettings | int | TaskSource | None = None
    """The held-out tasks, in the same forms. They are evaluated before and after training."""
    fields: dict[str, str | None] = {}
    """Maps expected field names to the rows' own names or dotted paths; null hides a field."""
    min_reward: FiniteFloat | None = None
    """Train only on the episodes or rows whose `reward` is at least this."""
    skip_bad_rows: bool = False
    """Skip and count the rows that cannot be read, trained on or graded, instead of failing."""

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _check_source(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            if any(hasattr(split, "features") for split in value.values()):
                raise ValueError(f"this dataset has the splits {', '.join(map(str, value))}. Pass one.")
            return HubDatasetSettings.model_validate(value)
        if type(value) is int:
            if not 0 < value <= MAX_GENERATED_TASKS:
                raise ValueError(
                    f"an environment generates from 1 to {MAX_GENERATED_TASKS:,} tasks, not {value}."
                )
        elif isinstance(value, bytes) or not isinstance(value, Iterable | None):
            raise ValueError(f"expected a file name or a list of tasks, got {type(value).__name__}")
        return value
