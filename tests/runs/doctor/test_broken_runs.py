"""Real runs, each broken in one way. Each must get that finding and no other, live and afterwards."""

import asyncio
import random
import re
from dataclasses import replace

import pytest
from support.probes import Match
from support.tiny import PIECES

import sapwood
from sapwood.config.loading import apply_overrides
from sapwood.engine.inference.sampler import BuiltinSampler
from sapwood.runs.doctor.diagnosis import diagnose_run

pytestmark = pytest.mark.outside
TASKS = [{"prompt": f"t {at}"} for at in range(40)]
HELD_OUT = [{"prompt": f"e {at}"} for at in range(24)]


def opening(task, result):
    """Can be learnt, and has nothing to do with length: an empty reply gets the middle."""
    return ord(result[:1] or "h") % 16 / 16


def luck(task, result):
    return random.random()


async def ask(task, llm):
    reply = await llm.async_openai().chat.completions.create(
        model=llm.model, messages=[{"role": "user", "content": task["prompt"]}]
    )
    return reply.choices[0].message.content or ""


@pytest.fixture
def train(model, tmp_path):
    usual = {
        "model": {"name": str(model), "device": "cpu", "lora": {"rank": 4, "alpha": 8}},
        "algorithm": {"name": "grpo", "lr": 3e-3, "group_size": 3},
        "tasks": {"train": TASKS},
        "reward": opening,
        "sampling": {"max_tokens": 8, "stop": [*"abcdefghijkl"]},
        "rollout": {"mode": "inline"},
        "train": {"steps": 8, "tasks_per_step": 6},
    }
    random.seed(0)
    return lambda **changes: sapwood.train(
        out=tmp_path / "run", quiet=True, **apply_overrides(usual, [changes])
    )


def the_finding(run, code):
    [finding] = diagnose_run(run)
    assert finding.code == code
    assert re.findall(r"^warning: .* \[(\w+)\]$", (run.path / "run.log").read_text(), re.MULTILINE) == [code]
    return str(finding)


def assert_healthy(run):
    assert diagnose_run(run) == [] and "warning" not in (run.path / "run.log").read_text()


def test_the_run_that_the_others_break_is_healthy(train):
    assert_healthy(train(tasks={"eval": HELD_OUT}, train={"steps": 10}))


@pytest.mark.parametrize(
    ("reward", "words"),
    [
        (lambda task, result: len(result) < 100, "too easy"),
        (lambda task, result: result == "the answer", "too hard"),
        (lambda task, result: 0.5, "constant"),
        (lambda task, result: len(task["prompt"]) + ord(task["prompt"][-1]) % 2, "depends on the task"),
    ],
)
def test_flat_groups(reward, words, train):
    assert words in the_finding(train(reward=reward, algorithm={"group_size": 2}), "flat_groups")


def test_a_grader_that_often_fails(train):
    run = train(reward=lambda task, result: float(result[-1:].isdigit() or "no digit"), train={"steps": 3})
    assert "could not convert string to float" in the_finding(run, "failing_grader")


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"reward": lambda task, result: task["answer"]}, "failing_grader"),
        ({"agent": lambda task, llm: task["question"]}, "failing_agent"),
        ({"agent": lambda task, llm: "42"}, "model_not_called"),
    ],
)
def test_a_run_that_was_stopped_before_its_first_step(changes, code, train, tmp_path):
    with pytest.raises(sapwood.RunError) as error:
        train(**changes)
    [finding] = diagnose_run(sapwood.Run(tmp_path / "run"))
    assert (finding.code, finding.evidence) == (code, str(error.value))


def test_a_tool_that_is_often_down(train, monkeypatch):
    monkeypatch.setattr("sapwood.rollout.retry_policy.SHORTEST_WAIT", 0)

    async def unlucky(task, llm):
        if task["prompt"][-1] in "01234":
            raise sapwood.Retry("the tool is down")
        return await ask(task, llm)

    run = train(agent=unlucky, rollout={"retries": 0})
    assert "the tool is down" in the_finding(run, "failing_plumbing")


