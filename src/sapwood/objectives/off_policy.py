"""Learning from tokens that other weights sampled: importance weights, and score centering."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from sapwood.contracts.learning import LossInput, LossOutput

if TYPE_CHECKING:
    from torch import Tensor

Weighting = Callable[["Tensor"], "Tensor"]
"""From the log of the learner's chance over the sampler's, to a token's weight."""
_LEAST_TAIL = 1e-6  # less is float32's rounding


def unweighted(gap: Tensor) -> Tensor:
    return gap.new_ones(gap.shape)


def truncated(gap: Tensor, most: float) -> Tensor:
    return gap.exp().clamp(max=most)


def masked(gap: Tensor, least: float, most: float) -> Tensor:
    ratios = gap.exp()
    return ratios.masked_fill((ratios < least) | (ratios > most), 0)


def centered_loss(batch: LossInput, weigh: Weighting) -> LossOutput:
    """The weighted score, less its expectation under the sampler.

    Beyond its top tokens, the sampler is taken to be the learner rescaled. All the learner's scores have an
    expectation of zero, so that tail's share can be written with the top tokens alone.
    """
    top, sampler_top = batch.top_logprobs, batch.sampler_top_logprobs
    assert top is not None and sampler_top is not None
    is_filler = sampler_top.isinf()
    ours, theirs = top.detach().exp().masked_fill(is_filler, 0), sampler_top.exp()
    our_tail, their_tail = ((1 - it.sum(-1, keepdim=True)).clamp(min=_LEAST_TAIL) for it in (ours, theirs))
    tail_ratio = our_tail / their_tail
    head = theirs * weigh((top.detach() - sampler_top).masked_fill(is_filler, 0))
    expected = ((head - weigh(tail_ratio.log()) / tail_ratio * ours) * top).sum(-1)
    score = weigh(batch.logprobs.detach() - batch.sampler_logprobs) * batch.logprobs
    return LossOutput(-batch.advantages * (score - expected))
