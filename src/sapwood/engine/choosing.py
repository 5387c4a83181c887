"""Drawing tokens so that a request's draw does not depend on what else is in the batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from sapwood.contracts.sampling import SampleRequest, Token

_BUCKET = 256
_COLDEST = 1e-30  # below this, logits over the temperature overflow


@dataclass(frozen=True)
class Draw:
    request: SampleRequest
    row: int
    noise: np.random.Generator
    version: int = 0
    allowed: NDArray[np.bool_] | None = None
    """[V]: what the request's grammar allows next."""

    @property
    def is_cut(self) -> bool:
        return self.request.top_p < 1 or self.request.top_k is not None


def choose_tokens(logits: Tensor, draws: Sequence[Draw], temperature: float) -> list[Token]:
    """A token for each draw, from its row of logits [R, V]."""
    index = torch.tensor([draw.row for draw in draws], device=logits.device)
    logits = logits if temperature in (0, 1) else logits / max(temperature, _COLDEST)
    if any(draw.is_cut or draw.allowed is not None for draw in draws):
        # Draws that share a row may not share a grammar, so each gets a copy.
        logits, index = logits[index], torch.arange(len(draws), device=logits.device)
        for row, draw in enumerate(draws):
            if draw.allowed is not None:
                logits[row].masked_fill_(torch.from_numpy(~draw.allowed).to(logits.device), -torch.inf)
    logprobs = among = logits.log_softmax(-1)
    if any(draw.is_cut for draw in draws):
        rows = zip(logprobs, draws, strict=True)
        among = torch.stack([_cut(row, draw.request) if draw.is_cut else row for row, draw in rows])
    ids = _gumbel_max(among, index, draws) if temperature else among.argmax(-1)[index]
    chosen = zip(draws, index.tolist(), ids.tolist(), logprobs[index, ids].tolist(), strict=True)
    return [
        Token(id, logprob, draw.version, top=_top(logprobs[row], draw.request.top_logprobs))
        if draw.request.top_logprobs
        else Token(id, logprob, draw.version)
        for draw, row, id, logprob in chosen
    ]


def _gumbel_max(logprobs: Tensor, index: Tensor, draws: Sequence[Draw]) -> Tensor:
    """The largest of log-prob plus Gumbel noise is an exact draw, and all but blind to rounding.

    A draw by cumulative sums is not. Drawing a bucket and then a token in it takes hundreds of numbers
    instead of V.
    """
    spare = -logprobs.shape[1] % _BUCKET
    buckets = (pad(logprobs, (0, spare), value=-torch.inf) if spare else logprobs).unflatten(1, (-1, _BUCKET))
    count = buckets.shape[1]
    drawn = np.stack([draw.noise.gumbel(size=count + _BUCKET) for draw in draws]).astype(np.float32)
    outer, inner = torch.from_numpy(drawn).to(logprobs.device).split([count, _BUCKET], dim=1)
    bucket = (buckets.exp().sum(-1).log()[index] + outer).argmax(-1)
    ids: Tensor = bucket * _BUCKET + (buckets[index, bucket] + inner).argmax(-1)
    return ids


def _cut(logprobs: Tensor, request: SampleRequest) -> Tensor:
    """[V], with only the likeliest `top_k` left, and of those the fewest that hold `top_p` of their mass."""
    size = len(logprobs)
    if request.top_k:
        values, ids = logprobs.topk(min(request.top_k, size))
        chances = values.softmax(-1)
    else:
        # All the tokens under this bound together hold less than 1 - top_p, so they need no sorting.
        values, ids = logprobs.topk(max(int((logprobs >= math.log((1 - request.top_p) / size)).sum()), 1))
        chances = values.exp()
    kept = 1 + int((chances.cumsum(-1) < request.top_p).sum()) if request.top_p < 1 else size
    return torch.full_like(logprobs, -torch.inf).index_copy_(0, ids[:kept], values[:kept])


def _top(logprobs: Tensor, count: int) -> tuple[tuple[int, float], ...]:
    values, ids = logprobs.topk(min(count, len(logprobs)))
    return tuple(pair for pair in zip(ids.tolist(), values.tolist(), strict=True) if pair[1] > -math.inf)