def test_held_out_tasks_that_mostly_lack_a_field(train):
    def reward(task, result):
        return task["weight"] * opening(task, result)

    weighted = [{**task, "weight": 1} for task in TASKS + HELD_OUT[:3]]
    tasks = {"train": weighted[:-3], "eval": weighted[-3:] + HELD_OUT[3:]}
    the_finding(train(tasks=tasks, reward=reward, train={"steps": 2}), "failing_evaluation")


def test_a_run_that_ended_with_another_error(train, tmp_path):
    with pytest.raises(sapwood.RunError, match="not finite") as error:
        train(algorithm={"loss": lambda batch: batch.logprobs * float("nan")})
    [finding] = diagnose_run(sapwood.Run(tmp_path / "run"))
    assert (finding.code, finding.evidence) == ("run_failed", str(error.value))


def test_an_agent_that_mostly_answers_from_a_cache(train):
    async def cached(task, llm):
        return await ask(task, llm) if task["prompt"][-1] in "012" else "cached"

    the_finding(train(agent=cached, train={"steps": 3}), "model_not_called")


def test_replies_that_are_cut_off(train):
    run = train(sampling={"max_tokens": 2, "stop": []}, train={"tasks_per_step": 2})
    assert "sampling.max_tokens from 2" in the_finding(run, "cut_off")


def test_a_sampler_at_another_temperature(train, monkeypatch):
    stream = BuiltinSampler.stream
    monkeypatch.setattr(
        BuiltinSampler, "stream", lambda self, request: stream(self, replace(request, temperature=0.7))
    )
    assert "same weights" in the_finding(train(train={"tasks_per_step": 2}), "logprob_gap")


def test_samples_that_are_too_stale_for_the_learning_rate(train):
    settings = {"steps": 12, "tasks_per_step": 2, "max_staleness": 8}
    run = train(reward=luck, algorithm={"lr": 2e-2}, train=settings, rollout={"concurrency": 512})
    assert "train.max_staleness" in the_finding(run, "logprob_gap")


def test_a_learning_rate_that_drives_the_policy_to_one_reply(train):
    settings = {"algorithm": {"lr": 0.3}, "train": {"steps": 40, "tasks_per_step": 2}}
    run = train(
        reward=luck, model={"lora": None}, sampling={"max_tokens": 1, "stop": [*PIECES[3:]]}, **settings
    )
    the_finding(run, "entropy_collapse")


@pytest.mark.parametrize(
    ("algorithm", "words"),
    [
        ({"lr": 1e-8}, "learning rate of 1e-08"),
        ({"max_grad_norm": 1e-15}, "algorithm.max_grad_norm"),
        ({"loss": lambda batch: 0 * batch.logprobs}, "exactly zero"),
    ],
)
def test_weights_that_do_not_move(algorithm, words, train):
    assert words in the_finding(train(algorithm=algorithm, train={"tasks_per_step": 2}), "weights_not_moving")


def test_a_training_reward_that_is_the_opposite_of_the_held_out_one(train):
    def reward(task, result, episode):
        return result[:1].isdigit() == (episode.split == "train")

    settings = {"algorithm": {"lr": 1e-2, "group_size": 8}, "train": {"steps": 12}, "eval": {"samples": 4}}
    run = train(reward=reward, tasks={"eval": HELD_OUT}, sampling={"stop": [*"abcdef0123456"]}, **settings)
    the_finding(run, "overfitting")


def test_demonstrations_that_are_learnt_by_heart(train):
    def rows(count):
        return [
            {"prompt": f"t {random.random():.3f}", "completion": f"{random.getrandbits(24):x}"}
            for _ in range(count)
        ]

    run = train(
        algorithm={"name": "sft", "lr": 3e-2},
        reward=None,
        tasks={"train": rows(2), "eval": rows(16)},
        train={"steps": 30, "tasks_per_step": 2},
        eval={"every": 3},
    )
    assert "held-out loss" in the_finding(run, "overfitting")


