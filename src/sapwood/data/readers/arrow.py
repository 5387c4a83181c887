"""Reading rows from Parquet files and Hugging Face datasets, as plain JSON values."""

import importlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from sapwood.config.tasks import HubDatasetSettings, held_out_split
from sapwood.core.episodes import Task
from sapwood.core.errors import InputError

_BATCH_SIZE = 256
_SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")


def parquet_rows(path: Path, key: str) -> Iterator[Task]:
    """Yield the rows of a Parquet file, reading one batch at a time."""
    parquet = _import_extra("pyarrow.parquet", "parquet", key)
    import pyarrow

    try:
        # By default a whole row group is read ahead, and one may be the whole file.
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            yield from _rows_from_batches(file.iter_batches(_BATCH_SIZE, use_threads=False))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}", key) from None


def is_saved_dataset(folder: Path) -> bool:
    """Return whether a folder was written by `datasets`' `save_to_disk`."""
    return any((folder / name).is_file() for name in _SAVED_DATASET_FILES)


def is_dataset(source: object) -> bool:
    """Return whether an object is a Hugging Face `Dataset` or `IterableDataset`."""
    datasets = sys.modules.get("datasets")  # whoever made one has imported it
    return isinstance(source, tuple(getattr(datasets, name, ()) for name in ("Dataset", "IterableDataset")))


def open_dataset(source: HubDatasetSettings, key: str) -> Any:
    """Load one split of a Hugging Face dataset, from the hub or from disk."""
    datasets, name, split = _import_extra("datasets", "datasets", key), source.dataset, source.split
    is_saved = Path(name).is_absolute() and is_saved_dataset(Path(name))
    if is_saved and (source.config or source.revision):
        raise InputError(f"{name} was written by save_to_disk, and has no config or revision.", key)
    try:
        if is_saved:
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, source.config, split=split, revision=source.revision)
    except Exception as error:  # its errors share no base class
        raise InputError(f"cannot load the dataset {name}: {error.__cause__ or error}", key) from None
    if not isinstance(loaded, dict):
        if is_saved and split:
            raise InputError(f"{name} was saved without splits. Remove `split`.", key)
        return loaded
    is_held_out = f"{key}.".startswith("tasks.eval.")
    split = split or (held_out_split(loaded) if is_held_out else "train")
    if split not in loaded:
        fix = f"Write {{dataset: {name}, split: one of them}}."
        raise InputError(f"{name} has the splits {', '.join(map(str, loaded))}. {fix}", key)
    return loaded[split]


def dataset_rows(dataset: Any) -> Iterator[Task]:
    """Yield the rows of a Hugging Face dataset, without the nulls that Arrow adds to structs."""
    has_transform = getattr(dataset, "format", {}).get("type") == "custom"
    if has_transform or dataset.features is None:
        return ({name: _without_nulls(value) for name, value in row.items()} for row in dataset)
    return _rows_from_batches(dataset.with_format("arrow").iter(_BATCH_SIZE))


def _import_extra(module: str, extra: str, key: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        problem = f"reading this needs {module.partition('.')[0]}. Install it with"
        raise InputError(f"{problem}: pip install 'sapwood[{extra}]'", key) from None


def _rows_from_batches(batches: Iterable[Any]) -> Iterator[Task]:
    for batch in batches:
        names = batch.schema.names
        if len(set(names)) < len(names):
            raise ValueError(f"two columns have the same name (found: {', '.join(names)}).")
        columns = [map(_json_converter(column.type), column.to_pylist()) for column in batch.columns]
        for values in zip(*columns, strict=True):
            yield dict(zip(names, values, strict=True))


def _json_converter(arrow_type: Any) -> Callable[[Any], Any]:
    """Return a function that converts a value of this Arrow type back to plain JSON."""
    from pyarrow import types

    restore: Callable[[Any], Any]
    if types.is_struct(arrow_type):
        # A struct has every key that any row has, and null where this row had none.
        inner = {field.name: _json_converter(field.type) for field in arrow_type}
        restore = lambda row: {key: inner[key](value) for key, value in row.items() if value is not None}  # noqa: E731
    elif types.is_map(arrow_type):
        item = _json_converter(arrow_type.item_type)
        restore = lambda pairs: {key: item(value) for key, value in pairs}  # noqa: E731
    elif types.is_nested(arrow_type) and not types.is_union(arrow_type):
        item = _json_converter(arrow_type.value_type)
        restore = lambda values: list(map(item, values))  # noqa: E731
    elif getattr(arrow_type, "extension_name", None) == "arrow.json":
        restore = json.loads
    elif types.is_temporal(arrow_type) or types.is_decimal(arrow_type):
        restore = str
    else:
        return lambda value: value
    return lambda value: None if value is None else restore(value)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
