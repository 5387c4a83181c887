"""FlexAttention over a learner's passes, and how it gives way when it is wrong or cannot be compiled."""

import asyncio
import weakref

import pytest
import torch
from support.naive import episode_level_loss
from support.tiny import make_engine, take_gradient
from support.trees import group, rewritten_conversation
from torch._dynamo.exc import TorchDynamoException
from torch.nn.attention import flex_attention as torch_flex

from sapwood.core.learning import Example
from sapwood.engine.attention import checked_flex, flex

TRACES = [*group(50, 9, size=4), rewritten_conversation(3, 14, 12)]


def listed(counts, columns):
    """[queries, keys]: the cells of the tiles that a block mask lists."""
    is_listed = torch.arange(columns.shape[-1]) < counts[0, 0, :, None]
    tiles = torch.zeros_like(is_listed).scatter(1, columns[0, 0].long(), is_listed)
    return tiles.repeat_interleave(flex.TILE, 0).repeat_interleave(flex.TILE, 1)


def dense_kernel(query, key, value, sinks, mask, scale, softcap):
    """Stands in for the kernel, and reads a block mask as it does: the function only in partial tiles."""
    visible = mask.mask_mod(0, 0, torch.arange(query.shape[2])[:, None], torch.arange(key.shape[2]))
    visible = visible & listed(mask.kv_num_blocks, mask.kv_indices)
    visible = visible | listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * scale
    scores = (torch.tanh(scores / softcap) * softcap if softcap else scores).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : key.shape[2]] @ value


@pytest.fixture
def use_kernel(monkeypatch):
    """Return a function that installs a kernel, and returns the list of its calls' lengths."""
    monkeypatch.setattr(checked_flex, "verdicts", {})
    monkeypatch.setattr(flex, "supports", lambda *_: True)

    def use(kernel):
        lengths = []

        def counted(query, key, *rest):
            lengths.append((query.shape[2], key.shape[2]))
            return kernel(query, key, *rest)

        monkeypatch.setattr(flex, "_compiled", lambda: counted)
        return lengths

    return use


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(flex, "TILE", 4)
    monkeypatch.setattr(checked_flex, "_TRIALS", [(30, 15, 20)])


def assert_has_the_gradient_of_blocks(model, traces=TRACES, budget=20, **settings):
    gradients = []
    for attention, size in (("flex", budget), ("tree", 10_000)):
        learner = make_engine(model, attention=attention, micro_batch_tokens=size, **settings).learner
        asyncio.run(learner.accumulate([*map(Example, traces)], episode_level_loss))
        gradients.append(take_gradient(learner.parameters.items()))
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()


@pytest.mark.parametrize(
    ("name", "settings"), [("softcap", {"checkpointing": True}), ("sinks", {"lora": None})]
)
def test_passes_with_more_keys_than_queries_have_the_gradient_of_blocks(
    name, settings, models, use_kernel, small_tiles
):
    lengths = use_kernel(dense_kernel)
    assert_has_the_gradient_of_blocks(models(name), **settings)
    assert [*checked_flex.verdicts.values()] == [True, True] and (16, 68) in lengths


def with_gradient_hook(hook, from_length=0):
    def kernel(query, key, *rest):
        if key.requires_grad and key.shape[2] >= from_length:
            key.register_hook(hook)
        return dense_kernel(query, key, *rest)

    return kernel


def fail(*_):
    raise TorchDynamoException("no compiler")


def fail_on_long_keys(query, key, *rest):
    return fail() if key.shape[2] > 64 else dense_kernel(query, key, *rest)


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (lambda *inputs: 1.02 * dense_kernel(*inputs), "differ by 2.0%"),
        (with_gradient_hook(lambda gradient: gradient * torch.nan), "differ by nan"),
        (fail, "no compiler"),
        (fail_on_long_keys, "no compiler"),
        (with_gradient_hook(fail, from_length=65), "no compiler"),
    ],
    ids=["wrong", "wrong backward", "fails", "fails later", "backward fails later"],
)
def test_a_faulty_kernel_gives_way_with_one_warning(kernel, said, model, use_kernel, small_tiles, caplog):
    use_kernel(kernel)
    assert_has_the_gradient_of_blocks(model, checkpointing=True)
    [warning] = [record.message for record in caplog.records if "FlexAttention" in record.message]
    assert said in warning


@pytest.mark.outside
def test_after_its_trials_the_traced_kernel_takes_any_pass_without_compiling(models, use_kernel, monkeypatch):
    """The graphs that CUDA would be given, run by torch's reference for its kernels."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch_flex, "_validate_device", lambda *_: None)
    torch.compiler.reset()
    traced, alive, held = torch.compile(flex._kernel, fullgraph=True, backend=backend), weakref.WeakSet(), []

    def kernel(query, key, value, *rest):
        if key.shape[2] > 1024:  # not a trial, whose inputs the compiler holds on to
            alive.update([key.untyped_storage(), value.untyped_storage()])
            held.append(len(alive))
        return traced(query, key, value, *rest)

    lengths = use_kernel(kernel)
    traces = [*group(900, 40, size=4), *group(100, 300, size=2, seed=1)]
    assert_has_the_gradient_of_blocks(models("sinks"), traces, 400)
    assert [*checked_flex.verdicts.values()] == [True, True]
    assert max(held) == 2  # one layer's keys and values, and no copy for each layer until the backward pass
    assert len(set(lengths)) > 4 and len(graphs) == 3  # the first length, then any: with gradients or without
