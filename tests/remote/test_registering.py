"""`sapwood agentcore`, with real boto3. No base image can be pulled, so the engine only notes calls."""

import json
import os

from aws import ARN
from typer.testing import CliRunner

from sapwood.cli.app import app

ROLE = "--role=arn:aws:iam::123456789012:role/agent"


def test_files_are_written_once_and_a_runtime_is_made_and_then_updated(aws, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "podman").write_text('#!/bin/sh\necho "$@" "<$(cat)>" >> said')
    (tmp_path / "podman").chmod(0o755)
    (tmp_path / "main.py").touch()
    (tmp_path / "requirements.txt").write_text("mine")

    def run(*words):
        return CliRunner().invoke(app, ["agentcore", "main.py", *words])

    vpc = ["--subnet=subnet-01234567", "--security-group=sg-01234567"]
    made = json.loads(run(ROLE, "--json", *vpc).stdout)
    assert made == {"files": ["Dockerfile", ".dockerignore", "sapwood_agent.py"], "arn": ARN}
    assert (tmp_path / "requirements.txt").read_text() == "mine"
    assert json.loads(run(ROLE, "--json").stdout) == {"files": [], "arn": ARN}
    login, build, push = (tmp_path / "said").read_text().splitlines()[3:]
    assert login == "login --username AWS --password-stdin registry.invalid <secret>" and "arm64" in build
    runtime = aws.runtimes[ARN]
    assert runtime["agentRuntimeArtifact"]["containerConfiguration"]["containerUri"] == push.split()[1]
    assert runtime["networkConfiguration"]["networkMode"] == "VPC"

    assert runtime.pop("environmentVariables") == {"SAPWOOD_TRAINING": "1"}
    assert "was not made for training" in run(ROLE).stderr
    assert "needs both" in run(ROLE, vpc[0]).stderr and "--role is" in run("--role=agent").stderr
