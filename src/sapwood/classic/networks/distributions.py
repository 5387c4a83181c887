"""A distribution over any action: a categorical for each choice, and a Gaussian for each number."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sapwood.classic.envs.actions import Actions

# Finite, so that an illegal action's share of an entropy is 0 and not NaN.
ILLEGAL = -1e9
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


def legal(scores: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, scores, ILLEGAL)


def gumbel_like(scores: Tensor) -> Tensor:
    return -torch.empty_like(scores).exponential_().clamp_(min=1e-20).log_()


def at_random(actions: Actions, seen: Mapping[str, Tensor]) -> Tensor:
    """Legal actions, all equally likely. A number without bounds lies between -1 and 1."""
    vector = seen["vector"]
    parts = [torch.rand(*vector.shape[:2], actions.continuous, device=vector.device) * 2 - 1]
    if actions.sizes:
        scores = legal(torch.rand_like(seen["mask"], dtype=torch.float32), seen["mask"])
        parts[:0] = [it.argmax(-1, keepdim=True).float() for it in scores.split(actions.sizes, -1)]
    return torch.cat(parts, -1)


def strayed(chosen: Tensor, actions: Actions, seen: Mapping[str, Tensor], chance: Tensor | float) -> Tensor:
    """chosen: [members, lanes, width]. By that chance, each gives way to a random one."""
    strays = torch.rand_like(chosen[..., 0]) < chance
    return torch.where(strays[..., None], at_random(actions, seen), chosen) if strays.any() else chosen


def squashed(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """A draw from the tanh of a Gaussian, and its log-density. outputs: [..., means + log deviations]."""
    mean, log_std = outputs.chunk(2, -1)
    log_std, noise = log_std.clamp(-20, 2), torch.randn_like(mean)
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

    def draw(self, deterministic: bool) -> Tensor:
        """[members, batch, width]."""
        scores = self._logits if deterministic else [it + gumbel_like(it) for it in self._logits]
        parts = [it.argmax(-1, keepdim=True).float() for it in scores]
        if (mean := self._mean) is not None:
            parts.append(mean if deterministic else mean + self._log_std.exp() * torch.randn_like(mean))
        return torch.cat(parts, -1)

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
