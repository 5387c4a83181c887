"""A Triton kernel for one decoding step of the recurrence, which reads each state once and writes it once."""

# ruff: noqa: ANN001, ANN201 (Triton reads a kernel's annotations)

import torch
import triton
import triton.language as tl
from torch import Tensor

from sapwood.engine.recurrent.scan import NORM_EPSILON, ScanInputs

_TILE_CELLS = 4096


@triton.jit  # type: ignore[untyped-decorator]
def step_kernel(  # type: ignore[no-untyped-def]
    queries, keys, values, log_decays, strengths, cache, sources, targets, outputs,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, IS_DELTA_RULE: tl.constexpr, EPSILON: tl.constexpr,
):  # fmt: skip
    """Update some columns of one head's state, for one sequence. No column depends on another."""
    token, head = tl.program_id(0), tl.program_id(1)
    rows, columns = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    key_offsets = (token * GROUPS + head // (HEADS // GROUPS)) * K + rows
    value_offsets = (token * HEADS + head) * V + columns
    query = tl.load(queries + key_offsets, rows < K, other=0.0).to(tl.float32)
    key = tl.load(keys + key_offsets, rows < K, other=0.0).to(tl.float32)
    update = tl.load(values + value_offsets, columns < V, other=0.0).to(tl.float32)

    tile = cache + (head * K + rows[:, None]) * V + columns[None, :]
    in_tile = (rows[:, None] < K) & (columns[None, :] < V)
    state = tl.load(tile + tl.load(sources + token) * (HEADS * K * V), in_tile, other=0.0)
    state *= tl.exp(tl.load(log_decays + token * HEADS + head))
    if IS_DELTA_RULE:
        query /= tl.sqrt((tl.sum(query * query) + EPSILON) * K)
        key /= tl.sqrt(tl.sum(key * key) + EPSILON)
        update -= tl.sum(key[:, None] * state, 0)
    update *= tl.load(strengths + token * HEADS + head).to(tl.float32)
    state += key[:, None] * update[None, :]
    tl.store(tile + tl.load(targets + token) * (HEADS * K * V), state, in_tile)
    tl.store(outputs + value_offsets, tl.sum(query[:, None] * state, 0), columns < V)


def kernel_constants(inputs: ScanInputs) -> dict[str, float]:
    """Return the constants for which the kernel is compiled."""
    heads, key_size, value_size = inputs.state_shape
    block_k = triton.next_power_of_2(key_size)
    return {
        "GROUPS": inputs.key.shape[1],
        "HEADS": heads,
        "K": key_size,
        "V": value_size,
        "BLOCK_K": block_k,
        "BLOCK_V": min(triton.next_power_of_2(value_size), max(_TILE_CELLS // block_k, 1)),
        "IS_DELTA_RULE": inputs.beta is not None,
        "EPSILON": NORM_EPSILON,
    }


def triton_step(inputs: ScanInputs, cache: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """Compute `recurrent_step`."""
    query, key, value, dt, rate, beta = inputs
    tensors = query, key, value, dt * rate, dt if beta is None else beta, cache, sources, targets
    outputs = torch.empty_like(value, memory_format=torch.contiguous_format)
    constants = kernel_constants(inputs)
    grid = *value.shape[:2], triton.cdiv(value.shape[2], constants["BLOCK_V"])
    with torch.cuda.device_of(cache):
        step_kernel[grid](*(tensor.contiguous() for tensor in tensors), outputs, **constants)
    return outputs
