"""Decoding with paged attention and graphs: for real on a GPU, and with stand-ins on the second device."""

import asyncio
import gc
import random

import pytest
import torch
from support.recorded_graphs import Recording, decode_as_on_a_gpu, record, tensors_in
from support.second_device import count_waits
from support.tiny import make_engine, sample, shake

from sapwood.config.model import LoraSettings
from sapwood.core.errors import RunError
from sapwood.core.sampling import SampleRequest
from sapwood.engine.attention.paged import PagedInputs, gathered_attention
from sapwood.engine.inference import decode_path
from sapwood.engine.inference.cuda_graphs import CudaCapture
from sapwood.engine.inference.paged_executor import PagedExecutor
from sapwood.engine.inference.sequence import RunningSequence
from sapwood.engine.learner.learner import BuiltinLearner

GRAPHS = "paged attention in CUDA graphs"
FORCED = 'start: "abc" /[0-9]/ "hiok" /[0-9]/ "x"'


@pytest.fixture(autouse=True)
def short_probe(monkeypatch):
    monkeypatch.setattr(decode_path, "_PROBE_PASSES", 2)


def requests(seed, count=5):
    rng = random.Random(seed)
    options = [{}, {"top_p": 0.8, "top_logprobs": 2}, {"grammar": FORCED}, {"temperature": 0}, {"top_k": 5}]
    return [
        {
            "prompt": [5, 6, 7, *rng.choices(range(3, 6), k=rng.randint(0, 20))],
            "seed": number,
            "routing": True,
        }
        | options[number % len(options)]
        for number in range(count)
    ]


def sample_all(engine, given):
    async def together():
        return await asyncio.gather(*(sample(engine.sampler, max_tokens=6, **each) for each in given))

    return [token for reply in asyncio.run(together()) for token in reply]


def assert_same_tokens(actual, expected):
    def exact(token):
        return token.id, token.version, token.finish, token.routing, [id for id, _ in token.top]

    assert [*map(exact, actual)] == [*map(exact, expected)]
    assert [token.logprob for token in actual] == pytest.approx(
        [token.logprob for token in expected], abs=2e-4
    )


def pair(folder, device, **settings):
    return [
        make_engine(folder, device=name, dtype="float32", context=48, **settings) for name in (device, "cpu")
    ]


@pytest.mark.parametrize(
    "name",
    [
        "sinks",
        "qwen3_5",
        *(
            pytest.param(name, marks=pytest.mark.outside)
            for name in (
                "llama",
                "gpt2",
                "softcap",
                "gemma3",
                "qwen3_moe",
                "deepseek_v3",
                "nemotron_h",
                "hybrid",
            )
        ),
    ],
)
def test_it_samples_what_the_cpu_does_before_and_after_a_weight_sync(name, models, accelerator, monkeypatch):
    decode_as_on_a_gpu(monkeypatch)
    engines = pair(models(name), accelerator, sampler={"batch_tokens": 24})
    assert engines[0].sampler.decode_path.startswith("paged attention")
    assert engines[0].sampler.decode_path == GRAPHS or engines[0].backbone.routers
    for version in range(2):
        assert_same_tokens(*(sample_all(engine, requests(version)) for engine in engines))
        for engine in engines:
            shake(engine.learner.adapter, 1)
            asyncio.run(engine.learner.publish(1))


def test_sliding_windows_hold_a_context_that_all_keys_would_not(models, accelerator, monkeypatch):
    decode_as_on_a_gpu(monkeypatch, capture=None)
    engine, expected = pair(models("gemma3"), accelerator)
    table_bytes, token_bytes = 48 * 4 * 513, engine.backbone.kv_bytes_per_token
    settings = {"cache_gb": (table_bytes + 42 * token_bytes) / 2**30}
    small = make_engine(models("gemma3"), device=accelerator, dtype="float32", context=48, sampler=settings)
    assert small.sampler.context == 48
    given = [{"prompt": [3, 4] * 21}, *requests(0, 2), {"prompt": [3, 4] * 10}]
    assert_same_tokens(sample_all(small, given), sample_all(expected, given))


def test_adapters_share_a_pass_and_new_weights_need_no_new_graph(model, accelerator, monkeypatch):
    captures = []
    decode_as_on_a_gpu(monkeypatch, capture=lambda run: captures.append(run) or record(run))
    engines, others = pair(model, accelerator), []
    for backbone in (engine.backbone for engine in engines):
        others.append(
            BuiltinLearner(backbone, backbone.lora_layers.new_adapter(LoraSettings(), 1), 64, "other")
        )
    given = [{"prompt": [5, 6, 7], "adapter": name} for name in ("other", None, "policy")]
    captures.clear()
    for version in range(2):
        for other in others:
            shake(other.adapter, version)
            asyncio.run(other.publish(version))
        assert_same_tokens(*(sample_all(engine, given) for engine in engines))
    assert len(captures) == 3


