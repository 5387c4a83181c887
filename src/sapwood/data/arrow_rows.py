"""Rows of Parquet files and Hugging Face data sets, without what Arrow adds to them."""

import importlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from sapwood.contracts.episodes import Task
from sapwood.contracts.errors import InputError
from sapwood.manifest.tasks import Dataset

_BATCH = 256
_SAVED = ("state.json", "dataset_dict.json")


def parquet_rows(path: Path, key: str) -> Iterator[Task]:
    parquet = _extra("pyarrow.parquet", "parquet", key)
    import pyarrow

    try:
        # By default a whole row group is read ahead, and one may be the whole file.
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            yield from _rows(file.iter_batches(_BATCH, use_threads=False))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}", key) from None


def is_saved_dataset(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _SAVED)


def is_dataset(source: object) -> bool:
    datasets = sys.modules.get("datasets")  # whoever made one has imported it
    return isinstance(source, tuple(getattr(datasets, name, ()) for name in ("Dataset", "IterableDataset")))


def open_dataset(source: Dataset, key: str) -> Any:
    datasets, name, split = _extra("datasets", "datasets", key), source.dataset, source.split
    is_saved = Path(name).is_absolute() and is_saved_dataset(Path(name))
    if is_saved and (source.config or source.revision):
        raise InputError(f"{name} was written by save_to_disk, and has no config or revision.", key)
    try:
        if is_saved:
            found = datasets.load_from_disk(name)
        else:
            found = datasets.load_dataset(name, source.config, split=split, revision=source.revision)
    except Exception as error:  # its errors share no base class
        raise InputError(f"cannot load the data set {name}: {error.__cause__ or error}", key) from None
    if not isinstance(found, dict):
        if is_saved and split:
            raise InputError(f"{name} was saved without splits. Remove `split`.", key)
        return found
    # Never the default for evaluation, which would then be on the training tasks.
    split = split or ("train" if key.endswith("train") else None)
    if split not in found:
        fix = f"Write {{dataset: {name}, split: one of them}}."
        raise InputError(f"{name} has the splits {', '.join(map(str, found))}. {fix}", key)
    return found[split]


def dataset_rows(dataset: Any) -> Iterator[Task]:
    has_transform = getattr(dataset, "format", {}).get("type") == "custom"
    if has_transform or dataset.features is None:
        return ({name: _without_nulls(value) for name, value in row.items()} for row in dataset)
    return _rows(dataset.with_format("arrow").iter(_BATCH))


def _extra(module: str, extra: str, key: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        problem = f"reading this needs {module.partition('.')[0]}. Install it with"
        raise InputError(f"{problem}: pip install 'sapwood[{extra}]'", key) from None


def _rows(batches: Iterable[Any]) -> Iterator[Task]:
    for batch in batches:
        names = batch.schema.names
        if len(set(names)) < len(names):
            raise ValueError(f"two columns have the same name (found: {', '.join(names)}).")
        columns = [map(_restorer(column.type), column.to_pylist()) for column in batch.columns]
        for values in zip(*columns, strict=True):
            yield dict(zip(names, values, strict=True))


def _restorer(kind: Any) -> Callable[[Any], Any]:
    """What turns a value of this Arrow type back into the JSON that it stands for."""
    from pyarrow import types

    restore: Callable[[Any], Any]
    if types.is_struct(kind):
        # A struct has every key that any row has, and null where this row had none.
        inner = {field.name: _restorer(field.type) for field in kind}
        restore = lambda value: {key: inner[key](it) for key, it in value.items() if it is not None}  # noqa: E731
    elif types.is_map(kind):
        item = _restorer(kind.item_type)
        restore = lambda pairs: {key: item(it) for key, it in pairs}  # noqa: E731
    elif types.is_nested(kind) and not types.is_union(kind):
        item = _restorer(kind.value_type)
        restore = lambda values: list(map(item, values))  # noqa: E731
    elif getattr(kind, "extension_name", None) == "arrow.json":
        restore = json.loads
    elif types.is_temporal(kind) or types.is_decimal(kind):
        restore = str
    else:
        return lambda value: value
    return lambda value: None if value is None else restore(value)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(it) for key, it in value.items() if it is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
