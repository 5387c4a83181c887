"""transformers' weights under llama.cpp's names, and in the layouts that it computes with."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from gguf import MODEL_ARCH, get_tensor_name_map
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from sapwood.core.errors import InputError
from sapwood.engine.model.gguf.architectures import GEMMAS, HYBRIDS, head_size, rope_of

NamedTensor = tuple[str, Tensor]


def convert_tensors(
    weights: Iterable[NamedTensor], config: Any, architecture: MODEL_ARCH
) -> Iterator[NamedTensor]:
    """Convert a text model's float32 weights one at a time. They may be on the meta device."""
    names = get_tensor_name_map(architecture, config.num_hidden_layers)
    if rope_of(config)["rope_type"] == "llama3":
        yield "rope_freqs.weight", _rope_divisors(config)
    if rope_of(config)["rope_type"] == "proportional":
        yield "rope_freqs.weight", _partial_rope_divisors(config)
    for weight in weights:
        for name, tensor in _rearrange(*weight, config, architecture):
            if not (converted := names.get_name(name, try_suffixes=(".weight", ".bias", ".scale"))):
                raise InputError(f"GGUF export has no place for {name} in a {config.model_type} model.")
            yield converted, tensor


def _rope_divisors(config: Any) -> Tensor:
    """Return what Llama 3's RoPE scaling divides each frequency by."""
    width = head_size(config)
    unscaled = rope_of(config)["rope_theta"] ** -(torch.arange(0, width, 2) / width)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    return torch.div(unscaled, scaled)


def _partial_rope_divisors(config: Any) -> Tensor:
    """Return divisors that stop the channels which Gemma 4's full attention does not turn."""
    pairs = config.per_layer_config[config.layer_types.index("full_attention")].head_dim // 2
    rope = rope_of(config)
    turns = torch.arange(pairs) < int(pairs * rope.get("partial_rotary_factor", 1))
    return torch.where(turns, rope.get("factor", 1.0), 1e30)


def _rearrange(name: str, weight: Tensor, config: Any, architecture: MODEL_ARCH) -> list[NamedTensor]:
    if ".linear_attn." in name:
        return [_linear_attention(name, weight, config)]
    if name.endswith("mlp.experts.gate_up_proj"):  # [experts, 2 * out, in]
        names = (name.replace("gate_up_proj", f"{part}_proj.weight") for part in ("gate", "up"))
        return list(zip(names, weight.chunk(2, dim=1), strict=True))
    if name.endswith(("experts.gate_up_proj", "experts.down_proj", "layer_scalar")):
        return [(f"{name}.weight", weight)]
    if name.endswith("router.scale"):
        return [(name.replace("router", "router.proj"), weight)]
    if name.endswith("router.per_expert_scale"):
        return [(name.replace("router.per_expert_scale", "experts.down_proj.scale"), weight)]
    if name.endswith("shared_expert_gate.weight"):
        return [(name, weight.flatten())]
    if name.endswith("norm.weight") and architecture in (*GEMMAS, *HYBRIDS):  # these store the scale less 1
        return [(name, weight + 1)]
    if architecture == MODEL_ARCH.LLAMA and (".q_proj." in name or ".k_proj." in name):
        # Its RoPE turns neighbouring channels, where transformers pairs the two halves of a head.
        return [(name, weight.unflatten(0, (-1, 2, head_size(config) // 2)).transpose(1, 2).flatten(0, 2))]
    return [(name, weight)]


def _linear_attention(name: str, weight: Tensor, config: Any) -> NamedTensor:
    """Convert a weight of Gated DeltaNet.

    transformers keeps the value heads of one key head together. llama.cpp cycles through the key heads.
    """
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads

    def cycled(rows: Tensor) -> Tensor:
        by_head = torch.unflatten(rows, 0, (key_heads, value_heads // key_heads, -1))
        return by_head.transpose(0, 1).flatten(0, 2)

    match name.partition(".linear_attn.")[2].removesuffix(".weight"):
        case "in_proj_qkv" | "conv1d":
            rows, first_value = weight.flatten(1), 2 * key_heads * config.linear_key_head_dim
            return name, torch.cat([rows[:first_value], cycled(rows[first_value:])])
        case "out_proj":
            return name, cycled(weight.T).T
        case "A_log":
            return name, -cycled(weight).exp()
        case "dt_bias":
            return name.replace("dt_bias", "dt_proj.bias"), cycled(weight)
        case "norm":
            return name, weight
        case _:
            return name, cycled(weight)
