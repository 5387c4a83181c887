"""Sampling under a grammar, and learning from it, against a masked log-softmax with masks written out."""

import asyncio
import string
import weakref
from dataclasses import replace

import pytest
import torch
from support.tiny import PIECES, VOCABULARY, make_engine, reference_of, sample, take_gradient

from sapwood.core.episodes import Constraint, Trace
from sapwood.core.errors import InvalidRequestError
from sapwood.core.learning import Example, LossOutput
from sapwood.engine.model.grammar_masks import GrammarMasks

END = PIECES.index("<|im_end|>")
PROMPT = (5, 6, 7)


def among(characters):
    return [PIECES.index(character) for character in characters]


# What each grammar allows at each place of a reply.
DIGITS, MIXED = "start: /[0-9]{4}/", "start: /[0-2][a-c7][0-9]?/"
ALLOWED = {
    DIGITS: [among(string.digits)] * 4 + [[END]],
    MIXED: [among("012"), among("abc7"), [*among(string.digits), END], [END]],
    None: [list(range(VOCABULARY))] * 5,
}
GRAMMARS = [DIGITS, MIXED, None] * 4


def sample_with_grammar(sampler, seed, grammar, **options):
    return sample(sampler, PROMPT, 5, seed=seed, grammar=grammar, stop_ids=frozenset({END}), **options)


def sample_all(sampler, grammars=GRAMMARS, **options):
    async def together():
        asked = (
            sample_with_grammar(sampler, seed, grammar, **options) for seed, grammar in enumerate(grammars)
        )
        return await asyncio.gather(*asked, return_exceptions=True)

    return asyncio.run(together())


def ids(reply):
    return [token.id for token in reply]


def episode(replies):
    """One tree from (grammar, reply) pairs, and for each sampled node its context and its allowed tokens."""
    nodes = {PROMPT[: depth + 1]: depth for depth in range(len(PROMPT))}
    logprobs, constraints, cases = [], [], []
    for grammar, reply in replies:
        path, claimed = PROMPT, []
        for token, allowed in zip(reply, ALLOWED[grammar], strict=False):
            path += (token.id,)
            claimed.append(-1 if path in nodes else len(nodes))
            if path not in nodes:
                nodes[path] = len(nodes)
                logprobs.append(token.logprob)
                cases.append((path, allowed))
        if grammar:
            constraints.append(Constraint(grammar, tuple(ids(reply)), tuple(claimed)))
    tokens, parents = zip(*((path[-1], nodes.get(path[:-1], -1)) for path in nodes), strict=True)
    sampled = tuple(range(len(PROMPT), len(nodes)))
    return Trace(tokens, parents, sampled, tuple(logprobs), (0,) * len(sampled), tuple(constraints)), cases


def naive(reference, path, allowed, temperature):
    logits = reference(torch.tensor([path[:-1]])).logits[0, -1]
    return (logits[allowed] / temperature).log_softmax(-1)[allowed.index(path[-1])]


@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "full"])
@pytest.mark.parametrize(
    ("attention", "budget", "temperature"), [("tree", 1024, 1.0), ("tree", 1, 0.6), ("plain", 1024, 1.7)]
)
def test_logprobs_and_gradients_are_over_the_allowed_tokens(
    attention, budget, temperature, lora, model, tmp_path, monkeypatch
):
    monkeypatch.setattr("sapwood.engine.model.lm_head.CHUNK_LOGITS", 5 * VOCABULARY)
    engine = make_engine(model, lora=lora, attention=attention, micro_batch_tokens=budget)
    reference = reference_of(engine, model, tmp_path)
    replies = list(zip(GRAMMARS, sample_all(engine.sampler, temperature=temperature), strict=True))
    # Each reply alone, and then all in one episode, where some meet on a node that another gave its log-prob.
    episodes = [*(episode([reply]) for reply in replies), episode(replies), episode(replies[::-1])]
    assert any(-1 in constraint.nodes for constraint in episodes[-1][0].constraints)
    examples = [Example(trace, advantage=number - 6.5) for number, (trace, _) in enumerate(episodes)]
    for example, (trace, cases) in zip(examples, episodes, strict=True):
        expected = torch.stack([naive(reference, *case, temperature) for case in cases])
        (-example.advantage * expected.sum()).backward()
        assert trace.logprobs == pytest.approx(expected.tolist(), abs=1e-4)

    def loss(batch):
        return LossOutput(-batch.advantages * batch.logprobs)

    asyncio.run(engine.learner.accumulate(examples, loss, temperature))
    actual, wanted = map(take_gradient, (engine.learner.parameters.items(), reference.named_parameters()))
    assert (actual - wanted).norm() < 1e-4 * wanted.norm()
    traces = [trace for trace, _ in episodes]
    for scores, trace in zip(asyncio.run(engine.learner.score(traces, temperature)), traces, strict=True):
        assert scores == pytest.approx(trace.logprobs, abs=1e-4)


