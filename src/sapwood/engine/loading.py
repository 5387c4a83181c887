"""Opening a model's small files, which show most mistakes before any weight is loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)

from sapwood.contracts.errors import InputError, Refused
from sapwood.contracts.text_files import read_text
from sapwood.engine.image_processor import ImageProcessor
from sapwood.manifest.model import Model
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
    processor: ImageProcessor | None = None

    @property
    def kind(self) -> Any:
        """transformers' class that loads it."""
        return AutoModelForImageTextToText if has_vision(self.config) else AutoModelForCausalLM

    def save(self, folder: Path) -> None:
        """All that a model's folder needs besides its weights and config."""
        self.tokenizer.save_pretrained(folder)
        if self.processor:
            self.processor.save(folder)


def open_model(settings: Model) -> ModelFiles:
    transformers.logging.disable_progress_bar()
    device = choose_device(settings.device)
    try:
        config = AutoConfig.from_pretrained(settings.name, trust_remote_code=False)
        is_causal = has_vision(config) or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if config.is_encoder_decoder or not is_causal:
            raise ValueError(f"it is a {config.model_type} model, not a causal language model")
        tokenizer = AutoTokenizer.from_pretrained(settings.name, config=config, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise cannot_load(settings, error) from None
    processor, blindness = _open_processor(settings, config)
    if processor and processor.chat_template:  # the tokenizer's is often the language model's, without images
        tokenizer.chat_template = processor.chat_template
    if settings.chat_template:
        tokenizer.chat_template = read_text(Path(settings.chat_template), 1, "model.chat_template")
    if not tokenizer.chat_template:
        fix = "Choose an instruction-tuned model, or set model.chat_template to a Jinja file."
        raise InputError(f"{settings.name} has no chat template. {fix}", "model.name")
    try:
        stop_ids, sight = _stop_ids(settings.name, config), processor.sight if processor else None
        template = ChatTemplate(tokenizer, stop_ids, settings.chat_template_kwargs, sight)
    except Refused as refusal:
        raise InputError(str(refusal), "model.chat_template") from None
    if blindness:
        template.refuse_images(blindness)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED_CONTEXT
    if (settings.context or 0) > limit:
        raise InputError(f"{settings.context} is more than the model's {limit} positions.", "model.context")
    return ModelFiles(settings, config, tokenizer, template, settings.context or limit, device, processor)


def has_vision(config: Any) -> bool:
    return (
        hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )


def _open_processor(settings: Model, config: Any) -> tuple[ImageProcessor | None, str]:
    """Or why a model with an encoder has none. It can still be used with text."""
    try:
        if has_vision(config):
            return ImageProcessor(settings, config), ""
        reason = ""
    except InputError:
        raise
    except Exception as error:  # its files are missing, or it needs a package, or it is of an unusual kind
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        reason = f"the image processor of {settings.name} cannot be loaded: {cause:.300}."
    if settings.images.processor:
        raise InputError(reason or f"{settings.name} reads only text. Remove this.", "model.images.processor")
    return None, reason


def choose_device(name: str) -> torch.device:
    gpus, has_mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    device = torch.device(name)
    if (device.type == "cuda" and (device.index or 0) >= gpus) or (device.type == "mps" and not has_mps):
        raise InputError(f"torch finds no {name} device here. Use auto or cpu.", "model.device")
    return device


def _stop_ids(name: str, config: Any) -> list[int]:
    try:
        ids = GenerationConfig.from_pretrained(name).eos_token_id
    except OSError:
        ids = getattr(config.get_text_config(), "eos_token_id", None)
    return [ids] if isinstance(ids, int) else list(ids or ())


def cannot_load(settings: Model, error: Exception) -> InputError:
    reason = str(error).strip().partition("\n")[0]
    return InputError(f"cannot load {settings.name}: {reason}", "model.name")
