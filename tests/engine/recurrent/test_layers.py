"""Hybrids' recurrent layers on the tree path, against transformers' own."""

import random

import numpy as np
import pytest
import torch
from support.naive import assert_matches_reference
from support.tiny import VOCABULARY, make_engine, reference_of

from sapwood.engine.attention.kv_cache import KVCache
from sapwood.engine.attention.layout import BatchLayout, Segment
from sapwood.engine.attention.state_cache import INITIAL_STATE, StateBatch, StateCache
from sapwood.engine.model.adapter import spans_for_all_rows
from sapwood.engine.model.forward_context import ForwardContext


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h", "hybrid"])
def test_passes_through_the_state_cache_give_the_models_own_logits(name, models, tmp_path):
    engine = make_engine(models(name), attention="tree")
    backbone, reference = engine.backbone, reference_of(engine, models(name), tmp_path)
    rng, kv_cache, cache = random.Random(0), KVCache(1000), StateCache(40, backbone.device)
    context = ForwardContext(spans_for_all_rows(engine.learner.adapter))
    stored = [([], [], INITIAL_STATE)]
    for lengths in ([2, 70], [1, 1, 1], [1, 5, 1, 2], [3, 9, 2], [1]):
        parents = rng.choices(stored[-4:], k=len(lengths))
        ends = [
            (
                ids + rng.choices(range(VOCABULARY), k=n),
                slots + [kv_cache.allocate() for _ in range(n)],
                target,
            )
            for target, ((ids, slots, _), n) in enumerate(zip(parents, lengths, strict=True), len(stored) + 1)
        ]
        stored += ends
        tokens = [id for (ids, *_), n in zip(ends, lengths, strict=True) for id in ids[-n:]]
        segments = [Segment(np.array(slots), n) for (_, slots, _), n in zip(ends, lengths, strict=True)]
        states = StateBatch(
            cache, *(torch.tensor([end[2] for end in side]) for side in (parents, ends)), lengths
        )
        with torch.inference_mode():
            hidden = backbone.forward_tree(
                tokens, BatchLayout(segments, backbone.device), (), context, kv_cache, states
            )
            for (ids, *_), rows in zip(ends, hidden.split(lengths), strict=True):
                expected = reference(torch.tensor([ids])).logits[0, -len(rows) :]
                torch.testing.assert_close(backbone.head.logits(rows), expected, atol=1e-4, rtol=1e-4)
    assert backbone.state_bytes == sum(tensor[0].nbytes for tensor in cache._tensors.values())


@pytest.mark.parametrize("lora", [{"rank": 4, "alpha": 8}, None], ids=["lora", "full"])
@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h", "hybrid"])
def test_gradients_on_random_trees_are_the_models_own(name, lora, models, tmp_path):
    engine = make_engine(models(name), lora=lora, attention="tree", checkpointing=not lora)
    assert_matches_reference(engine, reference_of(engine, models(name), tmp_path), [0])
