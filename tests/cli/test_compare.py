"""`sapwood eval --out` and `sapwood compare`, on real runs."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import sapwood
from sapwood.cli.app import app

INLINE = {"rollout": {"mode": "inline"}, "quiet": True}


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def compared(*words):
    done = run("compare", *words, "--json")
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model):
    """A run of two stages of two steps each, with a checkpoint of every step."""
    folder = tmp_path_factory.mktemp("compare")
    (folder / "reward.py").write_text(
        "def score(task, result):\n    return sum(map(result.count, 'aeiou')) / 4\n"
    )
    return sapwood.train(
        model=str(model),
        tasks={"train": [{"prompt": "Go."}], "eval": [{"prompt": f"Say {n}."} for n in range(6)]},
        reward=f"{folder}/reward.py:score",
        algorithm={"name": "grpo", "lr": 0.05},
        sampling={"max_tokens": 6},
        train={"steps": 2, "tasks_per_step": 1, "checkpoint_every": 1},
        stages=[{}, {}],
        out=folder / "run",
        **INLINE,
    )


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_alone_is_compared_with_its_start_from_what_it_kept(trained, monkeypatch):
    monkeypatch.delattr("sapwood.training.jobs.evaluate")
    result, printed = trained.result, compared(trained.path)
    assert printed["difference"] == pytest.approx(result.final.reward - result.baseline.reward)
    assert printed["interval"][0] < printed["difference"] < printed["interval"][1]
    assert [printed[side]["description"] for side in "ab"] == ["before training", "step 2 of stage 1"]
    assert printed["better"] and all(change["b"] > change["a"] for change in printed["better"])
    middle = compared(f"{trained.path}@2", trained.path)["a"]["reward"]
    assert middle == pytest.approx(result.stages[0].final.reward)
    text = run("compare", trained.path).stdout
    assert "95% interval" in text and printed["better"][0]["task"]["prompt"] in text


def test_a_kept_evaluation_of_a_run_ties_with_it_on_every_task(trained):
    assert run("eval", trained.path, "--out", "kept").exit_code == 0
    printed = compared(trained.path, "kept")
    assert [printed[key] for key in ("difference", "tasks", "better", "worse", "notes")] == [0, 6, [], [], []]
    again = run("eval", trained.path, "--out", "kept")
    assert again.exit_code == 2 and "nothing is overwritten" in again.stderr
    assert "Name another" in run("compare", "kept").stderr
    assert "Name a run instead" in run("compare", "kept", "kept", "eval.samples=2").stderr


def test_what_kept_no_episodes_is_evaluated_to_the_same_scores(trained):
    shutil.copytree(trained.path, "pruned", ignore=shutil.ignore_patterns("episodes"))
    stored, anew = compared(trained.path), compared("pruned")
    assert [anew[key] for key in ("difference", "better", "worse")] == [
        stored[key] for key in ("difference", "better", "worse")
    ]


def test_an_unevaluated_checkpoint_is_evaluated_and_overrides_apply_to_both(trained):
    checkpoint = trained.path / "stages/1/checkpoints/step-000001"
    tasks = [{"prompt": word} for word in ("One.", "Two.", "Three.")]
    comparison = sapwood.compare(f"{trained.path}@3", checkpoint, tasks=tasks, quiet=True)
    assert (comparison.tasks, comparison.difference, comparison.a.description) == (3, 0, "step 1 of stage 1")


def test_the_untrained_model_is_evaluated_as_the_latest_stage_is(project):
    rows = [{"prompt": "hi", "completion": "1"}, {"prompt": "ok", "completion": "2"}]
    sft = {"algorithm": "sft", "reward": None, "agent": None, "tasks": {"train": rows[:1], "eval": rows[1:]}}
    staged = sapwood.train(project, stages=[sft, {"eval": {"every": 1}}], train={"steps": 2}, **INLINE)
    comparison = sapwood.compare(staged, quiet=True)
    assert (comparison.tasks, comparison.a.reward) == (8, sapwood.evaluate(project, **INLINE).reward)
    assert "the best of 2 steps on these tasks" in comparison.notes[0]
    assert not sapwood.compare(staged, tasks={"eval": rows}, **INLINE).notes


def test_bad_sides_are_refused_by_name(trained, model):
    assert "nowhere is not a run, a checkpoint or a kept evaluation" in run("compare", "nowhere").stderr
    assert "neither the checkpoint nor the evaluation of step 9" in run("compare", f"{trained.path}@9").stderr
    elsewhere = run("compare", trained.path, "model.base_url=http://127.0.0.1:9/v1")
    assert "model.base_url: this would replace the weights of both sides" in elsewhere.stderr
    rows = [{"prompt": "Hi.", "completion": "Hello."}]
    with pytest.raises(sapwood.InputError, match="no episodes to keep or compare"):
        sapwood.evaluate(model=str(model), algorithm="sft", tasks=rows, out="kept")
    assert not any(Path().iterdir())


def test_classic_runs_are_compared_on_the_same_starting_states():
    settings = {"env": "CartPole-v1", "algorithm": "ppo", "eval": {"episodes": 8}, "quiet": True}
    first, second = (sapwood.train(**settings, seed=seed, train={"env_steps": 256}) for seed in (1, 2))
    comparison = sapwood.compare(first, second, quiet=True)
    assert (comparison.tasks, comparison.a.reward) == (8, pytest.approx(first.result.final.reward))
    assert comparison.b.reward == pytest.approx(sapwood.evaluate(second, seed=1, quiet=True).reward)
    assert sapwood.compare(first, quiet=True).a.reward == pytest.approx(first.result.baseline.reward)
