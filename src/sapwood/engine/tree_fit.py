"""Whether the tree path fits a model: decided from its config, and confirmed by a short comparison."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from sapwood.contracts.errors import InputError
from sapwood.engine.attention import TREE_ATTENTION, LayerSeen, TreePass
from sapwood.engine.head import Head
from sapwood.engine.layout import Chain, Layout

# Two sequences that share their first three tokens, as places in the flat tree.
_PATHS = np.array([[0, 1, 2, 3, 4, 5], [0, 1, 2, 6, 7, 8]])


class Misfit(Exception):
    pass


@torch.no_grad()
def check_head(model: PreTrainedModel, decoder: PreTrainedModel, head: Head) -> Tensor:
    """Returns the model's own logits [2, 6, V] for the probe, once the chunked head has given the same."""
    outputs: list[Any] = []
    with decoder.register_forward_hook(lambda *call: outputs.append(call[2])):
        expected: Tensor = model(input_ids=_tokens(model)[_PATHS], use_cache=False).logits.float()
    if not expected.isfinite().all():
        raise InputError(
            f"its outputs are not finite in {model.dtype}. Try bfloat16 or float32.", "model.dtype"
        )
    if not outputs or _differ(head.logits(outputs[0][0].flatten(0, 1)).view(2, 6, -1), expected, model):
        reason = "computes its logits in a way that Sapwood does not know"
        raise InputError(f"{type(model).__name__} {reason}.", "model.name")
    return expected


@torch.no_grad()
def switch_to_tree(model: PreTrainedModel, head: Head, context: int, expected: Tensor) -> int:
    """Returns the cache's bytes for each token, or raises Misfit and leaves the decoder as it was."""
    config = model.config.get_text_config()
    check_config(model, config, context)
    before = model.config._attn_implementation
    model.set_attn_implementation(TREE_ATTENTION)
    try:
        tree_pass = TreePass(Layout([Chain(_PATHS[0], 6), Chain(_PATHS[1], 3)], model.device))
        inputs = {"input_ids": _tokens(model)[None], "position_ids": tree_pass.layout.positions[None]}
        try:
            hidden = model(**inputs, tree_pass=tree_pass, use_cache=False).last_hidden_state[0]
        except Exception as error:
            raise Misfit(f"its attention cannot be replaced: {error}") from None
        if _differ(head.logits(hidden)[_PATHS], expected, model):
            raise Misfit("its outputs on a small tree differ from its own")
        _check_windows(config, tree_pass.layers, context)
    except Misfit:
        model.set_attn_implementation(before)
        raise
    return sum(layer.bytes_per_token for layer in tree_pass.layers) + int(hidden[0].nbytes)


def check_config(model: PreTrainedModel, config: Any, context: int) -> None:
    """Finds what a short comparison could miss, because it shows only in long sequences."""
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds or getattr(model, "_is_stateful", False):
        raise Misfit(f"it has {', '.join(sorted(kinds)) or 'recurrent'} layers")
    if not model.is_backend_compatible():
        raise Misfit("it does not use transformers' attention interface")
    if getattr(config, "attn_temperature_tuning", False) or getattr(config, "index_topk", None):
        raise Misfit("its attention depends on the length of the batch")
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(it for it in rope.values() if isinstance(it, dict))):
        switch = settings.get("original_max_position_embeddings", 0)
        if settings.get("rope_type") == "longrope" and context > switch:
            raise Misfit(f"its positions change past {switch} tokens; model.context={switch} avoids that")


def _check_windows(config: Any, layers: list[LayerSeen], context: int) -> None:
    """Some models put their window only into the mask, which the tree path does not use."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(layers)
    wanted = [window if kind == "sliding_attention" else None for kind in kinds]
    told = [layer.window for layer in layers]
    if {(min(it or context, context)) for it in (*wanted, *told)} != {context} and wanted != told:
        raise Misfit("it does not tell its attention function about its sliding window")


def _tokens(model: PreTrainedModel) -> Tensor:
    size: int = model.config.get_text_config().vocab_size
    return (torch.arange(9, device=model.device) * 7 + size // 3) % size


def _differ(found: Tensor, expected: Tensor, model: PreTrainedModel) -> bool:
    if found.shape != expected.shape:
        return True
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
    found, expected = (logits - logits.mean(-1, keepdim=True) for logits in (found, expected))
    return not (found - expected).norm() <= tolerance * expected.norm()
