"""Loading a model's weights."""

from typing import Any

import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel

from sapwood.contracts.errors import InputError
from sapwood.engine.loading import ModelFiles, cannot_load


def load_weights(files: ModelFiles) -> PreTrainedModel:
    settings, device = files.settings, files.device
    halved = settings.dtype == "bfloat16" or (
        settings.dtype == "auto"
        and settings.lora
        and device.type == "cuda"
        and torch.cuda.is_bf16_supported()
    )
    try:
        loaded: Any = files.kind.from_pretrained(
            settings.name,
            config=files.config,
            dtype=torch.bfloat16 if halved else torch.float32,
            output_loading_info=True,
            trust_remote_code=False,
        )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        raise cannot_load(settings, error) from None
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{settings.name} lacks {len(missing)} weights, such as {missing[0]}.", "model.name")
    # Evaluation mode also while training: with dropout, sampler and learner would be different policies.
    return model.to(device).eval().requires_grad_(settings.lora is None)  # type: ignore[no-any-return]