@pytest.mark.parametrize("cache_tokens", [1000, 9])
def test_a_reply_does_not_depend_on_its_neighbours_grammars_or_on_preemption(cache_tokens, model):
    alone = make_engine(model).sampler
    expected = [
        asyncio.run(sample_with_grammar(alone, seed, grammar)) for seed, grammar in enumerate(GRAMMARS)
    ]
    gigabytes = (cache_tokens + 1) * alone._backbone.kv_bytes_per_token / 2**30
    sampler = make_engine(model, sampler={"cache_gb": gigabytes}).sampler
    assert list(map(ids, sample_all(sampler))) == list(map(ids, expected))
    was_preempted = (
        sampler.model_runner.scheduler.tokens_computed > alone.model_runner.scheduler.tokens_computed
    )
    assert was_preempted == (cache_tokens == 9)


def test_a_grammar_that_dies_midway_fails_only_its_own_request(model):
    sampler = make_engine(model).sampler
    before, dead, after = sample_all(
        sampler, [DIGITS, "start: /[0-9]{2}[A-Z]/", None]
    )  # no token has capitals
    assert isinstance(dead, InvalidRequestError)
    assert list(map(ids, sample_all(sampler, [DIGITS, None, None])[::2])) == [ids(before), ids(after)]


def test_the_likeliest_tokens_are_listed_among_the_allowed(model):
    for grammar, reply in zip(GRAMMARS, sample_all(make_engine(model).sampler, top_logprobs=4), strict=True):
        for token, allowed in zip(reply, ALLOWED[grammar], strict=False):
            top = dict(token.top)
            assert len(top) == min(4, len(allowed)) and top.keys() <= set(allowed)
            assert list(top.values()) == sorted(top.values(), reverse=True)
            assert top[token.id] == token.logprob if token.id in top else token.logprob <= min(top.values())


@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "full"])
def test_masks_are_kept_once_and_unpacked_a_chunk_at_a_time(lora, model, monkeypatch):
    monkeypatch.setattr("sapwood.engine.model.lm_head.CHUNK_LOGITS", 10 * VOCABULARY)
    learner, count = make_engine(model, lora=lora).learner, 200
    tokens = (5, *among("0123456789" * 20))
    nodes = tuple(range(1, count + 1))
    trace = Trace(tokens, tuple(range(-1, count)), nodes, (0.0,) * count, (0,) * count)
    trace = replace(trace, constraints=(Constraint("start: /[0-9]{300}/", tokens[1:], nodes),))
    unpacked, alive, forbidden = [], [], GrammarMasks.forbidden

    def watched(masks, numbers):
        assert len(masks.bits) == 2
        unpacked.append(weakref.ref((actual := forbidden(masks, numbers)).untyped_storage()))
        alive.append(sum(storage.nbytes() for reference in unpacked if (storage := reference()) is not None))
        return actual

    monkeypatch.setattr(GrammarMasks, "forbidden", watched)
    asyncio.run(learner.accumulate([Example(trace)], lambda batch: LossOutput(batch.logprobs)))
    assert max(alive) == 10 * VOCABULARY


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5"])
def test_forced_tokens_take_no_pass_and_are_what_a_pass_for_each_gives(name, models):
    grammar, passes = 'start: "abc" /[0-9]/ "def" /[0-9]/ "xy"', []
    tree, plain = (make_engine(models(name), attention=attention) for attention in ("tree", "plain"))
    tree.backbone.decoder.register_forward_hook(lambda *_: passes.append(1))
    options = {"grammar": grammar, "stop_ids": frozenset({END}), "routing": True, "top_logprobs": 2}
    for limits, length, num_passes in (
        ({}, 11, 3),
        ({"max_tokens": 6}, 6, 2),
        ({"stop_strings": ("b",)}, 2, 1),
    ):
        passes.clear()
        tree.sampler.free_kv_cache()
        asked = {"max_tokens": 20, **options, **limits}
        actual, expected = (asyncio.run(sample(each.sampler, PROMPT, **asked)) for each in (tree, plain))
        assert (len(actual), len(passes)) == (length, num_passes)
        for token, wanted in zip(actual, expected, strict=True):
            assert (token.id, token.finish, token.routing) == (wanted.id, wanted.finish, wanted.routing)
            assert token.logprob == pytest.approx(wanted.logprob, abs=1e-4)
            assert dict(token.top) == pytest.approx(dict(wanted.top), abs=1e-4)
