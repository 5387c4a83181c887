"""`backend: tinker` through the real SDK and Sapwood's own server, beside the built-in backend."""

import asyncio
import json
import random
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import tiny
from support.tinker_server import KEY, connect, listed, teach, tinker_server
from typer.testing import CliRunner

import sapwood
from sapwood.api.training import train_with_overrides
from sapwood.backends.tinker.learner import TinkerLearner
from sapwood.cli.app import app
from sapwood.core.learning import AdamStep, Example, LossOutput
from sapwood.core.sampling import Token
from sapwood.gateway.token_tree.tree import ROOT, TokenTree
from sapwood.runs.checkpoints import Checkpoints
from sapwood.training.algorithms.cispo import CISPO
from sapwood.training.algorithms.grpo import GRPO
from sapwood.training.algorithms.gspo import GSPO
from sapwood.training.algorithms.losses import total_loss

INLINE = {"mode": "inline"}


@pytest.fixture
def server(model, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", KEY)
    with tinker_server(model, state := tmp_path_factory.mktemp("state")) as server:
        server.state = state
        server.keys = {"backend": {"name": "tinker", "base_url": server.url}, "rollout": INLINE}
        server.keys["backend"]["api_key_env"] = "TINKER_API_KEY"
        server.keys["model"] = {"device": "auto", "lora": {"alpha": 32}}
        yield server


@pytest.fixture
def service(server):
    with connect(server) as service:
        yield service


def branching_trace(rng, top):
    tree = TokenTree()
    nodes = [tree.extend(ROOT, [1, 5, rng.randrange(9)])]
    for _ in range(3):
        node = tree.extend(rng.choice(nodes), [rng.randrange(40, 45)])
        for _ in range(3):
            nodes.append(node := tree.add_sampled(node, Token(rng.randrange(40), -3 - rng.random(), 0)))
    trace = tree.trace()
    return replace(
        trace, tops=tuple(((3, -2.0), (9, -2.5))[: top - at % 2] for at in trace.sampled) if top else ()
    )


def steep_loss(batch):
    """Its gradient is the same at both of the learner's guesses, and another at the true log-probs."""
    return LossOutput(batch.logprobs * (1 + (batch.logprobs > batch.sampler_logprobs)))


@pytest.mark.parametrize(
    ("loss", "passes"),
    [
        (partial(total_loss, algorithm=GRPO()), ["forward_backward"]),
        (partial(total_loss, algorithm=CISPO(kl=0.5)), ["forward", "forward_backward"]),
        (partial(total_loss, algorithm=GSPO(), is_async=True), ["forward", "forward_backward"]),
        (partial(total_loss, algorithm=GRPO(score_centering=True)), ["forward", "forward_backward"]),
        (steep_loss, ["forward_backward"] * 2),
    ],
)
async def test_scores_losses_and_steps_are_the_built_in_learners(
    loss, passes, server, service, model, monkeypatch
):
    def prepare():
        client = service.create_lora_training_client(str(model), 4, train_unembed=False).result()
        teach(client, [1, 5, 9, 13], 2)
        client.save_state("start").result()
        return client, tiny.make_engine(model, lora={"rank": 4, "alpha": 32}).learner

    client, builtin = await asyncio.to_thread(prepare)
    await builtin.load(*server.state.glob("checkpoints/start-*"))
    remote, rng, methods = TinkerLearner(service, client), random.Random(0), []
    top = 2 * bool(getattr(loss, "keywords", None) and loss.keywords["algorithm"].score_centering)
    traces = [branching_trace(rng, top) for _ in range(4)]
    columns = [{"reference_logprobs": [-4.0] * len(trace.sampled)} for trace in traces]
    examples = [Example(trace, rng.gauss(0, 1), 0.1, own) for trace, own in zip(traces, columns, strict=True)]
    real = client._run_fwd_bwd

    def counted(*arguments, forward_only):
        methods.append("forward" if forward_only else "forward_backward")
        return real(*arguments, forward_only=forward_only)

    monkeypatch.setattr(client, "_run_fwd_bwd", counted)
    expected, actual = await builtin.accumulate(examples, loss), await remote.accumulate(examples, loss)
    assert methods == passes and any(trace.branches > 1 for trace in traces)
    assert (actual.loss, actual.metrics) == (
        pytest.approx(expected.loss, abs=1e-4),
        pytest.approx(expected.metrics, abs=1e-4),
    )
    adam = AdamStep(1e-2, (0.7, 0.9), 1e-5, 0.1, 0.5)
    assert await remote.step(adam) == pytest.approx(await builtin.step(adam), rel=1e-3)
    scores = [
        torch.tensor([score for own in await learner.score(traces) for score in own])
        for learner in (builtin, remote)
    ]
    torch.testing.assert_close(*scores, atol=1e-3, rtol=0)


@pytest.mark.outside
def test_a_run_learns_resumes_and_is_exported(project, server):
    keys = {**server.keys, "algorithm": {"lr": 1e-2, "group_size": 8}, "out": "run"}
    train = {"keep_checkpoints": 2, "tasks_per_step": 4}
    sapwood.train(project, **keys, train={"steps": 6, **train})
    run = sapwood.train(project, **keys, train={"steps": 12, **train}, resume=True)
    assert run.result.final.reward > run.result.baseline.reward + 0.3
    assert [metric["step"] for metric in run.metrics] == [*range(1, 13)]
    assert max(metric["logprob_gap"] or 0 for metric in run.metrics) < 1e-4
    kept = [
        json.loads(path.read_text())["path"] for path in sorted(run.path.glob("checkpoints/*/tinker.json"))
    ]
    assert (
        listed(server) == kept[::-1]
        and len(kept) == 2
        and KEY not in (run.path / "manifest.yaml").read_text()
    )
    assert sapwood.evaluate(run).reward == run.result.final.reward
    with pytest.raises(sapwood.InputError, match="sapwood export"):
        sapwood.load(run)
    assert CliRunner().invoke(app, ["export", "run", "fetched"]).exit_code == 0 and len(listed(server)) == 2
    here = sapwood.evaluate(project, model={"name": "fetched", "lora": {"alpha": 32}}, rollout=INLINE)
    assert here.reward > run.result.baseline.reward + 0.3
    shutil.copytree(run.path, "copy")
    sapwood.train("copy", resume=True, train={"steps": 14, "checkpoint_every": 1})
    assert set(kept) < set(listed(server))


@pytest.mark.outside
def test_a_checkpoint_that_is_moved_away_during_a_run_stays_on_the_server(project, server, monkeypatch):
    commit = Checkpoints.commit

    def commit_and_archive(checkpoints, checkpoint, *limits):
        commit(checkpoints, checkpoint, *limits)
        if checkpoint.step == 2:
            checkpoint.path.with_name("step-000001").rename("archived")

    monkeypatch.setattr(Checkpoints, "commit", commit_and_archive)
    run = sapwood.train(project, **server.keys, train={"steps": 3, "checkpoint_every": 1}, out="run")
    pointer = json.loads((run.path.parent / "archived/tinker.json").read_text())
    assert pointer["path"] in listed(server)


def test_stages_a_reference_and_roles_stay_on_the_server(project, server):
    rows = [{"prompt": f"train {index}", "completion": "1234"} for index in range(4)]
    stages = [
        {"algorithm": {"name": "sft", "lr": 5e-3}, "tasks": {"train": rows}, "train": {"steps": 3}},
        {"algorithm": {"kl": 0.1, "lr": 1e-3}, "roles": {"judge": {"frozen": True}}, "train": {"steps": 2}},
    ]
    first, second = sapwood.train(project, **server.keys, stages=stages).stages
    assert first.metrics[-1]["loss"] < first.metrics[0]["loss"]
    assert second.metrics[0]["kl"] == pytest.approx(0, abs=1e-6) and second.metrics[1]["kl"] > 1e-5
    assert len([*second.checkpoint.rglob("tinker.json")]) == 3


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"model": {"lora": {"alpha": 8}}}, "model.lora: .* alpha of 32"),
        ({"model": {"dtype": "bfloat16"}}, "model.dtype"),
        ({"algorithm": "llm_ppo"}, "value heads"),
        ({"algorithm": {"entropy_bonus": 0.1}}, "algorithm.entropy_bonus"),
        ({"sampling": {"temperature": 0.7}}, "trains at 1"),
        ({"population": {"size": 2}}, "population"),
        ({"backend": {"base_url": "http://127.0.0.1:9"}}, "no server answers"),
        ({"backend": {"api_key_env": "PATH"}}, "begins with tml-"),
        ({"backend": {"api_key_env": None}}, "key is wrong.*backend.api_key_env"),
        ({"model": {"name": tiny.SMOL}}, "the Tinker server has no"),
        ({"backend": "tinkr"}, 'no backend "tinkr". Did you mean "tinker"'),
    ],
)
def test_what_cannot_work_is_said_before_the_run_begins(keys, problem, project, server):
    with pytest.raises(sapwood.InputError, match=problem):
        train_with_overrides(project, [server.keys, keys], "run", resume=False, overwrite=False, quiet=True)
    assert not (project / "run").exists()
