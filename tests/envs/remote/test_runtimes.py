"""One contract for every runtime, with a real app on AWS's SDK, real boto3 and real Podman."""

import asyncio
import itertools
import json
import runpy
import signal
import subprocess
import sys
import time
from contextlib import nullcontext

import httpx
import pytest
import sapwood_agent
import yaml
from starlette.applications import Starlette
from starlette.routing import Route
from support.fake_aws import ARN
from support.rollouts import echo_runner
from support.runtime_fixtures import APP, IMAGE, ROOT, VOLUMES, running_app
from support.scripted import EchoSampler, until
from support.tiny import episodes

import sapwood
from sapwood.config.runtimes import HttpRuntimeSettings
from sapwood.core.episode_clock import EpisodeClock
from sapwood.envs.remote import session_registry
from sapwood.gateway.asgi import serve_asgi
from sapwood.rollout.runtimes.apps import AgentApp, AppSession
from sapwood.rollout.runtimes.remote import RemoteRuntime

AGENTCORE = {"name": "agentcore", "arn": ARN, "rate": None}
GATEWAY = {"url": "http://127.0.0.1:{port}"}


def playing(runtime, sampler=None, **settings):
    own = {"agent": f"{APP}:locally", "reward": f"{APP}:score"} if runtime["name"] == "local" else {}
    return echo_runner({"rollout": {"runtime": runtime, "mode": "inline", **settings}, **own}, sampler)


def is_busy(url):
    return httpx.get(f"{url}/ping", trust_env=False).json()["status"] == "HealthyBusy"


@pytest.fixture
def aws_with_apps(aws, apps):
    aws.apps = apps
    return aws


@pytest.fixture(params=["local", "http", "container", "agentcore"])
def runtime(request):
    """Afterwards, nothing of it may be left running."""
    if request.param == "local":
        yield {"name": "local"}
    elif request.param == "http":
        url = request.getfixturevalue("apps")[0]
        yield {"name": "http", "url": url}
        assert not is_busy(url)
    elif request.param == "container":
        listed = request.getfixturevalue("podman")
        yield {"name": "container", "image": IMAGE, "args": [*VOLUMES, f"--env=PYTHONPATH={ROOT}/agent"]}
        assert not listed()
    else:
        aws_with_apps = request.getfixturevalue("aws_with_apps")
        yield AGENTCORE
        assert aws_with_apps.seen and not aws_with_apps.open
    assert not [*session_registry.registry_folder().glob("*")]


async def test_a_result_an_error_and_a_deadline_are_the_same_everywhere(runtime):
    async with playing(runtime, retries=0) as run_episodes:
        (good, raised), [late] = await asyncio.gather(
            run_episodes({"prompt": "12"}, {"raise": "oops"}), run_episodes({"seconds": 600}, timeout=2)
        )
    assert (good.reward, good.result["said"], len(good.calls), good.failure) == (0.5, "12", 1, None)
    assert raised.failure.fault == "policy" and "oops" in raised.failure.message and raised.calls
    assert late.failure.fault == "policy" and "within 2 s" in late.failure.message


async def test_cancelling_stops_what_has_started_and_what_is_starting(runtime):
    async with playing(runtime, sampler := EchoSampler()) as run_episodes:
        first = asyncio.create_task(run_episodes({"prompt": "wait"}))
        async with asyncio.timeout(120):
            while not sampler.running:
                await asyncio.sleep(0.02)
        second = asyncio.create_task(run_episodes({"prompt": "wait"}))
        await asyncio.sleep(0.05)
        for rollout in (first, second):
            rollout.cancel()
        await asyncio.wait([first, second])
        await until(lambda: not sampler.running)


async def test_starts_keep_to_the_rate(runtime, monkeypatch):
    from sapwood.gateway.server import Gateway

    starts, admit = [], Gateway.episode_key
    monkeypatch.setattr(
        Gateway, "episode_key", lambda *given: starts.append(time.monotonic()) or admit(*given)
    )
    async with playing({**runtime, "rate": 4}) as run_episodes:
        assert [rollout.reward for rollout in await run_episodes(*[{"reward": 1}] * 3)] == [1] * 3
    assert len(starts) == 3 and min(b - a for a, b in itertools.pairwise(starts)) > 0.24


@pytest.mark.outside
def test_200_episodes_train_through_throttling_424s_lost_answers_and_dying_sessions(aws_with_apps, project):
    aws_with_apps.faults = {
        "ThrottlingException": 0.15,
        "RuntimeClientError": 0.15,
        "InternalServerException": 0.1,
    }
    aws_with_apps.faults["death"] = 0.05
    tasks = [{"prompt": f"task {index}", "seconds": 0.1} for index in range(50)]
    run = sapwood.train(
        project,
        agent=None,
        reward=None,
        out="run",
        quiet=True,
        tasks={"train": tasks, "eval": None},
        rollout={"runtime": AGENTCORE, "gateway": GATEWAY, "retries": 8},
        train={"steps": 5, "tasks_per_step": 10},
    )
    rows, retries = episodes(run.path), sum(metric["retries"] for metric in run.metrics)
    print(aws_with_apps.injected, len(aws_with_apps.seen), retries)  # the figures in docs/benchmarks.md
    assert len(rows) == len({(row["task_index"], row["member"]) for row in rows}) == 200
    assert all(len(row["calls"]) == 1 and row["calls"][0]["reply"] == row["result"]["said"] for row in rows)
    assert (
        min(aws_with_apps.injected.values()) > 10
        and len(aws_with_apps.seen) >= 200 + retries > 200
        and not aws_with_apps.open
    )
    assert all(metric["grad_norm"] > 0 and not metric["failed_episodes"] for metric in run.metrics)


