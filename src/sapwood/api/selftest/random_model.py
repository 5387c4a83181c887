"""Models of a given shape with random weights, which are made on the device and never touch the disk."""

import copy
import string
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from sapwood.api.selftest.device import dtype_name
from sapwood.api.selftest.plan import LORA, SHAPES
from sapwood.api.selftest.trial import Trial
from sapwood.config.loading import load_manifest
from sapwood.engine.attention import checked_flex
from sapwood.engine.builder import Engine, start_engine
from sapwood.engine.model.files import open_model

_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# Byte-level tokenizers write a space and a newline as the last two.
PIECES = [*_CONTROLS, *string.ascii_lowercase, *string.digits, "Ġ", "Ċ"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As transformers initializes these, a sink takes no attention and a recurrent state is forgotten within a
# token or two, so that no check could see a fault in either. They get these means instead.
_MEANS = {"sinks": 4.0, "dt_bias": -5.0}


def make_config(shape: str, **changes: Any) -> Any:
    """Return the transformers config of one of `SHAPES`."""
    ids = {"bos_token_id": None, "pad_token_id": 0, "eos_token_id": 2}
    return transformers.AutoConfig.for_model(**{**SHAPES[shape].config, **ids, **changes})


def write_small_files(config: Any, folder: Path) -> None:
    """Write all of a model's folder but its weights: the config, and a tokenizer of single characters."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(PIECES)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(_CONTROLS)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=_CONTROLS[2], pad_token=_CONTROLS[0], chat_template=_CHAT_TEMPLATE
    ).save_pretrained(folder)
    config.save_pretrained(folder)


@torch.no_grad()
def make_model(config: Any, device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
    """Return a frozen transformers model, whose weights are the same whenever the arguments are."""
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype, **options)
    for name, weight in model.named_parameters():
        if (mean := _MEANS.get(name.rpartition(".")[2])) is not None:
            weight.normal_(mean)
    return model.eval().requires_grad_(False)


def count_parameters(config: Any) -> int:
    """Count a model's weights, without making them."""
    return int(make_model(config, torch.device("meta"), torch.float32).num_parameters())


def learner_attention() -> str:
    """Say which attention kernel the learner has used in this part. The log says why, if one gave way."""
    if not checked_flex.verdicts:
        return "blockwise attention (FlexAttention needs CUDA from Ampere on, Triton and a C compiler)"
    return "FlexAttention" if all(checked_flex.verdicts.values()) else "blockwise attention"


async def start_random_engine(trial: Trial, config: Any, dtype: torch.dtype) -> Engine:
    """Start the engine with its default settings, on `make_model`'s weights and an adapter that matters."""
    write_small_files(config, trial.folder)
    model = {"name": trial.folder, "device": trial.device_name, "dtype": dtype_name(dtype), "lora": LORA}
    manifest = load_manifest({"model": model, "tasks": {}, "reward": "unused:unused"})
    files = replace(open_model(manifest.model), make_model=partial(make_model, config, trial.device))
    engine = await start_engine(manifest, files)
    assert engine.learner.adapter
    with torch.no_grad():
        for _, b in engine.learner.adapter.layers.values():
            b.normal_(0, 0.02)  # it begins as zeros, with which any adapter would look right
    await engine.sampler.update_weights(engine.learner, 0)
    return engine
