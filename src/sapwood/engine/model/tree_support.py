"""Whether a model supports tree attention: decided from its config, and confirmed by a short comparison."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sapwood.core.errors import InputError
from sapwood.engine.attention.layout import BatchLayout, Segment
from sapwood.engine.attention.state_cache import INITIAL_STATE, NUM_RESERVED_STATES, StateBatch, StateCache
from sapwood.engine.attention.tree_attention import TREE_ATTENTION, AttentionLayerInfo, AttentionMetadata
from sapwood.engine.model.forward_context import ExpertRouting, ForwardContext
from sapwood.engine.model.lm_head import LMHead
from sapwood.engine.model.recurrent_layers import RecurrentLayers
from sapwood.engine.model.rounding import perturbed_embeddings, rounding_tolerance
from sapwood.engine.model.routing_replay import stack_routing
from sapwood.engine.recurrent.mixers import RecurrentBatch, find_mixers
from sapwood.engine.recurrent.sampling import SplitBatch

# Two sequences that share their first three tokens, as places in the flat tree.
_PATHS = np.array([[0, 1, 2, 3, 4, 5], [0, 1, 2, 6, 7, 8]])
_ATTENTION_KINDS = {"full_attention", "sliding_attention"}
# What hybrids' configs call their layers, in any supported release of transformers.
_HYBRID_KINDS = {"linear_attention", "mamba", "conv", "attention", "mlp", "moe"}


class TreeAttentionUnsupported(Exception):
    """Tree attention would give wrong results for this model. The message says why."""


@torch.no_grad()
def check_head(model: PreTrainedModel, decoder: PreTrainedModel, head: LMHead) -> Tensor:
    """Check that the chunked LM head gives the model's own logits on a probe, and return those [2, 6, V]."""
    outputs: list[Any] = []
    with decoder.register_forward_hook(lambda *call: outputs.append(call[2])):
        expected: Tensor = model(input_ids=_probe_tokens(model)[_PATHS], use_cache=False).logits.float()
    if not expected.isfinite().all():
        raise InputError("the outputs are not finite in it. Try bfloat16 or float32.", "model.dtype")
    if not outputs or _differ(head.logits(outputs[0][0].flatten(0, 1)).view(2, 6, -1), expected, model):
        reason = "computes its logits in a way that Sapwood does not know"
        raise InputError(f"{type(model).__name__} {reason}.", "model.name")
    return expected


@torch.no_grad()
def enable_tree_attention(
    model: PreTrainedModel,
    head: LMHead,
    context: int,
    expected: Tensor,
    recurrent: RecurrentLayers,
    routing: ExpertRouting | None,
) -> int:
    """Switch the decoder to tree attention, and return the KV cache's bytes for each token.

    If that fails, raise TreeAttentionUnsupported and leave the decoder as it was. `routing` has the experts
    that gave `expected`. They are replayed, since rounding could tip a router and so change a token's logits.
    """
    config = model.config.get_text_config()
    check_tree_support(model, config, context)
    before, chosen = model.config._attn_implementation, stack_routing(routing) if routing else None
    with ForwardContext(routing=routing and ExpertRouting(chosen)).activate():
        rounding_error = _rounding_error(model, head, expected)
    if chosen is not None:
        routing = ExpertRouting(chosen[np.unique(_PATHS, return_index=True)[1]])
    model.set_attn_implementation(TREE_ATTENTION)
    try:
        layout = BatchLayout([Segment(_PATHS[0], 6), Segment(_PATHS[1], 3)], model.device)
        inputs = {"input_ids": _probe_tokens(model)[None], "position_ids": layout.positions[None]}
        batches = [recurrent.batch(AttentionMetadata(layout))]
        if recurrent.state_bytes:
            batches.append(_sampled_probe(recurrent, layout))
        for batch in batches:
            attn_metadata = AttentionMetadata(layout)
            try:
                with ForwardContext(routing=routing, recurrent=batch).activate():
                    output = model(**inputs, attn_metadata=attn_metadata, use_cache=False)
            except Exception as error:
                raise TreeAttentionUnsupported(f"its attention cannot be replaced: {error}") from None
            hidden = output.last_hidden_state[0]
            if _differ(head.logits(hidden)[_PATHS], expected, model, rounding_error):
                raise TreeAttentionUnsupported("its outputs on a small tree differ from its own")
        _check_windows(config, attn_metadata.layers, context)
    except TreeAttentionUnsupported:
        model.set_attn_implementation(before)
        raise
    return sum(layer.bytes_per_token for layer in attn_metadata.layers) + int(hidden[0].nbytes)


