"""Rewards that see a whole group: their place in a sum, their failures, and where they count."""

import asyncio
import json
import os
import threading
from enum import Enum
from fractions import Fraction

import pytest
from support.groups import group_runner
from support.tiny import episodes

import sapwood
from sapwood.config.loading import load_manifest
from sapwood.envs.rewards.registry import check_rewards
from sapwood.runs.reevaluation import reward_fingerprint
from sapwood.training.conflicts import find_conflicts


def rank(task, results):
    numbers = [int(result) for result in results]
    return [sorted(numbers).index(number) for number in numbers]


def grouped(function, **settings):
    return {"name": function, "group": True, **settings}


def outcomes(group):
    return [rollout.failure.fault if rollout.failure else rollout.reward for rollout in group]


async def test_a_group_term_is_summed_with_the_others_and_does_not_see_failed_episodes():
    def size(task, results, episodes):
        assert [episode.calls[0].reply for episode in episodes] == results
        return [sapwood.Reward(len(results), notes={"why": result}) for result in results]

    def half(task, result):
        return sapwood.Reward(turns=[int(result) / 2])

    async with group_runner([grouped(rank, weight=10), half, grouped(size, weight=0)]) as run_group:
        group = await run_group("8", "no", "2")
    assert outcomes(group) == [14, "grader", 1]
    assert (group[0].parts, group[0].notes) == ({"rank": 1, "half": 4, "size": 2}, {"size/why": "8"})
    assert group[0].turn_rewards == (4,) and not any(rollout.pending for rollout in group)


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (rank, [1, "grader", 0]),
        (lambda task, results: [each / (len(results) - 1) for each in rank(task, results)], [1, "grader", 0]),
        (lambda task, results: [1, float("nan"), None], [1, "grader", "unscored"]),
        (lambda task, results: [1.0], ["grader"] * 3),
        (lambda task, results: 1.0, ["grader"] * 3),
    ],
)
async def test_a_failure_falls_on_the_episode_that_causes_it_or_else_on_all(reward, expected):
    async with group_runner(grouped(reward)) as run_group:
        assert outcomes(await run_group("8", "no", "2")) == expected


@pytest.mark.outside
async def test_a_reply_that_stalls_the_reward_fails_alone():
    async def stalls(task, results):
        await asyncio.sleep(60 if "wait" in results else 0)
        return rank(task, results)

    async with group_runner(grouped(stalls), reward_timeout=2) as run_group:
        group = await run_group("8", "wait", "2")
    assert outcomes(group) == [1, "grader", 0] and "within 2 s" in group[1].failure.message


async def test_an_outage_is_waited_out_without_running_the_agent_again(monkeypatch):
    monkeypatch.setattr("sapwood.rollout.retry_policy.BACKOFF", sapwood.core.retry.Backoff(0.01, 0.01))
    calls, runs = [], []

    def flaky(task, results):
        calls.append(results)
        if len(calls) < 4 or task["prompt"] == "down":
            raise ConnectionRefusedError
        return [1, 0]

    async with group_runner(grouped(flaky), agent=lambda task, llm: runs.append(1)) as run_group:
        group = await run_group("a", "b")
    assert (outcomes(group), len(runs), len(group[0].retried)) == ([1, 0], 2, 3)
    async with group_runner(grouped(flaky), patience=0) as run_group:
        assert outcomes(await run_group("a", "b", task={"prompt": "down"})) == ["plumbing"] * 2


@pytest.mark.parametrize("fails", [lambda task, result: int(result), lambda task, result: float("nan")])
async def test_one_terms_none_does_not_spare_an_episode_the_failure_of_another(fails):
    async with group_runner([lambda task, result: None, fails]) as run_group:
        assert outcomes(await run_group("no")) == ["grader"]


async def test_a_result_that_is_an_enum_of_strings_still_equals_its_value():
    reward = grouped(lambda task, results: [result == "yes" for result in results])
    async with group_runner(
        reward, lambda task, llm: Enum("Label", {"YES": "yes"}, type=str).YES
    ) as run_group:
        assert outcomes(await run_group("1")) == [1]


