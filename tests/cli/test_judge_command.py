"""`sapwood judge` finds a judge's agreement and its planted biases, on each kind of labelled data."""

import json
from pathlib import Path

import pytest
from support.groups import judge_server
from typer.testing import CliRunner

from sapwood.cli.app import app
from sapwood.core.episodes import Call, Rollout
from sapwood.runs.episodes import transcript

# The better reply is the longer in three pairs of four.
PAIRS = [
    {"prompt": f"Q{n}", "chosen": "good" + " indeed" * bool(n % 4), "rejected": "bad one", "note": "secret"}
    for n in range(40)
]


def knows(reply, place):
    return 8 if reply.startswith("good") else 2


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(taste, rows, *words, file="labels.jsonl", source=None):
    Path(file).write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
    with judge_server(taste) as judge:
        Path("sapwood.yaml").write_text(
            json.dumps({"reward": ["exact", judge.term | {"method": "listwise"}]})
        )
        done = CliRunner().invoke(app, ["judge", source or file, *words], catch_exceptions=False)
    assert "secret" not in json.dumps(judge.asked)
    return done


def report(*arguments, **keywords):
    return json.loads(run(*arguments, "--json", **keywords).stdout)


def rates(found):
    return [found[key] and found[key]["value"] for key in ("agreement", "position_bias", "length_bias")]


@pytest.mark.parametrize(
    ("taste", "method", "expected"),
    [
        (knows, "listwise", [1, 0.5, 0.5]),
        (knows, "pointwise", [1, None, 0.5]),
        (lambda reply, place: 5 - place, "pairwise", [0.5, 1, 0.5]),
        (lambda reply, place: min(len(reply), 10), "listwise", [0.75, 0.5, 1]),
    ],
)
def test_each_planted_bias_shows_in_its_own_figure_alone(taste, method, expected):
    found = report(taste, PAIRS, "--method", method)
    assert rates(found) == expected and (found["pairs"], found["within_tasks"]) == (40, True)
    for rate in filter(None, (found["agreement"], found["position_bias"], found["length_bias"])):
        low, high = rate["interval"]
        assert low <= rate["value"] <= high and (low > 0.5) == (rate["value"] > 0.5)


def test_the_text_has_verdicts_and_the_worst_disagreement_first():
    rows = "prompt,completion,stars\n" + "".join(f"Q{n},{n},1\nQ{n},3,5\n" for n in (1, 4, 9))
    text = run(lambda reply, place: int(reply), rows, "--label", "stars", file="labels.csv").stdout
    assert "Agreement  33%" in text and "not measured" in text
    assert text.index("on: Q9") < text.index("It says 9.") < text.index("on: Q4") and "Q1" not in text


def test_single_labelled_replies_are_paired_across_tasks_up_to_the_limit():
    rows = [
        {"prompt": f"Q{n}", "completion": "good" if n % 3 else "bad", "label": bool(n % 3)} for n in range(30)
    ]
    found = report(knows, rows, "--groups", "7")
    assert (found["agreement"]["value"], found["groups"], found["within_tasks"]) == (1, 7, False)


def test_a_folder_of_episodes_is_labelled_by_its_rewards_or_by_one_part():
    def episode(reply, reward):
        call = Call(({"role": "user", "content": "Q"},), reply, "stop", 1, 1)
        return transcript(Rollout(0, 0, calls=(call,), result=reply, reward=reward, parts={"other": -reward}))

    Path("kept/episodes").mkdir(parents=True)
    place = {"file": "kept/episodes/eval-000000.jsonl", "source": "kept"}
    rows = [episode("good", 1.0), episode("bad", 0.2), episode("refused", 0.0)]
    rows.append(rows[0] | {"reward": None})
    found = report(lambda reply, place: None if reply == "refused" else knows(reply, place), rows, **place)
    assert (found["agreement"]["value"], found["pairs"], found["unjudged_episodes"]) == (1, 3, 1)
    assert report(knows, rows[:2], "--label", "parts.other", **place)["agreement"]["value"] == 0
    judged = [row | {"parts": {"judged": 1}} for row in rows[:2]]
    assert "measured against itself" in run(knows, judged, **place).stderr
    assert report(knows, judged, "--label", "reward", **place)["agreement"]["value"] == 1


def test_bad_rows_are_all_named_and_can_be_skipped():
    rows = [
        PAIRS[0],
        {"prompt": "Q", "completion": "a"},
        {"prompt": "Q", "completion": "a", "label": "so-so"},
    ]
    refused = run(knows, rows)
    assert refused.exit_code == 2
    assert 'line 2: no "label" field' in refused.stderr and 'line 3: "label" is' in refused.stderr
    assert report(knows, rows, "--skip-bad-rows")["pairs"] == 1
    assert "different labels" in run(knows, [rows[1] | {"label": 1}] * 2).stderr
    assert "no judges" in run(knows, PAIRS, "reward=exact").stderr
