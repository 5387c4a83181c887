"""Whole runs of every language-model algorithm on a GPU, or on the second device."""

import math

import pytest
import torch
from support import seeing
from support.recorded_graphs import decode_as_on_a_gpu
from support.second_device import count_waits

import sapwood
from sapwood.config.algorithms import LLMAlgorithm

outside = pytest.mark.outside
PROMPTS = [{"prompt": prompt} for prompt in ("a", "hi there", "ok", "12")]
ROWS = {
    "sft": [row | {"completion": "ok 1"} for row in PROMPTS],
    "dpo": [row | {"chosen": "12", "rejected": "ab c"} for row in PROMPTS],
    "kto": [row | {"completion": f"x{n}", "label": n % 2 == 0} for n, row in enumerate(PROMPTS)],
    "ilql": [row | {"completion": f"x{n}", "reward": n / 3} for n, row in enumerate(PROMPTS)],
}
OPTIONS = {
    "grpo": {"kl": 0.01, "entropy_bonus": 0.01, "epochs": 2},
    "cispo": {"score_centering": True},
}


def reward(task, result):
    """A number that differs between almost any two replies, so that every group has a signal."""
    return sum(position * byte for position, byte in enumerate((result or "").encode(), 1)) % 11 / 10


def take_whole_steps(out, model, algorithm="grpo", tasks=PROMPTS, **settings):
    """Train, checkpoint, resume and evaluate, and return the run."""
    is_supervised = algorithm in ROWS
    options = {"name": algorithm, "lr": 1e-3, **OPTIONS.get(algorithm, {}), **settings.pop("options", {})}
    if is_supervised:
        tasks = ROWS[algorithm] if tasks is PROMPTS else tasks
    else:
        options["group_size"] = 3
    if not is_supervised or algorithm == "ilql":  # whose value heads guide the sampler in evaluation
        settings |= {"reward": reward, "rollout": {"mode": "inline"}, "sampling": {"max_tokens": 3}}
    settings |= {
        "algorithm": options,
        "tasks": {"train": tasks, "eval": tasks[:2]},
        "out": out,
        "quiet": True,
    }
    settings["model"] = {"lora": {"rank": 4}, "context": 64} | model
    sapwood.train(train={"steps": 1, "tasks_per_step": 4}, **settings)
    run = sapwood.train(train={"steps": 2, "tasks_per_step": 4}, resume=True, **settings)
    assert len(run.metrics) == 2 and run.result.final is not None
    assert "slower than it could be" not in (out / "run.log").read_text()
    for step in run.metrics:
        assert math.isfinite(step["loss"]) and 0 < step["grad_norm"] < math.inf
        if not is_supervised:
            assert step["logprob_gap"] < (1e-3 if model["dtype"] == "float32" else 0.1)
    return run


@pytest.mark.parametrize(
    "algorithm",
    [
        pytest.param(name, marks=() if name == "llm_ppo" else outside)
        for name in LLMAlgorithm.registry.classes
    ],
)
def test_each_algorithm_takes_the_cpus_steps(algorithm, accelerator, models, tmp_path, monkeypatch):
    if algorithm in ("distill", "ilql"):  # which ask the most of the sampler
        decode_as_on_a_gpu(monkeypatch)
    options = {"teacher": str(models("qwen3"))} if algorithm == "distill" else {}
    model = {"name": models("llama"), "dtype": "float32"}
    with count_waits() as waits:
        there = take_whole_steps(
            tmp_path / "there", model | {"device": accelerator}, algorithm, options=options
        )
    assert waits or torch.cuda.is_available(), "the run did not use the second device"
    here = take_whole_steps(tmp_path / "here", model | {"device": "cpu"}, algorithm, options=options)
    for key in ("loss", "grad_norm"):
        expected = [step[key] for step in here.metrics]
        assert [step[key] for step in there.metrics] == pytest.approx(expected, rel=0.01, abs=1e-4)


@outside
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3", {"lora": None}),
        ("llama", {"dtype": "float16", "offload": ["activations", "optimizer", "parameters"]}),
        ("qwen3_moe", {"experts": {"balance": 0.01}, "checkpointing": True}),
        ("qwen3_5", {}),
        ("alibi", {}),
    ],
    ids=str,
)
def test_each_kind_of_model_trains_in_half_precision(
    name, settings, accelerator, models, tmp_path, monkeypatch
):
    if (
        not {"offload", "experts"} & settings.keys()
    ):  # which wait for the second device, so no graph holds them
        decode_as_on_a_gpu(monkeypatch)
    model = {"name": models(name), "device": accelerator, "dtype": "bfloat16"} | settings
    take_whole_steps(tmp_path / "run", model, "rloo")


@outside
@pytest.mark.parametrize(("kind", "algorithm"), [("qwen3_vl", "rloo"), ("idefics3", "sft")])
def test_a_vision_model_trains_on_pictures(kind, algorithm, accelerator, tmp_path, monkeypatch):
    decode_as_on_a_gpu(monkeypatch)
    model = {"name": seeing.save_model(kind, tmp_path / kind), "device": accelerator, "dtype": "bfloat16"}
    tasks = [{"prompt": "a", "image": seeing.picture(n), "completion": "ok"} for n in range(4)]
    take_whole_steps(tmp_path / "run", model | {"context": 128}, algorithm, tasks)