async def test_a_session_that_dies_after_a_start_whose_answer_was_lost_is_not_started_again(aws_with_apps):
    class Late(EchoSampler):
        """Replies once a second call has come, so that two starts on one key would show as two calls."""

        async def stream(self, request):
            async for token in super().stream(request):
                await until(lambda: len(self.requests) > 1)
                yield token

    async with playing(AGENTCORE, sampler := Late(), retries=0) as run_episodes:
        plan, forward = ["InternalServerException", "death"], aws_with_apps.forward

        async def once_the_model_is_asked(id, body):
            reply = await forward(id, body)
            while not sampler.requests:
                await asyncio.sleep(0.001)
            return reply

        aws_with_apps.forward = once_the_model_is_asked
        aws_with_apps.injects = lambda fault: plan[:1] == [fault] and plan.pop(0)
        [played] = await run_episodes({"prompt": "slow"})
    assert not plan and len(played.calls) == 1 and played.result["said"] == "slow"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.outside
async def test_ctrl_c_stops_the_sessions_and_those_of_a_killed_run_are_stopped_by_the_next(
    aws_with_apps, project, how
):
    manifest = yaml.safe_load((project / "sapwood.yaml").read_text()) | {"agent": None, "reward": None}
    manifest |= {"rollout": {"runtime": AGENTCORE, "gateway": GATEWAY}, "tasks": {"train": "slow.jsonl"}}
    (project / "sapwood.yaml").write_text(json.dumps(manifest))
    (project / "slow.jsonl").write_text('{"seconds": 600}\n{"seconds": 601}')
    with subprocess.Popen([sys.executable, "-m", "sapwood", "train", "--quiet"]) as trainer:
        while len(aws_with_apps.open) < 8:
            assert trainer.poll() is None
            await asyncio.sleep(0.05)
        await session_registry.stop_leaked_sessions()
        assert len(aws_with_apps.open) == 8  # a living run's are its own
        trainer.send_signal(how)
    assert len(aws_with_apps.open) == (8 if how == signal.SIGKILL else 0)
    async with playing({"name": "local"}):
        assert not aws_with_apps.open and not [*session_registry.registry_folder().glob("*")]


async def test_a_program_lives_as_long_as_the_run_gets_only_named_variables_and_costs_a_wait_when_full(
    monkeypatch,
):
    monkeypatch.setenv("CAPACITY", "1")
    monkeypatch.setenv("CRM_TOKEN", "made-up-token")
    async with playing(
        {"name": "http", "command": [sys.executable, str(APP)], "env": ["CAPACITY"]}, retries=0
    ) as run_episodes:
        assert [rollout.reward for rollout in await run_episodes(*[{"reward": 1, "seconds": 0.3}] * 3)] == [
            1
        ] * 3
        [looked] = await run_episodes({"variables": ["CAPACITY", "CRM_TOKEN"]})
    assert looked.result["seen"] == ["CAPACITY"]


