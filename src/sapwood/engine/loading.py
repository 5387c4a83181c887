"""Opening a model's small files, which show most mistakes before any weight is loaded."""

import ctypes
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from sapwood.contracts.errors import InputError, Refused
from sapwood.contracts.text_files import read_text
from sapwood.manifest.schema import Model
from sapwood.trace.template import ChatTemplate

_UNLIMITED_CONTEXT = 1 << 20


@dataclass(frozen=True)
class ModelFiles:
    settings: Model
    config: Any
    tokenizer: Any
    template: ChatTemplate
    context: int
    device: torch.device

    @property
    def kind(self) -> Any:
        """transformers' class that loads it."""
        return AutoModelForCausalLM

    def save(self, folder: Path) -> None:
        """All that a model's folder needs besides its weights and config."""
        self.tokenizer.save_pretrained(folder)


def open_model(settings: Model) -> ModelFiles:
    transformers.logging.disable_progress_bar()
    device = choose_device(settings.device)
    try:
        config = AutoConfig.from_pretrained(settings.name, trust_remote_code=False)
        if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"it is a {config.model_type} model, not a causal language model")
        tokenizer = AutoTokenizer.from_pretrained(settings.name, config=config, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise cannot_load(settings, error) from None
    if settings.chat_template:
        tokenizer.chat_template = read_text(Path(settings.chat_template), 1, "model.chat_template")
    if not tokenizer.chat_template:
        fix = "Choose an instruction-tuned model, or set model.chat_template to a Jinja file."
        raise InputError(f"{settings.name} has no chat template. {fix}", "model.name")
    try:
        template = ChatTemplate(tokenizer, _stop_ids(settings.name, config), settings.chat_template_kwargs)
    except Refused as refusal:
        raise InputError(str(refusal), "model.chat_template") from None
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED_CONTEXT
    if (settings.context or 0) > limit:
        raise InputError(f"{settings.context} is more than the model's {limit} positions.", "model.context")
    return ModelFiles(settings, config, tokenizer, template, settings.context or limit, device)


def choose_device(name: str) -> torch.device:
    gpus, has_mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    device = torch.device(name)
    if (device.type == "cuda" and (device.index or 0) >= gpus) or (device.type == "mps" and not has_mps):
        raise InputError(f"torch finds no {name} device here. Use auto or cpu.", "model.device")
    return device


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    available = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")  # in a container, psutil sees the host's memory
    if limit.exists() and (text := limit.read_text().strip()).isdecimal():
        return min(available, max(int(text) - psutil.Process().memory_info().rss, 0))
    return available


def return_free_pages() -> None:
    """glibc keeps the pages between blocks that live on, and so a process's size only ever ratchets up."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _stop_ids(name: str, config: Any) -> list[int]:
    try:
        ids = GenerationConfig.from_pretrained(name).eos_token_id
    except OSError:
        ids = getattr(config.get_text_config(), "eos_token_id", None)
    return [ids] if isinstance(ids, int) else list(ids or ())


def cannot_load(settings: Model, error: Exception) -> InputError:
    reason = str(error).strip().partition("\n")[0]
    return InputError(f"cannot load {settings.name}: {reason}", "model.name")
