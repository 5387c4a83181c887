"""Episodes that fail, hang or crash, on real workers and the real gateway, with a scripted sampler."""

import asyncio
import math
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest
from support.rollouts import echo_runner
from support.scripted import EchoSampler, until

import sapwood

AGENTS = Path(__file__).with_name("agents.py")
both_kinds = pytest.mark.parametrize("kind", ["sync", "async"])


@asynccontextmanager
async def open_runner(kind, sampler=None, **settings):
    functions = {"agent": f"{AGENTS}:{kind}_agent", "reward": f"{AGENTS}:{kind}_reward"}
    before = set(psutil.Process().children(recursive=True))
    async with echo_runner({**functions, "rollout": {"workers": 1, **settings}}, sampler) as run_episodes:
        yield run_episodes
    assert set(psutil.Process().children(recursive=True)) <= before


def fault(rollout):
    return rollout.failure and (rollout.failure.fault, rollout.failure.phase)


@both_kinds
async def test_each_failure_is_attributed_to_its_cause(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("sapwood.rollout.retry_policy.SHORTEST_WAIT", 0)
    async with open_runner(kind, retries=1) as run_episodes:
        good, raised, exited, retried, disconnected, unscored, *graders = await run_episodes(
            {"say": "ok", "reward": "describe"},
            {"agent": "raise"},
            {"agent": "exit"},
            {"agent": "retry once", "marker": str(tmp_path / "marker")},
            {"agent": "disconnect"},
            {"value": None},
            {"reward": "raise"},
            *({"value": value} for value in (math.nan, math.inf, "1", [1])),
        )
        [overflowed, signalled] = await run_episodes({"say": "a" * 300}, {"reward": "use signals"})
    assert (good.result, good.reward, good.parts) == ("ok", 2, {"calls": 1, "said": 1, "heavy": 0})
    assert fault(raised) == fault(exited) == fault(overflowed) == ("policy", "agent")
    assert raised.traces["agent"].sampled and not raised.retried
    assert 'int("not a number")' in raised.failure.traceback and "executor.py" not in raised.failure.traceback
    assert (retried.reward, [failure.message for failure in retried.retried]) == (
        1,
        ["Retry: the sandbox is down"],
    )
    assert fault(disconnected) == ("policy", "agent") and disconnected.retried  # the others passed meanwhile
    assert (fault(unscored), unscored.reward_or(0)) == (("unscored", "reward"), None)
    assert {(fault(grader), grader.reward_or(0), grader.retried) for grader in graders} == {
        (("grader", "reward"), 0, ())
    }
    assert signalled.reward == 1


@both_kinds
@pytest.mark.parametrize("phase", ["agent", "reward"])
@pytest.mark.outside
async def test_an_endless_loop_is_stopped_and_its_neighbours_pay_nothing(phase, kind):
    sampler = EchoSampler()
    async with open_runner(kind, sampler, timeout=4, retries=0) as run_episodes:
        stuck, *others = await run_episodes({phase: "spin"}, *[{"seconds": 0.3}] * 2)
        [after] = await run_episodes({})
    assert fault(stuck) == ("policy" if phase == "agent" else "grader", phase)
    assert f"the {phase} did not finish within 4 s" in stuck.failure.message
    assert [(rollout.reward, rollout.retried) for rollout in (*others, after)] == [(1, ())] * 3
    assert len({request.seed for request in sampler.requests}) == 3  # starting again keeps the seed


@pytest.mark.outside
async def test_code_that_holds_the_interpreters_lock_is_found_among_its_neighbours():
    async with open_runner("sync", timeout=2, retries=0) as run_episodes:
        stuck, other = await run_episodes({"agent": "hold the lock"}, {"seconds": 0.3})
    assert (fault(stuck), other.reward) == (("policy", "agent"), 1)


@both_kinds
async def test_the_models_time_and_sapwoods_queues_are_not_the_episodes(kind):
    class Crowded(EchoSampler):
        async def stream(self, request):
            await asyncio.sleep(1.5)
            async for token in super().stream(request):
                yield token

    async with open_runner(kind, Crowded(), workers=2) as run_episodes:
        queued, late = await run_episodes({"reward": "queue"}, {"seconds": 1.5}, timeout=1)
    assert (queued.reward, queued.restarts, fault(late)) == (1, 0, ("policy", "agent"))


@pytest.mark.outside
async def test_waiting_behind_other_episodes_blocking_calls_is_not_the_policys_fault():
    async with open_runner("async", timeout=2, retries=0) as run_episodes:
        rollouts = await run_episodes(*[{"agent": "block"}] * 4)
    assert [rollout.reward for rollout in rollouts] == [1] * 4


@both_kinds
async def test_inline_a_grader_that_needs_signals_is_refused_instead_of_scoring_0(kind):
    async with open_runner(kind, mode="inline") as run_episodes:
        with pytest.raises(sapwood.InputError, match=r"reward: it uses signals.*rollout\.mode=process"):
            await run_episodes({"reward": "use signals"})


@both_kinds
async def test_a_deadline_also_ends_the_programs_that_the_agent_started(kind, tmp_path):
    async with open_runner(kind, timeout=1.5) as run_episodes:
        await run_episodes({"agent": "leave a child", "marker": str(tmp_path / "pid")})
        pid = int((tmp_path / "pid").read_text())
        await until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")


@pytest.mark.outside
async def test_only_the_episode_that_keeps_killing_its_worker_pays_for_that(tmp_path):
    async with open_runner("async", retries=0) as run_episodes:
        [once] = await run_episodes({"agent": "crash once", "marker": str(tmp_path / "marker")})
        killer, other = await run_episodes({"agent": "fork and crash"}, {"seconds": 0.3})
    assert (once.reward, once.restarts, other.reward) == (1, 1, 1)
    assert (fault(killer), killer.failure.message) == (("policy", "agent"), "the worker exited with code 7")
    assert killer.traces["agent"].sampled


async def test_a_replay_has_the_same_seed_and_a_fresh_tree(tmp_path):
    sampler = EchoSampler()
    async with open_runner("async", sampler, mode="inline") as run_episodes:
        [rollout] = await run_episodes({"agent": "retry once", "marker": str(tmp_path / "marker")})
    assert (len({request.seed for request in sampler.requests}), len(rollout.calls)) == (1, 1)
    assert len(sampler.requests) == 2


async def test_no_more_episodes_run_at_once_than_allowed():
    sampler = EchoSampler()
    async with open_runner("async", sampler, concurrency=3, mode="inline") as run_episodes:
        waiting = asyncio.create_task(run_episodes(*[{"say": "wait"}] * 9))
        await until(lambda: sampler.running == 3)
        await asyncio.sleep(0.3)
        assert len(sampler.requests) == 3
        waiting.cancel()


@both_kinds
async def test_inline_code_that_never_ends_does_not_hang_the_run(kind):
    async with open_runner(kind, mode="inline") as run_episodes:
        await run_episodes({})
        [stuck] = await run_episodes({"agent": "spin"}, timeout=1)
        [after] = await run_episodes({})
    assert (fault(stuck), len(stuck.calls), after.reward) == (("policy", "agent"), 1, 1)
