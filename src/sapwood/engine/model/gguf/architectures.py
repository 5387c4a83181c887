"""The architectures that GGUF export knows: which configs llama.cpp can compute, and its hyperparameters."""

from collections.abc import Iterator
from typing import Any

from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType

from sapwood.core.errors import InputError
from sapwood.engine.model.gguf import gemma4

ARCHITECTURES = {
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "mixtral": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "qwen3_moe": MODEL_ARCH.QWEN3MOE,
    "qwen3_5": MODEL_ARCH.QWEN35,
    "qwen3_5_moe": MODEL_ARCH.QWEN35MOE,
    "gemma": MODEL_ARCH.GEMMA,
    "gemma2": MODEL_ARCH.GEMMA2,
    "gemma3": MODEL_ARCH.GEMMA3,
    "gemma4": MODEL_ARCH.GEMMA4,
}
"""llama.cpp's architecture for each `model_type`, without the "_text" of a model that has no vision."""
GEMMAS = (MODEL_ARCH.GEMMA, MODEL_ARCH.GEMMA2, MODEL_ARCH.GEMMA3)
"""Without Gemma 4, which has little in common with these."""
HYBRIDS = (MODEL_ARCH.QWEN35, MODEL_ARCH.QWEN35MOE)
# llama.cpp knows Gemma's 27B models by their depth, and scales their attention in another way.
_LAYERS_OF_27B = {MODEL_ARCH.GEMMA2: 46, MODEL_ARCH.GEMMA3: 62}
# Ollama reads neither of these from a file.
_FULL_ATTENTION_PERIODS = {MODEL_ARCH.GEMMA2: 2, MODEL_ARCH.GEMMA3: 6}
_LOCAL_ROPE = {"rope_type": "default", "rope_theta": 10_000}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_YARN_OPTIONS = (*_YARN_DEFAULTS, "attention_factor", "mscale", "mscale_all_dim")


def architecture_of(config: Any, trains_head: bool = False) -> MODEL_ARCH:
    """Return llama.cpp's architecture for a config. Raise InputError if it would compute something else.

    `trains_head` says that an adapter changes the output layer, which then differs from the embeddings.
    """
    architecture = ARCHITECTURES.get(config.model_type.removesuffix("_text"))
    fix = "Export it with --merge in place of --format gguf."
    if architecture is None:
        known = ", ".join(ARCHITECTURES)
        raise InputError(
            f"GGUF export cannot do the {config.model_type} architecture. It does {known}. {fix}"
        )
    if unsupported := list(_unsupported_settings(config.get_text_config(), architecture, trains_head)):
        settings = " and ".join(unsupported)
        raise InputError(f"GGUF export cannot do a {config.model_type} model with {settings}. {fix}")
    return architecture


def head_size(config: Any) -> int:
    """Return the width of one attention head."""
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def rope_of(config: Any, layer_type: str = "full_attention") -> dict[str, Any]:
    """Return the RoPE parameters of one kind of layer."""
    return dict(config.rope_parameters.get(layer_type) or config.rope_parameters)


def context_length(config: Any) -> int:
    """Return the length up to which llama.cpp computes what transformers does."""
    # Its Llama has no sliding window, which Mistral's first models use past 4096 tokens.
    window = config.sliding_window if config.model_type in ("mistral", "mixtral") else None
    return int(min(config.max_position_embeddings, window or config.max_position_embeddings))


