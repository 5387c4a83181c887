"""The start-up checks in half precision, on a model that amplifies rounding as deep mixtures do."""

import pytest
import torch
import transformers
from support.tiny import ARCHITECTURES, VOCABULARY, make_engine, make_tokenizer

from sapwood.engine.attention.paged import gathered_attention
from sapwood.engine.inference import decode_path
from sapwood.engine.inference.paged_executor import PagedOptions
from sapwood.engine.model import rounding


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    kind, sizes = ARCHITECTURES["sinks"]
    sizes = {**sizes, "num_hidden_layers": 12, "vocab_size": VOCABULARY, "initializer_range": 0.25}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    model.save_pretrained(folder := tmp_path_factory.mktemp("deep"))
    make_tokenizer().save_pretrained(folder)
    return folder


def path_of(model, monkeypatch, capture=None):
    options = PagedOptions(gathered_attention, capture and (lambda: capture))
    monkeypatch.setattr(decode_path, "fastest_options", lambda _: options)
    return make_engine(model, dtype="bfloat16", context=24, lora={"targets": ["q_proj"]}).sampler.decode_path


def test_a_right_fast_path_is_kept_where_a_fixed_tolerance_would_refuse_it(deep_model, monkeypatch):
    assert path_of(deep_model, monkeypatch) == "paged attention"
    monkeypatch.setattr(decode_path, "rounding_tolerance", lambda _: rounding.rounding_tolerance(0))
    assert "changes the model's outputs" in path_of(deep_model, monkeypatch)
    monkeypatch.setattr(rounding, "_MAX_TOLERANCE", 0.1)
    assert "plain path" not in path_of(deep_model, monkeypatch)  # the comparison at load replays the routing


def test_a_wrong_one_is_still_refused(deep_model, monkeypatch):
    def with_stale_tokens(run):
        token_ids = run.args[-2][0]
        return lambda: (token_ids.zero_(), run())

    assert "a CUDA graph changes" in path_of(deep_model, monkeypatch, with_stale_tokens)
