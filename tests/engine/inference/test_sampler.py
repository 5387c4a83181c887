"""The built-in sampler: continuous batching, prefix caching, weight updates and token sampling."""

import asyncio
import itertools
import random
import threading

import pytest
import torch
from support.naive import naive_logprobs
from support.tiny import SMOL, VOCABULARY, make_engine, reference_of, sample, shake, trace_of

from sapwood.config.model import LoraSettings
from sapwood.core.errors import InvalidRequestError, RunError
from sapwood.core.learning import AdamStep, Example
from sapwood.core.sampling import SampleRequest
from sapwood.engine.attention.kv_cache import KVCache
from sapwood.engine.compute_thread import on_compute_thread
from sapwood.engine.learner.learner import BuiltinLearner
from sapwood.training.algorithms.grpo import GRPO

BYTES_PER_TOKEN = 4 * (2 * 2 * 2 * 8 + 32)  # two layers' keys and values, and the hidden state


def cache_settings(tokens):
    return {"cache_gb": (tokens + 1) * BYTES_PER_TOKEN / 2**30}  # one slot is for padding


def prompts(seed, count=12):
    rng = random.Random(seed)
    return [[5, 6, 7, *rng.choices(range(3, 6), k=rng.randint(0, 20))] for _ in range(count)]


def sample_all(sampler, given, **options):
    async def together():
        return await asyncio.gather(
            *(sample(sampler, prompt, seed=seed, **options) for seed, prompt in enumerate(given))
        )

    return asyncio.run(together())


def token_ids(replies):
    return [[token.id for token in reply] for reply in replies]


def max_logprob_gap(learner, given, replies, temperature=1.0):
    scores = asyncio.run(learner.score(list(map(trace_of, given, replies)), temperature))
    pairs = zip(scores, replies, strict=True)
    return max(abs(score - token.logprob) for pair in pairs for score, token in zip(*pair, strict=True))


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "sliding", "softcap", "sinks", "hybrid"])
def test_the_tree_samples_what_the_plain_path_does(name, models):
    tree, plain = (make_engine(models(name), attention=attention) for attention in ("tree", "plain"))
    replies = sample_all(tree.sampler, prompts(0), temperature=0.6)
    assert token_ids(replies) == token_ids(sample_all(plain.sampler, prompts(0), temperature=0.6))
    assert max_logprob_gap(plain.learner, prompts(0), replies, 0.6) < 1e-4


@pytest.mark.parametrize("name", ["alibi", "longrope"])
def test_models_off_the_tree_path_agree_with_their_learner_and_transformers(name, models, tmp_path):
    engine, given = make_engine(models(name)), [[5] * 3, [5, 6] * 6, [5, 7] * 9]  # LongRoPE switches at 16
    replies, reference = sample_all(engine.sampler, given), reference_of(engine, models(name), tmp_path)
    assert max_logprob_gap(engine.learner, given, replies) < 1e-4
    for trace in map(trace_of, given, replies):
        assert trace.logprobs == pytest.approx(naive_logprobs(reference, trace, 1).tolist(), abs=1e-4)


@pytest.mark.outside
def test_sampler_and_learner_agree_on_a_real_model():
    engine = make_engine(SMOL, attention="tree")
    tokenizer = engine.learner.backbone.files.tokenizer
    questions = ["Name a colour.", "Name a river.", "What is 17 times 3?"] * 2
    given = [
        tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
        for question in questions
    ]
    replies = sample_all(engine.sampler, given, max_tokens=12, temperature=0.7)
    assert max_logprob_gap(engine.learner, given, replies, 0.7) < 1e-3


@pytest.mark.gpu
@pytest.mark.skipif(not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="no GPU")
def test_an_accelerator_samples_and_learns_what_the_cpu_does(model):
    engines = [make_engine(model, device=device, dtype="float32") for device in ("auto", "cpu")]
    replies, expected = (sample_all(engine.sampler, prompts(0)) for engine in engines)
    assert token_ids(replies) == token_ids(expected)
    examples = [Example(trace) for trace in map(trace_of, prompts(0), replies)]
    for engine in engines:
        asyncio.run(engine.learner.accumulate(examples, GRPO().policy_loss))
    norm, wanted = (asyncio.run(engine.learner.step(AdamStep(1e-3))) for engine in engines)
    assert norm == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"batch_tokens": 1}, marks=pytest.mark.outside),
        {"batch_tokens": 7},
        cache_settings(32),
        cache_settings(50),
    ],
)
def test_samples_do_not_depend_on_batching_eviction_or_preemption(settings, model):
    alone, squeezed = make_engine(model).sampler, make_engine(model, sampler=settings).sampler
    for seed in range(3):
        expected = [
            asyncio.run(sample(alone, prompt, seed=place)) for place, prompt in enumerate(prompts(seed))
        ]
        assert token_ids(sample_all(squeezed, prompts(seed))) == token_ids(expected)
    assert squeezed.model_runner.scheduler.kv_cache.nbytes <= settings.get("cache_gb", 1) * 2**30


