"""Whole runs of each algorithm, on the tiny model."""

import json
import shutil
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from support.tiny import episodes

import sapwood

INLINE = {"rollout": {"mode": "inline"}, "quiet": True}
OWN = {"adapter": "own"}


def train(project, algorithm, steps=2, tasks_per_step=2, **settings):
    usual = {
        "agent": None,
        "tasks": {"eval": None},
        "train": {"steps": steps, "tasks_per_step": tasks_per_step},
    }
    return sapwood.train(project, algorithm=algorithm, **usual | INLINE | settings)


def digits(task, result):
    return sum(map(str.isdigit, result or "")) / 4


def ends(run, key="reward"):
    values = [row[key] for row in run.metrics]
    return fmean(values[:2]), fmean(values[-2:])


async def say(llm, text):
    messages = [{"role": "user", "content": text}]
    reply = await llm.async_openai().chat.completions.create(model=llm.model, messages=messages)
    return reply.choices[0].message.content or ""


async def two_roles(task, llm):
    return [await say(llm.role(role), task["prompt"]) for role in ("a", "b", "a")]


def by_turn(task, result):
    return sapwood.Reward(turns=[digits(task, reply) for reply in result])


def plain_policy_gradient(batch):
    return sapwood.LossOutput(-batch.advantages * batch.logprobs, {"chance": batch.logprobs.exp()})


def ranks(group):
    return [
        sum((episode.reward > other.reward) - (episode.reward < other.reward) for other in group)
        for episode in group
    ]


ALGORITHMS = {
    "dapo": {"clip_high": 0.28, "resample": 1, "epochs": 2, "kl": 0.01, "entropy_bonus": 0.001},
    **{name: {"name": name} for name in ("cispo", "gspo", "rloo", "gigpo", "llm_ppo")},
    "llm_ppo over tokens": {"name": "llm_ppo", "gae_over": "tokens"},
    "llm_reinforce": {"name": "llm_reinforce", "group_size": 1},
    "score centering": {"score_centering": True},
    "the user's own": {"loss": plain_policy_gradient, "estimator": ranks},
}