def write_hyperparameters(writer: GGUFWriter, config: Any, architecture: MODEL_ARCH) -> None:
    """Add the sizes and constants of a text model's config."""
    rope = rope_of(config)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(context_length(config))
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if architecture == MODEL_ARCH.GEMMA4:
        gemma4.write_hyperparameters(writer, config)
        return
    writer.add_feed_forward_length(getattr(config, "intermediate_size", None) or config.moe_intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_rope_dimension_count(int(head_size(config) * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if getattr(config, "num_experts_per_tok", None):
        writer.add_expert_count(getattr(config, "num_experts", None) or config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if architecture in (MODEL_ARCH.QWEN3MOE, MODEL_ARCH.QWEN35MOE):
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if architecture == MODEL_ARCH.QWEN35MOE:
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    if architecture in HYBRIDS:
        _write_linear_attention(writer, config)
    if architecture in (MODEL_ARCH.GEMMA2, MODEL_ARCH.GEMMA3):
        _write_sliding_attention(writer, config)


def _write_linear_attention(writer: GGUFWriter, config: Any) -> None:
    """Add Gated DeltaNet's sizes, which llama.cpp keeps under the names of Mamba's."""
    writer.add_full_attention_interval(_full_attention_period(config))
    writer.add_rope_dimension_sections([*rope_of(config).get("mrope_section", (11, 11, 10)), 0])
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


def _write_sliding_attention(writer: GGUFWriter, config: Any) -> None:
    writer.add_sliding_window(config.sliding_window)
    if config.attn_logit_softcapping:
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
    if config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _full_attention_period(config: Any) -> int:
    """Return n if every nth layer has full attention and no other does, or else 0."""
    is_full = [
        kind == "full_attention" for kind in getattr(config, "layer_types", None) or ["full_attention"]
    ]
    period = is_full.index(True) + 1 if any(is_full) else 0
    return period if period and all(full == (n % period == 0) for n, full in enumerate(is_full, 1)) else 0


def _unsupported_settings(config: Any, architecture: MODEL_ARCH, trains_head: bool) -> Iterator[str]:
    """Describe each setting that llama.cpp would ignore or fail on."""
    if architecture == MODEL_ARCH.GEMMA4:
        yield from gemma4.unsupported_settings(config)
        return
    for key, values in _fixed_settings(config, architecture).items():
        if (value := getattr(config, key, values[0])) not in values:
            yield f"{key}={value}"
    rope = rope_of(config)
    kinds = ("default", "linear", "yarn", *(["llama3"] if architecture == MODEL_ARCH.LLAMA else []))
    if rope["rope_type"] not in kinds:
        yield f"rope_type={rope['rope_type']}"
    for key in _YARN_OPTIONS:
        if rope["rope_type"] == "yarn" and rope.get(key) not in (None, _YARN_DEFAULTS.get(key)):
            yield f"YaRN's {key}={rope[key]}"
    if architecture not in HYBRIDS and rope.get("partial_rotary_factor", 1) != 1:
        yield f"partial_rotary_factor={rope['partial_rotary_factor']}"
    if architecture == MODEL_ARCH.GEMMA3 and (local := rope_of(config, "sliding_attention")) != _LOCAL_ROPE:
        yield f"the RoPE {local} in its sliding layers"
    period = _full_attention_period(config)
    if not period or (architecture not in HYBRIDS and period != _FULL_ATTENTION_PERIODS.get(architecture, 1)):
        yield f"layer_types={config.layer_types}"
    if architecture in (MODEL_ARCH.GEMMA, MODEL_ARCH.GEMMA2) and trains_head:
        yield "an adapter on lm_head"


def _fixed_settings(config: Any, architecture: MODEL_ARCH) -> dict[str, tuple[object, ...]]:
    """Return the settings that llama.cpp does not read, each with the values that it behaves as."""
    activations = ("gelu_pytorch_tanh", "gelu") if architecture in GEMMAS else ("silu", "swish")
    fixed: dict[str, tuple[object, ...]] = {
        "hidden_activation" if architecture in _LAYERS_OF_27B else "hidden_act": activations,
        "use_bidirectional_attention": (None, False),
    }
    if architecture not in (MODEL_ARCH.LLAMA, MODEL_ARCH.QWEN2):
        fixed["attention_bias"] = (False,)
    if architecture == MODEL_ARCH.QWEN2:
        fixed["head_dim"] = (None, config.hidden_size // config.num_attention_heads)
    if architecture == MODEL_ARCH.QWEN3MOE:
        fixed |= {"norm_topk_prob": (True,), "mlp_only_layers": (None, []), "decoder_sparse_step": (1,)}
        fixed["use_sliding_window"] = (False,)
    if architecture in HYBRIDS:
        fixed["linear_value_head_dim"] = (config.linear_key_head_dim,)
    if architecture in (MODEL_ARCH.GEMMA, MODEL_ARCH.GEMMA2):
        fixed["tie_word_embeddings"] = (True,)
    if architecture == MODEL_ARCH.GEMMA2:  # its caps cannot be switched off
        caps = ("attn_logit_softcapping", "final_logit_softcapping")
        fixed |= {key: (getattr(config, key) or 50.0,) for key in caps}
    if architecture == MODEL_ARCH.GEMMA3:
        fixed["attn_logit_softcapping"] = (None,)
    if architecture in _LAYERS_OF_27B:
        is_27b = config.num_hidden_layers == _LAYERS_OF_27B[architecture]
        width = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
        fixed["query_pre_attn_scalar"] = (width,)
    return fixed