def test_each_distinct_token_is_computed_once(model):
    sampler, given = make_engine(model).sampler, prompts(1, 4) * 8
    replies = token_ids(sample_all(sampler, given, temperature=0.2))
    paths = [(*prompt, *reply[:-1]) for prompt, reply in zip(given, replies, strict=True)]
    distinct = {path[:length] for path in paths for length in range(1, len(path) + 1)}
    assert sampler.model_runner.scheduler.tokens_computed == len(distinct) < sum(map(len, paths)) / 2
    assert token_ids(sample_all(sampler, given, temperature=0.2)) == replies
    assert sampler.model_runner.scheduler.tokens_computed == len(distinct)


@pytest.mark.parametrize("attention", ["tree", "plain"])
@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "full"])
def test_new_weights_reach_a_prompt_that_was_cached(lora, attention, model):
    engine = make_engine(model, lora=lora, attention=attention)
    [before] = sample_all(engine.sampler, [[5, 6, 7]])
    asyncio.run(engine.learner.accumulate([Example(trace_of([5, 6, 7], before))], GRPO().policy_loss))
    asyncio.run(engine.learner.step(AdamStep(0.02)))
    asyncio.run(engine.learner.publish(1))
    [after] = sample_all(engine.sampler, [[5, 6, 7]])
    assert {token.version for token in after} == {1}
    assert (
        max_logprob_gap(engine.learner, [[5, 6, 7]], [after])
        < 1e-4
        < 0.1
        < max_logprob_gap(engine.learner, [[5, 6, 7]], [before])
    )


def test_a_running_request_keeps_its_cache_when_weights_change_and_old_caches_are_freed(model):
    engine = make_engine(model)

    async def straddle(version):
        versions = []
        async for token in engine.sampler.stream(SampleRequest((5, 6, 7) * 55, 38, seed=version)):
            versions.append(token.version)
            if len(versions) == 3:
                await engine.learner.publish(version)
        return versions

    for version in range(1, 8):
        versions = asyncio.run(straddle(version))
        assert versions == sorted(versions) and (versions[0], versions[-1]) == (version - 1, version)
    assert engine.sampler.model_runner.scheduler.tokens_computed == 7 * 202
    kv_cache = engine.sampler.model_runner.scheduler.kv_cache
    assert kv_cache.capacity - kv_cache.num_free == 202


def test_the_kv_cache_is_freed_but_not_under_a_running_request(model):
    sampler = make_engine(model).sampler

    async def free_midway():
        tokens = []
        async for token in sampler.stream(SampleRequest((5, 6, 7), 50)):
            tokens.append(token)
            if not token.finish:
                sampler.free_kv_cache()
        return tokens

    first = asyncio.run(free_midway())
    assert (
        sampler.model_runner.scheduler.tokens_computed == 52
        and sampler.model_runner.scheduler.kv_cache.nbytes
    )
    sampler.free_kv_cache()
    asyncio.run(on_compute_thread(int))
    assert sampler.model_runner.scheduler.kv_cache.nbytes == 0
    assert token_ids(sample_all(sampler, [[5, 6, 7]], max_tokens=50)) == token_ids([first])


def test_several_adapters_and_the_base_share_a_batch(model):
    engine = make_engine(model)
    backbone = engine.learner.backbone
    other = BuiltinLearner(backbone, backbone.lora_layers.new_adapter(LoraSettings(rank=2), 1), 1024, "other")
    untrained = BuiltinLearner(backbone, backbone.lora_layers.new_adapter(LoraSettings(), 2), 1024)
    shake(other.adapter, 1)
    learners = {"policy": engine.learner, "other": other, None: untrained}

    async def mixed():
        await other.publish(0)
        return await asyncio.gather(*(sample(engine.sampler, [5, 6, 7], adapter=name) for name in learners))

    replies = asyncio.run(mixed())
    for own, reply in zip(learners.values(), replies, strict=True):
        for learner in learners.values():
            assert (max_logprob_gap(learner, [[5, 6, 7]], [reply]) < 1e-4) == (learner is own)


