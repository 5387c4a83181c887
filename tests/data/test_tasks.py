import json
import random

import pytest

from sapwood import InputError
from sapwood.data.tasks import read_tasks


@pytest.mark.parametrize("seed", range(30))
def test_tasks_read_the_same_however_the_file_is_laid_out_and_saved(seed, tmp_path):
    rng = random.Random(seed)
    values = ["007", "é\u2028]", "a,\r\n{", 1.5, None, [{"b": 1}], {"z": 1, "a": 2}]
    rows = [{key: rng.choice(values) for key in rng.sample("abc", 2)} for _ in range(rng.randint(1, 4))]
    style = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 2])}
    lines = rng.choice(["\n", "\n\n \n"]).join(json.dumps(row, **style) for row in rows)
    text = rng.choice([lines, json.dumps(rows, **style)]) + rng.choice(["", "\n\n"])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    (tmp_path / "it").write_bytes(text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(encoding))
    assert json.dumps(list(read_tasks(str(tmp_path / "it"), "tasks.train"))) == json.dumps(rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "holds no tasks"),
        (b'{"a": 1}\n\n{"a": 2\n{"a": 3}\n', "line 3: not valid JSON"),
        (b'{"a": 1}\n"text"\n', "line 2: a task is an object"),
        (b'{"a": 1}\n{"a": "caf\xe9"}\n', "line 2: not UTF-8"),
        (b'{"a": 1, "b": 2, "a": 3}', 'line 1: the field "a" is given twice'),
        (b'[{"a": 1},\n{"a": 2}', "end with ]"),
        (b'[{"a": 1}]\n[{"a": 2}]', "should be the whole file"),
        (b'{"a":' * 50_000, "line 1"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_its_line(content, message, tmp_path):
    (tmp_path / "it.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=r"tasks\.train: .*it\.jsonl") as error:
        read_tasks(str(tmp_path / "it.jsonl"), "tasks.train")
    assert message in str(error.value)


def test_each_epoch_has_every_task_once_wherever_the_draws_are_cut():
    whole = read_tasks([{}] * 7, "it").draw(0, 0, 21)
    tasks = read_tasks([{}] * 7, "it")
    assert [index for start in range(0, 21, 3) for index in tasks.draw(0, start, 3)] == whole
    assert [sorted(whole[start : start + 7]) for start in (0, 7, 14)] == [list(range(7))] * 3
    assert whole[:7] != whole[7:14] and whole != tasks.draw(1, 0, 21)
