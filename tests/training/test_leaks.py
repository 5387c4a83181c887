"""Held-out tasks among the training rows: those of a share are left out, and the others are counted."""

import json
import random

import pytest

import sapwood
from sapwood.config.loading import load_plan
from sapwood.data.quotations import find_quotations
from sapwood.data.tasks import read_tasks
from sapwood.training.held_out import announce_held_out
from sapwood.training.inputs import read_inputs
from sapwood.training.leaks import find_shared_tasks, guard_held_out

TICKETS = [{"id": n, "body": f'Order {n} is late.\nIt was a "gift" for Zoë.'} for n in range(60)]
WRAPPERS = {
    "prose": lambda ticket: f"Triage this ticket: {ticket['body'].upper()} Name a queue.",
    "json": json.dumps,
}


def demonstrations(wrap, tickets=TICKETS):
    return [{"prompt": wrap(ticket), "completion": "billing", "id": ticket["id"]} for ticket in tickets]


@pytest.fixture
def guard(model):
    def guard(**settings):
        plan = load_plan({"model": str(model), "agent": "a:b", **settings})
        return guard_held_out(plan.map(lambda stage: read_inputs(stage, "train")), plan.manifests)

    return guard


def ids(tasks):
    return {task["id"] for task in tasks}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_no_stage_trains_on_a_message_that_wraps_a_held_out_ticket(guard, wrap):
    first = {"algorithm": "sft", "tasks": {"train": demonstrations(wrap)}}
    settings = {"tasks": {"train": TICKETS, "eval": 0.3}, "train": {"epochs": 1, "tasks_per_step": 1}}
    rolled_out = guard(stages=[first, {}], reward="a:c", **settings)
    measured_by_loss = guard(stages=[first, {"reward": "a:c"}], **settings)
    for sft, rl in (rolled_out, measured_by_loss):
        assert ids(sft.tasks["train"]) < ids(rl.tasks["train"]) == ids(TICKETS) - ids(rl.tasks["eval"])
        assert sft.manifest.train.steps == len(sft.tasks["train"]) > 20
        assert not sft.skipped and rl.shared_tasks == {"": (0, len(rl.tasks["eval"]))}


def test_a_ticket_that_holds_another_of_its_own_file_is_trained_on(guard):
    rows = [{"id": n, "body": "it is late" + " again" * n} for n in range(20)]
    for stage in guard(stages=[{}, {}], reward="a:c", tasks={"train": rows, "eval": 0.3}):
        assert len(stage.tasks["train"]) + len(stage.tasks["eval"]) == 20


def test_a_held_out_file_that_an_earlier_stage_trains_on_is_named_at_the_start(guard, caplog):
    first = {"algorithm": "sft", "tasks": {"train": demonstrations(WRAPPERS["prose"], TICKETS[:25])}}
    second = {"tasks": {"train": TICKETS[:20], "eval": {"a": TICKETS[50:], "b": TICKETS[20:30]}}}
    announce_held_out(stages := guard(stages=[first, second], reward="a:c"))
    assert stages[1].shared_tasks == {"a": (0, 10), "b": (5, 10)} and len(stages[0].tasks["train"]) == 25
    assert [message[:60] for message in caplog.messages] == [
        "5 of the 10 tasks in tasks.eval.b are also trained on, so th"
    ]


def test_a_run_that_learns_from_an_evaluation_of_its_held_out_tasks_is_told_so(project, capsys):
    settings = {"rollout": {"mode": "inline"}, "agent": None, "sampling": {"max_tokens": 400}, "quiet": True}
    sapwood.evaluate(project, out="teacher", **settings)
    run = sapwood.train(project, algorithm="sft", tasks="teacher", train={"steps": 1}, **settings)
    shared, count = run.result.shared_tasks
    assert shared > count / 2
    assert f"{shared} of the 8 tasks in tasks.eval are also trained on" in capsys.readouterr().err
    assert f"B: {shared} of the run's 8 held-out tasks were also trained on." in sapwood.compare(run).notes


def test_quotations_are_those_that_a_naive_search_finds():
    rng = random.Random(0)
    texts = {" ".join(rng.choices("abcdefgh", k=rng.randint(1, 5))) for _ in range(200)}
    rows = [{"a": [{"b": " ".join(rng.choices("abcdefgh", k=rng.randint(1, 12)))}]} for _ in range(100)]
    naive = [
        {text for text in texts if text == string or (len(text) >= 5 and text in string)}
        for string in (row["a"][0]["b"] for row in rows)
    ]
    assert find_quotations(rows, texts, 3) == {index: found for index, found in enumerate(naive) if found}


def test_text_without_spaces_is_found_and_the_agents_instructions_are_not():
    rows = [{"prompt": f"Queues: card not working, other. 工单{n}我的订单在哪里"} for n in range(12)]
    assert find_quotations(rows, ["Card not working", "3我的订单"], 3) == {3: {"3我的订单"}}


@pytest.mark.parametrize(
    ("train", "held_out", "shared"),
    [
        ([{"id": 1, "q": "a", "a": 1}], [{"a": 1, "q": "a\n", "id": 7}, {"a": 1, "q": "b", "id": 1}], 1),
        ([{"q": "a", "image": [1]}], [{"q": "a", "image": [2]}], 0),
        ([{"id": 1, "world": "shop"}], [{"id": number, "world": "shop"} for number in (1, 2, 3)], 1),
        ([{"task_id": 1}], [{"task_id": 2}], 0),
    ],
)
def test_labels_tell_tasks_apart_only_if_nothing_else_does(train, held_out, shared):
    tasks = read_tasks(train, "tasks.train"), read_tasks(held_out, "tasks.eval")
    assert len(find_shared_tasks(*tasks)) == shared
