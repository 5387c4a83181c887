"""Opening a model's config, tokenizer and chat template, which show most mistakes before any weight loads."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from sapwood.config.model import ModelSettings
from sapwood.config.rollout import SamplingSettings
from sapwood.core.errors import InputError, InvalidRequestError
from sapwood.core.text_files import read_text
from sapwood.engine.model.image_processor import ImageProcessor
from sapwood.gateway.templates.chat_template import ChatTemplate
from sapwood.gateway.templates.export import with_preamble, without_preamble

_UNLIMITED_CONTEXT = 1 << 20
# Families whose activations exceed float16's range, by the start of their `model_type`.
_OVERFLOW_FLOAT16 = ("gemma", "glm4", "gpt_oss", "plamo")


@dataclass(frozen=True)
class ModelFiles:
    """All of a model but its weights: config, tokenizer, chat template, context length and device."""

    settings: ModelSettings
    config: Any
    tokenizer: Any
    template: ChatTemplate
    context: int
    device: torch.device
    processor: ImageProcessor | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)
    """The manifest's, laid over those that an exported template brought along."""
    sampling: SamplingSettings = field(default_factory=SamplingSettings)
    """How the run samples, which becomes the default of the models that it saves."""
    make_model: Callable[[torch.dtype], Any] | None = None
    """Makes a frozen model on the device, in place of reading weights, as the self-test does."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype to compute in."""
        return compute_dtype(self.settings, self.config, half_dtype(self.device))

    def save(self, folder: Path) -> None:
        """Write all that a model's folder needs besides its weights and config."""
        tokenizer, source = copy.deepcopy(self.tokenizer), self.tokenizer.chat_template
        tokenizer.chat_template = with_preamble(source, self.template.capabilities, self.template_variables)
        # Some servers stop only at the tokenizer's EOS. A template that writes it must keep the one it had.
        if self.template.turn_ends and "eos_token" not in str(source):
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(self.template.turn_ends[0])
        tokenizer.save_pretrained(folder)
        self.generation_config().save_pretrained(folder)
        if self.processor:
            self.processor.save(folder)

    def generation_config(self) -> Any:
        """Return the settings under which transformers samples and stops as the run does.

        The base model's own, such as a `top_p` or a repetition penalty, were never applied and are left out.
        """
        stop_ids = [*dict.fromkeys([*self.template.turn_ends, *sorted(self.template.stop_ids)])]
        temperature = self.sampling.temperature
        # Without a top_k, transformers takes the 50 likeliest tokens.
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        return GenerationConfig(
            bos_token_id=self.tokenizer.bos_token_id,
            pad_token_id=self.tokenizer.pad_token_id,
            eos_token_id=stop_ids or None,
            stop_strings=self.sampling.stop or None,
            written_by="sapwood",
            **sampling,
        )


def open_model(settings: ModelSettings) -> ModelFiles:
    """Read and check a model's small files. No weights are loaded."""
    transformers.logging.disable_progress_bar()
    device = choose_device(settings.device)
    try:
        name, revision = settings.name, settings.revision
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        is_causal = has_vision(config) or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if config.is_encoder_decoder or not is_causal:
            raise ValueError(f"it is a {config.model_type} model, not a causal language model")
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=revision, config=config, trust_remote_code=False
        )
    except (OSError, ValueError, TypeError) as error:
        raise load_error(settings, error) from None
    processor, no_images_reason = _open_processor(settings, config)
    if processor and processor.chat_template:  # the tokenizer's is often the language model's, without images
        tokenizer.chat_template = processor.chat_template
    if settings.chat_template:
        tokenizer.chat_template = read_text(Path(settings.chat_template), 1, "model.chat_template")
    if not tokenizer.chat_template:
        fix = "Choose an instruction-tuned model, or set model.chat_template to a Jinja file."
        raise InputError(f"{settings.name} has no chat template. {fix}", "model.name")
    tokenizer.chat_template, variables = without_preamble(tokenizer.chat_template)
    variables |= settings.chat_template_kwargs
    try:
        image_encoder = processor.image_encoder if processor else None
        template = ChatTemplate(tokenizer, base_stop_ids(settings, config), variables, image_encoder)
    except InvalidRequestError as error:
        raise InputError(str(error), "model.chat_template") from None
    if no_images_reason:
        template.refuse_images(no_images_reason)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED_CONTEXT
    if (settings.context or 0) > limit:
        raise InputError(f"{settings.context} is more than the model's {limit} positions.", "model.context")
    context = settings.context or limit
    return ModelFiles(settings, config, tokenizer, template, context, device, processor, variables)


def has_vision(config: Any) -> bool:
    """Return whether the config is that of a vision-language model."""
    return (
        hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )


def auto_class(config: Any) -> Any:
    """Return the transformers auto class that loads a model with this config."""
    if has_vision(config):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _open_processor(settings: ModelSettings, config: Any) -> tuple[ImageProcessor | None, str]:
    """Return the image processor, or else why a vision-language model has none and can read only text."""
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
    """Resolve `model.device`, and check that the device exists."""
    gpus, has_mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    device = torch.device(name)
    if (device.type == "cuda" and (device.index or 0) >= gpus) or (device.type == "mps" and not has_mps):
        raise InputError(f"torch finds no {name} device here. Use auto or cpu.", "model.device")
    return device


def half_dtype(device: torch.device) -> torch.dtype | None:
    """Return the half precision that the device is fast in, if there is one.

    Before Ampere, as on a T4, torch accepts bfloat16 but emulates it.
    """
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else None
    if device.type == "mps":
        return torch.bfloat16 if torch.backends.mps.is_macos_or_newer(14, 0) else torch.float16
    return None


def compute_dtype(settings: ModelSettings, config: Any, half: torch.dtype | None) -> torch.dtype:
    """Resolve `model.dtype` for a device whose fast half precision is `half`."""
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)  # type: ignore[no-any-return]
    overflows = half == torch.float16 and config.get_text_config().model_type.startswith(_OVERFLOW_FLOAT16)
    return torch.float32 if half is None or overflows else half


def base_stop_ids(settings: ModelSettings, config: Any) -> list[int]:
    """Return the tokens at which transformers stops the model as it is published."""
    revision = settings.revision or "main"
    try:
        ids = GenerationConfig.from_pretrained(settings.name, revision=revision).eos_token_id
    except OSError:
        ids = getattr(config.get_text_config(), "eos_token_id", None)
    return [ids] if isinstance(ids, int) else list(ids or ())


def load_error(settings: ModelSettings, error: Exception) -> InputError:
    """Return the InputError for a model that transformers failed to load."""
    reason = str(error).strip().partition("\n")[0]
    return InputError(f"cannot load {settings.name}: {reason}", "model.name")
