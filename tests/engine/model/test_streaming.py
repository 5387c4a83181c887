"""Weights are taken from transformers one at a time, and the model is the one that it would have loaded."""

import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import transformers
from support.tiny import make_tokenizer

from sapwood import RunError
from sapwood.config.model import ModelSettings
from sapwood.engine.model.files import open_model
from sapwood.engine.model.weights import load_full_model, load_weights


def as_published(source, folder):
    """Save the model as large ones are: in bfloat16, in several files, and with a key for each expert."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="8KB")
    make_tokenizer().save_pretrained(folder)
    return open_model(ModelSettings(name=str(folder), device="cpu", lora=None))


def everything(model):
    return {**model.state_dict(), **dict(model.named_buffers())}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "deepseek_v3", "nemotron_h"])
def test_each_weight_is_let_go_before_the_next_and_the_model_is_transformers_own(name, models, tmp_path):
    files, whole, alive = as_published(models(name), tmp_path), weakref.WeakSet(), []

    def keep_copy(weight):
        whole.add(weight.untyped_storage())
        alive.append(len(whole))
        return weight.detach().clone()

    model = load_weights(files, keep_copy)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(everything(model), everything(expected), atol=0, rtol=0)
    assert len(alive) == len([*model.base_model.layers.parameters()]) and max(alive) <= 2
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (name == "qwen3")
    for tensor in model.state_dict().values():
        tensor.add_(1)
    load_full_model(model, tmp_path)
    torch.testing.assert_close(everything(model), everything(expected), atol=0, rtol=0)
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ


def test_a_model_that_another_thread_loads_meanwhile_is_left_alone(model):
    others = []

    def drop(weight):
        with ThreadPoolExecutor() as pool:
            others.extend([] if others else pool.map(transformers.AutoModel.from_pretrained, [model]))
        return weight.to("meta")

    load_weights(open_model(ModelSettings(name=str(model), device="cpu")), drop)
    assert all(weight.is_cpu for weight in others[0].parameters())


def test_weights_that_do_not_fit_are_no_mistake_in_the_models_name(model):
    with pytest.raises(RunError, match=r"do not fit on cpu.*sapwood estimate"):
        load_weights(open_model(ModelSettings(name=str(model), device="cpu")), lambda _: torch.empty(1 << 58))


@pytest.mark.parametrize(
    ("name", "capability", "expected"),
    [
        ("qwen3", (9, 0), torch.bfloat16),
        ("qwen3", (7, 5), torch.float16),
        ("qwen3", (6, 1), torch.float32),
        ("gemma3", (8, 6), torch.bfloat16),
        ("gemma3", (7, 5), torch.float32),
    ],
)
def test_the_precision_is_one_that_the_chosen_gpu_has_and_the_model_can_take(
    name, capability, expected, models, monkeypatch
):
    second = torch.device("cuda", 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", {second: capability}.get)
    files = open_model(ModelSettings(name=str(models(name)), device="cpu"))
    assert (files.dtype, replace(files, device=second).dtype) == (torch.float32, expected)
