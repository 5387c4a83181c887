"""Tree attention by blocks and by FlexAttention, against attention under a dense mask."""

import random
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex
from torch.utils.checkpoint import checkpoint

from sapwood.engine.attention import checked_flex, flex
from sapwood.engine.attention.kv_cache import KVCache
from sapwood.engine.attention.layout import BatchLayout, Segment
from sapwood.engine.attention.tree_attention import AttentionMetadata, tree_attention
from sapwood.engine.cpu import matmul

pytestmark = pytest.mark.usefixtures("without_c_kernels")
CPU = torch.device("cpu")
KINDS = {
    "plain": {},
    "window": {"sliding_window": 150},
    "softcap": {"softcap": 0.7},
    "sinks": {"sinks": True, "sliding_window": 9},
}


def random_tree(seed, segments, longest):
    """In no order, so a segment may come before the one that it grows from."""
    rng, paths, count = random.Random(seed), [], 0
    for _ in range(segments):
        earlier, new = rng.choice(paths)[0] if paths else [], rng.randint(1, longest)
        shared = rng.choice([len(earlier), rng.randint(0, len(earlier))])
        paths.append((earlier[:shared] + list(range(count, count + new)), new))
        count += new
    if seed % 2:
        rng.shuffle(paths)
    rows = np.argsort([node for path, new in paths for node in path[-new:]])
    return [Segment(rows[path], new) for path, new in paths]


def dense_mask(segments, window, length=0):
    mask = np.eye(length or sum(segment.num_new for segment in segments), dtype=bool)
    for segment in segments:
        for end in range(len(segment.path) - segment.num_new, len(segment.path)):
            mask[segment.path[end], segment.path[: end + 1][-(window or 0) :]] = True
    return torch.from_numpy(mask)


def operands(segments, sinks=False, widths=(24, 16), device=CPU, dtype=torch.float32, **_):
    """Query, key and value, with two heads to a key, and perhaps sinks."""
    tokens, generator = sum(segment.num_new for segment in segments), torch.Generator().manual_seed(0)
    shapes = [(1, 4, tokens, widths[0]), (1, 2, tokens, widths[0]), (1, 2, tokens, widths[1]), (4,)]
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes[: 3 + sinks]]


