"""Triton kernels that multiply each expert's rows by that expert's matrix, with no read from the device.

torch's `grouped_mm` does that only in bfloat16 on Hopper and data-center Blackwell. Elsewhere it copies the
groups' sizes to the host, and launches one product for each.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit  # type: ignore[untyped-decorator]
def grouped_product_kernel(
    rows: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    ends: tl.tensor,
    num_experts: tl.tensor,
    expert_stride: tl.tensor,
    in_stride: tl.tensor,
    out_stride: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    """Compute one tile of outputs [R, OUT]. Each expert's rows are cut into tiles of their own."""
    every = tl.arange(0, EXPERTS)
    stops = tl.load(ends + every, every < num_experts, 0)
    starts = tl.load(ends + every - 1, (every > 0) & (every < num_experts), 0)
    tiles = (stops - starts + BLOCK_ROWS - 1) // BLOCK_ROWS
    tile_stops = tl.cumsum(tiles, 0)
    tile = tl.program_id(0)
    expert = tl.sum((tile_stops <= tile).to(tl.int32))
    if expert < num_experts:  # the grid has room for the most tiles that any routing needs
        first = tl.sum(tl.where(every == expert, starts + (tile - tile_stops + tiles) * BLOCK_ROWS, 0))
        row = (first + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
        is_row = row < tl.load(ends + expert)
        column = tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
        matrix = weights + expert.to(tl.int64) * expert_stride + column * out_stride
        total = tl.zeros((BLOCK_ROWS, BLOCK_OUT), tl.float32)
        for offset in range(0, IN, BLOCK_IN):
            inner = offset + tl.arange(0, BLOCK_IN)
            left = tl.load(rows + row * IN + inner[None, :], is_row & (inner[None, :] < IN), 0.0)
            right = tl.load(matrix + inner[:, None] * in_stride, (inner[:, None] < IN) & (column < OUT), 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(outputs + row * OUT + column, total.to(outputs.dtype.element_ty), is_row & (column < OUT))


@triton.jit  # type: ignore[untyped-decorator]
def weight_gradient_kernel(
    rows: tl.tensor,
    grad_outputs: tl.tensor,
    grad_weights: tl.tensor,
    ends: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    """Compute one tile of one expert's gradient [OUT, IN], as a sum over that expert's rows."""
    expert = tl.program_id(2)
    first, stop = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    inner = tl.program_id(0) * BLOCK_IN + tl.arange(0, BLOCK_IN)[None, :]
    column = tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[:, None]
    total = tl.zeros((BLOCK_OUT, BLOCK_IN), tl.float32)
    while first < stop:
        row = (first + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
        left = tl.load(
            grad_outputs + row[None, :] * OUT + column, (row[None, :] < stop) & (column < OUT), 0.0
        )
        right = tl.load(rows + row[:, None] * IN + inner, (row[:, None] < stop) & (inner < IN), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        first += BLOCK_ROWS
    target = grad_weights + (expert.to(tl.int64) * OUT + column) * IN + inner
    tl.store(target, total.to(grad_weights.dtype.element_ty), (column < OUT) & (inner < IN))


def tile_sizes(rows_per_expert: float, inputs: int, outputs: int, itemsize: int) -> dict[str, int]:
    """Return the kernels' constant sizes. Decoding gives an expert few rows, and so takes short tiles."""
    return {
        "IN": inputs,
        "OUT": outputs,
        "BLOCK_ROWS": 16 if rows_per_expert <= 16 else 64,
        "BLOCK_IN": min(max(triton.next_power_of_2(inputs), 16), 128 // itemsize),
        "BLOCK_OUT": min(max(triton.next_power_of_2(outputs), 16), 128),
    }


def grouped_mm(rows: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """Multiply rows [R, in] by weights [experts, in, out], where `offs` [experts] ends each one's rows."""
    return _GroupedProduct.apply(rows.contiguous(), weights, offs)  # type: ignore[no-any-return]


def _multiply(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    count, inputs, width = weights.shape
    sizes, outputs = (
        tile_sizes(len(rows) / count, inputs, width, rows.itemsize),
        rows.new_empty(len(rows), width),
    )
    num_tiles = min(len(rows) // sizes["BLOCK_ROWS"] + count, len(rows))
    grouped_product_kernel[num_tiles, triton.cdiv(width, sizes["BLOCK_OUT"])](
        rows, weights, outputs, ends, count, *weights.stride(), EXPERTS=triton.next_power_of_2(count), **sizes
    )
    return outputs


class _GroupedProduct(torch.autograd.Function):
    """`grouped_mm` and its backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights, ends)
        return _multiply(rows, weights, ends)

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (rows, weights, ends), grad_outputs = ctx.saved_tensors, grad_outputs.contiguous()
        grad_rows = _multiply(grad_outputs, weights.mT, ends) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return grad_rows, None, None
        count, inputs, width = weights.shape
        sizes = tile_sizes(len(rows) / count, inputs, width, rows.itemsize)
        grad_weights = weights.new_empty(count, width, inputs)
        grid = triton.cdiv(inputs, sizes["BLOCK_IN"]), triton.cdiv(width, sizes["BLOCK_OUT"]), count
        weight_gradient_kernel[grid](rows, grad_outputs, grad_weights, ends, **sizes)
        return grad_rows, grad_weights.mT, None
