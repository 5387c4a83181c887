"""Loading a model or an adapter: the choice of attention, and errors in the user's input."""

import json
import logging
import shutil

import peft
import pytest
import torch
import transformers
from support.tiny import CHATML, make_engine

from sapwood import InputError
from sapwood.engine.model.adapter import spans_for_all_rows
from sapwood.engine.model.adapter_files import load_adapter
from sapwood.engine.model.forward_context import ForwardContext


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        ("llama", {}, "the tree path"),
        ("hybrid", {}, "the tree path"),
        ("alibi", {}, "attention interface"),
        ("longrope", {}, "positions change past 16 tokens"),
        ("longrope", {"context": 16}, "the tree path"),
    ],
)
def test_the_log_says_which_path_was_chosen(name, settings, said, models, caplog):
    with caplog.at_level(logging.INFO, "sapwood"):
        make_engine(models(name), **settings)
    assert said in caplog.text


def test_the_comparison_at_load_catches_what_the_config_hides(models, monkeypatch):
    monkeypatch.setattr("sapwood.engine.model.tree_support.check_tree_support", lambda *_: None)
    monkeypatch.setattr("sapwood.engine.model.recurrent_layers.find_mixers", lambda _: {})
    with pytest.raises(InputError, match="differ from its own"):
        make_engine(models("hybrid"), attention="tree")


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "copy")


def test_a_window_that_only_the_config_knows_is_not_ignored(copy):
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps({**config, "sliding_window": 100}))
    with pytest.raises(InputError, match="sliding window"):
        make_engine(copy, attention="tree")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora": {"targets": ["qproj"]}}, 'Did you mean "q_proj"'),
        ({"context": 5000}, "more than the model's 1024"),
        ({"device": "cuda:99"}, "no cuda:99 device"),
        ({"sampler": {"cache_gb": 1e-9}}, "too small"),
    ],
)
def test_settings_that_the_model_cannot_meet_are_named(settings, message, model):
    with pytest.raises(InputError, match=message):
        make_engine(model, **settings)


def test_a_model_without_a_template_needs_one_given(copy, tmp_path):
    (copy / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match="no chat template"):
        make_engine(copy)
    (tmp_path / "chat.jinja").write_text(CHATML)
    assert make_engine(copy, chat_template=tmp_path / "chat.jinja").sampler.context == 1024


def test_damaged_weights_are_the_users_input(copy):
    (copy / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(InputError, match="cannot load"):
        make_engine(copy)


def test_an_adapter_that_peft_saved_gives_pefts_outputs(model, tmp_path):
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    reference = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    reference.save_pretrained(tmp_path)
    learner = make_engine(
        model, attention="plain", lora={"rank": 4, "alpha": 8, "targets": ["q_proj", "up_proj"]}
    ).learner
    load_adapter(learner.adapter, tmp_path)
    hidden = learner.backbone.forward_sequence(
        [5, 6, 7], 3, ForwardContext(spans_for_all_rows(learner.adapter))
    ).last_hidden_state[0]
    torch.testing.assert_close(
        learner.backbone.head.logits(hidden), reference(torch.tensor([[5, 6, 7]])).logits[0]
    )
    with pytest.raises(InputError, match=r"Set model.lora to \{rank: 4, alpha: 8\}"):
        make_engine(model, adapter=tmp_path, lora={"rank": 8})


def test_an_adapter_that_changed_its_base_model_is_refused(model, tmp_path):
    settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj"], init_lora_weights="pissa")
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), settings).save_pretrained(
        tmp_path
    )
    with pytest.raises(InputError, match="pissa"):
        make_engine(model, adapter=tmp_path)
