"""The experts' Triton kernels: interpreted against one product for each expert, and compiled for GPUs."""

import os
import random
import subprocess
import sys

import pytest
import torch

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.outside


def compare_on_random_groups():
    from sapwood.engine.model.experts import passes_check
    from sapwood.engine.model.grouped_kernel import grouped_mm

    assert passes_check(grouped_mm, torch.device("cpu"), torch.float16)
    for seed in range(8):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        sizes = [rng.choice([0, 0, 1, 5, 16, 17, 130]) for _ in range(rng.randint(0, 6))] + [1]
        rng.shuffle(sizes)
        inputs, outputs = rng.choice([4, 16, 50]), rng.choice([3, 32, 140])
        rows = torch.randn(sum(sizes), inputs, generator=generator, requires_grad=True)
        stored = torch.randn(
            len(sizes), *[(inputs, outputs), (outputs, inputs)][seed % 2], generator=generator
        )
        weights = stored.requires_grad_().mT if seed % 2 else stored.requires_grad_()
        actual = grouped_mm(rows, weights, torch.tensor(sizes).cumsum(0).int())
        expected = torch.cat([*map(torch.mm, rows.split(sizes), weights)])
        grad = torch.randn(expected.shape, generator=generator)
        results = ((each, *torch.autograd.grad(each, (rows, stored), grad)) for each in (actual, expected))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_kernels_equal_one_product_for_each_expert():
    """Triton chooses its interpreter when it is imported, so this needs a process of its own."""
    subprocess.run([sys.executable, __file__], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize(
    ("capability", "dtype", "rows_per_expert", "shared_bytes"),
    [
        (80, "bf16", 4, 99 << 10),
        (80, "bf16", 200, 99 << 10),
        (90, "bf16", 200, 227 << 10),
        (75, "fp16", 4, 64 << 10),
    ],
)
def test_the_kernels_compile_within_shared_memory(capability, dtype, rows_per_expert, shared_bytes):
    """The shapes are those of Qwen3-30B-A3B. Ampere's limit is that of its consumer cards."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from sapwood.engine.model import grouped_kernel

    sizes = grouped_kernel.tile_sizes(rows_per_expert, 2048, 1536, 2) | {"EXPERTS": 128, "in_stride": 1}
    for kernel in (grouped_kernel.grouped_product_kernel, grouped_kernel.weight_gradient_kernel):
        names = kernel.arg_names
        constants = {name: sizes[name] for name in names if name in sizes}
        signature = dict.fromkeys(names, "i32") | dict.fromkeys(names[:3], f"*{dtype}") | {"ends": "*i32"}
        # As at run time, where alignment lets Triton pipeline its loads, and so take more shared memory.
        aligned = {(at,): [["tt.divisibility", 16]] for at, name in enumerate(names) if name not in constants}
        source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert compiled.asm["cubin"] and compiled.metadata.shared <= shared_bytes


if __name__ == "__main__":
    compare_on_random_groups()
