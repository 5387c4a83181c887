"""The example's tasks, and changed copies of them, in real sandboxes."""

import json
import shutil
from collections import Counter
from unittest.mock import Mock

import pytest
from support.fake_aws import ARN
from support.rollouts import run_episodes
from support.runtime_fixtures import IMAGE, needs_bubblewrap
from typer.testing import CliRunner

import sapwood
from sapwood.cli.app import app
from sapwood.cli.project import EXAMPLES
from sapwood.config.sandbox import TerminalSettings
from sapwood.envs.remote import containers
from sapwood.envs.terminals.session import TerminalManager

pytestmark = needs_bubblewrap
EXAMPLE = EXAMPLES / "terminal"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(EXAMPLE / "tasks/pages", tmp_path / "pages")


def env_check(*words):
    done = CliRunner().invoke(app, ["env", "check", *map(str, words), "--json"], catch_exceptions=False)
    return json.loads(done.stdout)


def check_folder(folder, sandbox="bubblewrap"):
    manifest = {
        "model": "m",
        "agent": "a.py:b",
        "terminal": {"sandbox": sandbox},
        "tasks": {"train": str(folder)},
    }
    (file := folder.with_name("sapwood.yaml")).write_text(json.dumps(manifest))
    return env_check(file)


async def run_in(folder, *commands, **terminal):
    async def agent(task, llm):
        await llm.async_openai().chat.completions.create(
            model="", messages=[{"role": "user", "content": "a"}]
        )
        results = [await llm.async_terminal(command) for command in commands]
        return {"task": task, "said": [result.limit or result.stdout for result in results]}

    task = {"name": "one", "prompt": "Fix it.", "task_folder": str(folder)}
    [rollout] = await run_episodes(["ok"], task, agent=agent, terminal=terminal, rollout={"retries": 0})
    return rollout


needs_maven = pytest.mark.skipif(not shutil.which("mvn"), reason="needs what the task's Dockerfile installs")


@pytest.mark.parametrize(
    ("manifest", "count"),
    [("sapwood.yaml", 4), pytest.param("java.yaml", 1, marks=[needs_maven, pytest.mark.outside])],
)
def test_reference_solutions_score_1_and_doing_nothing_0(manifest, count):
    assert [(task["idle"], task["solved"]) for task in env_check(EXAMPLE / manifest)["tasks"]] == [
        (0, 1)
    ] * count


async def test_the_agent_finds_no_test_or_solution_and_cannot_write_its_own_verdict(folder):
    rollout = await run_in(
        folder,
        f"ls -A . /tests /solution {folder}; "
        f"find / -name 'lib*' -prune -o -name usr -prune -o -name solve.sh -print; ls -A {EXAMPLES}",
        "echo 1 > /logs/verifier/reward.txt; echo '{\"reward\": 1}' > /logs/verifier/reward.json",
        "setsid sh -c 'while :; do echo 1 > /logs/verifier/reward.txt; done' > /dev/null 2>&1 &",
        "echo 'raise SystemExit' > pages.py",
        sandbox={"readable": [str(EXAMPLES.parent)]},  # as where Sapwood is installed with pip
    )
    assert rollout.result["task"] == {"name": "one", "prompt": "Fix it."}
    assert rollout.result["said"][0].split() == [".:", "pages.py", "/solution:", "/tests:"]
    assert rollout.reward == 0


async def test_the_agents_own_fix_scores_1_after_a_command_that_hung(folder):
    rollout = await run_in(
        folder, "sleep 600", "sed -i 's|items // size|-(-items // size)|' pages.py", timeout=2
    )
    assert (rollout.result["said"], rollout.reward) == (["time", ""], 1)


async def test_tests_that_give_no_verdict_are_the_graders_failure_and_a_json_verdict_has_parts(folder):
    (folder / "tests/test.sh").write_text("#!/bin/sh\necho no pytest here")
    failure = (await run_in(folder)).failure
    assert failure.fault == "grader" and "no pytest here" in failure.message
    (folder / "tests/test.sh").write_text("""echo '{"a": 1, "b": 0}' > /logs/verifier/reward.json""")
    rollout = await run_in(folder)
    assert rollout.reward == 0.5 and rollout.parts == {"a": 1, "b": 0}


