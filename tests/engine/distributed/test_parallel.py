"""Two real ranks on gloo against one process."""

import asyncio
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import seeing
from support.naive import chain, episode_level_loss, random_examples
from support.tiny import make_engine, sample

import sapwood
from sapwood.core.learning import AdamStep, Example
from sapwood.engine.compute_thread import COMPUTE_THREAD
from sapwood.engine.distributed import launch

KINDS = pytest.mark.parametrize("kind", ["data", "fsdp"])
LORA = {"rank": 4, "alpha": 8}
ADAM = AdamStep(0.01, eps=1e-3, weight_decay=0.1, max_grad_norm=0.5)


@pytest.fixture(scope="module")
def ranks():
    """Starting a rank takes longer than any of these tests, so they share one."""
    with launch._start_locally(2) as started:
        yield started
        COMPUTE_THREAD.submit(int).result()


def weights_in(folder):
    files = sorted(path for path in folder.rglob("*.safetensors") if "optimizer" not in path.name)
    return {
        (str(file.relative_to(folder)), key): value
        for file in files
        for key, value in load_file(file).items()
    }


async def train_and_save(engine, batches, folder):
    observed = []
    for examples in batches:
        scores = await engine.learner.score([example.trace for example in examples])
        report = await engine.learner.accumulate(examples, episode_level_loss)
        norm = await engine.learner.step(ADAM)
        await engine.learner.publish(1)
        sampled = await asyncio.gather(
            *(sample(engine.sampler, [5, index], 2 + index % 3) for index in range(6, 9))
        )
        observed.append(
            (scores, report.loss, norm, [[(token.id, token.logprob) for token in own] for own in sampled])
        )
    folder.mkdir()
    await engine.learner.save(folder)
    return observed, weights_in(folder)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@KINDS
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_moe", {"lora": {**LORA, "targets": ["layers.1.self_attn.q_proj", "down_proj"]}}),
        ("qwen3_moe", {"lora": None, "experts": {"balance": 0.1}, "offload": ["optimizer"]}),
        ("gpt2", {"lora": None}),
        ("hybrid", {"lora": LORA, "attention": "plain"}),
        pytest.param("qwen3_5", {"lora": LORA}, marks=pytest.mark.outside),
        pytest.param("nemotron_h", {"lora": None}, marks=pytest.mark.outside),
    ],
)
def test_ranks_with_unequal_work_or_none_take_one_process_steps(
    kind, name, settings, ranks, models, tmp_path
):
    batches = [random_examples(0), [Example(chain(9))], random_examples(1)]
    one = make_engine(models(name), micro_batch_tokens=12, **settings)
    two = make_engine(models(name), micro_batch_tokens=12, parallel=kind, ranks=ranks, **settings)
    assert_same(
        asyncio.run(train_and_save(two, batches, tmp_path / "2")),
        asyncio.run(train_and_save(one, batches, tmp_path / "1")),
    )


def test_sharded_layers_are_gathered_in_half_precision_and_reduced_in_float32(ranks, models):
    settings, seen = {"lora": None, "dtype": "bfloat16"}, set()
    one, two = (
        make_engine(models("gpt2"), **settings),
        make_engine(models("gpt2"), parallel="fsdp", ranks=ranks, **settings),
    )
    layer = two.backbone.decoder.h[0].mlp.c_fc
    layer.register_forward_pre_hook(lambda own, _: seen.add((own.weight.dtype, own.bias.dtype)))
    norms = []
    for engine in (one, two):
        asyncio.run(engine.learner.accumulate(random_examples(0), episode_level_loss))
        assert engine.backbone.decoder.h[0].mlp.c_fc.weight.grad.dtype == torch.float32
        norms.append(asyncio.run(engine.learner.step(ADAM)))
    assert seen == {(torch.bfloat16, torch.float32)} and norms[1] == pytest.approx(norms[0], rel=0.02)


def test_a_vision_model_loads_into_shards_beside_a_whole_encoder(ranks, tmp_path):
    folder, traces = seeing.save_model("qwen3_vl", tmp_path), [chain(9)]
    one, two = make_engine(folder), make_engine(folder, parallel="fsdp", ranks=ranks)
    sharded = [name for name, weight in two.backbone.model.named_parameters() if hasattr(weight, "to_local")]
    assert two.backbone.vision and sharded and all("language_model.layers" in name for name in sharded)
    assert_same(*(asyncio.run(engine.learner.score(traces)) for engine in (two, one)))