async def test_a_program_that_crashes_is_started_again_and_one_that_blocks_still_has_a_deadline(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("sapwood.rollout.runtimes.remote._GRACE", 0.5)
    monkeypatch.setattr("sapwood.envs.remote.invocations._STOP_TIMEOUT", 0.5)
    async with playing({"name": "http", "command": [sys.executable, str(APP)]}, timeout=2) as run_episodes:
        [crashed] = await run_episodes({"reward": 1, "crash once": str(tmp_path / "marker")})
        [blocked] = await run_episodes({"block": 600})
        with pytest.raises(sapwood.InputError, match="must be an object"):
            await run_episodes({"payload": "a question", "answer": 42})
    assert (crashed.reward, len(crashed.retried)) == (1, 1) and "within 2 s" in blocked.failure.message


async def test_an_app_whose_calls_never_pause_still_has_a_deadline():
    class Calls:
        __len__ = itertools.count(1).__next__

    async def send(payload):
        return {"invocation_id": "only", "status": "in_progress"}

    runtime = RemoteRuntime(
        HttpRuntimeSettings(url="http://127.0.0.1:1"), AgentApp(lambda: nullcontext(AppSession("only", send)))
    )
    async with asyncio.timeout(10):
        llm = sapwood.LLM("http://127.0.0.1:1/v1", "key", "tiny")
        failure = await runtime.run_agent({}, llm, 0.2, Calls(), EpisodeClock())
    assert failure.fault == "policy" and "within 0.2 s" in failure.message


def test_a_role_takes_the_place_of_the_one_before():
    for kind in (sapwood.LLM, sapwood_agent.LLM):
        llm = kind("http://127.0.0.1:1/v1", "key", "tiny").role("solver").role("judge")
        assert llm.base_url == "http://127.0.0.1:1/roles/judge/v1"


@pytest.mark.outside
async def test_an_app_is_busy_during_an_episode_and_serves_its_users_as_before(apps, monkeypatch):
    monkeypatch.setattr("sapwood.rollout.retry_policy.SHORTEST_WAIT", 0)
    async with playing({"name": "http", "url": apps[0]}) as run_episodes:
        played = asyncio.create_task(
            run_episodes({"seconds": 1}, {"reward": None}, {"raise": "down", "is outage": True})
        )
        await until(lambda: is_busy(apps[0]))
        assert httpx.post(f"{apps[0]}/invocations", json={}, trust_env=False).json() == {"in": "production"}
        good, silent, down = await played
    assert good.parts == {"digits": 0} and silent.failure.fault == "unscored"
    assert down.failure.fault == "policy" and down.retried  # another passed meanwhile


async def test_an_error_that_leaves_the_app_is_blamed_by_its_type_and_not_its_words(monkeypatch):
    async def invoke(request):
        await locally(task := await request.json(), sapwood_agent.llm())
        if task["is down"]:
            raise RuntimeError("the tool failed") from httpx.ConnectError("")
        int("Connection refused")

    monkeypatch.setenv("SAPWOOD_TRAINING", "1")
    monkeypatch.setenv("SAPWOOD_TRAINING_KEY", "made-up-key")
    locally = runpy.run_path(APP)["locally"]
    sapwood_agent.trainable(app := Starlette(routes=[Route("/invocations", invoke, methods=["POST"])]))
    async with (
        serve_asgi(app, "127.0.0.1", 0) as url,
        playing(
            {"name": "http", "url": url, "api_key_env": "SAPWOOD_TRAINING_KEY"}, retries=0, patience=0
        ) as run_episodes,
    ):
        down, raised = await run_episodes({"is down": True}, {"is down": False})
    assert (down.failure.fault, raised.failure.fault) == ("plumbing", "policy")
    assert 'int("Connection refused")' in raised.failure.traceback


@pytest.mark.parametrize(
    ("form", "variables", "problem"),
    [("untouched", {}, r"sapwood_agent\.trainable"), ("", {"SAPWOOD_TRAINING": ""}, "Training is off")],
)
def test_an_app_that_is_not_trainable_is_named_before_a_run_begins(project, form, variables, problem):
    with running_app(form, **variables) as url, pytest.raises(sapwood.InputError, match=problem):
        sapwood.train(project, agent=None, rollout={"runtime": {"name": "http", "url": url}}, out="run")
    assert not (project / "run").exists()


@pytest.mark.parametrize(
    ("rollout", "problem"),
    [
        ({"runtime": AGENTCORE}, "rollout.gateway: the agent runs on another machine"),
        ({"runtime": {**AGENTCORE, "arn": ARN[:-1]}, "gateway": GATEWAY}, "ResourceNotFound"),
        ({"runtime": {**AGENTCORE, "arn": "agent"}}, "expected arn:aws"),
        ({"runtime": {"name": "http", "url": "http://127.0.0.1:1", "start_timeout": 0.2}}, "nothing listens"),
        ({"runtime": {"name": "http", "command": ["false"], "env": ["UNSET"]}}, r"env: \$UNSET is not set"),
        ({"runtime": {"name": "http", "command": ["false"], "env": {"A": "b"}}}, "list the names"),
        (
            {"runtime": {"name": "http", "url": "http://127.0.0.1:1/?key=made-up", "start_timeout": 0.2}},
            r"nothing listens at http://127.0.0.1:1/\?key=<withheld>",
        ),
        ({"runtime": {"name": "http", "command": ["false"]}}, "exited with code 1"),
        ({"runtime": {"name": "http", "command": ["false"], "folder": "absent"}}, "rollout.runtime.folder"),
    ],
)
def test_mistakes_are_named(aws_with_apps, project, rollout, problem):
    with pytest.raises(sapwood.InputError, match=problem):
        sapwood.train(project, agent=None, rollout=rollout, out="run")


@pytest.mark.outside
@pytest.mark.parametrize("form", ["toolkit", "older"])
async def test_apps_written_for_agentcore_rl_toolkit_run_as_they_are(aws, form, tmp_path):
    with running_app(form, STATE=str(tmp_path)) as url:
        aws.apps, aws.faults = [url], {"ThrottlingException": 0.3, "RuntimeClientError": 0.3}
        async with playing(
            {**AGENTCORE, "s3_bucket": "results" if form == "older" else None}
        ) as run_episodes:
            good, raised = await run_episodes({"prompt": "123"}, {"raise": "oops"})
    assert (good.reward, len(good.calls), raised.failure.fault) == (0.75, 1, "policy")
    assert "oops" in raised.failure.message and not aws.open
