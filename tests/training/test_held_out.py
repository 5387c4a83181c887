import csv
import json
import random
from dataclasses import replace

import pytest
from support.run_folders import begin, log_groups, make_rollout
from support.tiny import episodes
from typer.testing import CliRunner

import sapwood
from sapwood import InputError
from sapwood.cli.app import app
from sapwood.cluster.files.manifest_paths import find_paths
from sapwood.config.loading import load_manifest
from sapwood.runs.files import read_rows
from sapwood.runs.metrics import evaluation_rows
from sapwood.training.held_out import announce_held_out
from sapwood.training.inputs import read_inputs

INLINE = {"rollout": {"mode": "inline"}, "quiet": True}
SHORT = {"steps": 1, "tasks_per_step": 1}


def tickets(count):
    return [{"id": n, "ticket": f"order {n} is late", "queue": "ab"[n % 2]} for n in range(count)]


def write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return str(path)


@pytest.fixture
def read(model):
    def read(tasks, purpose="train", **settings):
        usual = {"model": str(model), "agent": "a:b", "reward": "a:c", "tasks": tasks}
        return read_inputs(load_manifest(usual | settings), purpose)

    return read


def texts(tasks, field="ticket"):
    return {" ".join(task[field].lower().split()) for task in tasks}


def test_a_share_is_stable_as_a_file_grows_or_changes_its_order_format_or_seed(read, tmp_path):
    first = read({"train": write(tmp_path / "a.csv", tickets(500)), "eval": 0.2}).tasks
    assert 70 < len(first["eval"]) < 130 and len(first["train"]) + len(first["eval"]) == 500
    rows = tickets(700)
    rows += [{"id": -n, "ticket": f" ORDER {n}  is late", "queue": "c"} for n in range(500)]
    random.Random(0).shuffle(rows)
    for source in (write(tmp_path / "b.jsonl", rows), iter(rows)):
        later = read({"train": source, "eval": 0.2}, seed=5).tasks
        assert all(texts(first[split]) < texts(later[split]) for split in first)
        assert texts(later["train"]).isdisjoint(texts(later["eval"]))
        assert len(later["train"]) + len(later["eval"]) == len(rows)
    alone = read({"train": str(tmp_path / "a.csv"), "eval": 0.2}, "eval").tasks
    assert [*alone] == ["eval"] and alone["eval"].fingerprint() == first["eval"].fingerprint()


def test_several_shares_are_disjoint_and_the_first_is_the_same_as_alone(read):
    inputs = read({"train": tickets(200), "eval": {"main": 0.2, "test": 0.1}})
    sides = [texts(tasks) for _, tasks in inputs.all_sets]
    assert sum(map(len, sides)) == len(set().union(*sides)) == 200 and len(sides[2]) < len(sides[1])
    assert sides[1] == texts(read({"train": tickets(200), "eval": 0.2}).tasks["eval"])


def test_group_by_keeps_a_customers_tickets_together(read):
    rows = [{**row, "meta": {"customer": row["id"] % 20}} for row in tickets(100)]
    tasks = read({"train": rows, "eval": 0.3, "group_by": "meta.customer"}).tasks
    train, held_out = ({task["meta"]["customer"] for task in tasks[split]} for split in tasks)
    assert train.isdisjoint(held_out) and len(train | held_out) == 20


def test_a_share_of_a_few_repeated_prompts_points_to_group_by(read, caplog):
    rows = [{"prompt": f"Sort these, {n % 8} at a time.", "items": [n]} for n in range(80)]
    announce_held_out([read({"train": rows, "eval": 0.5, "group_by": "items"})])
    assert "warning" not in caplog.text.lower()
    announce_held_out([read({"train": rows, "eval": 0.5})])
    assert "which makes 8 distinct tasks. If other fields tell the tasks apart" in caplog.text