def _sampled_probe(recurrent: RecurrentLayers, layout: BatchLayout) -> RecurrentBatch:
    """Return the probe's tree as a sampler's passes compute it: a prefill, a fork, and two more prefills."""
    cache, parts = StateCache(3, layout.device), []
    prefix, left, right = range(NUM_RESERVED_STATES, NUM_RESERVED_STATES + 3)
    for segments, *slots in (
        (_PATHS[:1, :3], [INITIAL_STATE], [prefix]),
        (_PATHS[:, 3:4], [prefix, prefix], [left, right]),
        (_PATHS[:, 4:], [left, right], [left, right]),
    ):
        sources, targets = torch.tensor(slots, device=layout.device)
        states = StateBatch(cache, sources, targets, [*map(len, segments)])
        batch = recurrent.batch(AttentionMetadata(layout, states=states))
        assert batch
        parts.append((batch, torch.tensor(segments.ravel(), device=layout.device)))
    return SplitBatch(parts, torch.cat([rows for _, rows in parts]).argsort())


def check_tree_support(model: PreTrainedModel, config: Any, context: int) -> None:
    """Raise for what a short comparison could miss, because it shows only in long sequences."""
    kinds = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_KINDS
    is_recurrent = getattr(model, "_is_stateful", False)
    if mixers := find_mixers(model):
        known = {child for mixer in mixers for child in mixer.children()}
        kinds -= _HYBRID_KINDS
        is_recurrent = any(isinstance(part, nn.Conv1d) and part not in known for part in model.modules())
    if kinds or is_recurrent:
        raise TreeAttentionUnsupported(f"it has {', '.join(sorted(kinds)) or 'recurrent'} layers")
    # Some hybrids use the interface without declaring it, which the comparison then shows.
    is_hybrid = mixers and any(type(part).__name__.endswith("Attention") for part in model.modules())
    if not (model.is_backend_compatible() or is_hybrid):
        raise TreeAttentionUnsupported("it does not use transformers' attention interface")
    if getattr(config, "attn_temperature_tuning", False) or getattr(config, "index_topk", None):
        raise TreeAttentionUnsupported("its attention depends on the length of the batch")
    if (switch := longrope_switch(config)) and context > switch:
        raise TreeAttentionUnsupported(
            f"its positions change past {switch} tokens; model.context={switch} avoids that"
        )


def longrope_switch(config: Any) -> int | None:
    """Return the length past which LongRoPE changes the positions of all tokens, if the model has it."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if settings.get("rope_type") == "longrope":
            return int(settings.get("original_max_position_embeddings", 1))
    return None


def _check_windows(config: Any, layers: list[AttentionLayerInfo], context: int) -> None:
    """Raise if the model puts its sliding window only into the mask, which tree attention does not use."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(layers)
    configured = [
        window if kind == "sliding_attention" else None for kind in kinds if kind in _ATTENTION_KINDS
    ]
    passed = [layer.window for layer in layers]
    has_window = any(size and size < context for size in (*configured, *passed))
    if has_window and configured != passed:
        raise TreeAttentionUnsupported("it does not tell its attention function about its sliding window")


def _probe_tokens(model: PreTrainedModel) -> Tensor:
    size: int = model.config.get_text_config().vocab_size
    return (torch.arange(9, device=model.device) * 7 + size // 3) % size


def _compute_dtype(model: PreTrainedModel, device: torch.device) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else model.dtype


def _rounding_error(model: PreTrainedModel, head: LMHead, expected: Tensor) -> float:
    """Return how much one more rounding changes the probe's logits [2, 6, V], in half precision."""
    if (dtype := _compute_dtype(model, expected.device)) == torch.float32:
        return 0.0
    with perturbed_embeddings(model, dtype):
        hidden = model(input_ids=_probe_tokens(model)[_PATHS], use_cache=False)[0]
    return _relative_error(head.logits(hidden.flatten(0, 1)).view_as(expected), expected)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = (logits - logits.mean(-1, keepdim=True) for logits in (actual, expected))
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def _differ(actual: Tensor, expected: Tensor, model: PreTrainedModel, rounding_error: float = 0.0) -> bool:
    if actual.shape != expected.shape:
        return True
    is_exact = _compute_dtype(model, actual.device) == torch.float32
    tolerance = 1e-3 if is_exact else rounding_tolerance(rounding_error)
    if actual.is_cuda and find_mixers(model):  # transformers may run Triton kernels, which multiply in TF32
        tolerance = max(tolerance, 0.02)
    return not _relative_error(actual, expected) <= tolerance
