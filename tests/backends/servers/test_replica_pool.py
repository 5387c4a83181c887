"""A pool of inference servers: weight sync, failover, colocation, and servers that are set up wrongly."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack
from pathlib import Path

import psutil
import pytest
from support import fake_servers
from support.fake_servers import FakeInferenceServer
from support.server_sampler import PROMPT, attach_settings, logprob_gap, open_sampler, train_step
from support.tiny import sample

import sapwood
from sapwood.backends.servers import replica
from sapwood.core.errors import InputError, InvalidRequestError, RunError, ServerBusyError


@pytest.fixture(autouse=True)
def _frequent_health_checks(monkeypatch):
    monkeypatch.setattr(replica, "HEALTH_CHECK_SECONDS", 0.05)


async def until_up(sampler):
    while True:
        try:
            return await sample(sampler, PROMPT)
        except ServerBusyError:
            await asyncio.sleep(0.02)


async def test_an_old_adapter_stays_until_its_request_ends_and_none_is_left_behind(model, tmp_path):
    async with FakeInferenceServer("vllm", model).serving() as server:
        async with open_sampler(model, attach_settings(server, folder=tmp_path)) as (sampler, learner):
            running = asyncio.create_task(sample(sampler, PROMPT, seed=fake_servers.HELD_SEED))
            for version in (1, 2, 3):
                await train_step(sampler, learner, version)
            assert [adapter[-2:] for adapter in server.adapters] == ["v0", "v2", "v3"]
            server.released.set()
            assert {token.version for token in await running} == {0}
            await train_step(sampler, learner, 4)
            assert [adapter[-2:] for adapter in server.adapters] == ["v3", "v4"] and len(
                [*tmp_path.glob("*/*")]
            ) == 2
        assert not server.adapters and not any(tmp_path.iterdir())


async def test_a_request_moves_on_from_a_lost_replica_which_gets_the_weights_when_it_is_back(model):
    async with FakeInferenceServer("sglang", model).serving() as stable, AsyncExitStack() as second_server:
        unstable = await second_server.enter_async_context(FakeInferenceServer("sglang", model).serving())
        async with open_sampler(model, attach_settings(stable, unstable)) as (sampler, learner):
            expected = await sample(sampler, PROMPT, episode=0)
            unstable.running.clear()
            running = asyncio.create_task(sample(sampler, PROMPT, episode=1))
            while unstable.requests["generate"] < 2:
                await asyncio.sleep(0.01)
            await second_server.aclose()
            assert await running == expected
            await train_step(sampler, learner, 1)
            async with FakeInferenceServer("sglang", model).serving(
                port=int(unstable.url.rpartition(":")[2])
            ) as back:
                while not back.prompts:
                    tokens = await sample(sampler, PROMPT, episode=1)
                assert await logprob_gap(learner, tokens) < 1e-4 < 0.1 < await logprob_gap(learner, expected)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_replica_that_has_forgotten_its_adapter_gets_it_again(kind, model):
    async with (
        FakeInferenceServer(kind, model).serving() as server,
        open_sampler(model, attach_settings(server)) as (sampler, learner),
    ):
        await train_step(sampler, learner, 1)
        server.adapters.clear()
        assert await logprob_gap(learner, await until_up(sampler)) < 1e-4


async def test_a_request_that_fails_does_not_cost_a_healthy_replica(model):
    async with (
        FakeInferenceServer("vllm", model).serving() as server,
        open_sampler(model, attach_settings(server)) as (sampler, _),
    ):
        server.is_failing = True
        with pytest.raises(ServerBusyError, match="500"):
            await sample(sampler, PROMPT)
        server.is_failing = False
        assert await sample(sampler, PROMPT) and server.requests["models"] == 1


async def test_a_server_that_cannot_sample_or_hangs_while_healthy_is_named_at_the_start(model):
    async with FakeInferenceServer("vllm", model).serving() as server:
        server.is_failing = True
        with pytest.raises(InputError, match="failed at its first request: 500"):
            await open_sampler(model, attach_settings(server)).__aenter__()
        server.is_failing = False
        server.running.clear()
        with pytest.raises(InputError, match=r"did not (sample|take weights).* within 1 s"):
            await open_sampler(model, attach_settings(server, start_timeout=1)).__aenter__()
        server.running.set()


@pytest.mark.parametrize("colocate", [False, True])
@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "full"])
async def test_the_probe_catches_an_update_that_did_not_take_before_the_next_step(lora, colocate, model):
    async with FakeInferenceServer("vllm", model).serving() as server:
        with pytest.raises(RunError, match="not serving the learner's policy"):
            async with open_sampler(model, attach_settings(server, colocate=colocate), lora=lora) as (
                sampler,
                learner,
            ):
                server.ignores_updates = True
                for version in (1, 2):
                    await train_step(sampler, learner, version)
        assert learner.num_weight_updates == 1 and not server.is_asleep


async def test_on_a_shared_device_the_two_never_work_at_once(model, monkeypatch):
    async with FakeInferenceServer("vllm", model).serving() as server:
        async with open_sampler(model, attach_settings(server, colocate=True)) as (sampler, learner):
            moves, passes = [], []
            monkeypatch.setattr(
                learner.backbone, "set_on_device", lambda here: moves.append((here, server.is_asleep))
            )
            learner.backbone.decoder.register_forward_pre_hook(lambda *_: passes.append(server.is_asleep))
            for version in (1, 2):
                await asyncio.gather(*(sample(sampler, PROMPT) for _ in range(3)))
                await train_step(sampler, learner, version)
            assert moves == [(False, True), (True, True)] * 2 and passes and all(passes)
        assert not server.is_asleep


@pytest.mark.parametrize(
    ("kind", "lacks", "sampler", "settings", "message"),
    [
        ("vllm", {"raw": True}, {}, {}, "--logprobs-mode processed_logprobs"),
        ("vllm", {"without": ["load_lora_adapter"]}, {}, {}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ("vllm", {"rank": 1}, {}, {}, "--max-lora-rank 8"),
        ("vllm", {"without": ["pause"]}, {}, {"lora": None}, "VLLM_SERVER_DEV_MODE=1"),
        ("vllm", {"without": ["sleep"]}, {"colocate": True}, {}, "--enable-sleep-mode"),
        ("vllm", {"context": 32}, {}, {"context": 64}, "only 32 tokens.* --max-model-len"),
        ("vllm", {"key": "secret"}, {}, {}, r"sampler\.api_key_env"),
        ("vllm", {}, {"name": "sglang"}, {}, "Is it an SGLang server"),
        ("vllm", {}, {"api_key_env": "NOT_SET"}, {}, r"\$NOT_SET is not set"),
        ("sglang", {"lora": False}, {}, {}, "--enable-lora"),
        ("sglang", {"rank": 2}, {}, {}, "--max-lora-rank 4"),
        (
            "sglang",
            {"without": ["release_memory_occupation"]},
            {"colocate": True},
            {},
            "--enable-memory-saver",
        ),
    ],
)
async def test_a_mismatched_server_is_named_with_what_it_lacks(
    kind, lacks, sampler, settings, message, model
):
    async with FakeInferenceServer(kind, model, **lacks).serving() as server:
        with pytest.raises(InputError, match=message):
            async with open_sampler(model, attach_settings(server, **sampler), **settings):
                pass


async def test_another_model_an_unreachable_server_and_what_none_can_do_are_refused(model, models, tmp_path):
    other = FakeInferenceServer("sglang", model)
    other.source, other.base.lm_head.weight.data = "another", other.base.lm_head.weight.data * 2
    async with other.serving():
        with pytest.raises(InputError, match="It serves another"):
            await open_sampler(model, attach_settings(other)).__aenter__()
    with pytest.raises(InputError, match=f"no server is ready at {other.url}"):
        await open_sampler(model, attach_settings(other)).__aenter__()
    async with (
        FakeInferenceServer("sglang", model).serving() as server,
        open_sampler(model, attach_settings(server)) as (sampler, _),
    ):
        for options in ({"grammar": 'start: "a"'}, {"top_p": 0.5}):
            with pytest.raises(InvalidRequestError):
                await sample(sampler, PROMPT, **options)
    async with FakeInferenceServer("vllm", models("qwen3_moe")).serving() as server:
        with pytest.raises(InputError, match=r"model\.experts\.replay"):
            await open_sampler(models("qwen3_moe"), attach_settings(server, colocate=True)).__aenter__()
        assert server.requests["sleep"] and not server.is_asleep


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ({"command": ["sh", "-c", "echo out of memory >&2; exit 3"], "gpus": 0}, "(?s)code 3.*out of memory"),
        (
            {"command": ["sh", "-c", "sleep 60"], "gpus": 0, "start_timeout": 0.2},
            "did not come up within 0.2 s",
        ),
        ({"command": ["true"], "gpus": 64}, "need 64 GPUs"),
        ({}, "vLLM is not installed"),
    ],
)
async def test_a_launch_that_fails_says_why(sampler, message, model):
    with pytest.raises(InputError, match=message):
        await open_sampler(model, {"name": "vllm", **sampler}).__aenter__()


@pytest.mark.outside
async def test_a_run_learns_on_two_replicas_with_each_episode_on_one_and_outlives_an_outage(project, model):
    async with (
        FakeInferenceServer("vllm", model).serving() as first,
        FakeInferenceServer("vllm", model).serving() as second,
    ):
        settings = {
            "sampler": attach_settings(first, second),
            "rollout": {"mode": "inline"},
            "tasks": {"eval": None},
        }
        training = asyncio.create_task(asyncio.to_thread(sapwood.train, project, quiet=True, **settings))
        while first.requests["load_lora_adapter"] < 3 or first.requests["completions"] < 16:
            assert not training.done()
            await asyncio.sleep(0.001)
        for server in (first, second):
            for prompt in (prompt for prompt in server.prompts if prompt.count(1) > 2):
                assert any(
                    earlier.count(1) == 2 and prompt[: len(earlier)] == earlier for earlier in server.prompts
                )
            server.adapters = {}
        run = await training
    assert first.requests["models"] > 1 and len(second.prompts) > 5
    assert [(metric["failed_episodes"], metric["retries"]) for metric in run.metrics] == [(0, 0)] * 3
    assert max(metric["logprob_gap"] for metric in run.metrics) < 1e-4


@pytest.mark.outside
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_launched_replica_is_replaced_when_it_dies_and_ends_with_the_run(kind, model, tmp_path):
    launch = {
        "name": kind,
        "command": fake_servers.command(kind),
        "gpus": 0,
        "args": ["--pids", f"{tmp_path}/pids"],
    }
    async with open_sampler(model, launch, lora={"rank": 4} if kind == "vllm" else None) as (
        sampler,
        learner,
    ):
        await train_step(sampler, learner, 1)
        os.kill(int(Path(tmp_path, "pids").read_text()), signal.SIGKILL)
        tokens = await until_up(sampler)
        assert {token.version for token in tokens} == {1} and await logprob_gap(learner, tokens) < 1e-4
    pids = [*map(int, Path(tmp_path, "pids").read_text().split())]
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": {"name": "vllm", "colocate": True}, "train": {"max_staleness": 1}}, "take turns"),
        ({"sampler": {"name": "vllm", "urls": "http://127.0.0.1:9", "replicas": 2}}, "that Sapwood launches"),
        ({"sampler": {"name": "vllm", "cache_gb": 1}}, "It belongs to builtin"),
        ({"sampler": "vllm", "backend": "tinker"}, r"sampler\.name: the Tinker API"),
    ],
)
def test_settings_that_cannot_hold_together_are_refused(settings, message, project):
    with pytest.raises(InputError, match=message):
        sapwood.train(project, **settings)
