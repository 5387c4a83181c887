"""`sapwood agentcore`: an app's container files, its image in ECR, and its runtime in AgentCore."""

import base64
import json
import re
import subprocess
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sapwood.contracts.errors import InputError, Retry, RunError
from sapwood.contracts.interrupts import run_to_end
from sapwood.manifest.functions import REQUIREMENTS
from sapwood.remote import aws
from sapwood.remote.containers import find_engine
from sapwood.remote.pacing import patiently

_DOCKERFILE = """FROM public.ecr.aws/docker/library/python:3.12-slim
WORKDIR /app
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt bedrock-agentcore
COPY . .
RUN useradd --create-home agent
USER agent
ENV DOCKER_CONTAINER=1 PYTHONUNBUFFERED=1
EXPOSE 8080
CMD {command}
"""
# Only code goes in: tasks hold answers and hidden tests, and other files may hold secrets.
_IGNORE = """*
!requirements.txt
!**/*.py
**/.*
**/tests
**/solution
**/site-packages
runs
"""
_LOOK_EVERY, _LONGEST_WAIT = 2.0, 900.0


@dataclass(frozen=True)
class Runtime:
    name: str
    role: str
    region: str | None
    subnets: Sequence[str]
    security_groups: Sequence[str]


def write_files(app: Path) -> list[str]:
    """Those that are not there yet."""
    if not (app.is_file() and app.suffix == ".py"):
        raise InputError(f"{app} is not a Python file. Name the one that runs the app.")
    command = json.dumps(["python", app.name])
    texts = {"Dockerfile": _DOCKERFILE.format(command=command), ".dockerignore": _IGNORE, REQUIREMENTS: ""}
    if (spec := find_spec("sapwood_agent")) and spec.origin:
        texts["sapwood_agent.py"] = Path(spec.origin).read_text()
    new = [name for name in texts if not app.with_name(name).exists()]
    try:
        for name in new:
            app.with_name(name).write_text(texts[name])
    except OSError as error:
        raise InputError(f"cannot write to {app.parent}: {error.strerror}.") from None
    return new


def register(folder: Path, wanted: Runtime, engine: str) -> str:
    """Makes the runtime, or gives the one of that name a new version. Returns its ARN."""
    if not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9_]{0,47}", wanted.name):
        raise InputError("--name is a letter, and then up to 47 letters, digits and underscores.")
    if not re.fullmatch(r"arn:aws[^:]*:iam::[0-9]*:role/.+", wanted.role):
        raise InputError("--role is an IAM role's ARN, as in arn:aws:iam::123456789012:role/agent.")
    if bool(wanted.subnets) != bool(wanted.security_groups):
        raise InputError("A VPC needs both --subnet and --security-group.")
    engine, control = find_engine(engine, "--engine"), aws.client("bedrock-agentcore-control", wanted.region)
    pages = _ask(lambda: [*control.get_paginator("list_agent_runtimes").paginate()])
    found = [it for page in pages for it in page["agentRuntimes"] if it["agentRuntimeName"] == wanted.name]
    network: dict[str, Any] = {"networkMode": "VPC" if wanted.subnets else "PUBLIC"}
    if wanted.subnets:
        network["networkModeConfig"] = {
            "subnets": [*wanted.subnets],
            "securityGroups": [*wanted.security_groups],
        }
    old = _ask(control.get_agent_runtime, agentRuntimeId=found[0]["agentRuntimeId"]) if found else {}
    if found and old.get("environmentVariables", {}).get("SAPWOOD_TRAINING") != "1":
        raise InputError(f"{wanted.name} is a runtime that was not made for training. Choose another --name.")
    settings = {
        "agentRuntimeArtifact": {"containerConfiguration": {"containerUri": _push(folder, wanted, engine)}},
        "roleArn": wanted.role,
        "networkConfiguration": old["networkConfiguration"] if found and not wanted.subnets else network,
        "environmentVariables": old.get("environmentVariables") or {"SAPWOOD_TRAINING": "1"},
        "clientToken": str(uuid.uuid4()),
    }
    if found:
        runtime = _ask(control.update_agent_runtime, agentRuntimeId=old["agentRuntimeId"], **settings)
    else:
        runtime = _ask(control.create_agent_runtime, agentRuntimeName=wanted.name, **settings)
    deadline = time.monotonic() + _LONGEST_WAIT
    while runtime["status"] in ("CREATING", "UPDATING") and time.monotonic() < deadline:
        time.sleep(_LOOK_EVERY)
        runtime = _ask(control.get_agent_runtime, agentRuntimeId=runtime["agentRuntimeId"])
    if runtime["status"] != "READY":
        raise RunError(
            f"{runtime['agentRuntimeArn']} is {runtime['status']}. {runtime.get('failureReason', '')}"
        )
    return str(runtime["agentRuntimeArn"])


def _push(folder: Path, wanted: Runtime, engine: str) -> str:
    ecr = aws.client("ecr", wanted.region)
    name = "-".join(["sapwood", *filter(None, wanted.name.lower().split("_"))])
    try:
        [repository] = _ask(ecr.describe_repositories, repositoryNames=[name])["repositories"]
    except aws.Missing:
        repository = _ask(ecr.create_repository, repositoryName=name)["repository"]
    image = f"{repository['repositoryUri']}:{uuid.uuid4().hex[:12]}"
    token = _ask(ecr.get_authorization_token)["authorizationData"][0]["authorizationToken"]
    user, _, password = base64.b64decode(token).partition(b":")
    for words, given in (
        (["login", "--username", user.decode(), "--password-stdin", image.partition("/")[0]], password),
        (["build", "--platform=linux/arm64", "--tag", image, str(folder.absolute())], b""),
        (["push", image], b""),
    ):
        if subprocess.run([engine, *words], input=given, stdout=2).returncode:
            raise RunError(f"{Path(engine).name} {words[0]} failed. Its own output says why.")
    return image


def _ask(operation: Callable[..., Any], **arguments: Any) -> Any:
    async def call() -> Any:
        with aws.translated():
            return operation(**arguments)

    try:
        return run_to_end(patiently(call, 30))
    except Retry as error:
        raise RunError(f"AWS: {error}") from None