async def test_a_result_that_cannot_be_copied_says_so():
    async with group_runner(grouped(rank), agent=lambda task, llm: threading.Lock()) as run_group:
        [rollout] = await run_group("1")
    assert "cannot be pickled" in rollout.failure.message


@pytest.mark.outside
async def test_results_cross_between_workers_whole_and_a_reply_that_kills_one_fails_alone():
    def agent(task, llm):
        messages = [{"role": "user", "content": "Hi"}]
        return Fraction(
            llm.openai().chat.completions.create(model="m", messages=messages).choices[0].message.content
        )

    def share(task, results):
        return [result / sum(results) for result in results] if all(results) else os._exit(1)

    async with group_runner(grouped(share), agent, mode="process", workers=2) as run_group:
        assert outcomes(await run_group("1/8", "0", "3/8")) == [0.25, "grader", 0.75]


def test_a_run_trains_on_ranks_and_is_measured_by_a_term_that_only_held_out_tasks_can_give(project):
    def by_length(task, results):
        ranks = [sum(len(other) < len(result) for other in results) for result in results]
        return [sapwood.Reward(each, notes={"reasoning": f"{each} are shorter"}) for each in ranks]

    def progress(completions, trainer_state, **_):
        return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

    tasks = {"train": [{"prompt": "1"}], "eval": [{"prompt": "2", "answer": "never"}]}
    reward = [grouped(by_length, split="train"), {"name": "exact", "split": "eval"}, progress]
    run = sapwood.train(project, reward=reward, tasks=tasks, train={"steps": 2}, out="run", quiet=True)
    assert (run.result.final.reward, run.result.final.parts["exact"]) == (1, 0)
    assert [row["reward/progress"] for row in run.metrics] == [0, 0.5]
    trained = episodes(run.path, "train")
    assert len({episode["parts"]["by_length"] for episode in trained}) > 1
    for episode in trained:
        assert episode["notes"] == {"by_length/reasoning": f"{episode['parts']['by_length']:g} are shorter"}
    assert "by_length" not in json.dumps(episodes(run.path, "eval"))


PAIRWISE = {
    "name": "judge",
    "method": "pairwise",
    "rubric": "r",
    "model": "m",
    "base_url": "http://127.0.0.1:1",
}


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"reward": grouped("a.py:f")}, "reward.split: required"),
        ({"reward": grouped("a.py:f", split="both")}, None),
        ({"reward": grouped("a.py:f", split="train")}, "counts for tasks.eval"),
        (
            {"reward": [PAIRWISE | {"split": "train"}, {"name": "exact", "weight": 0}]},
            "counts for tasks.eval",
        ),
        ({"reward": {"name": "exact", "split": "eval"}}, "counts for tasks.train"),
        ({"reward": PAIRWISE | {"split": "train"}, "env": {"name": "math", "split": "eval"}}, None),
        ({"reward": PAIRWISE, "population": {"size": 2}}, "cannot be compared"),
        ({"reward": PAIRWISE, "backend": "verl"}, "runs each episode alone"),
    ],
)
def test_a_reward_that_would_mean_nothing_is_refused(settings, problem):
    manifest = load_manifest({"model": "m", "tasks": {"train": "a", "eval": "b"}, **settings})
    found = "\n".join(map(str, find_conflicts(manifest, "train")))
    assert problem in found if problem else not found


def test_runs_that_differ_only_in_their_training_reward_have_one_held_out_reward():
    def fingerprint(reward):
        return reward_fingerprint(load_manifest({"model": "m", "reward": reward}))

    judged = [PAIRWISE | {"split": "train"}, {"name": "a.py:f", "split": "eval"}]
    assert fingerprint(judged) == fingerprint("a.py:f") != fingerprint([PAIRWISE, "a.py:f"])
    assert fingerprint(PAIRWISE) == fingerprint(PAIRWISE | {"method": "listwise"})


def test_a_pattern_that_pays_for_silence_is_refused_beside_a_held_out_reward():
    reward = [{"name": "regex", "pattern": "a*", "split": "train"}, {"name": "exact", "split": "eval"}]
    with pytest.raises(sapwood.InputError, match="say nothing"):
        check_rewards(load_manifest({"model": "m", "reward": reward}).reward, is_alone=True)
