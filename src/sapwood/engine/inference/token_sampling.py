"""Sampling tokens from logits, so that a request's token does not depend on what else is in the batch.

On an accelerator, nothing here waits for the device, and no shape depends on the logits.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from sapwood.core.sampling import SampleRequest
from sapwood.engine.transfers import to_device

_BUCKET = 256
_MIN_TEMPERATURE = 1e-30  # below this, logits over the temperature overflow
# Where sorting too much of a row costs more than a call for each row does, and reading a count is free.
_TOPK_PER_ROW_DEVICES = {"cpu"}
# SplitMix64's constants (Steele et al., 2014, https://doi.org/10.1145/2660193.2660195), as signed numbers.
_GAMMA, _MIX_1, _MIX_2 = (x - 2**64 for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_Integers = TypeVar("_Integers", Tensor, NDArray[np.int64])
TopLogprobs = tuple[tuple[int, float], ...]


class SamplingInput(NamedTuple):
    """What sampling needs of one sequence: its request, its row of logits, and its place in the reply."""

    request: SampleRequest
    row: int
    position: int
    """How many tokens the reply has so far. With the request's seed, this decides the noise."""
    allowed: NDArray[np.uint8] | None = None
    """What the request's grammar allows next, at a bit for each token, lowest bit first."""


def sample_tokens(logits: Tensor, inputs: Sequence[SamplingInput], temperature: float) -> list[Tensor]:
    """Sample a token for each input, from its row of logits [R, V].

    Returns their ids [N] and log-probs [N]. If any input asks for top log-probs, the likeliest ids [N, K] and
    their log-probs [N, K] follow, for `top_logprobs` to read.
    """
    requests, rows, positions, masks = zip(*inputs, strict=True)
    is_narrowed = any(request.top_p < 1 or request.top_k is not None for request in requests)
    has_grammar = any(mask is not None for mask in masks)
    seeds = np.array([request.seed % 2**64 for request in requests], dtype=np.uint64).view(np.int64)
    keys = _mix(_mix(seeds) + np.array(positions, dtype=np.int64) * _GAMMA)
    index, keys_there = to_device(np.stack([np.array(rows, dtype=np.int64), keys]), logits.device)
    logits = logits if temperature in (0, 1) else logits / max(temperature, _MIN_TEMPERATURE)
    if is_narrowed or has_grammar:
        # Sequences that share a row may not share a grammar, so each gets a copy.
        logits, index = logits.index_select(0, index), torch.arange(len(inputs), device=logits.device)
    if has_grammar:
        _apply_grammar_masks(logits, masks)
    candidates = logprobs = logits.log_softmax(-1)
    if is_narrowed:
        candidates = _apply_top_k_top_p(logprobs, requests, out=logits)  # the copy is no longer needed
    ids = _gumbel_max(candidates, index, keys_there) if temperature else candidates.argmax(-1)[index]
    sampled = [ids, logprobs[index, ids]]
    if num_top := max(request.top_logprobs for request in requests):
        top = logprobs.topk(min(num_top, logprobs.shape[1]))
        sampled += top.indices[index], top.values[index]
    return sampled


def top_logprobs(ids: NDArray[Any], logprobs: NDArray[Any], count: int) -> TopLogprobs:
    """Pair one input's likeliest ids [K] and log-probs [K], without those that its grammar forbids."""
    pairs = zip(ids[:count].tolist(), logprobs[:count].tolist(), strict=True)
    return tuple(pair for pair in pairs if pair[1] > -math.inf)


def _apply_grammar_masks(logits: Tensor, masks: Sequence[NDArray[np.uint8] | None]) -> None:
    """Set to -inf the logits [N, V] of the tokens that each row's mask forbids."""
    everything = np.full(math.ceil(logits.shape[1] / 8), 255, dtype=np.uint8)
    bits = to_device(np.stack([everything if mask is None else mask for mask in masks]), logits.device)
    each_bit = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    is_forbidden = (bits[..., None] & each_bit).logical_not().flatten(1)
    logits.masked_fill_(is_forbidden[:, : logits.shape[1]], -torch.inf)


