"""Built-in rewards and sums, from the manifest to the run folder."""

import json

import jsonschema
import pytest
import yaml
from support.tiny import episodes

import sapwood
from sapwood.config.loading import load_manifest, parse_overrides
from sapwood.config.manifest import Manifest
from sapwood.config.rewards import validate_reward
from sapwood.rollout.agents.user_code import RewardFunction
from sapwood.rollout.workers.results import InvalidRewardError, read_terms, reward_result, sum_terms

BASE = {"model": "m", "tasks": {}}
CODE = """
def solve(task, llm):
    llm.openai().chat.completions.create(model=llm.model, messages=[{"role": "user", "content": "1"}])
    return task["say"]

def length(task, result):
    return len(result)
"""


def write_tasks(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "own.py").write_text(CODE)
    return {"agent": "own.py:solve", "tasks": dict.fromkeys(("train", "eval"), "rows.jsonl"), "quiet": True}


def test_a_weighted_sum_is_trained_on_logged_by_part_and_kept_in_the_run(project):
    own = write_tasks(project, [{"say": reply, "gold": "1/2"} for reply in ("0.5", "3", "no")])
    reward = [
        {"name": "math", "answer_field": "gold", "no_answer": -1},
        {"name": "own.py:length", "weight": 0.1},
    ]
    run = sapwood.train(project, reward=reward, train={"steps": 1}, out="run", **own)
    found = {episode["result"]: round(episode["reward"], 6) for episode in episodes(run.path, "eval")}
    assert found == {"0.5": 1.3, "3": 0.1, "no": -0.8}
    assert run.result.final.parts == pytest.approx({"math": 0, "math/answered": 2 / 3, "length": 2})
    assert sapwood.evaluate(run, quiet=True) == run.result.final


def test_a_row_without_its_answer_and_a_missing_sandbox_are_refused_before_any_run(project, monkeypatch):
    own = write_tasks(
        project, [{"answer": 1, "tests": "assert f() == 1"}, {"label": 1, "tests": "assert f() == 1"}]
    )
    with pytest.raises(
        sapwood.InputError, match=r'rows.jsonl line 2: no "answer" field \(found: label, tests'
    ):
        sapwood.train(project, reward="math", out="run", **own)
    monkeypatch.setenv("PATH", str(project))
    with pytest.raises(sapwood.InputError, match="there is no bwrap"):
        sapwood.train(project, reward="code", out="run", **own)
    assert not (project / "run").exists()


@pytest.mark.parametrize(
    ("reward", "problem"),
    [
        ("math", None),
        ("a.py:f", None),
        ("{name: code, sandbox: none}", None),
        ("[exact, a.py:f, {name: a.py:g, weight: 2}]", None),
        ("{name: math, answer_feild: a}", "reward.answer_feild: unknown key. Did you mean .answer_field"),
        (
            "[math, {name: exact, pattern: a}]",
            "reward.1.pattern: exact has no such setting. It belongs to regex",
        ),
        ("[{name: code, sandbox: {memory: 1}}]", "reward.0.sandbox.memory: unknown key.*memory_mb"),
        ("{name: judge, model: m, rubric: r}", "reward.base_url: required"),
        ("{weight: 1}", "reward: expected"),
    ],
)
def test_the_loader_and_the_json_schema_agree(reward, problem):
    settings = BASE | {"reward": yaml.safe_load(reward)}
    assert jsonschema.Draft202012Validator(Manifest.model_json_schema()).is_valid(settings) == (not problem)
    if not problem:
        assert load_manifest(settings).reward
        return
    with pytest.raises(sapwood.InputError, match=problem):
        load_manifest(settings)


@pytest.mark.parametrize(
    ("reward", "problem"),
    [
        ("maths", 'Did you mean "?math'),
        ([], "at least one"),
        ({"name": "regex", "pattern": "("}, "no regular"),
    ],
)
def test_mistakes_are_named(reward, problem):
    with pytest.raises(sapwood.InputError, match=problem):
        load_manifest(BASE | {"reward": reward})


def test_an_override_changes_one_option_or_replaces_the_whole_reward():
    def reward(given, *words):
        return load_manifest(BASE | {"reward": given}, *parse_overrides(words)).reward

    assert reward("math", "reward.answer_field=a") == validate_reward({"name": "math", "answer_field": "a"})
    assert reward({"name": "regex", "pattern": "a"}, "reward=math") == validate_reward("math")
    assert reward("math", "reward=module:f") == "module:f"


def test_a_sum_weighs_turns_and_roles_and_fails_with_any_of_its_terms():
    calls = [sapwood.Call((), "", "stop", 1, 1, role=role) for role in "ab"]
    graders = [RewardFunction(print, False, "f", weight) for weight in (2, -1)]
    values = [sapwood.Reward(1, turns=[0.5, 0]), sapwood.Reward(3, roles={"b": None})]
    done = sum_terms(0, graders, read_terms(0, dict(enumerate(values)), calls))
    assert (done.reward, done.turn_rewards, done.parts) == (0, (1, 0), {"f": 1.5, "f_1": 3})
    assert done.role_rewards == {"a": 0, "b": None}
    with pytest.raises(InvalidRewardError):
        reward_result(0, None, calls)