async def test_a_dockerfile_is_interpreted_across_its_folders(folder):
    steps = "WORKDIR /srv\nRUN pip install a && mkdir lib\nCOPY repo/pages.py lib\n"
    steps += "COPY repo/pages.py b.py\nWORKDIR src"
    (folder / "environment/Dockerfile").write_text(f"{steps}\nCOPY repo /data/")
    [said] = (await run_in(folder, "touch new; find /srv /data -type f | sort")).result["said"]
    assert said.split() == ["/data/pages.py", "/srv/b.py", "/srv/lib/pages.py", "/srv/src/new"]


def test_tasks_that_the_sandbox_could_read_are_refused(folder):
    assert "and so its tests" in str(check_folder(folder, {"readable": [str(folder.parent)]})["errors"])


def test_a_task_that_was_saved_on_windows_is_the_same(folder):
    for name in (
        "instruction.md",
        "task.toml",
        "environment/Dockerfile",
        "tests/test.sh",
        "solution/solve.sh",
    ):
        (folder / name).write_text((folder / name).read_text(), "utf-8-sig", newline="\r\n")
    assert check_folder(folder)["ok"]


@pytest.mark.outside
def test_a_container_is_built_from_the_tasks_dockerfile_once(podman, folder, monkeypatch):
    monkeypatch.setattr(containers, "run_command", ask := Mock(wraps=containers.run_command))
    (folder / "environment/Dockerfile").write_text(f"FROM {IMAGE}\nWORKDIR /work\nCOPY repo/ ./")
    (folder / "tests/test.sh").write_text("grep -c 'size - 1' /work/pages.py > /logs/verifier/reward.txt")
    [tried] = check_folder(folder, "container")["tasks"]
    assert (tried["idle"], tried["solved"]) == (0, 1) and not podman()
    asked = Counter(call.args[1] for call in ask.call_args_list)
    assert (asked["image"], asked["build"]) == (1, 1)


async def test_an_image_that_is_removed_during_a_run_is_built_again(podman, folder):
    (folder / "environment/Dockerfile").write_text(f"FROM {IMAGE}\nWORKDIR /removed")
    terminals, task = TerminalManager(TerminalSettings(sandbox="container")), {"task_folder": folder}
    async with terminals.open_session(task):
        image = await containers.build("podman", folder / "environment", 60)
    assert (await containers.run_command("podman", "rmi", image))[0]
    with pytest.raises(sapwood.Retry, match="the container has ended"):
        async with terminals.open_session(task):
            pass
    async with terminals.open_session(task) as terminal:
        assert (await terminal.execute("pwd")).stdout == "/removed\n"


async def test_a_terminal_that_dies_is_an_infrastructure_failure(aws, folder):
    aws.faults = {"death": 1}
    rollout = await run_in(folder, "true", sandbox={"name": "agentcore", "arn": ARN})
    assert rollout.failure.fault == "plumbing" and not aws.open


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("task.toml", "[verifier", "task.toml: Expected"),
        ("task.toml", "verifier.timeout_sec = 'long'", "verifier.timeout_sec"),
        ("environment/docker-compose.yaml", "", "several containers"),
        ("environment/Dockerfile", "FROM a\nUSER b", "only a container can follow 'USER b'"),
        ("environment/Dockerfile", "COPY ../tests /app", "not in its folder"),
        ("environment/Dockerfile", "RUN apt-get update; touch a", "only a container"),
        ("environment/Dockerfile", "WORKDIR $APP", "only a container"),
        ("instruction.md", " ", "instruction.md is empty"),
        ("tests/test.sh", None, "no tests/test.sh"),
    ],
)
def test_a_task_that_is_wrong_is_named_before_a_run_begins(project, folder, name, text, problem):
    (folder / name).unlink() if text is None else (folder / name).write_text(text)
    with pytest.raises(sapwood.InputError, match=f"pages.*{problem}"):
        sapwood.train(project, terminal={}, tasks={"train": str(folder), "eval": None}, out="run")
    assert not (project / "run").exists()