def test_a_bad_row_is_named_once_at_its_own_line_and_counted_once(read, tmp_path):
    file = write(tmp_path / "a.jsonl", tickets(30))
    with open(file, "a") as end:  # noqa: PTH123
        end.write('{"ticket": \n')
    for purpose in ("train", "eval"):
        with pytest.raises(InputError) as error:
            read({"train": file, "eval": 0.2}, purpose)
        assert str(error.value).count("a.jsonl line 31") == 1
    inputs = read(
        {"train": file, "eval": 0.2, "skip_bad_rows": True},
        model={"name": "m", "base_url": "http://127.0.0.1:9"},
        purpose="eval",
    )
    held_out = inputs.tasks["eval"]
    assert not inputs.skipped and held_out.location_of(1).endswith(f"line {held_out[1]['id'] + 1}")


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"train": tickets(3), "eval": 1e-6}, "none of the 3 rows of the list is held out.*Add rows"),
        ({"train": tickets(3), "eval": 0.999999}, "none of the 3 rows of the list is left to train on"),
        ({"train": [{"prompt": "Go", "n": n} for n in range(9)], "eval": 0.5}, "1 distinct task.*group_by"),
        ({"train": tickets(9), "eval": 0.5, "group_by": "who"}, 'group_by names "who", which the row lacks'),
        ({"train": tickets(9), "eval": 1.0}, "above 0 and below 1"),
        ({"train": tickets(9), "eval": 20}, "write one such as 0.2"),
        ({"train": tickets(9), "eval": {"a": 20}}, "tasks.eval.a: only an env's tasks can be generated"),
        ({"train": tickets(9), "eval": {"a": 0.5, "b": 0.5}}, "the shares add up to 1"),
        ({"train": tickets(9), "eval": {"a b": 0.5}}, "cannot name a held-out set"),
        ({"train": tickets(9), "eval": {"a": 0.5, "b": "gone.csv"}}, "tasks.eval.b: .*does not exist"),
        ({"train": tickets(9), "eval": {"a": {"dataset": "x", "splitt": "y"}}}, "a.splitt"),
        ({"train": tickets(9), "eval": {"reset_password": 0.5}}, "reads as the name of a secret"),
        ({"train": 0.8}, "set tasks.eval"),
        ({"eval": 0.2}, "a share is taken from tasks.train"),
    ],
)
def test_a_split_that_cannot_be_made_says_why(tasks, message, read):
    with pytest.raises(InputError, match=message):
        read(tasks)


def test_an_override_replaces_a_hub_dataset_with_named_sets_and_back():
    def merged(base, over):
        manifest = {"model": "m", "reward": "a:b", "tasks": {"eval": base}}
        return load_manifest(manifest, {"tasks": {"eval": over}}).tasks.model_dump()["eval"]

    assert merged({"dataset": "x/y"}, {"a": 0.1}) == {"a": 0.1}
    assert merged({"a": 0.1}, {"dataset": "x/y"})["dataset"] == "x/y"
    assert merged({"dataset": "x/y"}, {"split": "test"})["dataset"] == "x/y"
    assert merged({"a": 0.1, "b": 0.2}, {"a": None, "c": 0.3}) == {"b": 0.2, "c": 0.3}


def test_a_job_uploads_the_file_of_every_set(tmp_path):
    tasks = {"train": "a.csv", "eval": {"main": 0.2, "new": "b.csv"}, "eval_from": "c.csv"}
    assert [path.name for path in find_paths([({"tasks": tasks}, [tmp_path])])[0]] == [
        "a.csv",
        "b.csv",
        "c.csv",
    ]


def peaks_at_1_or_2(task, result, episode):
    return -abs(episode.step - (2 if "new" in task else 1))


def test_each_named_set_is_kept_under_its_name_and_the_first_chooses_the_checkpoint(project):
    rows, new = [{"prompt": f"ok {n}"} for n in range(12)], [{"prompt": "hi", "new": True}] * 2
    tasks = {"train": iter(rows), "eval": {"main": 0.3, "new": iter(new)}}
    settings = {"agent": None, "reward": peaks_at_1_or_2, "eval": {"every": 1}, **INLINE}
    run = sapwood.train(project, tasks=tasks, train=SHORT, **settings)
    run = sapwood.train(run, resume=True, train={"steps": 2}, **INLINE)
    final = run.result.final
    assert {name: each.reward for name, each in final.by_name().items()} == {"main": -1, "new": 0}
    assert (final.name, final.reward, run.best.name) == ("main", -1, "step-000001")
    assert sapwood.evaluate(run, latest=True, **INLINE).sets["new"].episodes == 2
    logged = evaluation_rows(read_rows(run.path / "evals.jsonl"))
    assert [(row["eval/reward"], row["eval/new/reward"]) for row in logged] == [(-1, -2), (0, -1), (-1, 0)]
    names = [row["eval_set"] for row in episodes(run.path, "eval") if row["step"] == 2]
    assert names == ["main"] * final.episodes + ["new"] * 2
    log = (run.path / "run.log").read_text()
    assert "after step 2: new: reward 0.000" in log and f"as main, {final.episodes} of the 12 rows" in log
    printed = CliRunner().invoke(app, ["eval", str(run.path)]).stdout
    assert [line.split()[0] for line in printed.splitlines()[:2]] == ["main:", "new:"]
    with pytest.raises(InputError, match="they have changed"):
        sapwood.train(run, resume=True, tasks={"eval": {"main": 0.6}}, **INLINE)
    words = ["eval", str(run.path), "tasks.eval.main=0.9"]
    assert "did not hold out this share" in CliRunner().invoke(app, words).stderr


def reads_ticket(task, llm):
    messages = [{"role": "user", "content": task["ticket"]}]
    return llm.openai().chat.completions.create(model=llm.model, messages=messages).choices[0].message.content


