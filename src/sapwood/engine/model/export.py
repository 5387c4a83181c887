"""Exporting trained weights in the forms that PEFT and transformers, or llama.cpp and Ollama, load."""

import json
import logging
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from gguf import MODEL_ARCH
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sapwood.config.model import ModelSettings
from sapwood.config.rollout import SamplingSettings
from sapwood.core.episodes import Call
from sapwood.core.errors import InputError
from sapwood.engine.model import adapter_files, quantization
from sapwood.engine.model.adapter import LoraAdapter
from sapwood.engine.model.experts import expert_weights
from sapwood.engine.model.files import ModelFiles, base_stop_ids, has_vision, open_model
from sapwood.engine.model.gguf.architectures import architecture_of, context_length
from sapwood.engine.model.gguf.vocabulary import read_vocabulary
from sapwood.engine.model.gguf.writer import write_gguf
from sapwood.engine.model.lora import LoraLayers
from sapwood.engine.model.value_heads import warn_if_value_heads_unused
from sapwood.engine.model.weights import load_weights, text_decoder
from sapwood.gateway.templates.ollama.modelfile import modelfile

GGUF_FILE, MODELFILE = "model.gguf", "Modelfile"
_MODEL_FILES = ("config.json", "model*.safetensors", "model.safetensors.index.json")
log = logging.getLogger(__name__)


def write_export(
    settings: ModelSettings,
    weights: Path,
    folder: Path,
    merge: bool,
    sampling: SamplingSettings | None = None,
) -> None:
    """Write an adapter, a merged model or a fully fine-tuned one from `weights` into `folder`."""
    # A QLoRA adapter was trained on the rounded weights, so those are the ones that it is added to.
    changes = {"quantize": settings.quantize if merge else None, "device": "cpu", "dtype": "float32"}
    files = replace(open_model(settings.model_copy(update=changes)), sampling=sampling or SamplingSettings())
    warn_if_value_heads_unused(weights)
    if merge and settings.lora:
        # Also saved as float32: most of an adapter's updates are smaller than bfloat16 can tell apart.
        model = _unquantized(load_weights(files)).float()
        adapter = LoraLayers(model, text_decoder(model)).new_adapter(settings.lora, seed=0)
        adapter_files.load_adapter(adapter, weights)
        _merge(adapter, model)
        model.generation_config = files.generation_config()  # transformers refuses to save some bases' own
        model.save_pretrained(folder)
    elif settings.lora:
        _copy_adapter(files, weights, folder)
    else:
        for pattern in _MODEL_FILES:
            for file in weights.glob(pattern):
                shutil.copyfile(file, folder / file.name)
    files.save(folder)
    # safetensors makes files that only their owner can read, and a server often runs as someone else.
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "tokenizer_config.json", file)


def write_gguf_export(
    settings: ModelSettings,
    weights: Path,
    folder: Path,
    bits: int,
    sampling: SamplingSettings,
    calls: Sequence[Call] = (),
) -> None:
    """Write the trained model as a GGUF file, and a Modelfile for the tools in `calls`, into `folder`."""
    whole = {} if settings.lora else {"name": str(weights), "revision": None}
    files = open_model(settings.model_copy(update={"device": "cpu", "dtype": "float32"}))
    config = files.config.get_text_config()
    trains_head = bool(settings.lora and "lm_head" in (settings.lora.targets or ()))
    is_gemma4 = architecture_of(files.config, trains_head) == MODEL_ARCH.GEMMA4
    vocabulary = read_vocabulary(files.template, config.vocab_size)
    if is_gemma4:  # Ollama's renderer writes the BOS, as the template does
        vocabulary = replace(vocabulary, bos="")
    context, bos, lead = min(files.context, context_length(config)), vocabulary.bos, vocabulary.lead
    text = modelfile(
        GGUF_FILE, files.template, sampling, context, calls, bos=bos, lead=lead, is_gemma4=is_gemma4
    )
    (folder / MODELFILE).write_text(text, encoding="utf-8", newline="")
    warn_if_value_heads_unused(weights)
    if has_vision(files.config):
        log.warning("The GGUF file has only the text model, and takes no images.")
    # The weights stay as they are stored, and only one at a time is widened to have its update added.
    # Qwen3.5 has its dtype only in its text model's config.
    stored = str(files.config.dtype or config.dtype or "float32").removeprefix("torch.")
    loading = files.settings.model_copy(update=whole | ({} if settings.quantize else {"dtype": stored}))
    files = replace(files, settings=loading, sampling=sampling)
    model, adapter = _unquantized(load_weights(files)), None
    if settings.lora:
        adapter = LoraLayers(model, text_decoder(model)).new_adapter(settings.lora, seed=0)
        adapter_files.load_adapter(adapter, weights)
    write_gguf(folder / GGUF_FILE, files, vocabulary, model, adapter, bits)


def _copy_adapter(files: ModelFiles, weights: Path, folder: Path) -> None:
    """Copy an adapter, naming the base model where it is now."""
    shutil.copyfile(weights / adapter_files.WEIGHTS_FILE, folder / adapter_files.WEIGHTS_FILE)
    config = json.loads((weights / adapter_files.CONFIG_FILE).read_bytes())
    config |= {"base_model_name_or_path": files.settings.name, "revision": files.settings.revision}
    (folder / adapter_files.CONFIG_FILE).write_text(json.dumps(config, indent=2))
    if files.sampling.stop or {*files.template.turn_ends} - {*base_stop_ids(files.settings, files.config)}:
        log.warning(
            "The base model does not stop where this run does, and PEFT ignores an adapter's own settings. "
            "After loading it, set model.generation_config = GenerationConfig.from_pretrained(DIR), "
            "or export it with --merge."
        )


def _unquantized(model: PreTrainedModel) -> PreTrainedModel:
    quantization.dequantize_experts(model)
    try:
        return model.dequantize() if getattr(model, "is_quantized", False) else model
    except NotImplementedError:
        raise InputError(
            "the model is quantized in a way that cannot be undone. Leave out --merge."
        ) from None


@torch.no_grad()
def _merge(adapter: LoraAdapter, model: PreTrainedModel) -> None:
    head = model.get_output_embeddings()
    if adapter.head and head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(model.get_parameter(f"{adapter.head}.weight").clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    uses = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    for name, (a, b) in adapter.layers.items():
        if a.ndim == 3:
            owner, _, part = name.rpartition(".")
            expert_weights(model.get_submodule(owner))[part].baddbmm_(b, a, alpha=adapter.scale)
            continue
        weight = model.get_parameter(f"{name}.weight")
        if uses[id(weight)] > 1:
            raise InputError(f"{name} shares its weight with another layer. Export it without --merge.")
        rows_out = weight.T if isinstance(model.get_submodule(name), Conv1D) else weight
        rows_out.add_(b @ a, alpha=adapter.scale)
