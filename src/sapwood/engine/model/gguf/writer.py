"""Writing a GGUF file, one tensor at a time."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Quantization
from gguf import LlamaFileType
from torch import Tensor

from sapwood.core.errors import InputError
from sapwood.engine.model.adapter import LoraAdapter
from sapwood.engine.model.files import ModelFiles
from sapwood.engine.model.gguf.architectures import architecture_of, write_hyperparameters
from sapwood.engine.model.gguf.tensors import NamedTensor, convert_tensors
from sapwood.engine.model.gguf.vocabulary import GgufVocabulary, write_vocabulary
from sapwood.engine.model.weights import text_decoder
from sapwood.gateway.templates.export import for_llama_cpp

_FILE_TYPES = {32: LlamaFileType.ALL_F32, 16: LlamaFileType.MOSTLY_F16, 8: LlamaFileType.MOSTLY_Q8_0}
_Q8_BLOCK = 32
# llama.cpp computes with these only in float32.
_FLOAT32 = ("ffn_gate_inp.weight", "ssm_conv1d.weight")


def write_gguf(
    path: Path,
    files: ModelFiles,
    vocabulary: GgufVocabulary,
    model: Any,
    adapter: LoraAdapter | None = None,
    bits: int = 16,
) -> None:
    """Write the text model with the adapter added, and its tokenizer, template and sampling defaults."""
    architecture, config = architecture_of(files.config), files.config.get_text_config()
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(_FILE_TYPES[bits])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    write_hyperparameters(writer, config, architecture)
    write_vocabulary(writer, vocabulary, files.template)
    templates = for_llama_cpp(files.template, files.template_variables, vocabulary.lead)
    writer.add_chat_template([{"name": name, "template": source} for name, source in templates.items()])
    # The run sampled from the whole vocabulary, which llama.cpp would otherwise cut in three ways.
    writer.add_sampling_temp(files.sampling.temperature)
    writer.add_sampling_top_k(0)
    writer.add_sampling_top_p(1.0)
    writer.add_sampling_min_p(0.0)
    writer.add_sampling_penalty_repeat(1.0)

    def tensors(device: str) -> Iterator[NamedTensor]:
        return convert_tensors(_merged_weights(model, adapter, device), config, architecture)

    # The header lists every tensor, so a first pass finds their shapes without computing any.
    for name, tensor in tensors("meta"):
        kind = _quantization(name, tensor, bits)
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tensors("cpu"):
            kind = _quantization(name, tensor, bits)
            limit = torch.finfo(torch.float16 if kind == Quantization.F16 else torch.float32).max
            if not all(abs(extreme) <= limit for extreme in tensor.aminmax()):
                raise InputError(f"{name} has values that are not finite in {bits} bits.")
            writer.write_tensor_data(gguf.quantize(tensor.contiguous().numpy(), kind))
    finally:
        writer.close()


def _merged_weights(model: Any, adapter: LoraAdapter | None, device: str) -> Iterator[NamedTensor]:
    """Yield the text model's weights in float32 with the adapter added, and leave the model as it is."""
    decoder, head = text_decoder(model), model.get_output_embeddings()
    module_names = {module: name for name, module in model.named_modules()}
    updates: Mapping[str, tuple[Tensor, Tensor]] = adapter.layers if adapter else {}
    scalars = [pair for pair in decoder.named_buffers() if pair[0].endswith("layer_scalar")]  # Gemma 4's
    weights = [
        (f"model.{name}", f"{module_names[decoder]}.{name}", weight)
        for name, weight in (*decoder.named_parameters(), *scalars)
    ]
    if head.weight is not model.get_input_embeddings().weight or module_names[head] in updates:
        weights.append(("lm_head.weight", f"{module_names[head]}.weight", head.weight))
    for name, full_name, stored in weights:
        weight = stored.detach().to(device, torch.float32)
        if adapter and (update := updates.get(full_name.removesuffix(".weight"))):
            a, b = (factor.detach().to(device, torch.float32) for factor in update)
            weight = (b @ a).mul_(adapter.scale).add_(weight)
        yield name, weight


def _quantization(name: str, tensor: Tensor, bits: int) -> Quantization:
    if bits == 32 or tensor.ndim == 1 or name.endswith(_FLOAT32):
        return Quantization.F32
    return Quantization.Q8_0 if bits == 8 and tensor.shape[-1] % _Q8_BLOCK == 0 else Quantization.F16