def test_weights_that_do_not_fit_on_a_rank_stay_sharded_while_sampling(ranks, model, tmp_path, monkeypatch):
    monkeypatch.setattr("sapwood.engine.distributed.fsdp.available_memory", lambda _: 0)
    two, batches = make_engine(model, parallel="fsdp", ranks=ranks), [random_examples(0)]
    assert_same(
        asyncio.run(train_and_save(two, batches, tmp_path / "2")),
        asyncio.run(train_and_save(make_engine(model), batches, tmp_path / "1")),
    )
    asyncio.run(sample(two.sampler, [5]))
    assert two.backbone.decoder.layers[0].mlp.up_proj.weight.to_local().shape == (24, 32)


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="no path means another folder to each rank")
def test_a_checkpoint_is_copied_to_and_from_a_rank_that_has_another_disk(ranks, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own, make = (
        Path("/proc/self/cwd/saved"),
        partial(make_engine, model, parallel="fsdp", ranks=ranks, lora=None),
    )
    first, second = make(), make()
    asyncio.run(train_and_save(first, [random_examples(0)], own))
    assert (own / "optimizer-0001.safetensors").exists() and ranks.run_each([own.exists] * 2) == [True, False]
    asyncio.run(second.learner.load(own))
    actual, expected = (
        asyncio.run(train_and_save(variant, [random_examples(1)], tmp_path / str(id(variant))))
        for variant in (second, first)
    )
    assert_same(actual, expected)


def test_a_sharded_checkpoint_goes_on_in_one_process_and_back(ranks, models, tmp_path):
    def engine(**parallel):
        return make_engine(models("qwen3_moe"), lora=None, **parallel)

    batches, sharded = [*map(random_examples, range(3))], {"parallel": "fsdp", "ranks": ranks}
    for step, variant in enumerate([engine(**sharded), engine(), engine(**sharded)]):
        if step:
            asyncio.run(variant.learner.load(tmp_path / str(step - 1)))
        _, actual = asyncio.run(train_and_save(variant, [batches[step]], tmp_path / str(step)))
    assert_same(actual, asyncio.run(train_and_save(engine(), batches, tmp_path / "unbroken"))[1])
    (tmp_path / "2/optimizer-0001.safetensors").unlink()
    with pytest.raises(sapwood.InputError, match="lacks a rank's file"):
        asyncio.run(engine().learner.load(tmp_path / "2"))


DEMONSTRATIONS = [{"prompt": f"say {index}", "completion": "ok" * (index + 1)} for index in range(5)]
PAIRS = [{"prompt": f"say {index}", "chosen": "ok" * (index + 1), "rejected": "hi"} for index in range(5)]
ALGORITHMS = {
    "sft": ({}, DEMONSTRATIONS),
    "dpo": ({}, PAIRS),
    "ilql": ({}, [{**demonstration, "reward": at % 2} for at, demonstration in enumerate(DEMONSTRATIONS)]),
    "grpo": ({"group_size": 4, "kl": 0.1, "loss": "own.py:loss"}, [{"prompt": "hi"}, {"prompt": "ok"}]),
    "llm_ppo": ({"group_size": 2, "minibatches": 2}, [{"prompt": "hi"}, {"prompt": "ok"}]),
}


@pytest.mark.outside
@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_trains_as_in_one_process(name, ranks, project, model, monkeypatch):
    """With one row a step, a rank has no work: a pair, or a row's episode, is never split."""
    (project / "own.py").write_text("def loss(batch):\n    return -batch.advantages * batch.logprobs")
    (settings, rows), actual = ALGORITHMS[name], {}
    for kind in (None, "data", "fsdp"):
        monkeypatch.setattr(launch, "torchrun_world_size", lambda kind=kind: 2 if kind else 0)
        monkeypatch.setattr(launch, "join_torchrun", lambda: ranks)
        for count in (1, 3):
            run = sapwood.train(
                {"model": {"name": str(model)}},
                out=f"{kind}-{count}",
                quiet=True,
                algorithm={"name": name, "lr": 0.01, "eps": 1e-3, **settings},
                tasks=rows,
                reward="agent.py:score" if settings else None,
                sampling={"max_tokens": 8},
                rollout={"mode": "inline"},
                train={"steps": 2, "tasks_per_step": count},
                parallel=kind,
            )
            norms = [metric.get("grad_norm") or 0.0 for metric in run.metrics]
            actual[kind, count] = norms, weights_in(run.checkpoint)
            assert_same(actual[kind, count], actual[None, count])
    assert min(actual[None, 3][0]) > 0