def dense_attention(
    segments, query, key, value, s_aux=None, *, sliding_window=None, softcap=None, sinks=False
):
    key, value = (qkv.double().repeat_interleave(2, dim=1) for qkv in (key, value))
    scores = query.double() @ key.mT * 0.3
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    scores = scores.masked_fill(~dense_mask(segments, sliding_window), -torch.inf)
    if sinks:
        scores = torch.cat([scores, s_aux.double().view(1, 4, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    return (scores.softmax(-1)[..., : key.shape[2]] @ value).transpose(1, 2)


def attend(attn_metadata, query, key, value, s_aux=None, **options):
    inputs = None, query, key, value, None
    return tree_attention(*inputs, attn_metadata=attn_metadata, scaling=0.3, s_aux=s_aux, **options)[0]


def with_gradients(function, inputs):
    inputs = [qkv.detach().requires_grad_() for qkv in inputs]
    output = function(*inputs)
    grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, *torch.autograd.grad(output, inputs, grad_output.to(output))


def assert_near(actual, expected, tolerance):
    for one, other in zip(actual, expected, strict=True):
        assert one.shape == other.shape
        assert (one.double() - other.double()).norm() <= tolerance * other.double().norm()


@pytest.fixture
def uncompiled(monkeypatch):
    """torch's reference for the kernel, which reads the mask's function and not its lists of tiles."""
    monkeypatch.setattr(torch_flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    monkeypatch.setattr(flex, "_compiled", lambda: flex._kernel)
    monkeypatch.setattr(flex, "can_compile", lambda device: True)
    monkeypatch.setattr(checked_flex, "_TRIALS", ())


@pytest.fixture(autouse=True)
def forget_verdicts(monkeypatch):
    monkeypatch.setattr(checked_flex, "verdicts", {})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision_is_right_in_both_directions(kind, dtype, tolerance, autocast):
    segments, options = random_tree(1, 5, 20), KINDS[kind]
    inputs = operands(segments, **options, dtype=dtype)
    if autocast:
        inputs = [qkv if number == 2 else qkv.float() for number, qkv in enumerate(inputs)]
    with torch.autocast("cpu", dtype, enabled=autocast):
        actual = with_gradients(
            lambda *qkv: attend(AttentionMetadata(BatchLayout(segments, CPU)), *qkv, **options), inputs
        )
    assert actual[0].dtype == dtype
    assert_near(
        actual, with_gradients(lambda *qkv: dense_attention(segments, *qkv, **options), inputs), tolerance
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("large", [0, 2**62], ids=["oneDNN", "batched"])
def test_large_blocks_are_right_in_both_directions(kind, large, monkeypatch):
    monkeypatch.setattr(matmul, "_LARGE_CELLS", large)
    segments, options = random_tree(3, 6, 250), KINDS[kind]
    inputs = operands(segments, **options)
    actual = with_gradients(
        lambda *qkv: attend(AttentionMetadata(BatchLayout(segments, CPU)), *qkv, **options), inputs
    )
    assert_near(actual, with_gradients(lambda *qkv: dense_attention(segments, *qkv, **options), inputs), 1e-5)


@pytest.mark.parametrize("autocast", [True, False])
def test_scores_beyond_float16_have_the_right_gradients(autocast):
    segments = random_tree(1, 5, 20)
    query, key, value = inputs = operands(segments, dtype=torch.float16)
    query[..., 0] = key[..., 0] = 500
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        actual = with_gradients(
            lambda *qkv: attend(AttentionMetadata(BatchLayout(segments, CPU)), *qkv), inputs
        )
    expected = with_gradients(lambda *qkv: dense_attention(segments, *qkv), [query, key, value])
    assert_near(actual, expected, 2e-2)


def test_a_layer_reports_the_bytes_that_the_kv_cache_holds():
    segments, kv_cache = [Segment(np.arange(10), 10)], KVCache(9)
    attn_metadata = AttentionMetadata(BatchLayout(segments, CPU), kv_cache, use_flex=True)
    query, key, value = operands(segments)
    with torch.autocast("cpu", torch.bfloat16):
        actual = attend(attn_metadata, query, key, value.bfloat16())
    assert attn_metadata.layers[0].bytes_per_token == kv_cache.nbytes / 10 == 2 * (24 + 16) * 2
    assert_near([actual], [dense_attention(segments, query, key, value)], 2e-2)


def listed_tiles(counts, columns):
    """[N, N]: how often each is listed."""
    listed = torch.arange(columns.shape[-1]) < counts[0, 0, :, None]
    return torch.zeros_like(listed, dtype=torch.int64).scatter_add(1, columns[0, 0].long(), listed.long())


@pytest.mark.parametrize("seed", range(40))
def test_the_flex_mask_lists_exactly_the_partial_and_the_full_tiles(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(flex, "TILE", tile := rng.choice([2, 4, 16]))
    segments, window = random_tree(seed, rng.randint(1, 12), 30), rng.choice([None, None, 1, 7, 40])

    mask = flex.tree_mask(segments, window, CPU)

    rows = torch.arange(mask.shape[-1])
    dense = dense_mask(segments, window, len(rows))
    assert torch.equal(mask.mask_mod(0, 0, rows[:, None], rows), dense)
    cells = dense.view(len(rows) // tile, tile, -1, tile).sum((1, 3))
    full, partial = (cells == tile**2).long(), ((cells > 0) & (cells < tile**2)).long()
    assert torch.equal(listed_tiles(mask.kv_num_blocks, mask.kv_indices), partial)
    assert torch.equal(listed_tiles(mask.full_kv_num_blocks, mask.full_kv_indices), full)
    assert torch.equal(listed_tiles(mask.q_num_blocks, mask.q_indices), partial.T)
    assert torch.equal(listed_tiles(mask.full_q_num_blocks, mask.full_q_indices), full.T)


def test_the_flex_mask_of_a_long_episode_takes_little_memory():
    segments = [Segment(np.arange(end), 640) for end in range(640, 32_769, 640)]
    tracemalloc.start()
    try:
        mask = flex.tree_mask(segments, None, CPU)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert (mask.kv_num_blocks.sum(), mask.full_kv_num_blocks.sum()) == (255, 255 * 254 // 2)


@pytest.mark.parametrize("kind", KINDS)
def test_flex_gives_what_blocks_and_a_dense_mask_do(kind, uncompiled, monkeypatch):
    monkeypatch.setattr(flex, "supports", lambda *_: True)  # the reference has a log-sum-exp, on any device
    segments, options = random_tree(3, 6, 120), KINDS[kind]
    inputs, layout = operands(segments, **options), BatchLayout(segments, CPU)
    actual = attend(AttentionMetadata(layout, use_flex=True), *inputs, **options)
    assert "blocks" not in vars(layout)
    assert_near(
        [actual] * 2,
        [
            dense_attention(segments, *inputs, **options),
            attend(AttentionMetadata(layout), *inputs, **options),
        ],
        1e-5,
    )


def test_layers_share_one_flex_mask_for_each_window(uncompiled, monkeypatch):
    made, make = [], flex.tree_mask
    monkeypatch.setattr(flex, "tree_mask", lambda *given: made.append(given[1]) or make(*given))
    segments = random_tree(0, 3, 9)
    attn_metadata, inputs = AttentionMetadata(BatchLayout(segments, CPU), use_flex=True), operands(segments)
    for window in (None, 3, None, 3):
        actual = attend(attn_metadata, *inputs, sliding_window=window)
        assert_near([actual], [dense_attention(segments, *inputs, sliding_window=window)], 1e-5)
    assert made == [None, 3]


def test_gradients_on_the_cpu_take_blocks_also_when_recomputed(uncompiled):
    segments = random_tree(0, 4, 9)
    attn_metadata, inputs = AttentionMetadata(BatchLayout(segments, CPU), use_flex=True), operands(segments)
    actual = with_gradients(lambda *qkv: checkpoint(attend, attn_metadata, *qkv, use_reentrant=False), inputs)
    assert len(attn_metadata.layers) == 2
    assert_near(actual, with_gradients(lambda *qkv: dense_attention(segments, *qkv), inputs), 1e-5)


def test_flex_is_not_tried_without_a_compiler_or_with_sinks_on_the_cpu(monkeypatch):
    query, key, value, sinks = operands(random_tree(0, 1, 9), sinks=True)
    assert not flex.supports(query, key, value, sinks)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(flex, "can_compile", flex.can_compile.__wrapped__)
    assert not flex.supports(query, key, value, None)


@pytest.mark.parametrize(
    ("capability", "dtype", "widths", "fits"),
    [
        ((9, 0), torch.bfloat16, (192, 128), True),
        ((8, 6), torch.bfloat16, (128, 128), True),
        ((8, 6), torch.bfloat16, (256, 256), False),
        ((9, 0), torch.float32, (256, 256), False),
        ((9, 0), torch.bfloat16, (64, 8), False),
        ((9, 0), torch.float64, (16, 16), False),
        ((7, 5), torch.float16, (64, 64), False),
    ],
)
def test_flex_takes_only_heads_that_a_card_has_room_for(capability, dtype, widths, fits, monkeypatch):
    monkeypatch.setattr(flex, "can_compile", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    key, value = (
        SimpleNamespace(device=torch.device("cuda"), dtype=dtype, shape=(9, 2, width)) for width in widths
    )
    assert flex.supports(key, key, value, None) == fits


@pytest.mark.outside
@pytest.mark.skipif(not flex.can_compile(CPU), reason="FlexAttention cannot be compiled here")
def test_the_compiled_kernel_follows_the_lists_at_any_length():
    def check(seed, window):
        segments, options = random_tree(seed, 3 + seed, 300), {"sliding_window": window, "softcap": 2.0}
        attn_metadata, inputs = (
            AttentionMetadata(BatchLayout(segments, CPU), use_flex=True),
            operands(segments),
        )
        assert_near(
            [attend(attn_metadata, *inputs, **options)], [dense_attention(segments, *inputs, **options)], 1e-5
        )
        return attn_metadata.flex_mask(window), lambda: attend(attn_metadata, *inputs, **options)

    torch.compiler.reset()
    assert check(0, None)[0].shape != check(1, None)[0].shape
    with torch.compiler.set_stance("fail_on_recompile"):
        for seed, window in enumerate([None, 5, 300, None], start=2):
            mask, again = check(seed, window)
        before, tile = again(), int(mask.full_kv_num_blocks.argmax())
        mask.full_kv_num_blocks[0, 0, tile] -= 1
        changed = (again() != before).flatten(2).any(-1)[0].nonzero() // flex.TILE
    assert changed.unique().tolist() == [tile] and [*checked_flex.verdicts.values()] == [True]


def check_flex_against_blocks(segments, options, tolerance, device, **kinds):
    inputs = operands(segments, **options, device=device, **kinds)
    by_flex, by_blocks = (
        AttentionMetadata(BatchLayout(segments, device), use_flex=use_flex) for use_flex in (True, False)
    )
    actual = with_gradients(
        lambda *qkv: checkpoint(attend, by_flex, *qkv, use_reentrant=False, **options), inputs
    )
    assert "blocks" not in vars(by_flex.layout)
    assert_near(actual, with_gradients(lambda *qkv: attend(by_blocks, *qkv, **options), inputs), tolerance)


@pytest.mark.outside
def test_the_traced_backward_pass_has_the_gradients_of_blocks(monkeypatch):
    """The graphs that CUDA would be given, run by torch's reference for its kernels."""
    traced = torch.compile(flex._kernel, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *_: None)
    monkeypatch.setattr(flex, "supports", lambda *_: True)
    monkeypatch.setattr(flex, "_compiled", lambda: traced)
    torch.compiler.reset()
    for seed, stance in enumerate(["default", "default", "fail_on_recompile"]):
        with torch.compiler.set_stance(stance):
            options = {"sinks": True, "softcap": 2.0, "sliding_window": 200 + seed}
            check_flex_against_blocks(random_tree(seed, 2 + 4 * seed, 200), options, 1e-5, CPU)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "widths", "tolerance"), [(torch.float32, (64, 64), 1e-4), (torch.bfloat16, (96, 64), 2e-2)]
)
def test_flex_on_cuda_has_the_outputs_and_gradients_of_blocks(kind, dtype, widths, tolerance):
    device = torch.device("cuda")
    if not flex.can_compile(device) or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("FlexAttention needs Triton, a compiler, and Ampere or later")
    torch.compiler.reset()
    for seed in range(3):
        segments = random_tree(seed, 3 + 4 * seed, 500)
        check_flex_against_blocks(segments, KINDS[kind], tolerance, device, widths=widths, dtype=dtype)
