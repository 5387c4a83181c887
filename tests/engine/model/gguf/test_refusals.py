"""What llama.cpp would compute or tokenize differently is refused by name, before any weights load."""

import pytest
import transformers
from support.outside_runtimes import export_model, family_tokenizer, save_family_model
from support.tiny import LONGROPE
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from sapwood.core.errors import InputError
from sapwood.engine.model.gguf.architectures import architecture_of
from sapwood.engine.model.gguf.vocabulary import read_vocabulary
from sapwood.gateway.templates.chat_template import ChatTemplate

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 16384}


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("phi3", {}, "the phi3 architecture"),
        ("qwen2_vl", {}, "the qwen2_vl architecture"),
        ("llama", {"hidden_act": "relu"}, "hidden_act=relu"),
        ("llama", {"head_dim": 8, "rope_parameters": LONGROPE}, "rope_type=longrope"),
        ("qwen2", {"rope_parameters": {**YARN, "beta_fast": 8}}, "beta_fast=8"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 3}, "layer_types"),
        ("qwen3", {"attention_bias": True}, "attention_bias=True"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping=None"),
        ("gemma3_text", {"num_hidden_layers": 5}, "layer_types"),
        ("gemma3_text", {"query_pre_attn_scalar": 100}, "query_pre_attn_scalar=100"),
    ],
)
def test_an_architecture_or_a_variant_is_refused_by_name(model_type, settings, named):
    with pytest.raises(InputError, match=named):
        architecture_of(transformers.AutoConfig.for_model(model_type, **settings))


@pytest.mark.parametrize(
    "model_type", ["llama", "mistral", "qwen2", "qwen3", "qwen3_5", "gemma", "gemma2", "gemma3"]
)
def test_a_familys_default_config_is_accepted(model_type):
    assert architecture_of(transformers.AutoConfig.for_model(model_type)).name.lower()[:4] in (
        "llam",
        model_type[:4],
    )


def test_gemma_2_has_no_output_layer_to_adapt():
    with pytest.raises(InputError, match="lm_head"):
        architecture_of(transformers.AutoConfig.for_model("gemma2"), trains_head=True)


def test_a_tokenizer_without_an_equal_is_refused_with_what_differs():
    def refusal(**parts):
        tokenizer = family_tokenizer("smollm")
        tokenizer.add_tokens(parts.pop("tokens", []))
        for name, part in parts.items():
            setattr(tokenizer.backend_tokenizer, name, part)
        with pytest.raises(InputError, match="tokenizer") as error:
            read_vocabulary(ChatTemplate(tokenizer), len(tokenizer))
        return str(error.value)

    split = [
        pre_tokenizers.Split(Regex("[0-9]{2}"), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    assert "[0-9]{2}" in refusal(pre_tokenizer=pre_tokenizers.Sequence(split))
    assert "Lowercase" in refusal(normalizer=normalizers.Lowercase())
    assert "assistant" in refusal(tokens=[AddedToken("assistant", rstrip=True)])


def test_a_refusal_needs_no_weights_and_weights_that_overflow_are_refused(tmp_path):
    save_family_model(tmp_path / "phi", family_tokenizer("gpt2"), "phi")
    (tmp_path / "phi/model.safetensors").unlink()
    with pytest.raises(InputError, match="the phi architecture"):
        export_model(tmp_path / "phi", tmp_path / "refused")
    model = save_family_model(tmp_path / "llama", family_tokenizer("gpt2"))
    model.lm_head.weight.data[0, 0] = 1e5
    model.save_pretrained(tmp_path / "llama")
    with pytest.raises(InputError, match=r"output\.weight"):
        export_model(tmp_path / "llama", tmp_path / "overflows")
