"""The dashboard's endpoints, and who may call them."""

import shutil
from pathlib import Path

import pytest
from starlette.testclient import TestClient
from support.run_folders import (
    MARKUP,
    begin,
    log_groups,
    log_steps,
    make_rollout,
    resume,
    rollout_with_tool_and_image,
)
from support.tiny import episodes as stored_episodes
from tokenizers import Tokenizer, decoders, models

import sapwood
from sapwood.core.episodes import Failure
from sapwood.runs.dashboard import episode_search
from sapwood.runs.dashboard.app import ENDPOINTS, make_app
from sapwood.runs.dashboard.tokens import StoredTokenTree


def client_of(folder, key=None):
    return TestClient(make_app({"": folder}, key), base_url="http://127.0.0.1")


def endpoint_caller(folder):
    client = client_of(folder)

    def ask(question, **query):
        response = client.get(f"/api/{question}", params={"run": folder.name, **query})
        assert response.status_code == 200, response.text
        return response.json()

    return ask


def all_found(ask, **query):
    found = (page := ask("episodes", **query))["episodes"]
    while page["next"]:
        found += (page := ask("episodes", **query | {"start": page["next"]}))["episodes"]
    return found


@pytest.fixture(scope="module")
def run(tmp_path_factory, model):
    folder = begin(tmp_path_factory.mktemp("runs") / "run", model)
    log_steps(folder, [0.5, 1.0])
    failed = make_rollout(
        "oh", task=1, member=1, failure=Failure("policy", "agent", "ValueError: \ud800 Broke")
    )
    group = [make_rollout("hi 12", "hi 13", "hi 12", task=1, reward=1.0), failed]
    log_groups(
        folder,
        1,
        group,
        [make_rollout("ok", task=10, prompt='ÉCOLE "日本"\n', reward=0.0, finish_reason="length")],
    )
    log_groups(folder, 2, [rollout_with_tool_and_image(3, MARKUP)])
    return folder.path


@pytest.mark.parametrize(
    ("query", "addresses"),
    [
        ({}, "2.0 1.0 1.1 1.2"),
        ({"text": "HI 13"}, "1.0"),
        ({"text": 'école "日本"\n'}, "1.2"),
        ({"text": "broke"}, "1.1"),
        ({"text": "given <img"}, "2.0"),
        ({"text": "finish_reason"}, ""),
        ({"kind": "failed"}, "1.1"),
        ({"kind": "wrong"}, "1.2"),
        ({"start": "0.train.1.2", "backward": True}, "1.1 1.0 2.0"),
        ({"kind": "cut_off"}, "1.2"),
        ({"kind": "tools"}, "2.0"),
        ({"task": 1}, "1.0 1.1"),
        ({"lowest": 0, "highest": 1}, "1.0 1.2"),
        ({"first": 2}, "2.0"),
        ({"last": 1, "lowest": 0.5}, "1.0"),
        ({"split": "eval"}, ""),
    ],
)
@pytest.mark.parametrize("seconds", [0, 60])
def test_a_search_finds_each_match_once_however_it_is_cut_into_pages(
    run, query, addresses, seconds, monkeypatch
):
    monkeypatch.setattr(episode_search, "SCAN_SECONDS", seconds)
    monkeypatch.setattr(episode_search, "PAGE_SIZE", 2)
    assert [
        episode["address"].removeprefix("0.train.") for episode in all_found(endpoint_caller(run), **query)
    ] == addresses.split()


def test_retries_are_branches_and_each_has_its_own_tokens_though_they_share_a_start(run):
    first, second = (ask := endpoint_caller(run))("group", episode="0.train.1.1")["episodes"]
    assert [turn["parent"] for turn in first["turns"]] == [None, 0, 0, 0] and "\ud800" in second["failure"][
        "message"
    ]
    spelt = [turn["reply"]["pieces"] for turn in first["turns"][1:]]
    assert [(text, logprob) for text, _, logprob in spelt[1]] == [("hi", 0), (" ", -1), ("1", -2), ("3", -3)]
    assert spelt[0][-1][0] == "2" and spelt[2] is None
    stretches = ask("tokens", episode="0.train.1.0")
    assert [(stretch["parent"], "".join(own[0] for own in stretch["pieces"])) for stretch in stretches] == (
        [(None, "sayhi 1"), (0, "2"), (0, "3")]
    )


