"""Whole runs of agents with several roles, on the tiny model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support.tiny import episodes

import sapwood

INLINE = {"rollout": {"mode": "inline"}, "quiet": True}
OWN, FROZEN = {"adapter": "own"}, {"frozen": True}


async def say(llm, text, **options):
    messages = [{"role": "user", "content": text}]
    reply = await llm.async_openai().chat.completions.create(model=llm.model, messages=messages, **options)
    return reply.choices[0].message.content


async def same_prompt(task, llm):
    return {role: await say(llm.role(role), task["prompt"]) for role in ("up", "down")}


async def own_prompts(task, llm):
    return {role: await say(llm.role(role), mark * 8) for role, mark in (("up", "?"), ("down", "."))}


def opposite(task, result):
    """One role is to write digits, and the other letters."""
    kinds = {"up": str.isdigit, "down": str.isalpha}
    shares = {role: sum(map(kinds[role], text)) / max(len(text), 4) for role, text in result.items()}
    return sapwood.Reward(roles=shares)


def train(project, steps, agent=same_prompt, reward=opposite, **settings):
    sizes = {"algorithm": {"group_size": 8}, "train": {"steps": steps}, "eval": {"samples": 3}}
    return sapwood.train(project, agent=agent, reward=reward, **{**sizes, **INLINE, **settings})


def gains(run):
    return {role: run.result.final.roles[role] - before for role, before in run.result.baseline.roles.items()}


def replies(run, role, step):
    return [row["trees"][role] for row in episodes(run.path, "eval") if row["step"] == step]


@pytest.mark.outside
def test_two_roles_learn_opposite_replies_to_one_prompt_on_their_own_adapters(project):
    run = train(project, 16, roles={"up": OWN, "down": OWN})
    assert min(gains(run).values()) > 0.25 and min(run.result.final.roles.values()) > 0.75
    for row in run.metrics:
        assert (row["logprob_gap"] or 0) < 1e-4 and row["roles/up/episodes"] == 16
        assert row["reward"] == pytest.approx((row["roles/up/reward"] + row["roles/down/reward"]) / 2)
        assert row["grad_norm"] ** 2 == pytest.approx(
            row["roles/up/grad_norm"] ** 2 + row["roles/down/grad_norm"] ** 2
        )
    assert load_file(run.checkpoint / "optimizer.safetensors") == {}
    assert sapwood.evaluate(run, **INLINE) == run.result.final


@pytest.mark.outside
def test_two_roles_learn_on_one_shared_adapter(project):
    run = train(project, 24, own_prompts, algorithm={"group_size": 8, "lr": 1e-2})
    # A policy that answers both roles alike cannot have shares that add up to more than 1.
    assert min(gains(run).values()) > 0.1 and sum(run.result.final.roles.values()) > 1
    assert not (run.checkpoint / "roles").exists()


def test_a_role_that_answers_under_a_schema_trains_at_a_ratio_of_1(project):
    schema = {
        "type": "json_schema",
        "json_schema": {"name": "n", "schema": {"type": "integer", "minimum": 10, "maximum": 99}},
    }

    async def agent(task, llm):
        await say(llm, task["prompt"])
        return json.loads(await say(llm.role("up"), task["prompt"], response_format=schema))

    settings = {
        "roles": {"up": OWN},
        "sampling": {"temperature": 0.6, "max_tokens": 6},
        "tasks": {"eval": None},
    }
    for row in train(project, 2, agent, lambda task, result: result, **settings).metrics:
        assert row["failed_episodes"] == 0 and row["roles/up/grad_norm"] > 0 and row["logprob_gap"] < 1e-4


@pytest.mark.parametrize("has_adapter", [False, True], ids=["base", "adapter"])
def test_a_frozen_role_does_not_move_even_after_a_resume(has_adapter, project):
    small = {"algorithm": {"group_size": 4}, "eval": {"every": 2}}
    start = sapwood.train(project, train={"steps": 1}, **INLINE).checkpoint if has_adapter else None
    untrained = train(project, 1, model={"adapter": start}, **small)
    run = train(project, 2, model={"adapter": start}, roles={"up": {}, "down": FROZEN}, **small)
    if start:
        shutil.rmtree(start)
    run = sapwood.train(run, resume=True, train={"steps": 4}, **INLINE)

    def tokens(run, role, step):
        return [tree["tokens"] for tree in replies(run, role, step)]

    assert tokens(run, "down", 4) == tokens(run, "down", 0) == tokens(untrained, "down", 0)
    assert tokens(run, "up", 4) != tokens(run, "up", 0)
    assert all(row["advantages"].keys() == {"up"} for row in episodes(run.path))
    assert all(row["staleness"] == 0 and "roles/down/loss" not in row for row in run.metrics)
    earlier = sapwood.evaluate(run, model={"adapter": run.path / "checkpoints/step-000002"}, **INLINE)
    assert earlier.roles == json.loads((run.path / "evals.jsonl").read_text().splitlines()[1])["roles"]


def test_a_resumed_run_restores_each_adapter_and_optimizer_and_keeps_its_roles(project):
    settings = {"roles": {"up": {}, "down": OWN}, "tasks": {"eval": None}, "algorithm": {"group_size": 4}}
    whole, broken = (train(project, steps, **settings) for steps in (4, 2))
    for roles in ({"down": FROZEN}, {"third": OWN}):
        with pytest.raises(sapwood.InputError, match=r"roles\..*cannot resume"):
            sapwood.train(broken, resume=True, roles=roles, **INLINE)
    with pytest.raises(sapwood.InputError, match="roles that it was trained with"):
        sapwood.evaluate(broken, roles={"down": FROZEN}, **INLINE)
    sapwood.train(broken, resume=True, train={"steps": 4}, **INLINE)
    for folder in (".", "roles/down"):
        weights = [
            load_file(run.checkpoint / folder / "adapter_model.safetensors") for run in (whole, broken)
        ]
        torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
    (broken.checkpoint / "roles/down/optimizer.safetensors").write_bytes(b"")
    with pytest.raises(sapwood.InputError, match="missing or damaged"):
        sapwood.train(broken, resume=True, **INLINE)


def test_no_checkpoint_holds_a_step_that_only_some_adapters_took(project, monkeypatch):
    from sapwood.engine.learner.optimizer import DistributedAdamW

    norms = iter([1.0, 1.0, 1.0, torch.nan])
    monkeypatch.setattr(DistributedAdamW, "step", lambda self, settings: next(norms))
    with pytest.raises(sapwood.RunError, match="step 2 is not finite"):
        train(project, 3, roles={"up": OWN, "down": OWN}, tasks={"eval": None}, out="run")
    assert sapwood.Run("run").checkpoint is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"roles": {"up": OWN}, "model": {"lora": None}}, "roles.up.adapter: full fine-tuning"),
        ({"roles": {"up": FROZEN}, "model": {"lora": None}}, "roles.up.frozen: full fine-tuning"),
        ({"roles": {"up": FROZEN, "agent": FROZEN}}, "nothing would be trained"),
        ({"roles": {"up": OWN, "agent": FROZEN}, "agent": None}, "nothing would be trained"),
        ({"roles": {"up": OWN, "Up": OWN}}, "only in case"),
    ],
)
def test_roles_that_cannot_work_are_refused_before_the_model_loads(settings, message, project, monkeypatch):
    monkeypatch.setattr("sapwood.engine.model.files.open_model", None)
    with pytest.raises(sapwood.InputError, match=message):
        train(project, 1, **settings)


def test_a_misspelt_role_is_named_whether_in_the_agent_or_in_the_reward(project):
    with pytest.raises(sapwood.RunError, match=r'(?s)agent failed.*"down'):
        train(project, 1, roles={"up": {}, "dwon": {}})
    with pytest.raises(sapwood.RunError, match=r'reward names the role "dwon".*Did you mean "down"\?$'):
        train(
            project,
            1,
            reward=lambda task, result: sapwood.Reward(1, roles={"dwon": 0}),
            roles={"up": {}, "down": {}},
        )
