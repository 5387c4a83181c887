"""Adapters on disk, in PEFT's format."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from sapwood.contracts.errors import InputError
from sapwood.engine.lora import Adapter

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_OTHER_MATHEMATICS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens")


def save_adapter(adapter: Adapter, folder: Path, base_model: str, transposed: bool) -> None:
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha == int(adapter.alpha) else adapter.alpha,
        "lora_dropout": 0.0,
        "fan_in_fan_out": transposed,
        "target_modules": list(adapter.layers),
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=2))
    save_file({name: tensor.detach().cpu() for name, tensor in adapter.tensors().items()}, folder / WEIGHTS)


def load_adapter(adapter: Adapter, folder: Path) -> None:
    """Copies the saved weights in. Layers that the file does not adapt stay as they are."""
    try:
        config, saved = json.loads((folder / CONFIG).read_bytes()), load_file(folder / WEIGHTS)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot read the adapter in {folder}: {error}") from None
    special = [key for key in _OTHER_MATHEMATICS if config.get(key)]
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        special.append(f"init_lora_weights to {start}, which changes the base model too")
    if special:
        raise InputError(f"the adapter in {folder} sets {special[0]}. Only plain LoRA can be loaded.")
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if (rank, alpha) != (adapter.rank, adapter.alpha):
        fix = f"Set model.lora to {{rank: {rank}, alpha: {alpha}}}."
        raise InputError(f"the adapter in {folder} has rank {rank} and alpha {alpha}. {fix}")
    tensors = adapter.tensors()
    for name, tensor in saved.items():
        if name not in tensors or tensors[name].shape != tensor.shape:
            raise InputError(
                f"the adapter in {folder} has {name}, which does not fit this model and its targets."
            )
    with torch.no_grad():
        for name, tensor in saved.items():
            tensors[name].copy_(tensor)
