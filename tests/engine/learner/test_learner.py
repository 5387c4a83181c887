"""The learner against transformers and PEFT themselves, taking one sampled token's context at a time."""

import asyncio
import weakref

import pytest
import torch
from support.naive import assert_matches_reference, chain, random_examples
from support.tiny import VOCABULARY, make_engine, reference_of, take_gradient

from sapwood.core.episodes import Trace
from sapwood.core.learning import AdamStep, Example, LossOutput
from sapwood.engine.attention import layout
from sapwood.engine.compute_thread import on_compute_thread
from sapwood.training.algorithms.grpo import GRPO


@pytest.mark.parametrize("lora", [{"rank": 4, "alpha": 8}, None], ids=["lora", "full"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "softcap"])
def test_tree_gradients_equal_plain_gradients(name, lora, models, tmp_path):
    engine = make_engine(models(name), lora=lora, attention="tree")
    assert_matches_reference(engine, reference_of(engine, models(name), tmp_path), range(6))


@pytest.mark.parametrize("budget", [3, 20, 1024])
def test_gradients_do_not_depend_on_the_micro_batch_size(budget, models, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "BLOCK_QUERIES", 3)
    monkeypatch.setattr(layout, "_MAX_CACHED_MASK_CELLS", 0)
    monkeypatch.setattr("sapwood.engine.model.lm_head.CHUNK_LOGITS", 2 * VOCABULARY)
    engine = make_engine(models("sliding"), micro_batch_tokens=budget)
    assert_matches_reference(engine, reference_of(engine, models("sliding"), tmp_path), range(10, 14))


@pytest.mark.parametrize("name", ["llama", "hybrid", "alibi"])
def test_the_plain_path_gives_the_same_gradients(name, models, tmp_path):
    engine = make_engine(models(name), attention="plain" if name == "llama" else "auto")
    assert_matches_reference(engine, reference_of(engine, models(name), tmp_path), range(2))


def test_a_token_that_many_episodes_sampled_is_computed_once_and_trained_for_each(model):
    learner = make_engine(model).learner
    example = Example(Trace((5, 6, 7, 8), (-1, 0, 1, 2), (2, 3), (0.0, 0.0), (0, 0)))
    asyncio.run(learner.accumulate([example], GRPO().policy_loss))
    once = take_gradient(learner.parameters.items())
    assert asyncio.run(learner.accumulate([example] * 5, GRPO().policy_loss)).tokens_computed == 3
    torch.testing.assert_close(take_gradient(learner.parameters.items()), 5 * once)


def test_a_token_outside_the_vocabulary_leaves_the_gradient_untouched(model):
    learner = make_engine(model, micro_batch_tokens=1).learner
    bad = Example(Trace((VOCABULARY, 3), (-1, 0), (1,), (0.0,), (0,)))
    with pytest.raises(ValueError, match="vocabulary"):
        asyncio.run(learner.accumulate([*random_examples(0), bad], GRPO().policy_loss))
    assert all(parameter.grad is None for parameter in learner.parameters.values())


def test_a_step_is_torchs_adamw_on_the_clipped_gradient(model):
    learner = make_engine(model).learner
    copies = [parameter.detach().clone().requires_grad_() for parameter in learner.parameters.values()]
    adam = torch.optim.AdamW(copies, lr=0.01, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1)
    for seed in range(3):
        asyncio.run(learner.accumulate(random_examples(seed), GRPO().policy_loss))
        for copy, parameter in zip(copies, learner.parameters.values(), strict=True):
            copy.grad = parameter.grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(copies, 0.5)
        adam.step()
        assert norm > 0.5
        assert asyncio.run(learner.step(AdamStep(0.01, (0.8, 0.9), 1e-3, 0.1, 0.5))) == pytest.approx(
            float(norm)
        )
    torch.testing.assert_close(list(learner.parameters.values()), copies)


def test_a_gradient_that_is_not_finite_is_not_applied(model):
    learner = make_engine(model).learner
    before = [parameter.detach().clone() for parameter in learner.parameters.values()]
    asyncio.run(learner.accumulate(random_examples(0), lambda batch: LossOutput(batch.logprobs * torch.nan)))
    assert torch.tensor(asyncio.run(learner.step(AdamStep(0.1)))).isnan()
    torch.testing.assert_close(list(learner.parameters.values()), before)


@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "full"])
def test_four_steps_equal_two_a_restart_and_two(lora, model, tmp_path):
    async def take(learner, seeds):
        for seed in seeds:
            await learner.accumulate(random_examples(seed), GRPO().policy_loss)
            await learner.step(AdamStep(0.01))

    unbroken, second = (make_engine(model, lora=lora).learner for _ in range(2))
    asyncio.run(take(unbroken, [0, 1]))
    asyncio.run(unbroken.save(tmp_path))
    asyncio.run(take(unbroken, [2, 3]))
    asyncio.run(second.load(tmp_path))
    asyncio.run(take(second, [2, 3]))
    torch.testing.assert_close(second.parameters, unbroken.parameters, rtol=0, atol=0)


def test_what_backward_keeps_grows_linearly(model):
    learner = make_engine(model, micro_batch_tokens=4096).learner

    def kept(length):
        saved, sizes = {}, []

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        def loss(batch):
            sizes.append(sum(tensor.untyped_storage().nbytes() for tensor in saved.values()))
            return LossOutput(batch.logprobs)

        async def run():
            await on_compute_thread(
                (hooks := torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)).__enter__
            )
            await learner.accumulate([Example(chain(length))], loss)
            await on_compute_thread(hooks.__exit__)

        asyncio.run(run())
        return sizes[0]

    small, large = kept(512), kept(4096)
    assert 6 * small < large <= 4095 / 511 * small  # the last token is not computed


@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "full"])
def test_logits_exist_only_a_chunk_at_a_time(lora, model, monkeypatch, without_c_kernels):
    monkeypatch.setattr("sapwood.engine.model.lm_head.CHUNK_LOGITS", 10 * VOCABULARY)
    head = make_engine(model, lora=lora).learner.backbone.head
    alive, most = weakref.WeakSet(), []
    logits = head.logits

    def watched(hidden):
        alive.add((actual := logits(hidden)).untyped_storage())
        most.append(sum(storage.nbytes() for storage in alive))
        return actual

    monkeypatch.setattr(head, "logits", watched)
    hidden, rows = torch.randn(200, 32, requires_grad=True), torch.arange(200).numpy()
    head.logprobs(hidden, rows, rows % VOCABULARY, 1.0).sum().backward()
    assert max(most) == 10 * VOCABULARY * 4


def test_bfloat16_weights_give_float32_logprobs_near_the_exact_ones(model):
    traces = [example.trace for example in random_examples(0)]
    exact, rough = (make_engine(model, dtype=dtype).learner for dtype in ("float32", "bfloat16"))
    actual = asyncio.run(rough.score(traces))[0]
    assert actual == pytest.approx(asyncio.run(exact.score(traces))[0], abs=0.1)
    assert actual != torch.tensor(actual).bfloat16().tolist()
    asyncio.run(rough.accumulate(random_examples(0), GRPO().policy_loss))
    assert take_gradient(rough.parameters.items()).dtype == torch.float32