@pytest.mark.parametrize("algorithm", ALGORITHMS.values(), ids=ALGORITHMS)
def test_each_algorithm_learns_to_write_digits(algorithm, project):
    algorithm = {"group_size": 8, **algorithm}
    before, after = ends(train(project, algorithm, 11, 16 // algorithm["group_size"], reward=digits))
    assert after > before + 0.25


@pytest.mark.outside
def test_a_student_takes_on_what_a_run_has_learnt_without_a_reward(project):
    teacher = train(project, {"group_size": 8, "lr": 0.04}, 8, reward=digits, out="teacher")
    student = train(project, {"name": "distill", "teacher": "teacher", "group_size": 8}, 10, reward=None)
    before, after = ends(student, "teacher_kl")
    assert after < before / 2 and student.metrics[0]["reward"] is None
    written = [digits(None, row["result"]) for row in episodes(student.path)]
    assert fmean(written[-32:]) > fmean(written[:32]) + 0.25
    with pytest.raises(sapwood.InputError, match="would delete"):
        train(project, {"name": "distill", "teacher": teacher.path}, out="teacher", overwrite=True)


def test_a_turns_reward_reaches_its_own_tokens_from_a_running_agent(project):
    run = train(project, {"gamma": 0}, 1, 1, agent=two_roles, reward=by_turn)
    rows = episodes(run.path)
    turns = torch.tensor([row["turn_rewards"] for row in rows])
    assert [row["reward"] for row in rows] == turns.sum(1).tolist()
    for row, (first, _, last) in zip(rows, (turns - turns.mean(0)).tolist(), strict=True):
        assert row["advantages"]["a"] == ([first, last] if first != last else first)
        assert row["trees"]["b"]["calls"] == [1] * row["calls"][1]["reply_tokens"]
    assert any(isinstance(row["advantages"]["a"], list) for row in rows)


@pytest.mark.outside
def test_a_turn_learns_from_its_own_reward_though_every_episode_sums_to_zero(project):
    async def two_turns(task, llm):
        return [await say(llm, text) for text in (task["prompt"], "bye")]

    def paid_back(task, result):
        return sapwood.Reward(turns=[digits(task, result[0]), -digits(task, result[0])])

    run = train(project, {"gamma": 0, "group_size": 8}, 11, agent=two_turns, reward=paid_back)
    written = [row["turn_rewards"][0] for row in episodes(run.path)]
    assert {row["reward"] for row in run.metrics} == {0} and fmean(written[-32:]) > fmean(written[:32]) + 0.25


@pytest.mark.parametrize(
    "algorithm",
    [
        {"name": "llm_ppo", "kl": 0.1, "minibatches": 2, "group_size": 2},
        {"resample": 2, "group_size": 2, "estimator": ranks},
    ],
    ids=["critics", "resampling"],
)
def test_a_resumed_run_with_roles_is_the_unbroken_one(algorithm, project):
    def reward(task, result):
        return by_turn(task, result) if task["prompt"][-1] in "135" else 0

    settings = {"agent": two_roles, "reward": reward, "roles": {"a": {}, "b": OWN}}
    whole = train(project, algorithm, 3, out="whole", **settings)
    train(project, algorithm, 1, out="parts", **settings)
    parts = train(project, algorithm, 3, out="parts", resume=True, **settings)
    assert [episode["result"] for episode in episodes(parts.path)] == [
        episode["result"] for episode in episodes(whole.path)
    ]
    files = sorted(path.relative_to(whole.checkpoint) for path in whole.checkpoint.rglob("*.safetensors"))
    for file in files:
        torch.testing.assert_close(load_file(parts.checkpoint / file), load_file(whole.checkpoint / file))
    if "resample" in algorithm:
        groups = [(row["episodes"] // 2, row["flat_groups"]) for row in whole.metrics]
        assert any(total > 2 for total, _ in groups)
        assert all(total - flat == 2 or 4 <= total <= 6 for total, flat in groups)
    else:
        assert sum(file.name == "value_head.safetensors" for file in files) == 2
        assert whole.metrics[0]["roles/b/kl"] < whole.metrics[-1]["roles/b/kl"]


def test_full_fine_tuning_keeps_its_teacher_and_reference_still_and_counts_versions_by_step(project, model):
    algorithm = {
        "name": "distill",
        "teacher": model,
        "kl": 0.1,
        "epochs": 3,
        "entropy_bonus": 1,
        "lr": 1e-3,
        "group_size": 2,
    }
    sizes = {"steps": 3, "tasks_per_step": 1, "max_staleness": 1}
    run = train(project, algorithm, model={"lora": None}, train=sizes)
    assert abs(run.metrics[0]["teacher_kl"]) < 1e-4 < run.metrics[-1]["kl"]
    assert all(max(row["trees"]["agent"]["versions"]) < row["step"] for row in episodes(run.path))


def test_resampling_is_bounded_and_masking_everything_is_warned_of(project, capsys):
    [row] = train(project, {"resample": 2, "group_size": 2}, 1, reward=lambda task, result: 1).metrics
    assert (row["episodes"], row["skipped"]) == (12, "every group is flat")
    run = train(project, {"mask_cut_off": True, "group_size": 2}, 1, 1, sampling={"max_tokens": 1})
    assert run.metrics[0]["grad_norm"] == 0 and "Raise sampling.max_tokens" in capsys.readouterr().err


def test_the_critic_learns_what_an_episode_is_worth(project):
    run = train(
        project, {"name": "llm_ppo", "lr": 0, "critic_lr": 0.01, "group_size": 2}, 10, reward=lambda *_: 1
    )
    assert run.metrics[0]["value_loss"] == pytest.approx(0.5) and ends(run, "value_loss")[1] < 0.1


def test_a_loss_in_a_file_is_found_from_the_manifest_and_again_from_the_run(project, monkeypatch):
    (project / "mine.py").write_text(
        "import sapwood\ndef loss(batch):\n"
        "    return sapwood.LossOutput(batch.logprobs, {'step': batch.logprobs})"
    )
    run = train(project, {"loss": "mine.py:loss"}, 1)
    monkeypatch.chdir(run.path)
    run = sapwood.train(run.path, resume=True, train={"steps": 2}, quiet=True)
    assert [(row["step"], row["loss/step"] < 0) for row in run.metrics] == [(1, True), (2, True)]


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"loss": lambda batch: batch.logprobs.mean()}, "algorithm.loss: .* Do not sum"),
        ({"loss": lambda batch: batch.advantages}, "algorithm.loss: .* no gradient"),
        ({"estimator": lambda group: [0.0]}, "algorithm.estimator: .* each of 4 trajectories"),
        ({"estimator": lambda group: [float("nan")] * 4}, "algorithm.estimator: .* finite"),
        ({"estimator": lambda group: 1 / 0}, "(?s)algorithm.estimator failed.*ZeroDivisionError"),
    ],
)
def test_what_a_users_function_gets_wrong_is_named(algorithm, message, project):
    with pytest.raises((sapwood.InputError, sapwood.RunError), match=message):
        train(project, algorithm, 1, 1)


def test_settings_that_cannot_work_are_refused_before_weights_load(project, model, monkeypatch):
    monkeypatch.setattr(
        "sapwood.engine.model.backbone.load_weights", lambda files: pytest.fail("weights were loaded")
    )
    config = shutil.copytree(model, project / "short") / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "max_position_embeddings": 64}))
    for algorithm, settings, message in [
        ({"name": "distill", "teacher": "short"}, {}, "Set model.context to 64"),
        ({"name": "distill", "teacher": "./absent"}, {}, "algorithm.teacher: there is no folder"),
        ({"name": "distill"}, {}, "algorithm.teacher: required"),
        ({"name": "distill", "teacher": model}, {"reward": None, "tasks": {}}, "tasks.eval is rolled out"),
        ("rloo", {"reward": None}, "reward: required"),
        ("llm_ppo", {"model": {"lora": None}}, "model.lora: llm_ppo's critic"),
        ({"loss": "agent.py:score"}, {}, r"algorithm.loss: it must take \(batch\)"),
        ({"estimator": "agent.py:scor"}, {}, 'algorithm.estimator: .* Did you mean "score"'),
        ({"loss": 5}, {}, 'algorithm.loss: expected "file.py:name"'),
        ({"loss": ranks, "score_centering": True}, {}, "Keep one"),
    ]:
        with pytest.raises(sapwood.InputError, match=message):
            train(project, algorithm, **settings)
