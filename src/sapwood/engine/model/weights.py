"""Loading a model's weights straight to their device, in the precision that suits it, and saving them."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel

from sapwood.core.errors import InputError
from sapwood.engine.distributed.dtensor import is_sharded, local_rows, local_shard
from sapwood.engine.memory import is_out_of_memory, weights_do_not_fit
from sapwood.engine.model import quantization
from sapwood.engine.model.activation_checkpointing import decoder_layers
from sapwood.engine.model.files import ModelFiles, auto_class, has_vision, load_error
from sapwood.engine.model.streaming import LoadedWeight, intercept_weights

# Their kernels have no backward pass.
_DEQUANTIZED_FORMATS = ("mxfp4", "fp8")


def storage_dtype(files: ModelFiles) -> torch.dtype:
    """Return the weights' dtype. Trained ones stay float32, since a half would round small updates away."""
    return files.dtype if files.settings.lora else torch.float32


def load_weights(files: ModelFiles, keep_shard: Callable[[Tensor], Tensor] | None = None) -> PreTrainedModel:
    """Load the model, frozen unless it is fully fine-tuned. Each weight goes to the device as it is read.

    `keep_shard` is given each weight of the decoder's layers, and returns what stands in its place.
    """
    settings, config, dtype = files.settings, copy.deepcopy(files.config), storage_dtype(files)
    if files.make_model:
        return files.make_model(dtype)  # type: ignore[no-any-return]
    stored = getattr(config, "quantization_config", None) or {}
    stays_quantized = bool(stored) and stored.get("quant_method") not in _DEQUANTIZED_FORMATS
    if stays_quantized and not settings.lora:
        raise InputError(f"{settings.name} is quantized, so only an adapter can be trained.", "model.lora")
    if stored and not stays_quantized:
        stored["dequantize"] = True
    options = quantization.nf4_load_options(config, dtype, files.device) if settings.quantize else {}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # some releases' SDPA silently drops the cap

    def place(weight: LoadedWeight) -> Tensor:
        if not weight.is_in_layer:
            return weight.value.to(files.device)
        if settings.quantize and quantization.is_expert_weight(weight.module, weight.attribute):
            return quantization.quantize_experts(weight.module, weight.attribute, weight.value, files.device)
        if keep_shard:
            return keep_shard(weight.value)
        return weight.value if "parameters" in settings.offload else weight.value.to(files.device)

    try:
        # A model that stays in its published quantization is placed by its own quantizer.
        with (
            nullcontext()
            if stays_quantized and not settings.quantize
            else intercept_weights(place, _text_layers)
        ):
            model, report = auto_class(config).from_pretrained(
                settings.name,
                revision=settings.revision,
                config=config,
                dtype=dtype,
                output_loading_info=True,
                trust_remote_code=False,
                use_kernels=False,  # or it takes the Hub's inference kernels, which may have no backward
                **options,
            )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise weights_do_not_fit(settings.name, files.device) from None
        raise load_error(settings, error) from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{settings.name} lacks {len(missing)} weights, such as {missing[0]}.", "model.name")
    # Evaluation mode also while training: with dropout, sampler and learner would be different policies.
    model.eval().requires_grad_(False)
    quantized = [module for module in model.modules() if hasattr(module, "quant_state")]
    for module in quantized:
        module.train()  # or on some CPUs, bitsandbytes repacks it in a form that has no backward pass
    if settings.quantize and not quantized:
        raise InputError(f"transformers can quantize none of {settings.name}'s layers.", "model.quantize")
    if not settings.lora:
        text_decoder(model).requires_grad_()
        model.get_output_embeddings().requires_grad_()
    return model  # type: ignore[no-any-return]


def save_full_model(model: PreTrainedModel, files: ModelFiles, folder: Path, writes: bool) -> None:
    """Save a fully fine-tuned model. Every rank takes part, gathering one weight at a time."""
    state: dict[str, Any] = model.state_dict()
    for name, tensor in state.items():
        if is_sharded(tensor):
            gathered = tensor.full_tensor()
            state[name] = gathered.cpu() if writes else None
    if writes:
        model.generation_config = files.generation_config()  # transformers refuses to save some bases' own
        model.save_pretrained(folder, state_dict=state)
        files.save(folder)


@torch.no_grad()
def load_full_model(model: PreTrainedModel, folder: Path) -> None:
    """Copy a saved model's weights into this one, or into this rank's shards of it."""
    own = model.state_dict()

    def copy_in(name: str, saved: Tensor) -> None:
        local_shard(own[name]).copy_(saved[local_rows(own[name])] if is_sharded(own[name]) else saved)

    def place(weight: LoadedWeight) -> Tensor:
        if not weight.is_in_layer:  # it may yet be tied to another
            return weight.value
        copy_in(weight.name, weight.value)
        return weight.value.to("meta")

    # transformers renames and splits some weights when it saves, so let it read them too.
    with intercept_weights(place, _text_layers):
        rest = type(model).from_pretrained(folder, dtype=model.dtype, use_kernels=False).state_dict()
    for name in own:
        if not rest[name].is_meta:
            copy_in(name, rest[name])


def _text_layers(model: nn.Module) -> list[nn.Module]:
    return decoder_layers(text_decoder(model))


def text_decoder(model: Any) -> PreTrainedModel:
    """Return the language model, without its head and any vision encoder."""
    decoder = model.get_decoder() if has_vision(model.config) else model.base_model
    return decoder.model if hasattr(decoder, "lm_head") else decoder  # type: ignore[no-any-return]