def test_one_adapters_nan_fails_only_its_own_requests(model, accelerator, monkeypatch):
    decode_as_on_a_gpu(monkeypatch, capture=None)
    engine, cpu = pair(model, accelerator)
    expected = asyncio.run(sample(cpu.sampler, [5, 6], 12, adapter=None))

    async def spoil_midway():
        spoiled = asyncio.create_task(sample(engine.sampler, [5, 6], 40))
        tokens = []
        async for token in engine.sampler.stream(SampleRequest((5, 6), 12, adapter=None)):
            tokens.append(token)
            if len(tokens) == 2:
                shake(engine.learner.adapter, 0, torch.nan)
                await engine.learner.publish(1)
        with pytest.raises(RunError, match="not finite"):
            await spoiled
        return tokens

    assert_same_tokens(asyncio.run(spoil_midway()), expected)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_after_warm_up_a_step_meets_no_new_shape_and_waits_once(name, models, second_device, monkeypatch):
    decode_as_on_a_gpu(monkeypatch)
    runner = make_engine(models(name), device="cuda", dtype="float32", context=24).sampler.model_runner
    # Some end on the way, and the others grow. All the batches are padded to 32.
    running = [
        RunningSequence(SampleRequest((3 + number,), 4 + number // 2, seed=number, top_p=0.9, top_logprobs=2))
        for number in range(28)
    ]
    shapes = []
    for _ in range(8):
        with count_waits() as waits, Recording() as recording:
            runner.step([sequence for sequence in running if not sequence.has_ended], overlap=True)
        calls = recording.calls
        shapes.append({(call[0], *(tensor.shape for tensor in tensors_in(call[1:]))) for call in calls})
        assert waits.total() == 1 or len(shapes) == 1, waits
    assert sum(sequence.has_ended for sequence in running) == 8
    assert all(later <= shapes[1] for later in shapes[2:])


def wrong_window(inputs):
    return gathered_attention(inputs._replace(window=20))


def no_kernel(inputs):
    raise RuntimeError("out of resource: shared memory")


def no_capture(run):
    raise RuntimeError("operation not permitted")


def stale_capture(run):
    run()
    return lambda: None


@pytest.mark.parametrize(
    ("kernel", "capture", "path"),
    [
        (wrong_window, record, "blockwise attention (paged attention differs"),
        (no_kernel, record, "blockwise attention (paged attention fails with RuntimeError: out of resource"),
        (gathered_attention, no_capture, "paged attention (a CUDA graph fails with RuntimeError: operation"),
        (gathered_attention, stale_capture, "paged attention (a CUDA graph changes"),
    ],
)
def test_a_fast_path_that_differs_or_fails_gives_way(kernel, capture, path, model, accelerator, monkeypatch):
    decode_as_on_a_gpu(monkeypatch, kernel, capture)
    engines = pair(model, accelerator)
    assert engines[0].sampler.decode_path.startswith(path)
    assert_same_tokens(*(sample_all(engine, requests(0, 1)) for engine in engines))


def test_a_capture_that_fails_later_leaves_the_pass_eager(model, accelerator, monkeypatch):
    captures = [record]
    decode_as_on_a_gpu(monkeypatch, capture=lambda run: captures[0](run))
    engines = pair(model, accelerator)
    captures[0] = no_capture
    assert engines[0].sampler.decode_path == GRAPHS
    assert_same_tokens(*(sample_all(engine, requests(0, 1)) for engine in engines))


def test_a_freed_cache_leaves_no_table_of_slots(model, accelerator, monkeypatch):
    decode_as_on_a_gpu(monkeypatch, capture=None)
    engine = make_engine(model, device=accelerator, context=48)
    sample_all(engine, requests(0, 1))
    engine.sampler.model_runner.free_kv_cache()
    gc.collect()
    owners = [each._backbone for each in gc.get_objects() if type(each) is PagedExecutor]
    assert engine.backbone not in owners


def test_float32_scores_in_the_thousands_do_not_refuse_a_right_kernel():
    generator = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 64, 2, 128, generator=generator)
    key = key + 3000  # Qwen2.5's first layer has large biases

    def in_another_order(inputs):
        return gathered_attention(inputs._replace(query=query.flip(2), key=key.flip(2)))

    places, kernel = torch.arange(64), decode_path._CheckedKernel(in_another_order)
    inputs = PagedInputs(
        query, key, value, places[None], None, 0 * places, places, 64, None, 0.1, *[None] * 3
    )
    assert (kernel(inputs) - gathered_attention(inputs)).abs().max() > 1e-3 and not kernel.problem


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs CUDA")
def test_a_capture_lets_other_threads_wait_and_its_graph_outlives_the_others():
    left, right = torch.ones(2, 64, 65536, device="cuda", dtype=torch.bfloat16)
    product, modes, capture = left[:, :64].clone(), [], CudaCapture(left.device)

    def run():
        modes.append(torch.cuda.get_sync_debug_mode())
        torch.mm(left, right.T, out=product)  # which is split along its long side, in cuBLAS's workspace

    replay = capture(run)
    capture(run)
    torch.cuda.empty_cache()
    product.zero_()
    replay()
    assert (product == 65536).all() and not any(modes)
