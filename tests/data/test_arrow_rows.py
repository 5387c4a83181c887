import datetime
import decimal
import sys

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sapwood import InputError
from sapwood.config.loading import load_manifest
from sapwood.data.tasks import read_tasks


def row(name):
    parameters = {"properties": {name: {"type": "string"}}}
    return {"prompt": "007", "tools": [{"name": "f", "parameters": parameters}], "answer": None}


ROWS = [row("city"), row("day")]


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def read(source, split="train"):
    manifest = load_manifest({"model": "m", "reward": "r:r", "tasks": {split: source}})
    return read_tasks(getattr(manifest.tasks, split), f"tasks.{split}")


def test_rows_whose_tools_differ_come_back_as_written_from_every_source():
    dataset = datasets.Dataset.from_list(ROWS)
    assert dataset[0] != ROWS[0]  # Arrow gave it the other row's parameter
    pq.write_table(pa.Table.from_pylist(ROWS), "rows.parquet", row_group_size=1)
    dataset.save_to_disk("saved")
    streams = [dataset.to_iterable_dataset(), dataset.to_iterable_dataset().map(lambda value: value)]
    for source in ("rows.parquet", "saved", dataset, dataset.with_format("numpy"), *streams):
        assert list(read(source)) == ROWS
    assert read("rows.parquet").location_of(1).endswith("rows.parquet row 2")
    assert list(read(dataset.select([1, 0]))) == ROWS[::-1]
    assert read(dataset.with_transform(lambda batch: {"text": batch["prompt"]}))[1] == {"text": "007"}


def test_arrows_own_types_become_what_json_can_hold():
    columns = {
        "map": pa.array([[("a", 1), ("b", None)]], pa.map_(pa.string(), pa.int64())),
        "json": pa.array(['{"default": null}'], pa.json_()),
        "dates": [[datetime.date(2024, 2, 1), None]],
        "price": [decimal.Decimal("1.10")],
        "label": pa.array(["x"]).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), "rows.parquet")
    written = {"map": {"a": 1, "b": None}, "json": {"default": None}, "dates": ["2024-02-01", None]}
    assert read("rows.parquet")[0] == written | {"price": "1.10", "label": "x"}
    rows = [{"a": [{"b": None}, {"c": "1"}]}]
    features = datasets.Features({"a": datasets.List(datasets.Json())})
    assert list(read(datasets.Dataset.from_list(rows, features=features))) == rows


def test_a_split_is_chosen_and_evaluation_never_falls_back_on_the_training_one():
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_list(ROWS[:1]), test=datasets.Dataset.from_list(ROWS[1:])
    )
    splits.save_to_disk("saved")
    assert [*read("saved"), *read({"dataset": "saved", "split": "test"}, "eval")] == ROWS
    assert [*read("saved", "eval")] == [*read(splits, "eval")] == ROWS[1:]
    (only_train := datasets.DatasetDict(train=splits["train"])).save_to_disk("only_train")
    for source, message in [
        ("only_train", "has the splits train"),
        (only_train, "has the splits train. Pass one"),
        ({"dataset": "saved", "splt": "test"}, 'tasks.eval.splt: unknown key. Did you mean "split"'),
        ({"dataset": "saved", "config": "main"}, "has no config"),
        ({"dataset": "saved/test", "split": "test"}, "saved without splits"),
        ({"dataset": "nobody/nothing"}, "cannot load the dataset nobody/nothing"),
        ("nobody/nothing", "write {dataset: its name}"),
    ]:
        with pytest.raises(InputError) as error:
            read(source, "eval")
        assert message in str(error.value)


def test_a_dataset_laid_out_as_on_the_hub_is_read_by_config_and_split(tmp_path):
    (tmp_path / "repo").mkdir()
    card = "---\nconfigs:\n"
    for config in ("easy", "hard"):
        card += f"- config_name: {config}\n  data_files:\n"
        for split in ("train", "test"):
            card += f"  - {{split: {split}, path: {config}-{split}.parquet}}\n"
            pq.write_table(pa.table({"prompt": [f"{config} {split}"]}), f"repo/{config}-{split}.parquet")
    (tmp_path / "repo/README.md").write_text(card + "---\n")
    assert list(read({"dataset": "repo", "config": "hard", "split": "test"})) == [{"prompt": "hard test"}]
    assert list(read({"dataset": "repo", "config": "easy"})) == [{"prompt": "easy train"}]
    with pytest.raises(InputError, match=r"(?s)easy.*hard"):
        read({"dataset": "repo"})


def test_a_damaged_file_and_a_missing_extra_are_explained(tmp_path, monkeypatch):
    (tmp_path / "rows.parquet").write_text("PAR1 cut short")
    with pytest.raises(InputError, match=r"rows\.parquet cannot be read as Parquet"):
        read("rows.parquet")
    for module, source, extra in [
        ("pyarrow.parquet", "rows.parquet", "parquet"),
        ("datasets", {"dataset": "a/b"}, "datasets"),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(InputError, match=rf"pip install 'sapwood\[{extra}\]'"):
            read(source)
