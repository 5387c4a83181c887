"""The chunked scan and the decoding step, against the recurrence taken one token at a time."""

import random

import pytest
import torch

from sapwood.engine.recurrent.fused import random_inputs
from sapwood.engine.recurrent.mixers import MixerShape
from sapwood.engine.recurrent.scan import Sequences, chunked_scan, recurrent_step

CPU = torch.device("cpu")
RULES = pytest.mark.parametrize("is_delta_rule", [True, False], ids=["delta", "mamba2"])


def naive_scan(inputs, states, lengths):
    """Follow the papers' formulas, in float64."""
    query, key, value, dt, rate, beta = (None if tensor is None else tensor.double() for tensor in inputs)
    query, key = (x.repeat_interleave(len(rate) // key.shape[1], 1) for x in (query, key))
    if beta is not None:
        query = query / query.norm(dim=-1, keepdim=True) / key.shape[-1] ** 0.5
        key = key / key.norm(dim=-1, keepdim=True)
    outputs, finals = [], []
    for state, tokens in zip(states.double(), torch.arange(len(dt)).split(lengths), strict=True):
        for t in tokens.tolist():
            state = state * (dt[t] * rate).exp()[:, None, None]
            if beta is None:
                update = dt[t, :, None] * value[t]
            else:
                update = beta[t, :, None] * (value[t] - torch.einsum("hk,hkv->hv", key[t], state))
            state = state + key[t, :, :, None] * update[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", query[t], state))
        finals.append(state)
    return torch.stack(outputs).float(), torch.stack(finals).float()


@RULES
@pytest.mark.parametrize("lengths", [[1], [140, 64, 3], [30, 2, 1, 1, 1]], ids=str)
def test_the_chunked_scan_has_the_recurrences_outputs_states_and_gradients(lengths, is_delta_rule):
    inputs, states = random_inputs(MixerShape(0, 0, 2, 4, 6, 5, is_delta_rule), lengths, torch.float32, CPU)
    leaves = [tensor.requires_grad_() for tensor in (*inputs, states) if tensor is not None]
    results = []
    for output, final in (
        chunked_scan(inputs, states, Sequences(lengths, CPU)),
        naive_scan(inputs, states, lengths),
    ):
        results.append([output, final, *torch.autograd.grad(output.sin().sum() + final.cos().sum(), leaves)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


@RULES
def test_a_step_at_real_sizes_moves_states_between_slots(is_delta_rule):
    shape = MixerShape(0, 0, 8, 16, 128, 128, is_delta_rule)
    inputs, cache = random_inputs(shape, [1] * 5, torch.float32, CPU)
    cache = torch.cat([cache, torch.full_like(cache[:3], torch.nan)])
    sources, targets = torch.tensor([[0, 1, 0, 3, 0], [5, 1, 7, 3, 6]])
    expected, before = naive_scan(inputs, cache[sources], [1] * 5), cache.clone()
    output = recurrent_step(inputs, cache, sources, targets)
    torch.testing.assert_close((output, cache[targets]), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(cache[[0, 2, 4]], before[[0, 2, 4]])


def test_padding_at_most_doubles_the_tokens():
    for seed in range(50):
        rng = random.Random(seed)
        lengths = sorted(
            (int(rng.paretovariate(0.7)) % 999 + 1 for _ in range(rng.randint(1, 40))), reverse=True
        )
        assert len(Sequences(lengths, CPU).chunks.tokens) <= 2 * sum(lengths)
