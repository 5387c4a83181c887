"""The paged attention kernels: against dense attention on random trees, and compiled for real GPUs.

Without a GPU they run under Triton's interpreter, which is chosen at import and so needs a process.
"""

import os
import random
import subprocess
import sys

import pytest
import torch

from sapwood.engine.attention.paged import PagedInputs, gathered_attention

triton = pytest.importorskip("triton")
SHAPES = [(4, 2, 16, 16), (3, 3, 24, 8), (6, 1, 8, 40), (20, 1, 16, 16)]
"""Heads, KV heads, and the sizes of a key and of a value."""


def random_batch(seed, device, dtype):
    """Return the kernel's inputs for a random tree, and the slots that each query sees."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    heads, kv_heads, key_dim, value_dim = SHAPES[seed % len(SHAPES)]
    free, paths = rng.sample(range(1, 1500), 1499), [[]]
    for number in range(5):
        stem = rng.choice(paths)
        length = rng.randint(520, 600) if number == 0 and seed % 2 else rng.choice([1, 2, 30, 70])
        paths.append(stem[: rng.randint(0, len(stem))] + [free.pop() for _ in range(length)])
    paths, num_decodes, tile_tokens = paths[1:], rng.randint(0, 5), 8
    window = rng.choice([None, 1, 7, 100]) if seed > 1 else None
    table = torch.full((5, max(map(len, paths))), 1499, dtype=torch.int32)
    tokens, tiles = [], []
    for row, path in enumerate(paths):
        table[row, : len(path)] = torch.tensor(path)
        num_new = 1 if row < num_decodes else rng.randint(1, min(len(path), 12))
        if row >= num_decodes:
            tiles += [
                (len(tokens) + at, min(tile_tokens, num_new - at)) for at in range(0, num_new, tile_tokens)
            ]
        tokens += [(row, position) for position in range(len(path) - num_new, len(path))]
    slot_map = torch.randperm(1500, generator=generator).int() if window and seed % 3 else None
    seen = [torch.tensor(paths[row][: position + 1][-(window or 9999) :]) for row, position in tokens]
    seen = [slots if slot_map is None else slot_map[slots].long() for slots in seen]
    query = torch.randn(len(tokens), heads, key_dim, generator=generator)
    key, value = (torch.full((1500, kv_heads, dim), torch.nan) for dim in (key_dim, value_dim))
    for cache in (key, value):  # what no query may see stays NaN
        cache[torch.cat(seen).unique()] = torch.randn(
            cache[torch.cat(seen).unique()].shape, generator=generator
        )
    rows, positions = torch.tensor(tokens).T.contiguous()
    sinks = 2 * torch.randn(heads, generator=generator) if seed % 3 == 1 else None
    inputs = PagedInputs(
        *(tensor.to(dtype) for tensor in (query, key, value)),
        *(table, slot_map, rows, positions, num_decodes, torch.tensor(tiles) if tiles else None),
        *(rng.choice([0.3, 3.0]), window, rng.choice([None, 2.0]), sinks, tile_tokens),
    )
    return PagedInputs(*(x.to(device) if isinstance(x, torch.Tensor) else x for x in inputs)), seen


def dense_attention(inputs, seen):
    outputs, group = [], inputs.query.shape[1] // inputs.key.shape[1]
    for query, slots in zip(inputs.query.double(), seen, strict=True):
        keys, values = (cache[slots].double().repeat_interleave(group, 1) for cache in inputs[1:3])
        scores = (keys * query).sum(-1) * inputs.scale
        scores = inputs.softcap * torch.tanh(scores / inputs.softcap) if inputs.softcap else scores
        scores = scores if inputs.sinks is None else torch.cat([scores, inputs.sinks[None]])
        outputs.append((scores.softmax(0)[: len(slots), :, None] * values).sum(0))
    return torch.stack(outputs)


def check_random_trees(attention, device, seeds):
    for seed in seeds:
        # The interpreter has no bfloat16.
        half = torch.bfloat16 if device == "cuda" and torch.cuda.is_bf16_supported() else torch.float16
        dtype = half if seed % 5 == 4 else torch.float32
        inputs, seen = random_batch(seed, device, dtype)
        error = (attention(inputs) - dense_attention(inputs, seen)).abs().max()
        assert error < (2e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps), (seed, error)


def test_the_start_up_checks_reference_is_dense_attention():
    check_random_trees(gathered_attention, "cpu", range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("seeds", [(0, 5), pytest.param((5, 30), marks=pytest.mark.outside)])
def test_the_kernels_are_dense_attention_on_random_trees(seeds):
    if not torch.cuda.is_available():
        pytest.importorskip("triton", "3.9")  # 3.6's interpreter fails on loops with a recent numpy
    variables = os.environ if torch.cuda.is_available() else {**os.environ, "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, __file__, *map(str, seeds)], env=variables, check=True)


class Compiler:
    """Stands in for a kernel, and compiles each launch for a GPU in place of running it."""

    def __init__(self, kernel, capability, compiled):
        self.kernel, self.capability, self.compiled = kernel, capability, compiled

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, **named):
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import mangle_type

        options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
        values = dict(zip(self.kernel.arg_names, args, strict=False)) | named
        constants = {name: value for name, value in values.items() if name.isupper()}
        types = {
            name: "constexpr" if name in constants else mangle_type(values[name])
            for name in self.kernel.arg_names
        }
        # As at a real launch, where aligned pointers allow the pipelining that takes most shared memory.
        aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(types.values()) if "*" in kind}
        source = triton.compiler.ASTSource(self.kernel, types, constants, aligned)
        self.compiled.append(triton.compile(source, GPUTarget("cuda", self.capability, 32), options))


@pytest.mark.outside
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_dim", "value_dim", "dtype", "extras"),
    [
        pytest.param(32, 8, 128, 128, torch.bfloat16, False, id="Qwen3-8B"),
        pytest.param(64, 8, 64, 64, torch.bfloat16, True, id="gpt-oss"),
        pytest.param(16, 8, 256, 256, torch.bfloat16, True, id="Gemma-2-9B"),
        pytest.param(16, 16, 192, 128, torch.float16, False, id="DeepSeek-V2-Lite"),
        pytest.param(16, 8, 128, 128, torch.float32, False, id="Qwen3-1.7B"),
    ],
)
def test_the_kernels_compile_within_shared_memory(
    capability, heads, kv_heads, key_dim, value_dim, dtype, extras, monkeypatch
):
    from sapwood.engine.attention import paged_kernel

    compiled = []
    for name in ("_attend", "_combine"):
        monkeypatch.setattr(paged_kernel, name, Compiler(getattr(paged_kernel, name), capability, compiled))
    shapes = (heads, key_dim), (kv_heads, key_dim), (kv_heads, value_dim)
    table, indices = torch.zeros(2, 64, dtype=torch.int32), torch.zeros(4, 2, dtype=torch.int64)
    inputs = PagedInputs(
        *(torch.zeros(4, *shape, dtype=dtype) for shape in shapes),
        *(table, table[0] if extras else None, indices[0], indices[0], 2, indices, 0.1),
        *((128, 50.0, torch.zeros(heads, dtype=dtype)) if extras else (None, None, None)),
    )
    paged_kernel.paged_attention(inputs)
    print([kernel.metadata.shared for kernel in compiled])
    assert len(compiled) == 3 and all(kernel.asm["cubin"] for kernel in compiled)
    # An A100 has 163 KB and an H100 227 KB. Consumer cards run the code for sm_80, and have 99 KB.
    assert max(kernel.metadata.shared for kernel in compiled) <= {80: 99, 90: 227}[capability] * 1024


if __name__ == "__main__":
    from sapwood.engine.attention import paged_kernel

    if not torch.cuda.is_available():
        paged_kernel._MAX_SPLITS = 4  # the interpreter is slow, even for an empty split
    check_random_trees(
        paged_kernel.paged_attention,
        "cuda" if torch.cuda.is_available() else "cpu",
        range(*map(int, sys.argv[1:])),
    )