def _mix(state: _Integers) -> _Integers:
    """Apply SplitMix64's output function. The masks make the signed shifts logical ones."""
    state = (state ^ (state >> 30) & (1 << 34) - 1) * _MIX_1
    state = (state ^ (state >> 27) & (1 << 37) - 1) * _MIX_2
    return state ^ (state >> 31) & (1 << 33) - 1


@cache
def _counters(count: int, device: torch.device) -> Tensor:
    return to_device(np.arange(1, count + 1, dtype=np.int64) * _GAMMA, device)


def gumbel_noise(keys: Tensor, count: int) -> Tensor:
    """Make standard Gumbel noise [N, count] from keys [N] alone, which is the same on every device."""
    bits = _mix(keys[:, None] + _counters(count, keys.device)) & (1 << 63) - 1
    # A float32 is finest near 0, so that end makes the large values, on which unlikely tokens depend.
    uniform = (bits.float() * 2.0**-63).clamp_(2.0**-64, 1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _gumbel_max(logprobs: Tensor, index: Tensor, keys: Tensor) -> Tensor:
    """Sample with the Gumbel-max trick, which is exact and all but blind to rounding.

    Sampling by cumulative sums is not. Drawing a bucket and then a token in it takes hundreds of random
    numbers instead of V.
    """
    size = min(_BUCKET, logprobs.shape[1])
    if padding := -logprobs.shape[1] % size:
        logprobs = pad(logprobs, (0, padding), value=-torch.inf)
    buckets = torch.unflatten(logprobs, 1, (-1, size))
    count = buckets.shape[1]
    outer, inner = gumbel_noise(keys, count + size).split([count, size], dim=1)
    bucket = (buckets.exp().sum(-1).log()[index] + outer).argmax(-1)
    ids: Tensor = bucket * size + (buckets[index, bucket] + inner).argmax(-1)
    return ids


def _apply_top_k_top_p(logprobs: Tensor, requests: Sequence[SampleRequest], out: Tensor) -> Tensor:
    """Write to `out` the log-probs [N, V] with -inf for all that top-k, and then top-p, leave out."""
    vocab_size = logprobs.shape[1]
    widths = [min(request.top_k or vocab_size, vocab_size) for request in requests]
    if logprobs.device.type not in _TOPK_PER_ROW_DEVICES:
        return _narrow(logprobs, requests, widths, out)
    groups = defaultdict(list)
    for row, request in enumerate(requests):
        if request.top_k is None and request.top_p < 1:
            # All the tokens under this bound together hold less than 1 - top_p, so they need no sorting.
            bound = math.log((1 - request.top_p) / vocab_size)
            widths[row] = max(int((logprobs[row] >= bound).count_nonzero()), 1)
        if request.top_k is None and request.top_p == 1:
            out[row] = logprobs[row]
        else:
            groups[widths[row]].append(row)
    for width, rows in groups.items():
        part = logprobs[rows]
        out[rows] = _narrow(part, [requests[row] for row in rows], [width] * len(rows), part)
    return out


def _narrow(logprobs: Tensor, requests: Sequence[SampleRequest], widths: list[int], out: Tensor) -> Tensor:
    """Keep, of each row's `widths` likeliest tokens, those within its top-p. `out` may be `logprobs`."""
    limits = [
        (width, request.top_p if request.top_p < 1 else math.inf, request.top_k is not None)
        for request, width in zip(requests, widths, strict=True)
    ]
    width, top_p, has_top_k = to_device(np.array(limits, dtype=np.float32), logprobs.device).split(1, dim=1)
    values, ids = logprobs.topk(max(widths))
    values.masked_fill_(torch.arange(max(widths), device=logprobs.device) >= width, -torch.inf)
    cumulative = values.exp().cumsum(-1)
    mass = torch.where(has_top_k > 0, top_p * cumulative[:, -1:], top_p)  # of what top-k has left
    values[:, 1:].masked_fill_(cumulative[:, :-1] >= mass, -torch.inf)
    return out.fill_(-torch.inf).scatter_(1, ids, values)
