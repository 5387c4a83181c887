import json
import random

import pytest
from support.run_folders import begin, log_groups, make_rollout, rollout_with_tool_and_image, user

import sapwood
from sapwood.core.episodes import Call, Failure, Rollout
from sapwood.core.errors import InputError
from sapwood.core.messages import Tool, ToolCall, assistant_message, image_urls
from sapwood.data.formats.rows import parse_demonstration, parse_task_request
from sapwood.data.recorded.selection import RowUse
from sapwood.data.tasks import read_tasks
from sapwood.runs.episodes import transcript

INLINE = {"rollout": {"mode": "inline"}, "quiet": True}


def read(source, *use, fields=None, **options):
    source = source if isinstance(source, list) else str(source)
    return read_tasks(source, "tasks.train", fields, use=RowUse(*use), **options)


def replies(tasks):
    return [row["messages"][-1]["content"] for row in tasks]


def random_calls(rng):
    tools, calls = [(), (Tool("f"),)], []
    for number in range(rng.randrange(1, 8)):
        history = [user("example"), assistant_message("few-shot")]
        if calls and rng.random() < 0.8:
            earlier = rng.choice(calls[-2:])
            history = [*earlier.messages, earlier.message]
            if rng.random() < 0.2:
                history[-1] = assistant_message("rewritten")
        prompt, offered = (*history, user(rng.choice("ab"))), tools[rng.random() < 0.8]
        calls.append(Call(prompt, f"reply {number}", "stop", 1, 1, rng.choice(["", "Hmm."]), tools=offered))
    return calls


def test_every_real_reply_is_trained_once_on_the_prompt_and_tools_that_it_had():
    rng, merged = random.Random(0), 0
    for _ in range(100):
        calls = random_calls(rng)
        conversations = [*map(parse_demonstration, read([transcript(Rollout(0, 0, {}, calls))], True))]
        trained = [
            (each.messages[: index + 1], each.tools) for each in conversations for index in each.trained_turns
        ]
        made = [([*call.messages, call.message], [tool.declared() for tool in call.tools]) for call in calls]
        assert sorted(map(json.dumps, trained)) == sorted(map(json.dumps, made))
        merged += len(calls) - len(conversations)
    assert merged > 50


def test_tool_calls_reasoning_and_stored_images_come_back(tmp_path):
    log_groups(begin(tmp_path), 1, [rollout := rollout_with_tool_and_image(0, "it")])
    [row], last = read(tmp_path, True), rollout.calls[-1]
    assert parse_demonstration(row).messages == [*last.messages, last.message]
    [task] = read(tmp_path)
    assert image_urls(parse_task_request(task)["messages"]) == image_urls(last.messages)
    assert (task["answer"], task["tool_calls"]) == (
        "said it",
        [{"name": "it", "arguments": {"it": "given it"}}],
    )


def test_a_reply_is_taught_with_its_prefill():
    rows = [transcript(Rollout(0, 0, {}, (Call((user("q"),), '"a": 1}', "stop", 1, 1, prefill="{"),)))]
    assert replies(read(rows, True)) == [read(rows)[0]["answer"]] == ['{"a": 1}']


def test_failed_cut_off_and_poor_episodes_are_left_out_and_counted(tmp_path, caplog):
    group = [
        make_rollout("good", reward=1.0),
        make_rollout("poor", reward=0.2),
        make_rollout("unscored"),
        make_rollout("long", reward=1.0, finish_reason="length"),
        make_rollout("crashed", failure=Failure("policy", "agent", "no")),
    ]
    log_groups(begin(tmp_path), 1, group)
    assert replies(read(tmp_path, True)) == ["good", "poor", "unscored"]
    assert replies(read(tmp_path, True, 1)) == ["good"]
    counts = "1 have a reward below 1, 1 have no reward, 1 had a reply cut off, 1 failed."
    assert "leaving out 4 of the 5 episodes" in caplog.messages[-1] and counts in caplog.messages[-1]
    with pytest.raises(InputError, match=r"none of the 5 episodes .* The highest reward is 1\."):
        read(tmp_path, True, 1.5)
    with pytest.raises(InputError, match="min_reward: nothing in the list has a reward"):
        read([transcript(make_rollout("a"))], True, 0)


def test_each_role_is_filtered_by_its_own_reward():
    calls = [Call((user("q"),), role, "stop", 1, 1, role=role) for role in ("won", "lost", "frozen", "other")]
    rows = [
        transcript(Rollout(0, 0, {}, calls, reward=1, role_rewards={"won": 1, "lost": 0, "frozen": None}))
    ]
    assert replies(read(rows, True)) == ["won", "lost", "other"]
    assert replies(read(rows, True, 1)) == ["won", "other"]


