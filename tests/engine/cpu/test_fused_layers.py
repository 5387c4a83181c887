"""Which of transformers' own layers are fused, and that those give transformers' and PEFT's results."""

import pytest
import torch
import transformers
from support import tiny
from support.naive import assert_matches_reference
from support.tiny import SIZES, make_engine, reference_of

from sapwood.engine.cpu import native

pytestmark = pytest.mark.skipif(native.library() is None, reason="needs a C compiler, on Linux")
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
# Each family's settings, and which of its two layers are Llama's in all but name.
FAMILIES = {
    "llama": ({"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN}, [0, 1]),
    "qwen2": ({"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}, [0, 1]),
    "qwen3": ({"head_dim": 20}, [0, 1]),
    "phi3": ({"partial_rotary_factor": 0.5}, [0, 1]),
    "smollm3": ({"no_rope_layer_interval": 2}, [0, 1]),
    "gemma": ({}, []),  # the same parts, but GELU, and norms that add 1
    "granite": ({"residual_multiplier": 0.9}, []),
    "helium": ({}, []),  # RoPE on neighbouring pairs
    "olmo2": ({}, []),
    # Its queries grow with their position, but only far into a sequence.
    "ministral3": ({"rope_parameters": {**YARN, "llama_4_scaling_beta": 0.1}}, []),
}


def save_trained_model(kind, folder, monkeypatch):
    """Save a tiny model whose norms and biases are not the ones and zeros that they start as."""
    monkeypatch.setitem(tiny.ARCHITECTURES, kind, (kind, SIZES | FAMILIES[kind][0]))
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.save_model(kind, folder / "new"))
    with torch.no_grad():
        for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            vector += 0.2 * torch.randn(vector.shape)
    model.save_pretrained(folder / "model")
    tiny.make_tokenizer().save_pretrained(folder / "model")
    return folder / "model"


def fused_indices(engine):
    backbone = engine.backbone
    return [index for index, x in enumerate(backbone.decoder.layers) if x in backbone.fused_layers.fused]


@pytest.mark.parametrize("kind", FAMILIES)
def test_exactly_the_layers_that_compute_what_llama_does_are_fused(kind, tmp_path, monkeypatch):
    engine = make_engine(model := save_trained_model(kind, tmp_path, monkeypatch))
    assert engine.backbone.uses_tree_attention and fused_indices(engine) == FAMILIES[kind][1]
    if fused_indices(engine):
        assert_matches_reference(engine, reference_of(engine, model, tmp_path / "adapter"), [0])


def test_an_adapter_may_have_any_of_a_merged_projections_parts(model, tmp_path):
    engine = make_engine(model, lora={"rank": 3, "targets": ["v_proj", "layers.0.mlp.up_proj", "lm_head"]})
    assert fused_indices(engine) == [0, 1]
    assert_matches_reference(engine, reference_of(engine, model, tmp_path), [0])


def test_a_layer_that_clamps_only_large_values_is_not_fused(model, monkeypatch):
    def clamped(mlp, x):
        return mlp.down_proj(mlp.act_fn(mlp.gate_proj(x).clamp(max=10)) * mlp.up_proj(x))

    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", clamped)
    assert fused_indices(make_engine(model)) == []


def test_without_the_kernels_the_results_are_the_same(model, tmp_path, without_c_kernels):
    engine = make_engine(model)
    assert fused_indices(engine) == []
    assert_matches_reference(engine, reference_of(engine, model, tmp_path), [0])
