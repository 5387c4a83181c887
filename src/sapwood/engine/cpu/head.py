"""A frozen LM head in C kernels, which need no packed copy of its weight, and no logits for a log-sum-exp."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sapwood.engine.cpu import native


class NativeHead:
    """The products of a frozen float32 weight [V, H] that has no bias."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def __call__(self, hidden: Tensor) -> Tensor:
        """Compute logits [R, V] from hidden states [R, H]."""
        return _Logits.apply(hidden, self._weight)  # type: ignore[no-any-return]

    def logsumexp(self, hidden: Tensor) -> Tensor:
        """Compute the log-sum-exp [R] of the logits of hidden states [R, H]."""
        needs_grad = hidden.requires_grad and torch.is_grad_enabled()
        return _LogSumExp.apply(hidden, self._weight, needs_grad)  # type: ignore[no-any-return]


class _Logits(torch.autograd.Function):
    """hidden @ weight.T."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.weight, logits = weight, hidden.new_empty(len(hidden), len(weight))
        native.call("head_logits", weight, hidden.contiguous(), logits, *_sizes(hidden, weight))
        return logits

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor) -> tuple[Tensor, None]:
        grad = grad_logits.new_empty(len(grad_logits), ctx.weight.shape[1])
        native.call("head_backward", ctx.weight, grad_logits.contiguous(), grad, *_sizes(grad, ctx.weight))
        return grad, None


class _LogSumExp(torch.autograd.Function):
    """The logits' log-sum-exp, whose gradient [R, H] is taken in the forward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, needs_grad: bool) -> Tensor:
        result, grad = hidden.new_empty(len(hidden)), hidden.new_empty(hidden.shape) if needs_grad else None
        native.call("head_logsumexp", weight, hidden.contiguous(), result, grad, *_sizes(hidden, weight))
        ctx.save_for_backward(grad)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return grad_output[:, None] * ctx.saved_tensors[0], None, None


def _sizes(hidden: Tensor, weight: Tensor) -> tuple[int, ...]:
    if hidden.shape[1:] != weight.shape[1:]:
        raise ValueError(f"Hidden states {[*hidden.shape]} do not fit an LM head {[*weight.shape]}.")
    return len(hidden), *weight.shape


def supports_native_head(weight: Tensor) -> bool:
    """Return whether the kernels take this weight, and have passed their check."""
    return native.takes(weight) and weight.is_contiguous() and _passes_check()


@cache
def _passes_check() -> bool:
    def results() -> Iterator[tuple[Tensor, Tensor]]:
        generator = torch.Generator().manual_seed(0)
        hidden, weight = (torch.randn(rows, 37, generator=generator) for rows in (70, 601))
        head, logits = NativeHead(weight), hidden.requires_grad_() @ weight.T
        for pair in ((head(hidden), logits), (head.logsumexp(hidden), logits.logsumexp(-1))):
            yield pair
            actual, expected = (
                torch.autograd.grad(x.square().sum(), hidden, retain_graph=True) for x in pair
            )
            yield actual[0], expected[0]

    return native.passes_check("the LM head", results)
