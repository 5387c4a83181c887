import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.tiny import write_project

import sapwood
from sapwood import InputError
from sapwood.api.export import ExportOptions, export
from sapwood.api.training import validate_with_overrides
from sapwood.config.loading import parse_overrides
from sapwood.runs.folder import RunFolder
from sapwood.runs.stages import StageFolder

STAGES = """
stages:
  - {algorithm: {name: sft, lr: 2e-2}, tasks: {train: sft.jsonl}, train: {epochs: 1}}
  - {algorithm: {name: dpo, lr: 2e-3, nll: 1}, tasks: {train: dpo.jsonl}}
  - {algorithm: {lr: 2e-3}, train: {tasks_per_step: 1}}
"""
INLINE = {"rollout": {"mode": "inline"}, "quiet": True}
PAYING = """
class Paying:
    def __init__(self, pay):
        self.pay = pay

    def reset(self):
        return "hi"

    def step(self, action):
        return "", self.pay, True, False, {}
"""
# Dies by kill -9 in the second stage, when its result counts a step that the whole run's does not.
KILLER = """
import os, sys, sapwood
from sapwood.runs.folder import RunFolder
update = RunFolder.update
def dying(self, **changes):
    update(self, **changes)
    if self.path.name == "1" and changes == {"steps": 3}:
        os.kill(os.getpid(), 9)
RunFolder.update = dying
sapwood.train(".", out="run", rollout={"mode": "inline"})
"""


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def add_stages(folder):
    write_rows(folder / "eval.jsonl", [{"prompt": f"eval {n}"} for n in range(3)])
    write_rows(folder / "sft.jsonl", [{"prompt": f"train {n}", "completion": "1a2"} for n in range(7)])
    write_rows(
        folder / "dpo.jsonl", [{"prompt": f"train {n}", "chosen": "12", "rejected": "1a"} for n in range(5)]
    )
    with (folder / "sapwood.yaml").open("a") as manifest:
        manifest.write(STAGES)
    return folder


@pytest.fixture
def staged(project):
    return add_stages(project)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model):
    folder = add_stages(write_project(tmp_path_factory.mktemp("staged"), model))
    return sapwood.train(folder, out=folder / "run", **INLINE)


def weights(checkpoint):
    return torch.cat(
        [
            tensor.flatten()
            for _, tensor in sorted(load_file(checkpoint / "adapter_model.safetensors").items())
        ]
    )


def assert_same(run, unbroken):
    def figures(result):
        return [
            (row["stage"], row["step"], row["stage_step"], pytest.approx(row["loss"], abs=1e-5))
            for row in result.metrics
        ]

    assert (weights(run.checkpoint) - weights(unbroken.checkpoint)).abs().max() < 1e-5
    assert [(row["stage"], row["step"], row["stage_step"], row["loss"]) for row in run.metrics] == figures(
        unbroken
    )
    assert run.result == unbroken.result


def test_stages_are_one_run(unbroken):
    result, stages = unbroken.result, unbroken.stages
    assert (result.status, result.steps, [stage.steps for stage in result.stages]) == (
        "completed",
        10,
        [4, 3, 3],
    )
    assert result.stages == tuple(stage.result for stage in stages)
    assert (result.baseline, result.final) == (result.stages[0].baseline, result.stages[2].final)
    assert result.final.reward > result.baseline.reward
    assert [(row["stage"], row["step"]) for row in unbroken.metrics] == [
        *zip([0] * 4 + [1] * 3 + [2] * 3, range(1, 11), strict=True)
    ]
    assert unbroken.checkpoint == unbroken.path / "stages/2/checkpoints/step-000003"
    assert sapwood.evaluate(unbroken, **INLINE) == result.final
    assert sapwood.load(unbroken).chat("eval 1", max_tokens=3) == sapwood.load(stages[2]).chat(
        "eval 1", max_tokens=3
    )


def test_export_takes_the_latest_weights(unbroken, tmp_path):
    export(unbroken.path, tmp_path / "adapter", [], ExportOptions())
    assert weights(tmp_path / "adapter").equal(weights(unbroken.stages[2].checkpoint))


def test_a_stage_starts_from_the_last_and_has_it_as_its_reference(unbroken):
    first, second, third = unbroken.stages
    assert weights(second.checkpoint / "reference/policy").equal(weights(first.checkpoint))
    assert second.metrics[0]["margin"] == pytest.approx(0, abs=1e-5)
    assert 0 < (weights(third.checkpoint) - weights(second.checkpoint)).abs().max() < 3 * 2e-3 * 1.1


def test_weights_are_evaluated_once_where_stages_meet(unbroken):
    evaluated = sorted(
        str(path.relative_to(unbroken.path / "stages")) for path in unbroken.path.rglob("eval-*.jsonl")
    )
    assert [name.replace("/episodes/eval-00000", ":")[:3] for name in evaluated] == [
        "0:0",
        "0:4",
        "1:3",
        "2:3",
    ]
    assert [stage.baseline for stage in unbroken.result.stages[1:]] == [
        stage.final for stage in unbroken.result.stages[:2]
    ]


@pytest.mark.outside
def test_a_stage_in_another_environment_has_its_own_baseline(project):
    (project / "paying.py").write_text(PAYING)
    stages = [{"env": {"name": "paying.py:Paying", "options": {"pay": pay}}} for pay in (0.25, 0.75)]
    own = {"agent": None, "reward": None, "tasks": {"train": 2, "eval": 2}, "train": {"steps": 1}}
    run = sapwood.train(project, out="run", stages=stages, **own, **INLINE)
    assert [stage.baseline.reward for stage in run.result.stages] == [0.25, 0.75]