@pytest.mark.parametrize(("sign", "way"), [(1, "longer"), (-1, "shorter")])
def test_a_noisy_judge_that_goes_by_length(sign, way, train):
    run = train(
        reward=lambda task, result: sign * len(result) + random.gauss(0, 0.3),
        algorithm={"lr": 1e-4, "group_size": 4},
    )
    assert f"the {way} episode" in the_finding(run, "length_bias")


def test_held_out_tasks_that_are_trained_on_under_other_ids(train):
    tasks = {
        "train": [{**task, "id": at} for at, task in enumerate(TASKS)],
        "eval": [*HELD_OUT[:3], *TASKS[:2]],
    }
    assert "2 of the 5" in the_finding(train(tasks=tasks, train={"steps": 1}), "shared_tasks")


def test_a_slow_tool(train):
    async def slow(task, llm):
        reply = await ask(task, llm)
        await asyncio.sleep(1.5)
        return reply

    run = train(agent=slow, train={"steps": 8, "tasks_per_step": 1})
    assert "train.max_staleness" in the_finding(run, "waiting_on_tools")
    assert all(
        0 < metric["tool_share"] < 1 and 1.4 < metric["idle_seconds"] < metric["seconds"]
        for metric in run.metrics
    )


@pytest.fixture
def train_classic(tmp_path):
    usual = {"network": {"hidden": [16]}, "eval": {"episodes": 2}, "out": tmp_path / "run", "quiet": True}
    return lambda steps, **more: sapwood.train(
        train={"env_steps": steps, "log_every": steps // 20}, **usual | more
    )


DQN = {"name": "dqn", "learning_starts": 32, "batch_size": 32, "updates_per_step": 0.5}
PPO = {"name": "ppo", "rollout_steps": 16, "epochs": 2}


@pytest.mark.parametrize(("algorithm", "steps"), [(DQN, 1000), (PPO, 2560)])
def test_the_classic_runs_that_the_others_break_are_healthy(algorithm, steps, train_classic):
    assert_healthy(train_classic(steps, algorithm=algorithm, env=Match))


def test_values_that_chase_their_own_targets(train_classic):
    algorithm = {**DQN, "lr": 0.1, "tau": 1, "double": False, "dueling": False, "n_step": 1}
    run = train_classic(600, algorithm=algorithm, env="CartPole-v1")
    assert [finding.code for finding in diagnose_run(run)] == [
        "diverging_values",
        "collapsed_policy",
    ]  # the second follows
    assert (run.path / "run.log").read_text().count("[diverging_values]") == 1


@pytest.mark.parametrize(
    ("algorithm", "env", "steps"),
    [
        ({**PPO, "lr": 3.0, "max_grad_norm": None}, "CartPole-v1", 2560),
        ({**DQN, "lr": 3.0}, "CartPole-v1", 1000),
    ],
)
def test_a_learning_rate_that_leaves_one_action(algorithm, env, steps, train_classic):
    the_finding(train_classic(steps, algorithm=algorithm, env=env), "collapsed_policy")


def test_a_population_with_no_room_to_differ(train_classic):
    tune = {"lr": [1e-3, 1.05e-3], "clip": None, "entropy_bonus": None, "gae_lambda": None}
    population = {"size": 3, "generations": 3, "tune": tune, "architecture": 0, "activation": 0}
    run = train_classic(3840, algorithm=PPO, env=Match, population={**population, "weight_noise": 0})
    assert "population.tune" in the_finding(run, "uniform_population")
    assert_healthy(
        train_classic(
            3840, algorithm=PPO, env=Match, population={"size": 3, "generations": 3}, overwrite=True
        )
    )
