"""Matrix products of half-precision operands with float32 results, as a GPU's tensor cores give them."""

import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)


def half_linear(rows: Tensor, weight: Tensor, half_weight: Tensor) -> Tensor:
    """Compute rows [R, H] @ weight [V, H].T in float32, from both rounded to the dtype of `half_weight`.

    `half_weight` is the rounded weight, and `weight` only receives the gradient.
    """
    return _HalfLinear.apply(rows, weight, half_weight)  # type: ignore[no-any-return]


def _product(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out_dtype=torch.float32)


class _HalfLinear(torch.autograd.Function):
    """`half_linear` and its backward pass, since torch has no derivative for a product with `out_dtype`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, half_weight: Tensor) -> Tensor:
        half_rows = rows.to(half_weight.dtype)
        ctx.save_for_backward(half_rows, half_weight)
        return _product(half_rows, half_weight.T)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        rows, weight = ctx.saved_tensors
        # The likeliest token's share stays in float32. A log-prob's gradient has the factor 1 - p, of which
        # nothing would be left if a p near 1 were rounded.
        rest = grad_output.to(weight.dtype)
        columns = rest.abs().argmax(-1, keepdim=True)
        largest, rest = grad_output.gather(-1, columns), rest.scatter_(-1, columns, 0)
        grad_rows = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_rows = _product(rest, weight) + largest * weight[columns[:, 0]]
        if ctx.needs_input_grad[1]:
            grad_weight = _product(rest.T, rows).index_put_((columns[:, 0],), largest * rows, accumulate=True)
        return grad_rows, grad_weight, None


@cache
def supports_half_linear(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether `half_linear` and its gradients equal float32's on a small example."""
    if dtype == torch.float32:
        return False
    # Whole numbers that a half holds exactly, with sums that it does not.
    generator = torch.Generator().manual_seed(0)
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            rows, weight, grad = (
                torch.randint(-99, 100, shape, generator=generator).float()
                for shape in ((5, 64), (40, 64), (5, 40))
            )
            expected = rows @ weight.T, grad @ weight, grad.T @ rows
            inputs = [tensor.to(device).requires_grad_() for tensor in (rows, weight)]
            output = half_linear(inputs[0], inputs[1], inputs[1].detach().to(dtype))
            actual = output, *torch.autograd.grad(output, inputs, grad.to(device))
        if all(torch.equal(ours.cpu(), exact) for ours, exact in zip(actual, expected, strict=True)):
            return True
        reason = "it gives other results"
    except Exception as error:
        reason = str(error).partition("\n")[0]
    if device.type == "cuda":  # torch has no such product elsewhere
        log.warning("The LM head computes in float32, since the %s product is unusable: %s", dtype, reason)
    return False
