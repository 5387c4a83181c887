"""A distribution over any action: a categorical for each choice, and a Gaussian for each number."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

# Finite, so that an illegal action's share of an entropy is 0 and not NaN.
ILLEGAL = -1e9
LOG_STD = (-20, 2)
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


def legal(scores: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, scores, ILLEGAL)


def gumbel_like(scores: Tensor) -> Tensor:
    return -torch.empty_like(scores).exponential_().clamp_(min=1e-20).log_()


def squashed(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """A draw from the tanh of a Gaussian, and its log-density. outputs: [..., means + log deviations]."""
    mean, log_std = outputs.chunk(2, -1)
    log_std, noise = log_std.clamp(*LOG_STD), torch.randn_like(mean)
    raw = torch.addcmul(mean, log_std.exp(), noise)
    log_slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))  # of tanh, exact where it saturates
    return raw.tanh(), (-0.5 * noise.square() - _HALF_LOG_TAU - log_std - log_slope).sum(-1)


class Distribution:
    def __init__(self, outputs: Tensor, mask: Tensor | None, sizes: Sequence[int], log_std: Tensor) -> None:
        """outputs: [members, batch, options + numbers], logits first. log_std: [members, 1, numbers]."""
        options = sum(sizes)
        self._logits = () if mask is None else legal(outputs[..., :options], mask).split([*sizes], -1)
        self._mean = outputs[..., options:] if log_std.shape[-1] else None
        self._log_std = log_std

    def overshoot(self) -> Tensor | float:
        """How far the means lie beyond -1 and 1, squared, as [members, batch]."""
        return 0.0 if self._mean is None else (self._mean.abs() - 1).relu().square().sum(-1)

    def judge(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The actions' log-probs, and the entropy. Each is [members, batch]."""
        logprobs, entropies = [], []
        for number, logits in enumerate(self._logits):
            logs = logits.log_softmax(-1)
            logprobs.append(logs.gather(-1, actions[..., number, None].long()))
            entropies.append(-(logs.exp() * logs).sum(-1, keepdim=True))
        if self._mean is not None:
            distance = (actions[..., len(self._logits) :] - self._mean) * (-self._log_std).exp()
            logprobs.append(-0.5 * distance.square() - self._log_std - _HALF_LOG_TAU)
            entropies.append((self._log_std + 0.5 + _HALF_LOG_TAU).expand_as(distance))
        return torch.cat(logprobs, -1).sum(-1), torch.cat(entropies, -1).sum(-1)