def test_an_sft_stage_is_evaluated_on_the_tasks_share_and_never_learns_its_demonstrations(project, capsys):
    rows = [{"ticket": f"ok {n}"} for n in range(12)]
    demonstrations = write(
        project / "demos.jsonl", [{"prompt": row["ticket"], "completion": "1"} for row in rows]
    )
    stages = [{"algorithm": "sft", "tasks": {"train": demonstrations}}, {}]
    settings = {"agent": reads_ticket, "train": SHORT, "tasks": {"train": rows, "eval": 0.3}, **INLINE}
    run = sapwood.train(project, stages=stages, **settings)
    sft, rl = (read_inputs(load_manifest(stage.path), "train").tasks for stage in run.stages)
    assert texts(sft["eval"]) == texts(rl["eval"]) and texts(sft["train"], "prompt") == texts(rl["train"])
    assert run.stages[0].result.final.failed_episodes == 0
    sapwood.evaluate(run.stages[0], agent=reads_ticket, tasks={"eval": 0.9}, **INLINE)
    assert "did not hold out this share" in capsys.readouterr().err

    stages[0]["tasks"]["eval"] = None
    with pytest.raises(
        InputError, match=f"stages.0.tasks.eval: stage 1 holds out {len(rl['eval'])} of the rows"
    ):
        sapwood.train(project, stages=stages, **settings)


def test_stored_episodes_are_split_as_their_tasks_are(read, tmp_path):
    rows = [{"ticket": f"ok {n}"} for n in range(12)]
    with_replies = [replace(make_rollout("a", prompt=f"Ticket: {row['ticket']}"), task=row) for row in rows]
    log_groups(begin(tmp_path / "run"), 1, with_replies * 2)
    plain, kept = (read({"train": source, "eval": 0.3}).tasks for source in (rows, str(tmp_path / "run")))
    assert all(texts(kept[split]) == texts(plain[split]) for split in plain)
    sft = read({"train": str(tmp_path / "run"), "eval": 0.3}, algorithm="sft").tasks
    asked = [row["messages"][0]["content"].removeprefix("Ticket: ") for row in sft["train"]]
    assert sorted(asked) == sorted([*texts(plain["train"])] * 2) and texts(sft["eval"]) == texts(
        plain["eval"]
    )


def test_a_run_with_nothing_held_out_says_so_first(project, capsys):
    sapwood.train(project, tasks={"eval": None}, train=SHORT, **INLINE)
    assert capsys.readouterr().err.count("To hold out a fifth of the tasks, add tasks.eval=0.2.") == 1


def test_an_external_trainer_gets_the_two_sides(project):
    verl = {"backend": {"name": "verl", "launch": False}, "model": {"device": "auto"}}
    run = sapwood.train(project, tasks={"train": tickets(30), "eval": 0.2}, quiet=True, **verl)
    sides = [read_rows(run.path / f"trainer/{split}.jsonl") for split in ("train", "eval")]
    ids = [[json.loads(row["extra_info"]["task"])["id"] for row in rows] for rows in sides]
    assert sorted(ids[0] + ids[1]) == [*range(30)] and 0 < len(ids[1]) < len(ids[0])


def test_a_dataset_dict_gives_both_sides(project, read):
    import datasets

    def split(name):
        return datasets.Dataset.from_list([{"ticket": name, "prompt": "hi", "completion": "1"}])

    def sides(tasks, purpose="train"):
        return [task["ticket"] for _, rows in read(tasks, purpose).all_sets for task in rows]

    splits = datasets.DatasetDict({name: split(name) for name in ("test", "train", "validation")})
    splits.save_to_disk("saved")
    for tasks in (splits, {"train": splits}, {"train": "saved"}, {"train": {"dataset": "saved"}}):
        assert sides(tasks) == ["train", "validation"]
    assert sides({**splits, "eval": splits["test"].to_list()}) == ["train", "test"]
    for source in (splits, "saved"):
        assert sides({"train": source, "eval": None}) == ["train"]
        assert sides({"eval": source}, "eval") == ["validation"]
    assert sides({"train": splits, "eval": {"a": splits["test"], "b": splits}}) == [
        "train",
        "test",
        "validation",
    ]
    with pytest.raises(InputError, match="has the splits train_sft, test_sft"):
        read(datasets.DatasetDict({name: split(name) for name in ("train_sft", "test_sft")}))

    del splits["validation"]
    sft = {"model": load_manifest(project).model.name, "algorithm": "sft", "train": SHORT, "quiet": True}
    run = sapwood.train(tasks=splits, **sft)
    assert run.result.final.rows == 1 and read_rows(run.path / "tasks/eval.jsonl")[0]["ticket"] == "test"
    without = sapwood.train(tasks={"train": "saved", "eval": None}, out="old", **sft)
    assert sapwood.train(tasks={"train": "saved"}, out=without.path, resume=True, **sft).result.final is None
