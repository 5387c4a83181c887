"""Each C kernel against torch in float64, at ragged sizes, in each vector width and on several threads."""

import platform
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import silu

from sapwood.engine.cpu import native
from sapwood.engine.cpu.attention import NativeAttention, TreePaths
from sapwood.engine.cpu.head import NativeHead
from sapwood.engine.cpu.projection import NO_NORM, Heads, Norm, Projection
from sapwood.engine.model.adapter import ALL_ROWS, LoraAdapter

pytestmark = pytest.mark.skipif(native.library() is None, reason="needs a C compiler, on Linux")
IS_X86 = platform.machine() == "x86_64"


@pytest.fixture(
    autouse=True,
    params=[
        pytest.param(None, id="this CPU"),
        pytest.param(["-march=haswell"], id="AVX2", marks=pytest.mark.outside),
        pytest.param([], id="four lanes, as on Arm", marks=pytest.mark.outside),
    ][: 3 if IS_X86 else 1],
)
def instructions(request, monkeypatch):
    if request.param is not None:
        kernels = native.load(request.param)
        monkeypatch.setattr(native, "library", lambda: kernels)


@pytest.fixture
def rng(seed):
    """Seed torch, and give the kernels one to four threads."""
    before = torch.get_num_threads()
    torch.manual_seed(seed)
    torch.set_num_threads(1 + seed % 4)
    yield random.Random(seed)
    torch.set_num_threads(before)


def assert_close(actual, expected):
    for left, right in zip(actual, expected, strict=True):
        assert left.shape == right.shape
        assert (left - right).abs().max() <= 2e-5 * right.abs().max().clamp(min=1)


