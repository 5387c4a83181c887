"""Tiny random vision-language models, and pictures for them."""

import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from support.scripted import byte_tokenizer

from sapwood.core.images import data_url
from sapwood.core.messages import image_part

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SOURCE = """\
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\\n' }}
    {%- if m.content is string %}{{ m.content }}{% else %}
        {%- for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt }}"""
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "pad_token_id": 0,
}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
    **{f"linear_{kind}_head_dim": 8 for kind in ("key", "value")},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
QWEN = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWENS = {
    "qwen2_5_vl": ({}, {"fullatt_block_indexes": [1], "window_size": 56}),
    "qwen3_vl": ({}, {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}),
    "qwen3_5": (HYBRID, {"num_position_embeddings": 16}),
    "qwen3_5_moe": (HYBRID | EXPERTS, {"num_position_embeddings": 16}),
}
SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
    "initializer_range": 0.15,
}


def picture(seed=0, size=(84, 56)):
    """Return an image of random pixels."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def file_of(image, format="PNG", **options):
    """Encode an image as a file's bytes."""
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def url(seed=0, size=(84, 56)):
    """Return a random image as a data URL."""
    return data_url(file_of(picture(seed, size)))


def user(*pieces):
    """Return a user's message of texts, and of images that are given as a seed or as a seed and a size."""
    parts = [
        {"type": "text", "text": piece}
        if isinstance(piece, str)
        else image_part(url(*piece) if isinstance(piece, tuple) else url(piece))
        for piece in pieces
    ]
    return {"role": "user", "content": parts}


def save_model(kind, folder):
    """Write a tiny random vision-language model and its processor into the folder."""
    build = _qwen if kind in QWENS else {"idefics3": _idefics, "gemma3": _gemma}[kind]
    tokenizer, options, text, processor = build(kind)
    text = {**TEXT, **text, "vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(kind, text_config={**text, "bos_token_id": None}, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if not weight.any():  # Gemma's projection begins as zeros, and would hide the picture
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def _tokenizer(image, controls, **names):
    controls = (*controls, "<|endoftext|>", "<|im_start|>", "<|im_end|>")
    return byte_tokenizer(SOURCE.replace("IMAGE", image), controls, pad_token="<|endoftext|>", **names)


def _qwen(kind):
    names = {
        "vision_start": "vision_start",
        "vision_end": "vision_end",
        "image": "image_pad",
        "video": "video_pad",
    }
    tokenizer = _tokenizer(
        "<|vision_start|><|image_pad|><|vision_end|>", [f"<|{name}|>" for name in names.values()]
    )
    ids = {
        f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>") for name, token in names.items()
    }
    text, vision = QWENS[kind]
    vision = {**QWEN, **vision, "patch_size": 14, "initializer_range": 0.15}
    sizes = {"patch_size": 14, "size": {"shortest_edge": 28 * 28, "longest_edge": 224 * 224}}
    processor = {
        "image_processor": {"image_processor_type": "Qwen2VLImageProcessor", **sizes},
        "video_processor": {"video_processor_type": "Qwen2VLVideoProcessor"},
    }
    return tokenizer, {"vision_config": vision, **ids}, {**text, "rope_parameters": ROPE}, processor


def _idefics(kind):
    tokenizer = _tokenizer("<image>", ["<image>", "<fake_token_around_image>", "<end_of_utterance>"])
    options = {"vision_config": SIGLIP, "image_token_id": tokenizer.convert_tokens_to_ids("<image>")}
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = {"image_processor": {"image_processor_type": "Idefics3ImageProcessor", **sizes}}
    return (
        tokenizer,
        {**options, "pad_token_id": 0},
        {"model_type": "llama"},
        {**processor, "image_seq_len": 4},
    )


def _gemma(kind):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<soft>"}
    tokenizer = _tokenizer("<start_of_image>", names.values(), extra_special_tokens=names)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    processor = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}}
    options = {"vision_config": SIGLIP, "mm_tokens_per_image": 4, **ids}
    return tokenizer, options, {}, {"image_processor": processor, "image_seq_length": 4}
