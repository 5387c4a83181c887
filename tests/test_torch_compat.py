"""Each private torch operator against the public way beside it, and the engine without any of them."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support.naive import assert_matches_reference
from support.tiny import make_engine, reference_of
from torch.nn.functional import linear

from sapwood import torch_compat

CPU = torch.device("cpu")
PACKAGE = Path(torch_compat.__file__).parent


@pytest.fixture
def replace_operators(monkeypatch):
    """Return a function that changes what the module finds under each name."""

    def forget():
        for function in vars(torch_compat).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()

    def replace(find):
        monkeypatch.setattr(torch_compat, "resolve_name", find)
        forget()

    yield replace
    forget()


def missing(name):
    raise AttributeError(name)


def different(name):
    """Return operators that accept the same calls as torch's, and do something else."""
    if name == "torch:ops.mkldnn":
        real = resolve_name(name)
        overloads = SimpleNamespace(
            default=lambda *args: real._linear_pointwise.default(*args).relu(),
            binary=real._linear_pointwise.binary,
        )
        reorder = real._reorder_linear_weight
        return SimpleNamespace(_reorder_linear_weight=reorder, _linear_pointwise=overloads)
    return lambda *args, **kwargs: None


@pytest.fixture(params=[resolve_name, missing, different], ids=["present", "missing", "different"])
def is_present(request, replace_operators):
    replace_operators(request.param)
    return request.param is resolve_name


def random_tensors(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def test_the_onednn_linear_layer_equals_torchs(is_present):
    assert torch_compat.has_onednn_linear() == (is_present and torch.backends.mkldnn.is_available())
    rows, weight, bias, plus = random_tensors((9, 40), (24, 40), (24,), (9, 24))
    packed = torch_compat.prepack_weight(weight, 32)
    expected = linear(rows, weight, bias)
    assert torch.equal(packed.to_dense(), weight)
    torch.testing.assert_close(torch_compat.onednn_linear(rows, packed, bias), expected)
    torch.testing.assert_close(torch_compat.onednn_linear(rows, weight, bias, plus), expected + plus)


def test_scaling_in_place_equals_a_loop(is_present):
    assert (torch_compat._foreach_mul() is not None) == is_present
    tensors = random_tensors((3, 4), (5,), ())
    expected = [tensor * 0.3 for tensor in tensors]
    torch_compat.scale_in_place(tensors, 0.3)
    torch.testing.assert_close(tensors, expected)


def test_the_adam_kernel_equals_torchs_optimizer(is_present):
    kernel = torch_compat.adam_kernel(CPU)
    assert (kernel is not torch_compat._public_adam) == is_present
    weight, *grads = random_tensors(*[(30,)] * 6)
    expected = weight.clone().requires_grad_()
    optimizer, moments = torch.optim.Adam([expected], lr=0.1), torch.zeros(2, 30)
    for step, grad in enumerate(grads, 1):
        kernel(weight, grad, *moments, torch.tensor(float(step)), 0.1)
        expected.grad = grad
        optimizer.step()
    torch.testing.assert_close(weight, expected.detach())


def test_the_grouped_product_equals_one_product_for_each_group(is_present):
    kernel = torch_compat.grouped_mm_kernel(CPU)
    assert (kernel is not None) == is_present
    if kernel:
        rows, weights = random_tensors((12, 8), (3, 16, 8))
        actual = kernel(rows, weights.mT, offs=torch.tensor([5, 5, 12], dtype=torch.int32))
        expected = torch.cat([linear(rows[:5], weights[0]), linear(rows[5:], weights[2])])
        torch.testing.assert_close(actual, expected)


def test_a_capability_that_torch_cannot_report_is_taken_to_be_absent(replace_operators, monkeypatch):
    replace_operators(lambda name: lambda: True)
    assert torch_compat.cpu_supports_half(torch.bfloat16) and torch_compat.has_triton()
    replace_operators(missing)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert not torch_compat.cpu_supports_half(torch.bfloat16) and not torch_compat.has_triton()


@pytest.mark.parametrize("is_public", [True, False])
def test_a_function_compiles_more_often_than_torchs_default_limit(is_public, monkeypatch):
    if not is_public:
        monkeypatch.setattr(torch_compat, "inspect", SimpleNamespace(signature=lambda _: inspect.Signature()))
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    double = torch_compat.compile_fullgraph(lambda tensor: tensor * 2, 16, backend=backend, dynamic=False)
    assert [int(double(torch.ones(size)).sum()) for size in range(1, 11)] == list(range(2, 21, 2))
    assert len(graphs) == 10


@pytest.mark.parametrize("find", [resolve_name, missing], ids=["present", "missing"])
def test_an_aborted_process_group_is_gone(find, replace_operators, tmp_path, monkeypatch):
    replace_operators(find)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    torch_compat.abort_process_group()
    assert not dist.is_initialized()


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_the_engine_has_the_right_gradients_without_any_private_operator(
    name, replace_operators, models, tmp_path, monkeypatch
):
    replace_operators(missing)
    monkeypatch.setattr("sapwood.engine.cpu.matmul._LARGE_CELLS", 0)
    monkeypatch.setattr(
        "sapwood.engine.model.experts.choose_kernel", lambda *_: torch_compat.grouped_mm_kernel(CPU)
    )
    engine = make_engine(models(name))
    assert engine.backbone.lora_layers.prepacked_output_width == 0
    assert_matches_reference(engine, reference_of(engine, models(name), tmp_path), [0])


@pytest.mark.outside
def test_nothing_private_is_looked_up_at_import():
    script = (
        "import sapwood.torch_compat as compat\n"
        "compat.resolve_name = lambda name: print(name)\n"
        "import sapwood.engine.builder, sapwood.classic.networks.optimizer\n"
        "print('imported')"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "imported\n"


def dotted_names(source):
    """Yield every dotted name that the code reads or imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.alias):
            yield node.name
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_no_other_module_names_anything_private_in_torch():
    private = re.compile(r"(torch|dist|nn)(\.\w+)*\._(?!_)|torch\.ops\b")
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py") if path.name != "torch_compat.py"}
    uses = [
        f"{path.relative_to(PACKAGE)}: {name}"
        for path, source in sources.items()
        if "torch" in source
        for name in dotted_names(source)
        if private.match(name)
    ]
    assert uses == []