def test_a_reply_ends_at_a_stop_id_a_stop_string_or_a_limit(model):
    engine = make_engine(model, context=20)
    [free] = sample_all(engine.sampler, [[5, 6]], max_tokens=100)
    assert [token.finish for token in free] == [None] * 17 + ["length"]
    [actual] = token_ids([free])
    [by_id] = sample_all(engine.sampler, [[5, 6]], stop_ids=frozenset({VOCABULARY, actual[3]}))
    assert (len(by_id), by_id[-1].finish) == (actual.index(actual[3]) + 1, "stop_id")
    stop = engine.learner.backbone.files.template.decode(actual[2:5])
    [by_text] = sample_all(engine.sampler, [[5, 6]], stop_strings=("never", stop))
    assert (len(by_text), by_text[-1].finish) == (5, "stop_string")


def test_a_cancelled_request_stops_and_frees_its_memory(model):
    sampler = make_engine(model, sampler=cache_settings(600)).sampler

    async def cancel_then_fill():
        stream = sampler.stream(SampleRequest((9, 9, 9), 500))
        await anext(stream)
        await stream.aclose()
        return await sample(sampler, [8] * 590, 10)

    assert len(asyncio.run(cancel_then_fill())) == 10
    assert sampler.model_runner.scheduler.tokens_computed < 620


def test_the_event_loop_runs_during_a_forward_pass(model):
    engine, reached, released = make_engine(model), threading.Event(), threading.Event()
    was_released = []

    def hold(*_):
        reached.set()
        was_released.append(released.wait(10))

    async def run():
        sampling = asyncio.create_task(sample(engine.sampler, [5], 1))
        await asyncio.to_thread(reached.wait)
        released.set()
        await sampling

    engine.learner.backbone.model.base_model.register_forward_pre_hook(hold)
    asyncio.run(run())
    assert was_released == [True]


@pytest.mark.parametrize(
    "bad",
    [
        *({"prompt": prompt} for prompt in ([], [VOCABULARY], [5] * 1024)),
        *(
            {"prompt": [5], **options}
            for options in ({"adapter": "nobody"}, {"top_k": 0}, {"top_p": 2}, {"grammar": "(("})
        ),
    ],
)
def test_a_bad_request_fails_alone(bad, model):
    sampler = make_engine(model).sampler

    async def both():
        return await asyncio.gather(sample(sampler, [5]), sample(sampler, **bad), return_exceptions=True)

    good, failed = asyncio.run(both())
    assert len(good) == 8 and isinstance(failed, InvalidRequestError)


def test_weights_that_are_not_finite_are_an_error_and_the_sampler_recovers(model):
    engine = make_engine(model)
    shake(engine.learner.adapter, 0, torch.nan)
    asyncio.run(engine.learner.publish(1))
    with pytest.raises(RunError, match="not finite"):
        sample_all(engine.sampler, [[5]])
    shake(engine.learner.adapter, 0)
    asyncio.run(engine.learner.publish(2))
    assert len(sample_all(engine.sampler, [[5]])[0]) == 8


@pytest.mark.usefixtures("without_c_kernels")
def test_a_cache_that_no_longer_fits_shrinks_for_as_long_as_it_holds_the_context(model, monkeypatch, caplog):
    sampler = make_engine(model, context=40, sampler=cache_settings(200)).sampler

    async def sample_all():
        replies = await asyncio.gather(*(sample(sampler, prompt, 8) for prompt in prompts(0, 4)))
        return [token.id for reply in replies for token in reply]

    def write(cache, *args, write=KVCache.write):
        if cache.capacity > free_slots and next(writes) > 16:  # so that some tokens are out by then
            raise torch.OutOfMemoryError("CUDA out of memory")
        return write(cache, *args)

    expected, free_slots, writes = asyncio.run(sample_all()), 100, itertools.count()
    sampler.free_kv_cache()
    monkeypatch.setattr(KVCache, "write", write)
    assert asyncio.run(sample_all()) == expected
    assert caplog.text.count("a quarter smaller") == 3
    free_slots = 39
    sampler.free_kv_cache()
    with pytest.raises(torch.OutOfMemoryError):
        asyncio.run(sample_all())