def test_min_reward_filters_plain_rows_by_any_path_but_not_held_out_tasks():
    rows = [{"prompt": str(score), "scores": [{"value": score}]} for score in ("0.9", 0, None, True)]
    fields = {"reward": "scores.-1.value"}
    assert [row["prompt"] for row in read(rows, True, 0.5, fields=fields)] == ["0.9", "True"]
    assert len(read(rows, False, 0.5, True, fields=fields)) == 4
    with pytest.raises(InputError, match=r"tasks.train\[1\]: \"reward\" is 'high'"):
        read([{"reward": 1}, {"reward": "high"}], True, 0.5)


def test_a_run_never_gives_its_held_out_episodes_unless_their_file_is_named(tmp_path, caplog):
    folder = begin(tmp_path)
    folder.log_episodes("eval", 0, [transcript(make_rollout("held out"))])
    with pytest.raises(InputError, match=r"only held-out episodes.*eval-000000\.jsonl"):
        read(tmp_path, True)
    log_groups(folder, 1, [make_rollout("first")])
    log_groups(begin(tmp_path / "stages/1"), 1, [make_rollout("staged")])
    for source in (tmp_path, tmp_path / "episodes"):
        assert replies(read(source, True)) == ["first", "staged"] and not caplog.messages
    assert replies(read(tmp_path / "episodes/eval-000000.jsonl", True)) == ["held out"]
    assert "held-out episodes, which are now trained on" in caplog.text


def test_stored_tasks_come_back_once_each_and_identify_their_demonstrations():
    tasks = [{"ticket": "a"}, {"ticket": "a"}, {"ticket": "b"}]
    rows = [{**transcript(make_rollout(str(n), reward=n % 2)), "task": task} for n, task in enumerate(tasks)]
    assert [*read(rows)] == [*read(rows, False, 1, True)] == tasks[1:]
    assert [*read(rows, False, 1)] == tasks[:1]
    demonstrations = read(rows, True, fields={"notes": "only_in_held_out_rows"})
    assert [*map(demonstrations.identity, range(3))] == tasks


def test_an_opening_prompt_is_sent_whole_and_has_no_random_ids():
    def episode(call_id, reply):
        asked = assistant_message("", "", (ToolCall(call_id, "f", {}),))
        result = {"role": "tool", "content": "1", "tool_call_id": call_id}
        call = Call((user("yes"), asked, result, user("yes")), reply, "stop", 1, 1, tools=(Tool("f"),))
        return transcript(Rollout(0, 0, {}, (call,)))

    tasks = read([episode("x", "a"), episode("y", "a"), episode("z", "b")])
    assert [task["answer"] for task in tasks] == ["a", "b"] and tasks.identity(0) == tasks.identity(1)
    request = parse_task_request(tasks[0])
    assert (len(request["messages"]), request["tools"]) == (4, [Tool("f").declared()])


def test_broken_transcripts_are_named_and_can_be_skipped(tmp_path):
    good, bare = transcript(make_rollout("a")), transcript(make_rollout("a"))
    del bare["calls"][0]["messages"][0]["role"]
    lines = [json.dumps(good)[:50], json.dumps(good), json.dumps(bare), "7"]
    (file := tmp_path / "kept.jsonl").write_text("\n".join(lines))
    with pytest.raises(
        InputError, match=r"(?s)line 1: not valid JSON.*line 3: not an episode.*line 4: not an"
    ):
        read(file, True)
    assert replies(read(file, True, skip_bad_rows=True)) == ["a"]


def test_sft_trains_on_only_the_real_replies_of_the_episodes_that_are_kept(project):
    def script(reply):
        first = Call((user("a"), assistant_message("few-shot"), user("b")), reply, "stop", 1, 1)
        return Rollout(0, 0, {}, (first, Call((user("summary"),), reply, "stop", 1, 1)), reward=len(reply))

    log_groups(begin(project / "teacher"), 1, [script("c"), script("dd")])
    plain = [{"prompt": "b", "completion": "dd"}] * 2
    settings = {"algorithm": "sft", "train": {"steps": 1, "tasks_per_step": 2}, **INLINE}
    counts = [
        sapwood.train(project, tasks={**tasks, "eval": None}, **settings).metrics[0]["tokens_trained"]
        for tasks in ({"train": str(project / "teacher"), "min_reward": 2}, {"train": plain})
    ]
    assert counts[0] == counts[1]
