"""Drawing tokens so that a request's draw does not depend on what else is in the batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_BUCKET = 256


def choose_tokens(
    logits: Tensor, rows: Sequence[int], noise: Sequence[np.random.Generator], temperature: float
) -> tuple[list[int], list[float]]:
    """For each i, a token from logits[rows[i]] and its log-prob, with noise[i]. logits is [R, V].

    The largest of log-prob plus Gumbel noise is an exact draw, and unlike a draw by cumulative sums it is all
    but blind to rounding. Drawing a bucket and then a token in it takes hundreds of numbers instead of V.
    """
    logprobs = (logits if temperature in (0, 1) else logits / temperature).log_softmax(-1)
    index = torch.tensor(rows, device=logits.device)
    if temperature == 0:
        tokens = logprobs.argmax(-1)[index]
    else:
        spare = -logits.shape[1] % _BUCKET
        buckets = (pad(logprobs, (0, spare), value=-torch.inf) if spare else logprobs).unflatten(
            1, (-1, _BUCKET)
        )
        count = buckets.shape[1]
        drawn = np.stack([source.gumbel(size=count + _BUCKET) for source in noise]).astype(np.float32)
        outer, inner = torch.from_numpy(drawn).to(logits.device).split([count, _BUCKET], dim=1)
        bucket = (buckets.exp().sum(-1).log()[index] + outer).argmax(-1)
        tokens = bucket * _BUCKET + (buckets[index, bucket] + inner).argmax(-1)
    return tokens.tolist(), logprobs[index, tokens].tolist()
