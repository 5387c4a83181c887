"""QLoRA: frozen weights in 4-bit NF4, through bitsandbytes.

See Dettmers et al., 2023, https://arxiv.org/abs/2305.14314.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from sapwood.core.errors import InputError
from sapwood.engine.model.experts import expert_weights, is_fused_experts
from sapwood.engine.offload import placeholder_like


def nf4_load_options(config: Any, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Return the options with which transformers quantizes linear layers as it reads."""
    if not (find_spec("bitsandbytes") and find_spec("accelerate")):
        fix = "it needs Sapwood's qlora extra, or: pip install bitsandbytes accelerate"
        raise InputError(fix, "model.quantize")
    is_first_mamba = hasattr(config, "time_step_rank") or hasattr(config, "mamba_dt_rank")
    quantization_config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        # The first Mamba reads this layer's weight itself.
        llm_int8_skip_modules=["lm_head", "dt_proj"] if is_first_mamba else None,
    )
    # transformers would reserve the device's memory for whole experts, which it leaves to `quantize_experts`.
    has_experts = getattr(config.get_text_config(), "num_experts_per_tok", None)
    return {"quantization_config": quantization_config, "device_map": {"": "cpu" if has_experts else device}}


def is_expert_weight(module: nn.Module, name: str) -> bool:
    """Return whether the module's weight of this name holds a matrix for each expert."""
    return is_fused_experts(module) and name in expert_weights(module)


def quantize_experts(module: Any, name: str, weights: Tensor, device: torch.device) -> Tensor:
    """Give the module one 4-bit linear function for each expert, and return a placeholder for the weights."""
    matrices = weights.detach().mT if module.is_transposed else weights.detach()
    vars(module).setdefault("quantized", {})[name] = [_quantized_linear(each, device) for each in matrices]
    return placeholder_like(weights, device)


def dequantize_experts(model: nn.Module) -> None:
    """Give each quantized expert whole weights again, with the values that four bits rounded them to."""
    for module in model.modules():
        for name, products in vars(module).pop("quantized", {}).items():
            weights = torch.stack([_rounded_weight(**product.keywords) for product in products])
            stored = weights.mT.contiguous() if module.is_transposed else weights
            setattr(module, name, nn.Parameter(stored, requires_grad=False))


def _rounded_weight(B: Tensor, quant_state: Any) -> Tensor:
    from bitsandbytes import functional

    return functional.dequantize_4bit(B.t(), quant_state)


def _quantized_linear(weight: Tensor, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Quantize a weight [out, in], and return the function that multiplies by it."""
    from bitsandbytes import functional, matmul_4bit  # type: ignore[attr-defined]

    whole = weight.to(device).contiguous()
    packed, state = functional.quantize_4bit(whole, quant_type="nf4", compress_statistics=True)
    return partial(matmul_4bit, B=packed.t(), quant_state=state)
