"""Log-probs and gradients the plain way: transformers' own eager code, with no sharing and no cache."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from sapwood.api.selftest.episodes import advantage_of
from sapwood.api.selftest.plan import LORA

AdapterWeights = Mapping[str, Sequence[Tensor]]
"""For each adapted layer, A [rank, in] and B [out, rank], or their gradients. Experts have one more axis."""
_SCALE = LORA["alpha"] / LORA["rank"]
_BATCH_SIZE = 4
_LOSS_SCALE = 1024.0  # float16 would round small gradients to 0


@dataclass(frozen=True)
class Outputs:
    """What one way of computing makes of some episodes. It is all on the CPU."""

    logprobs: Tensor
    """[episodes, reply tokens]"""
    gradients: AdapterWeights


def reply_logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    """Return the log-probs [B, R] of the last R of tokens [B, T], given the logits [B, R, V] before each."""
    replies = tokens[:, -logits.shape[1] :, None]
    return logits.float().log_softmax(-1).gather(-1, replies)[..., 0]


def plain_outputs(model: Any, weights: AdapterWeights, tokens: Tensor, reply_tokens: int) -> Outputs:
    """Compute the log-probs and the policy gradient of sequences [episodes, T] that end in their replies."""
    adapter = {
        name: [matrix.to(model.device, copy=True).requires_grad_() for matrix in pair]
        for name, pair in weights.items()
    }
    advantages = torch.tensor([*map(advantage_of, range(len(tokens)))], device=model.device)
    logprobs = []
    for batch, signs in zip(
        tokens.to(model.device).split(_BATCH_SIZE), advantages.split(_BATCH_SIZE), strict=True
    ):
        values = reply_logprobs(_logits(model, adapter, batch[:, :-1], reply_tokens), batch)
        (-(signs[:, None] * values).sum() * _LOSS_SCALE / (len(tokens) * reply_tokens)).backward()
        logprobs.append(values.detach().cpu())
    gradients = {name: [gradient_of(x) / _LOSS_SCALE for x in pair] for name, pair in adapter.items()}
    return Outputs(torch.cat(logprobs), gradients)


def gradient_of(matrix: Tensor) -> Tensor:
    """Take a matrix's gradient to the CPU, and clear it."""
    gradient, matrix.grad = matrix.grad, None
    return torch.zeros(matrix.shape) if gradient is None else gradient.cpu()


def _logits(model: Any, adapter: AdapterWeights, tokens: Tensor, count: int) -> Tensor:
    """Run the model with LoRA as PEFT does: beside a linear layer, and merged into a tensor of experts."""
    merged = {}
    with ExitStack() as hooks:
        for name, (a, b) in adapter.items():
            if a.ndim == 2:
                hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(_add_lora, a, b)))
                continue
            weight, update = model.get_parameter(name), _SCALE * b @ a
            is_transposed = model.get_submodule(name.rpartition(".")[0]).is_transposed
            merged[name] = (weight + (update.mT if is_transposed else update)).to(weight.dtype)
        options = {"input_ids": tokens, "logits_to_keep": count, "use_cache": False}
        logits: Tensor = torch.func.functional_call(model, merged, (), options).logits
    return logits


def _add_lora(a: Tensor, b: Tensor, _: torch.nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + _SCALE * linear(linear(inputs[0], a.to(output.dtype)), b.to(output.dtype))