@pytest.mark.outside
def test_a_run_that_is_stopped_in_a_stage_and_between_two_ends_the_same(staged, unbroken, monkeypatch):
    stops = [
        ("0", "log_step", 3),
        ("1", "start", None),
        ("2", "log_step", 1),
        ("2", "log_evaluation", 3),
    ]

    def stopping(name):
        def method(self, *arguments):
            if stops and stops[0] in ((self.path.name, name, arguments[0]), (self.path.name, name, None)):
                raise OSError(f"no space at {stops.pop(0)}")
            original(self, *arguments)

        original = getattr(StageFolder, name)
        monkeypatch.setattr(StageFolder, name, method)

    for name in {name for _, name, _ in stops}:
        stopping(name)
    while stops:
        with pytest.raises(OSError, match="no space"):
            sapwood.train(staged, out="run", resume=True, **INLINE)
        assert sapwood.Run("run").result.status == "failed"
    shutil.move("run", "moved")
    assert_same(sapwood.train("moved", resume=True, **INLINE), unbroken)


@pytest.mark.outside
def test_a_run_that_is_killed_ends_the_same(staged, unbroken):
    killed = subprocess.run(
        [sys.executable, "-c", KILLER], env={**os.environ, "OMP_NUM_THREADS": "1"}, check=False
    )
    assert killed.returncode == -signal.SIGKILL
    assert sapwood.Run("run").checkpoint.parts[-4:] == ("stages", "1", "checkpoints", "step-000002")
    assert_same(sapwood.train(staged, out="run", resume=True, **INLINE), unbroken)


def test_only_what_nothing_has_built_on_can_change(unbroken, tmp_path):
    run = shutil.copytree(unbroken.path, tmp_path / "run")
    for keys, path in [
        ({"stages": {0: {"train": {"steps": 9}}}}, "stages.0.train.steps"),
        ({"stages": {1: {"algorithm": {"beta": 1}}}}, "stages.1.algorithm.beta"),
    ]:
        with pytest.raises(InputError, match=f"^{path}: .* cannot resume"):
            sapwood.train(run, resume=True, **keys, **INLINE)
    with pytest.raises(InputError, match=r"^stages: .* trained in stages"):
        sapwood.train(unbroken.path.parent, out=run, resume=True, stages=None, **INLINE)
    longer = sapwood.train(run, resume=True, stages={2: {"train": {"steps": 4}}}, **INLINE)
    assert (longer.result.status, longer.result.steps, len(longer.metrics)) == ("completed", 11, 11)
    again = sapwood.train(
        unbroken.path.parent, out=run, overwrite=True, stages=None, train={"steps": 1}, **INLINE
    )
    assert (again.stages, again.checkpoint.parent) == ([], run / "checkpoints")


@pytest.mark.parametrize(
    ("assignment", "error"),
    [
        ("stages.1.tasks.train=sft.jsonl", r'stages.1.tasks.train: .*sft.jsonl line 1: no "chosen"'),
        ("stages.2.reward=agent.py:scor", r"stages.2.reward: "),
        ("stages.2.model.lora.rank=2", r"stages.2.model.lora: it goes on training"),
        ("stages.1.model=other/model", r"stages.1.model.name: a stage starts from"),
        ("stages.1.model.context=12", r"stages.1.tasks.train: .*dpo.jsonl line 1: .*12 tokens"),
    ],
)
def test_a_mistake_in_a_later_stage_is_found_before_the_first_trains(assignment, error, staged, monkeypatch):
    monkeypatch.setattr(RunFolder, "start", None)
    [override] = parse_overrides([assignment])
    with pytest.raises(InputError, match=f"^{error}"):
        sapwood.train(staged, out="run", **override, **INLINE)
    assert not (staged / "run").exists()


def test_validate_reports_on_all_stages_at_once(staged):
    overrides = parse_overrides(
        ["stages.0.tasks.train=none", "stages.1.tasks.train=sft.jsonl", "reward=agent.py:no"]
    )
    with pytest.raises(InputError) as error:
        validate_with_overrides(staged, overrides)
    assert [problem.path for problem in error.value.problems] == [
        "reward",
        "stages.0.tasks.train",
        "stages.1.tasks.train",
    ]


def test_full_fine_tuning_goes_on_as_itself_and_under_an_adapter(model, tmp_path):
    rows = [{"prompt": "a", "completion": "hi"}]
    stages = [{}, {"eval": {"measure": "loss"}}, {"model": {"lora": {"rank": 2}}}]
    settings = {
        "algorithm": {"name": "sft", "lr": 3e-3},
        "train": {"steps": 2},
        "tasks": {"train": rows, "eval": rows},
    }
    run = sapwood.train(
        out=tmp_path / "run", model={"name": model, "lora": None}, stages=stages, quiet=True, **settings
    )
    first, second, third = run.result.stages
    assert second.baseline.loss == pytest.approx(first.final.loss)
    assert third.baseline.loss == pytest.approx(second.final.loss, abs=1e-5)
    assert third.final.loss < second.final.loss < first.final.loss
    assert sapwood.evaluate(shutil.move(run.path, tmp_path / "moved"), quiet=True) == third.final
