"""The Triton kernels of paged attention, which read keys and values in place through a table of slots.

The softmax is computed online, as in FlashAttention (Dao et al., 2022, https://arxiv.org/abs/2205.14135).
A decoding token's keys are split among several programs, whose results a second kernel combines, as in
Flash-Decoding (https://pytorch.org/blog/flash-decoding/).

Importing this module needs Triton.
"""
# Triton reads the annotations of a kernel's parameters, so its pointers and numbers have none.
# ruff: noqa: ANN001

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sapwood.engine.attention.paged import PagedInputs

_MIN_BLOCK = 16  # the least that a product takes along any axis
# A split has at least this many keys, so short sequences use few of theirs. There are always a few splits,
# or one long sequence would hold up a batch of short ones.
_MIN_SPLIT_KEYS, _MIN_SPLITS, _MAX_SPLITS, _WANTED_PROGRAMS = 512, 4, 64, 2048
# These begin at any address or are any number, and Triton would compile anew for each combination.
_UNALIGNED = ("slot_map", "rows", "positions", "table_width", "window")


@triton.jit(do_not_specialize=_UNALIGNED)  # type: ignore[untyped-decorator]
def _attend(  # type: ignore[no-untyped-def]
    query, key, value, output, log_totals, sinks, table, slot_map, rows, positions, tiles,
    table_width, window, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_KEY_DIM: tl.constexpr, BLOCK_VALUE_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCKS_PER_TILE: tl.constexpr,
    MIN_SPLIT_KEYS: tl.constexpr, IS_DECODE: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr, HAS_SINKS: tl.constexpr, HAS_SLOT_MAP: tl.constexpr,
) -> None:  # fmt: skip
    """Attend for one block of a tile's queries, one KV head and one split of the keys.

    A query is a token and one of the heads that share the KV head, so that these read their keys once.
    """
    tile, kv_head, split = tl.program_id(0) // BLOCKS_PER_TILE, tl.program_id(1), tl.program_id(2)
    if IS_DECODE:
        first_token, num_tokens = tile, 1
    else:
        first_token, num_tokens = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    first_query = tl.program_id(0) % BLOCKS_PER_TILE * BLOCK_QUERIES
    queries = first_query + tl.arange(0, BLOCK_QUERIES)
    offsets, heads = queries // GROUP, kv_head * GROUP + queries % GROUP
    is_query = offsets < num_tokens
    query_rows = (first_token + offsets).to(tl.int64) * (KV_HEADS * GROUP) + heads
    first_position = tl.load(positions + first_token).to(tl.int32)
    query_positions = first_position + offsets.to(tl.int32)
    path = table + tl.load(rows + first_token) * table_width

    start = tl.maximum(first_position + first_query // GROUP - window + 1, 0)
    end = first_position + tl.minimum((first_query + BLOCK_QUERIES - 1) // GROUP + 1, num_tokens).to(tl.int32)
    end = tl.where(first_query // GROUP < num_tokens, end, start)
    if IS_DECODE:
        keys_per_split = tl.maximum(tl.cdiv(end - start, tl.num_programs(2)), MIN_SPLIT_KEYS)
        start += split * keys_per_split
        end = tl.minimum(end, start + keys_per_split)

    key_dims, value_dims = tl.arange(0, BLOCK_KEY_DIM), tl.arange(0, BLOCK_VALUE_DIM)
    is_key_dim, is_value_dim = key_dims < KEY_DIM, value_dims < VALUE_DIM
    query_cells = query_rows[:, None] * KEY_DIM + key_dims[None, :]
    query_block = tl.load(query + query_cells, is_query[:, None] & is_key_dim[None, :], 0.0)
    # The running maximum starts finite, since a query may see none of a block's keys.
    maximum = tl.full([BLOCK_QUERIES], -1e30, tl.float32)
    total = tl.zeros([BLOCK_QUERIES], tl.float32)
    weighted = tl.zeros([BLOCK_QUERIES, BLOCK_VALUE_DIM], tl.float32)
    for block_start in range(start, end, BLOCK_KEYS):
        key_positions = block_start + tl.arange(0, BLOCK_KEYS)
        is_key = key_positions < end
        slots = tl.load(path + key_positions, is_key, 0)
        if HAS_SLOT_MAP:
            slots = tl.load(slot_map + slots, is_key, 0)
        key_rows = slots.to(tl.int64) * KV_HEADS + kv_head
        key_cells = key_rows[None, :] * KEY_DIM + key_dims[:, None]
        keys = tl.load(key + key_cells, is_key[None, :] & is_key_dim[:, None], 0.0)
        scores = tl.dot(query_block, keys, input_precision="ieee") * scale
        if HAS_SOFTCAP:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        distances = query_positions[:, None] - key_positions[None, :]
        scores = tl.where(is_key[None, :] & (distances >= 0) & (distances < window), scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        decay, weights = tl.exp(maximum - new_maximum), tl.exp(scores - new_maximum[:, None])
        value_cells = key_rows[:, None] * VALUE_DIM + value_dims[None, :]
        values = tl.load(value + value_cells, is_key[:, None] & is_value_dim[None, :], 0.0)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
        maximum, total = new_maximum, total * decay + tl.sum(weights, 1)

    if HAS_SINKS:  # a sink is one more key, whose value is zero
        sink = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32), float("-inf"))
        new_maximum = tl.maximum(maximum, sink)
        decay = tl.exp(maximum - new_maximum)
        weighted = weighted * decay[:, None]
        maximum, total = new_maximum, total * decay + tl.exp(sink - new_maximum)
    is_empty = total == 0
    total = tl.where(is_empty, 1.0, total)
    if IS_DECODE:
        query_rows = query_rows * tl.num_programs(2) + split
        tl.store(
            log_totals + query_rows, tl.where(is_empty, float("-inf"), maximum + tl.log(total)), is_query
        )
    output_cells = query_rows[:, None] * VALUE_DIM + value_dims[None, :]
    is_output = (is_query & ~is_empty)[:, None] & is_value_dim[None, :]
    tl.store(output + output_cells, (weighted / total[:, None]).to(output.dtype.element_ty), is_output)


@triton.jit  # type: ignore[untyped-decorator]
def _combine(  # type: ignore[no-untyped-def]
    parts, log_totals, output,
    SPLITS: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Average one query's splits, each by its share of the softmax's total."""
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_VALUE_DIM)
    splits = row * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + splits)
    is_stored = (logs != float("-inf"))[:, None] & (dims < VALUE_DIM)[None, :]
    values = tl.load(parts + splits[:, None] * VALUE_DIM + dims[None, :], is_stored, 0.0)
    weights = tl.exp(logs - tl.max(logs, 0))
    mean = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + row * VALUE_DIM + dims, mean.to(output.dtype.element_ty), dims < VALUE_DIM)


def paged_attention(inputs: PagedInputs) -> Tensor:
    """Compute attention [T, heads, E]. Nothing on the host depends on the lengths of the sequences."""
    query, value, num_decodes = inputs.query, inputs.value, inputs.num_decodes
    _, heads, _ = query.shape
    _, kv_heads, value_dim = value.shape
    output = value.new_empty(len(query), heads, value_dim)
    with torch.cuda.device_of(query):  # Triton launches on the current device
        if num_decodes:
            wanted = triton.next_power_of_2(triton.cdiv(_WANTED_PROGRAMS, num_decodes * kv_heads))
            splits = min(max(wanted, _MIN_SPLITS), _MAX_SPLITS)
            parts = value.new_empty(num_decodes, heads, splits, value_dim, dtype=torch.float32)
            log_totals = parts.new_empty(num_decodes, heads, splits)
            options = _launch(inputs, parts, log_totals, num_decodes, 1, splits)
            _combine[(num_decodes * heads,)](
                parts, log_totals, output, splits, value_dim, options["BLOCK_VALUE_DIM"]
            )
        if inputs.tiles is not None:
            _launch(inputs, output, output, len(inputs.tiles), inputs.tile_tokens, 1)
    return output


def _launch(
    inputs: PagedInputs, output: Tensor, log_totals: Tensor, num_tiles: int, tile_tokens: int, splits: int
) -> dict[str, Any]:
    """Launch the attention kernel, and return its compile-time options."""
    query, key, value, sinks, slot_map = inputs.query, inputs.key, inputs.value, inputs.sinks, inputs.slot_map
    kv_heads, group = key.shape[1], query.shape[1] // key.shape[1]
    dims = [max(triton.next_power_of_2(tensor.shape[2]), _MIN_BLOCK) for tensor in (key, value)]
    # The blocks fit in the 99 KB of shared memory that consumer cards have.
    head_bytes = max(dims) * key.dtype.itemsize
    block_keys = min(max(16384 // head_bytes, _MIN_BLOCK), 64)
    block_queries = _MIN_BLOCK if tile_tokens == 1 else block_keys
    options = {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "KEY_DIM": key.shape[2],
        "VALUE_DIM": value.shape[2],
        "BLOCK_KEY_DIM": dims[0],
        "BLOCK_VALUE_DIM": dims[1],
        "BLOCK_QUERIES": block_queries,
        "BLOCK_KEYS": block_keys,
        "BLOCKS_PER_TILE": triton.cdiv(tile_tokens * group, block_queries),
        "MIN_SPLIT_KEYS": _MIN_SPLIT_KEYS,
        "IS_DECODE": tile_tokens == 1,
        "HAS_SOFTCAP": bool(inputs.softcap),
        "HAS_SINKS": sinks is not None,
        "HAS_SLOT_MAP": slot_map is not None,
    }
    table = inputs.table
    tiles = None if tile_tokens == 1 else inputs.tiles  # so that decoding beside a prefill is the same kernel
    optional = [table if tensor is None else tensor for tensor in (sinks, slot_map, tiles)]
    _attend[num_tiles * options["BLOCKS_PER_TILE"], kv_heads, splits](
        *(query, key, value, output, log_totals, optional[0], table, optional[1]),
        *(inputs.rows, inputs.positions, optional[2], table.shape[1], inputs.window or 1 << 30),
        *(float(inputs.scale), float(inputs.softcap or 0)),
        **options,
        num_warps=4,
        num_stages=3 if head_bytes <= 512 else 1,
    )
    return options