def doubled(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def rms_norm(x, norm):
    if norm.weight is None:
        return x
    return x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * norm.weight


def random_projection(rng):
    width, kind = rng.choice([1, 7, 32, 75, 800]), rng.choice(["plain", "norm", "swiglu"])
    sizes = [rng.choice([1, 9, 64, 150, 790]) for _ in range(rng.randint(1, 3))]
    layers = {str(n): nn.Linear(width, size, bias=rng.random() < 0.5) for n, size in enumerate(sizes)}
    norm = Norm(torch.randn(width), 0.1) if kind == "norm" else NO_NORM

    def plain(inputs, adapters):
        """Compute it with one adapter's scale and matrices for each row."""
        x = silu(inputs[:, :width]) * inputs[:, width:] if kind == "swiglu" else rms_norm(inputs, norm)
        outputs = []
        for name, layer in layers.items():
            output = x @ layer.weight.double().T + (0 if layer.bias is None else layer.bias)
            for span, adapter in adapters:
                if pair := adapter.layers.get(name):
                    output[span] += adapter.scale * x[span] @ pair[0].double().T @ pair[1].double().T
            outputs.append(output)
        return torch.cat(outputs, 1)

    def adapter():
        rank, names = rng.choice([1, 5, 16, 70]), rng.sample(sorted(layers), rng.randint(0, len(layers)))
        pairs = {
            x: (torch.randn(rank, width) / width, torch.randn(sizes[int(x)], rank)) for x in sorted(names)
        }
        return LoraAdapter(
            rank, 3.0, {name: tuple(x.requires_grad_() for x in p) for name, p in pairs.items()}
        )

    inputs = torch.randn(rng.choice([1, 5, 13, 100, 401]), 2 * width if kind == "swiglu" else width) * 2
    return Projection(layers, norm, kind == "swiglu"), plain, adapter, inputs


@pytest.mark.parametrize("seed", range(24))
def test_a_projection_gives_each_span_of_rows_its_own_adapter(rng):
    projection, plain, adapter, inputs = random_projection(rng)
    cuts = sorted(rng.randint(0, len(inputs)) for _ in range(3))
    spans = [(slice(0, cuts[0]), adapter()), (slice(cuts[1], cuts[2]), adapter())]
    residual = torch.randn(len(inputs), projection.outputs) if rng.random() < 0.5 else None
    actual = projection.forward(inputs, projection.updates(spans), residual)
    assert_close([actual], [plain(inputs.double(), spans) + (0 if residual is None else residual)])


@pytest.mark.parametrize("seed", range(24))
def test_a_projection_has_the_right_gradients_for_rows_of_a_table(rng):
    projection, plain, adapter, table = random_projection(rng)
    index = torch.randint(len(table), (len(table),)) if rng.random() < 0.5 else None
    spans, grad = [(ALL_ROWS, adapter())], torch.randn(len(table), projection.outputs)
    inputs = doubled(table if index is None else table[index])
    matrices = [matrix for pair in spans[0][1].layers.values() for matrix in pair]
    expected = torch.autograd.grad(plain(*inputs, spans), inputs + matrices, grad)
    assert_close(projection.backward(table, index, projection.updates(spans), grad), expected)


@pytest.mark.parametrize("seed", range(12))
def test_heads_are_normed_and_rotated_in_both_directions(rng):
    rows, dim, counts = rng.randint(1, 9), rng.choice([4, 20, 64]), (rng.choice([2, 6]), 2, 2)
    norms = [Norm(torch.randn(dim), 0.1) if rng.random() < 0.5 else NO_NORM for _ in range(2)]
    rotary, merged = rng.choice([0, dim // 2, dim]), torch.randn(rows, sum(counts) * dim, requires_grad=True)
    cos, sin = torch.randn(2, 1, rows, rotary)
    actual = Heads(*counts[:2], dim, *norms).split(merged, *((cos, sin) if rotary else (None, None)))
    expected = [*merged.double().view(1, rows, -1, dim).transpose(1, 2).split(counts, 1)]
    for number, norm in enumerate(norms):
        low, high, rest = rms_norm(expected[number], norm).tensor_split([rotary // 2, rotary], -1)
        rotated = torch.cat([low, high], -1) * cos + torch.cat([-high, low], -1) * sin
        expected[number] = torch.cat([rotated, rest], -1)
    assert_close(actual, expected)
    grads = [torch.randn(part.shape) for part in actual]
    assert_close(*(torch.autograd.grad(parts, merged, grads) for parts in (actual, expected)))


@pytest.mark.parametrize("seed", range(32))
def test_attention_on_a_random_tree_equals_a_dense_mask(rng):
    longest, paths, counts, slots = rng.choice([1, 4, 130]), [np.arange(rng.randint(0, 120))], [], 120
    for _ in range(rng.randint(1, 25 if longest < 100 else 4)):
        parent, count = rng.choice(paths), rng.randint(1, longest)
        paths.append(np.concatenate([parent[: rng.randint(0, len(parent))], slots + np.arange(count)]))
        counts, slots = [*counts, count], slots + count
    order = np.array(rng.sample(range(slots), slots))
    paths, window, cap = [order[x] for x in paths[1:]], rng.choice([None, 1, 37]), rng.choice([None, 2.0])
    group, dim, value_dim = rng.choice([1, 3, 21]), rng.choice([6, 32]), rng.choice([5, 80])
    shapes = (sum(counts), 2, group, dim), (slots, 2, dim), (slots, 2, value_dim), (2, group)
    inputs = [torch.randn(shape) for shape in shapes]
    has_sinks, mask = rng.random() < 0.5, torch.full((sum(counts), slots), -torch.inf)
    prefixes = (
        path[:end]
        for path, n in zip(paths, counts, strict=True)
        for end in range(len(path) - n + 1, len(path) + 1)
    )
    for row, prefix in zip(mask, prefixes, strict=True):
        row[prefix[-window:] if window else prefix] = 0

    query, key, value, sinks = doubled(*inputs)
    scores = torch.einsum("qhgd,khd->qhgk", query, key) * 0.7
    scores = (torch.tanh(scores / cap) * cap if cap else scores) + mask[:, None, None]
    logsumexp = torch.logaddexp(scores.logsumexp(-1), sinks - (0 if has_sinks else 1e9))
    expected = torch.einsum("qhgk,khe->qhge", (scores - logsumexp[..., None]).exp(), value).flatten(1)

    layer, grad = NativeAttention(TreePaths(paths, counts), 0.7, window, cap), torch.randn(expected.shape)
    inputs[3] = inputs[3] if has_sinks else None
    results, count = layer.attend(*inputs), 4 if has_sinks else 3
    assert_close(results, [expected, logsumexp.flatten(1)])
    gradients = torch.autograd.grad(expected, [query, key, value, sinks][:count], grad)
    assert_close(layer.backward(grad, *inputs, *results)[:count], gradients)


@pytest.mark.parametrize("seed", range(12))
def test_the_head_has_the_right_logits_and_log_sum_exp_in_both_directions(rng):
    width = rng.choice([3, 64, 790])
    hidden = torch.randn(rng.choice([1, 17, 70, 400]), width, requires_grad=True)
    weight = torch.randn(rng.choice([1, 53, 1100]), width) * 4 / width**0.5
    head, logits = NativeHead(weight), hidden.double() @ weight.double().T
    for pair in ((head(hidden), logits), (head.logsumexp(hidden), logits.logsumexp(-1))):
        assert_close(pair[:1], pair[1:])
        grad = torch.randn(pair[0].shape)
        assert_close(*(torch.autograd.grad(result, hidden, grad, retain_graph=True) for result in pair))


def test_nan_is_not_lost():
    hidden = torch.tensor([[1.0, torch.nan], [1.0, 2.0]])
    assert NativeHead(torch.ones(40, 2)).logsumexp(hidden).isnan().tolist() == [True, False]
    layer, states = NativeAttention(TreePaths([np.arange(2)], [2]), 1, None, None), torch.ones(2, 1, 2)
    output, _ = layer.attend(hidden.view(2, 1, 1, 2), states, states, None)
    assert output.isnan().tolist() == [[True, True], [False, False]]


def test_a_slot_outside_the_keys_is_refused():
    layer, states = NativeAttention(TreePaths([np.array([0, 2])], [1]), 1, None, None), torch.ones(2, 1, 2)
    with pytest.raises(ValueError, match="do not fit"):
        layer.attend(torch.ones(1, 1, 1, 2), states, states, None)
