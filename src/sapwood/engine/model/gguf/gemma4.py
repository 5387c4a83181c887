"""Gemma 4 in GGUF. Its layers differ from each other in their heads, their width, and whose keys they use."""

from collections.abc import Iterator
from typing import Any

from gguf import GGUFWriter


def write_hyperparameters(writer: GGUFWriter, config: Any) -> None:
    """Add the sizes and constants of a text model's config."""
    layers = [config.per_layer_config[number] for number in range(config.num_hidden_layers)]
    is_sliding = [kind == "sliding_attention" for kind in config.layer_types]
    local, full = (layers[is_sliding.index(value)].head_dim for value in (True, False))
    shared = config.num_kv_shared_layers
    wide = 2 * config.intermediate_size if config.use_double_wide_mlp else config.intermediate_size
    writer.add_feed_forward_length([config.intermediate_size] * (len(layers) - shared) + [wide] * shared)
    writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input or 0)
    writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
    writer.add_shared_kv_layers(shared)
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(is_sliding)
    writer.add_key_length(full)
    writer.add_value_length(full)
    writer.add_rope_dimension_count(full)
    writer.add_key_length_swa(local)
    writer.add_value_length_swa(local)
    writer.add_rope_dimension_count_swa(local)
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    writer.add_final_logit_softcapping(config.final_logit_softcapping or 0.0)
    if config.enable_moe_block:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.top_k_experts)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)


def unsupported_settings(config: Any) -> Iterator[str]:
    """Describe each setting that llama.cpp would ignore or fail on."""
    for key, values in {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "attention_bias": (False,),
        "use_bidirectional_attention": (None, "vision"),
    }.items():
        if getattr(config, key) not in values:
            yield f"{key}={getattr(config, key)}"
    for layer_type, kind in (("sliding_attention", "default"), ("full_attention", "proportional")):
        if layer_type not in config.layer_types:
            yield f"no layer of {layer_type}"
        elif (found := config.rope_parameters[layer_type]["rope_type"]) != kind:
            yield f"rope_type={found} in {layer_type}"
    if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input != config.vocab_size:
        yield f"vocab_size_per_layer_input={config.vocab_size_per_layer_input}"
