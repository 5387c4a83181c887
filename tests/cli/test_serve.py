"""`sapwood serve` as a real process, called by the agents that were trained."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import anthropic
import openai
import pytest
from support.tiny import AGENT, episodes, write_project
from typer.testing import CliRunner

import sapwood
from sapwood.cli.app import app
from sapwood.config.rollout import CommandAgentSettings
from sapwood.rollout.agents.command import run_command

HELLO = [{"role": "user", "content": "hi"}]


@contextmanager
def served(*words, stop, **variables):
    command = [sys.executable, "-m", "sapwood", "serve", *map(str, words), "--port", "0", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, env={**os.environ, "OMP_NUM_THREADS": "1", **variables}, **pipes
    ) as server:
        try:
            line = server.stdout.readline()
            assert line, server.stderr.read()
            yield json.loads(line)
        finally:
            server.send_signal(stop)
        rest, log = server.communicate()
    assert (server.returncode, rest) == (0, "") and "Traceback" not in log


@pytest.fixture(scope="module")
def run(tmp_path_factory, model):
    """Evaluated greedily, so that there is one right reply to each task. Its project is gone."""
    project = write_project(tmp_path_factory.mktemp("project"), model)
    settings = {"eval": {"temperature": 0}, "rollout": {"mode": "inline"}, "roles": {"old": {"frozen": True}}}
    run = sapwood.train(project, out=project / "run", quiet=True, **settings)
    for name in ("agent.py", "train.jsonl", "eval.jsonl", "sapwood.yaml"):
        (project / name).unlink()
    return run


@pytest.fixture(scope="module")
def llm(run):
    with served(run.path, "sampling.temperature=0", stop=signal.SIGTERM, SAPWOOD_API_KEY="secret") as server:
        assert server["base_url"].startswith("http://127.0.0.1:")
        assert server["checkpoint"] == str(run.best) and server["checkpoint_reason"].startswith("step 3")
        yield sapwood.LLM(server["base_url"], "secret", server["model"])


def evaluated(run, step):
    return {f"eval {row['task_index']}": row for row in episodes(run.path, "eval") if row["step"] == step}


async def test_the_trained_agent_gets_the_replies_of_its_last_evaluation(run, llm):
    exec(AGENT, project := {})
    results = {}
    for step, handle in ((3, llm), (0, llm.role("old"))):
        results[step] = [
            await project["solve"]({"prompt": prompt}, handle) for prompt in evaluated(run, step)
        ]
        assert results[step] == [row["result"] for row in evaluated(run, step).values()]
    assert results[3] != results[0]


async def test_a_command_agent_runs_against_it(run, llm):
    body = json.dumps({"model": llm.model, "messages": [{"role": "user", "content": "eval 0"}]})
    script = 'curl -s "$OPENAI_BASE_URL/chat/completions" -H "Authorization: Bearer $OPENAI_API_KEY" -d "$0"'
    reply = json.loads(await run_command(CommandAgentSettings(command=["sh", "-c", script, body]), {}, llm))
    assert reply["choices"][0]["message"]["content"] == evaluated(run, 3)["eval 0"]["calls"][0]["reply"]


def test_a_wrong_key_and_an_unknown_role_are_refused(llm):
    with pytest.raises(openai.AuthenticationError):
        sapwood.LLM(llm.base_url, "wrong", llm.model).openai().models.list()
    with pytest.raises(openai.APIStatusError, match="nobody"):
        llm.role("nobody").openai().chat.completions.create(model=llm.model, messages=HELLO)


@pytest.mark.outside
def test_an_export_is_served_without_a_key_or_a_cap_on_tokens(run, tmp_path):
    assert CliRunner().invoke(app, ["export", str(run.path), str(tmp_path / "out")]).exit_code == 0
    with served(tmp_path / "out", "model.context=300", stop=signal.SIGINT) as server:
        client, name = openai.OpenAI(base_url=server["base_url"], api_key="any"), server["model"]
        longest = client.chat.completions.create(model=name, messages=HELLO, n=32, temperature=0.5, seed=0)
        assert "length" in {choice.finish_reason for choice in longest.choices}
        assert max(len(choice.message.content) for choice in longest.choices) > 256
        message = anthropic.Anthropic(base_url=server["base_url"], api_key="any").messages.create(
            model=name, messages=HELLO, max_tokens=1
        )
        assert message.usage.output_tokens == 1


def test_a_taken_port_is_reported_before_the_model_loads(tmp_path):
    (tmp_path / "config.json").write_text("would not load")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        failed = CliRunner().invoke(app, ["serve", str(tmp_path), "--port", port])
    assert failed.exit_code == 2 and port in failed.stderr and "in use" in failed.stderr
