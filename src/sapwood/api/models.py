"""`sapwood models`: the tested architectures, and checking from a model's config whether it is supported."""

from dataclasses import dataclass
from typing import Any, Literal

from sapwood.core.errors import InputError

AttentionPath = Literal["tree", "plain"]


@dataclass(frozen=True)
class ModelFamily:
    """A family of tested architectures, and the attention path that it takes."""

    name: str
    model_types: tuple[str, ...]
    path: AttentionPath = "tree"
    images: bool = False


TESTED_FAMILIES = (
    ModelFamily("Llama, SmolLM2", ("llama",)),
    ModelFamily("Qwen2, Qwen2.5", ("qwen2",)),
    ModelFamily("Qwen3", ("qwen3", "qwen3_moe")),
    ModelFamily("Gemma 2 and 3", ("gemma2", "gemma3_text", "gemma3")),
    ModelFamily("Mistral", ("mistral",)),
    ModelFamily("Phi, Phi-3", ("phi", "phi3")),
    ModelFamily("Granite", ("granite",)),
    ModelFamily("gpt-oss", ("gpt_oss",)),
    ModelFamily("DeepSeek-V3", ("deepseek_v3",)),
    ModelFamily("GPT-2", ("gpt2",)),
    ModelFamily("SmolVLM, Idefics3", ("idefics3",), images=True),
    ModelFamily("Qwen2.5-VL, Qwen3-VL", ("qwen2_5_vl", "qwen3_vl"), images=True),
    ModelFamily("Qwen3.5", ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), images=True),
    ModelFamily("Qwen3-Next", ("qwen3_next",)),
    ModelFamily("Nemotron-H", ("nemotron_h",)),
    ModelFamily("Granite 4.0-H, Bamba", ("granitemoehybrid", "bamba")),
    ModelFamily("LFM2", ("lfm2", "lfm2_moe")),
    ModelFamily("BLOOM", ("bloom",), "plain"),
)


@dataclass(frozen=True)
class ModelSupport:
    """Whether a model is supported and tested, and which attention path it takes."""

    model: str
    supported: bool
    """It is a causal language model that transformers has the code of."""
    tested: bool = False
    model_type: str | None = None
    family: str | None = None
    path: AttentionPath | None = None
    parameters: int | None = None
    reason: str | None = None
    """Why it is not supported, or takes the plain path."""


def check_support(source: str) -> ModelSupport:
    """Check a model's support from its config. A run or an adapter stands for its base model."""
    from sapwood.config.model_files import check_model
    from sapwood.serving.model_source import locate_model

    model = locate_model(source).manifest.model
    check_model(model, has_checkpoint=True)

    import torch
    import transformers as hf

    from sapwood.engine.model.files import has_vision, load_error
    from sapwood.engine.model.tree_support import TreeAttentionUnsupported, check_tree_support
    from sapwood.engine.model.weights import text_decoder

    try:
        model_type = hf.PreTrainedConfig.get_config_dict(model.name)[0].get("model_type")
        if model_type not in hf.CONFIG_MAPPING:
            reason = f"transformers {hf.__version__} does not know it, and a model's own code is never run"
            return ModelSupport(model.name, False, model_type=model_type, reason=reason)
        config = hf.AutoConfig.from_pretrained(model.name, revision=model.revision, trust_remote_code=False)
        is_causal = has_vision(config) or type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING
        is_encoder = type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", 0)
        if config.is_encoder_decoder or is_encoder or not is_causal:
            return ModelSupport(
                model.name, False, model_type=model_type, reason="it is not a causal language model"
            )
        auto_class: Any = hf.AutoModelForImageTextToText if has_vision(config) else hf.AutoModelForCausalLM
        with torch.device("meta"):
            empty = auto_class.from_config(config)
    except Exception as error:  # a model's code fails in any way on a config that it did not expect
        raise InputError(load_error(model, error).problems[0].message) from None
    text, misfit = config.get_text_config(), None
    try:
        check_tree_support(
            text_decoder(empty), text, model.context or getattr(text, "max_position_embeddings", 0)
        )
    except TreeAttentionUnsupported as mismatch:
        misfit = str(mismatch)
    family = next((family.name for family in TESTED_FAMILIES if model_type in family.model_types), None)
    path: AttentionPath = "plain" if misfit else "tree"
    return ModelSupport(
        model.name, True, bool(family), model_type, family, path, empty.num_parameters(), misfit
    )
