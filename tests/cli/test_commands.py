import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sapwood.cli.app import app
from sapwood.cli.project import EXAMPLES, TEMPLATES


def sapwood(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def in_its_tier(template):
    needs_a_framework = (EXAMPLES / template / "requirements.txt").exists()
    return pytest.param(template, marks=[pytest.mark.outside] if needs_a_framework else [])


@pytest.mark.parametrize("template", list(map(in_its_tier, TEMPLATES)))
def test_init_writes_a_valid_project_and_never_overwrites(template, tmp_path):
    assert sapwood("init", template, tmp_path / "new").exit_code == 0
    assert json.loads(sapwood("validate", tmp_path / "new", "--json").stdout) == {"ok": True, "errors": []}
    (tmp_path / "new/sapwood.yaml").write_text("mine")
    assert sapwood("init", template, tmp_path / "new").exit_code == 2
    assert (tmp_path / "new/sapwood.yaml").read_text() == "mine"


def test_a_missing_framework_comes_with_what_to_install(tmp_path):
    advice = f"pip install -r {tmp_path / 'requirements.txt'}"
    assert advice in sapwood("init", "strands", tmp_path).stdout
    (tmp_path / "agent.py").write_text("import a_framework_that_is_absent\n")
    failed = sapwood("validate", tmp_path)
    assert failed.exit_code == 2 and "a_framework_that_is_absent" in failed.stderr and advice in failed.stderr


def test_train_then_eval_report_only_json_on_stdout(project):
    with (project / "agent.py").open("a") as agent:
        agent.write("\nprint('noise from the agent')\n")
    trained = sapwood("train", "train.steps=2", "--json")
    result = json.loads(trained.stdout)
    assert (trained.exit_code, result["status"], result["steps"]) == (0, "completed", 2)
    assert "noise from the agent" in trained.stderr and "\x1b" not in trained.stderr
    assert [line[:16] for line in trained.stderr.splitlines() if line.startswith("step")] == [
        "step 1/2  reward",
        "step 2/2  reward",
    ]
    named = {key: result[key] for key in ("checkpoint", "checkpoint_reason")}
    assert json.loads(sapwood("eval", result["path"], "--json").stdout) == result["final"] | named
    assert json.loads(sapwood("eval", "rollout.mode=inline", "--json").stdout) == result["baseline"]
    again = sapwood("train", "--out", result["path"])
    assert again.exit_code == 2 and "--resume" in again.stderr


def test_validate_lists_every_problem_with_its_key(project):
    (project / "broken.py").write_text("x = 1\nimport not_installed\n")
    checked = sapwood("validate", "tasks.train=gone.jsonl", "model=./gone", "agent=broken.py:solve", "--json")
    errors = json.loads(checked.stdout)["errors"]
    assert (checked.exit_code, [error["path"] for error in errors]) == (
        2,
        ["tasks.train", "model.name", "agent"],
    )
    assert 'broken.py", line 2' in errors[2]["message"] and "user_code.py" not in errors[2]["message"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "gone.yaml"], "gone.yaml does not exist"),
        (["train", ".", "steps"], "key.path=value"),
        (["train", "--out", "agent.py"], "cannot write a run"),
        (["eval", "tasks.eval=null"], "tasks.eval: required"),
        (["train", 'reward=""'], "reward: required, and it is empty"),
        (["validate", "agent=agent.py"], "file.py:name"),
        (["validate", "agent=agnet.py:solve"], 'Did you mean "agent.py"'),
        (["validate", "agent=no.such.module:solve"], "there is no module"),
        (["validate", "agent.command=[no-such-program]"], "agent.command: cannot run"),
        (["train", "agent.command=[./agent.py]"], "make it executable"),
        (["validate", "agent.command=[python agent.py]"], "No shell"),
        (["validate", "agent.command=python agent.py"], "agent.command: no shell"),
        (["validate", "agent={command: [ls], folder: gone}"], "agent.folder: there is no folder"),
        (["validate", "agent={command: [ls], foldr: .}"], 'agent.foldr: unknown key. Did you mean "folder"'),
        (["validate", "roles.judge.frozn=true"], 'roles.judge.frozn: unknown key. Did you mean "frozen"'),
        (["validate", "roles.judge=frozen"], "roles.judge: expected a section with keys such as adapter"),
        (["serve", "./gone", "--host", "0.0.0.0"], "needs a key"),
        (["serve", "./gone", "--host", ""], "needs a key"),
        (["serve", "./gone", "--api-key", ""], "not empty"),
        (["serve", "./gone"], "there is no folder"),
        (["serve", "."], "neither a run nor a model"),
        (["serve", "./gone", "train.steps=2"], "train.steps: this has no effect"),
        (["chat", "./gone", "--temperature", "-1"], "sampling.temperature"),
        (["export", ".", "out"], "not a run folder"),
        (["init", "calculater"], 'Did you mean "calculator"'),
    ],
)
def test_a_users_mistake_is_one_line_and_exit_code_2(words, message, project):
    failed = sapwood(*words)
    assert (failed.exit_code, failed.stdout, len(failed.stderr.splitlines())) == (2, "", 1)
    assert message in failed.stderr


def test_an_agent_that_always_fails_is_exit_code_1_with_its_own_traceback(project):
    (project / "bad.py").write_text("def solve(task, llm):\n    raise ValueError('\\x1b[2J')\n")
    failed = sapwood("eval", "agent=bad.py:solve", "rollout.mode=inline")
    assert failed.exit_code == 1 and 'bad.py", line 2' in failed.stderr and "\x1b" not in failed.stderr


@pytest.mark.parametrize("command", ["--help", "validate", "schema"])
def test_the_light_commands_load_no_torch(command, project):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sapwood", command], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "sapwood" in imported and not imported & {"torch", "transformers"}