def test_a_character_of_several_tokens_is_one_piece_and_a_word_keeps_its_space():
    vocabulary = {piece: id for id, piece in enumerate(["▁a", "▁b", "<0xE6>", "<0x97>", "<0xA5>"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    ids = [1, 2, 3, 4, 2, 3, 4, 0]
    stored = {
        "tokens": [0, *ids],
        "forks": [],
        "sampled": [*range(1, 9)],
        "logprobs": [-1] * 8,
        "calls": [0] * 8,
    }
    pieces = StoredTokenTree(stored, tokenizer).reply(0, 8)
    assert [(piece.text, piece.logprob) for piece in pieces] == [
        (" b", -1),
        ("日", -3),
        ("日", -3),
        (" a", -1),
    ]


def test_without_a_tokenizer_there_are_ids_and_log_probs(tmp_path):
    log_groups(begin(tmp_path / "run", "nobody/nothing"), 1, [make_rollout("hi")])
    group = endpoint_caller(tmp_path / "run")("group", episode="0.train.1.0")
    [(text, ids, logprob)] = group["episodes"][0]["turns"][1]["reply"]["pieces"]
    assert (group["has_tokenizer"], text, len(ids), logprob) == (False, None, 1, 0)


def test_curves_are_sent_once_and_anew_after_a_resume(tmp_path):
    log_steps(folder := begin(run := tmp_path / "run"), [1, 2], skipped="text")
    first = (ask := endpoint_caller(run))("curves")
    assert first["steps"]["reward"] == [1, 2] and "skipped" not in first["steps"]
    log_steps(folder, [3])
    more = ask("curves", edition=first["edition"], count=2)
    assert (more["start"], more["steps"]["reward"]) == (2, [3])
    log_steps(resume(run, 1), [5, 6, 7])
    anew = ask("curves", edition=first["edition"], count=3)
    assert (anew["start"], anew["steps"]["reward"]) == (0, [1, 5, 6, 7])


def test_a_real_runs_stages_are_counted_through_and_its_tokens_spell_its_replies(project):
    stages = [{"train": {"steps": 1}}, {"train": {"steps": 1}, "population": {"size": 2, "episodes": 2}}]
    run = sapwood.train(project, stages=stages, tasks={"eval": None}, rollout={"mode": "inline"}, quiet=True)
    listed = all_found(ask := endpoint_caller(run.path))
    assert [episode["step"] for episode in listed] == [2] * 16 + [1] * 8
    assert [len(lineage) for lineage in ask("details")["lineages"]] == [0, 4]
    group = ask("group", episode=listed[15]["address"])
    assert [(episode["population_member"], episode["member"]) for episode in group["episodes"]] == [
        (1, index) for index in range(4)
    ]
    for shown, stored in zip(group["episodes"], stored_episodes(run.stages[1].path)[-4:], strict=True):
        replies = [turn["reply"]["pieces"] for turn in shown["turns"] if turn["reply"]]
        assert [piece[2] for pieces in replies for piece in pieces] == stored["trees"]["agent"]["logprobs"]
        texts = ["".join(text for text, (id,), _ in pieces if id != 2) for pieces in replies]
        assert [text.strip() for text in texts] == [call["reply"].strip() for call in stored["calls"]]


@pytest.mark.parametrize("question", ENDPOINTS)
def test_runs_are_only_for_loopback_or_the_key(run, question):
    def status(key, **headers):
        return client_of(run, key).get(f"/api/{question}", headers=headers).status_code

    assert status(None, host="rebound.example") == status(None, origin="https://other.example") == 403
    assert status("right") == status("right", authorization="Bearer wrong") == 401
    assert status("right", authorization="Bearer right", host="box.example") == status(None) in (200, 400)


def test_the_page_itself_needs_no_key_and_may_load_nothing_from_elsewhere(run):
    page = client_of(run, "right").get("/", headers={"host": "box.example"})
    assert "default-src 'none'; script-src 'self';" in page.headers["content-security-policy"]
    assert (
        page.status_code == 200
        and client_of(run).get("/", headers={"host": "box.example"}).status_code == 403
    )


@pytest.mark.parametrize(
    ("question", "query", "message"),
    [
        ("details", {"run": "../run"}, "There is no run"),
        ("image", {"episode": "0.train.2.0", "name": "../manifest.yaml"}, "not in the run's folder"),
        ("group", {"episode": "../x"}, "not the address"),
        ("group", {"episode": "3.train.1.0"}, "no longer"),
        ("tokens", {"episode": "0.train.1.9"}, "no longer"),
        ("episodes", {"lowest": "much"}, "lowest: "),
    ],
)
def test_a_bad_query_is_told_why(run, question, query, message):
    response = client_of(run).get(f"/api/{question}", params={"run": "run", **query})
    assert response.status_code == 400 and message in response.json()["error"]


def test_a_damaged_episode_and_an_unreadable_file_are_named_and_hide_no_other(run, tmp_path):
    file = Path(shutil.copytree(run, copy := tmp_path / "run"), "episodes/train-000002.jsonl")
    file.write_text(
        '{"task_index": 3,\n[]\n{"task_index": 3, "calls": [], "failure": 0}\n' + file.read_text()
    )
    (folder := file.with_name("train-000003.jsonl")).mkdir()
    assert len(all_found(ask := endpoint_caller(copy))) == 4
    damaged = f"{file} line 1 is damaged, and cannot be shown."
    assert ask("episodes")["unreadable"] == [f"{folder} cannot be read: Is a directory.", damaged]
    opened = client_of(copy).get("/api/group", params={"run": "run", "episode": "0.train.2.0"})
    assert opened.json() == {"error": damaged}
