import pytest

from sapwood.data.duplicates import task_key
from sapwood.data.shares import position_of

TEXT = "Where is my order 12?"


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TEXT, "completion": "Soon."},
        {"prompt": "  where is  MY order\n12?\u00a0"},
        {"prompt": TEXT, "chosen": "a", "rejected": "b"},
        {"instruction": TEXT, "input": "", "output": "Soon."},
        {"messages": [{"role": "system", "content": "Be brief."}, *turns(TEXT, "Soon.", "Thanks", "Bye")]},
        {"messages": turns([{"type": "text", "text": TEXT}], "Late.")},
        {"conversations": '[{"from": "human", "value": "Where is my order 12?"}]'},
        {"id": 7, "created_at": "2026-01-02 10:00", "ticket": TEXT, "queue": "billing"},
        {"ticket": "T-1023", "Body": TEXT, "customer": "a name that is much longer than the ticket's text"},
        {"Ticket Description": TEXT, "Agent Comment": "The courier has been asked to look for it."},
        {"problem": "delivery", "ticket": TEXT},
        {"complaint": TEXT, "team": "Customer Care", "expected_answer": "It is on its way to you right now."},
    ],
)
def test_one_text_is_one_task_wherever_a_row_keeps_it(row):
    assert task_key(row).text == task_key({"question": TEXT}).text != task_key({"question": f"{TEXT}3"}).text


@pytest.mark.parametrize(
    ("row", "duplicate", "other"),
    [
        (
            {"ticket": "refund", "team": "a"},
            {"ticket": "Refund", "team": "b"},
            {"ticket": "late", "team": "a"},
        ),
        (
            {"a": 1, "b": 2.0, "answer": 3, "id": 1},
            {"b": "2", "a": "1", "c": "", "id": "9"},
            {"a": 2, "b": 1},
        ),
        ({"xs": [1, {"y": True, "z": None}]}, {"xs": '[1, {"y": true}]'}, {"xs": [1, {"y": False}]}),
        ({"id": 1, "label": "x"}, {"id": 1, "label": "y"}, {"id": 2, "label": "x"}),
        (
            {"内容": "我的订单在哪里", "组": "甲"},
            {"内容": "我的订单在哪里", "组": "乙"},
            {"内容": "我要退款", "组": "甲"},
        ),
        (
            {"prompt": "What is it?", "image": "data:image/png;base64,AAAA", "answer": "a"},
            {"prompt": "What is it?", "image": "data:image/png;base64,AAAA", "answer": "b"},
            {"prompt": "What is it?", "image": "data:image/png;base64,BBBB", "answer": "a"},
        ),
    ],
)
def test_labels_ids_and_formats_do_not_tell_tasks_apart_and_inputs_do(row, duplicate, other):
    assert task_key(row).text == task_key(duplicate).text != task_key(other).text


def test_a_tasks_position_never_changes_since_stored_runs_held_out_by_it():
    rows = [{"prompt": TEXT}, {"a": 1, "b": [2.5, None]}]
    assert [round(position_of(task_key(row)), 9) for row in rows] == [0.497399126, 0.936559116]
