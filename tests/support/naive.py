"""Random episodes, and their gradient from transformers and PEFT, one sampled token's context at a time."""

import asyncio
import random

import pytest
import torch
from support.tiny import VOCABULARY, take_gradient

from sapwood.core.episodes import Trace
from sapwood.core.learning import Example, LossOutput
from sapwood.core.sampling import Token
from sapwood.gateway.token_tree.tree import ROOT, TokenTree


def chain(length):
    """Return a trace that is one sequence, in which every token but the first was sampled."""
    count = length - 1
    tokens = tuple(random.Random(0).choices(range(VOCABULARY), k=length))
    return Trace(tokens, tuple(range(-1, count)), tuple(range(1, length)), (0.0,) * count, (0,) * count)


def random_examples(seed):
    """Return episodes that share prompts, fork anywhere, and often sample the same tokens."""
    rng = random.Random(seed)
    system = [rng.randrange(VOCABULARY) for _ in range(rng.randint(1, 12))]
    examples = []
    for _ in range(rng.randint(2, 5)):
        tree = TokenTree()
        nodes = [tree.extend(ROOT, system if rng.random() < 0.8 else [rng.randrange(VOCABULARY)])]
        for _ in range(rng.randint(1, 4)):
            node = tree.extend(rng.choice(nodes), rng.choices(range(3, 6), k=rng.randint(0, 6)))
            for id in rng.choices(range(2, 4), k=rng.randint(1, 4)):
                nodes.append(node := tree.add_sampled(node, Token(id, -rng.random(), 0)))
        examples.append(Example(tree.trace(), rng.gauss(0, 1), rng.random()))
    return examples


def episode_level_loss(batch):
    """Compute a loss that needs each episode whole, as GSPO and DPO do."""
    return LossOutput(-batch.advantages * batch.logprobs * torch.cos(batch.episode_sum(batch.logprobs) / 10))


def naive_logprobs(reference, trace, temperature):
    """Compute each sampled token's log-prob with a forward pass of its own."""
    actual = []
    for node in trace.sampled:
        context, at = [], trace.parents[node]
        while at != ROOT:
            context, at = [trace.tokens[at], *context], trace.parents[at]
        logits = reference(torch.tensor([context], device=reference.device)).logits[0, -1]
        actual.append((logits / temperature).log_softmax(-1)[trace.tokens[node]])
    return torch.stack(actual)


def assert_matches_reference(engine, reference, seeds):
    """Compare gradients and log-probs, and return the largest relative and absolute error."""
    errors, gaps = [], []
    for seed in seeds:
        examples, temperature = random_examples(seed), (1.0, 0.6)[seed % 2]
        logprobs = [naive_logprobs(reference, example.trace, temperature) for example in examples]
        expected_loss = sum(
            (-example.weight * example.advantage * values * torch.cos(values.sum() / 10)).sum()
            for example, values in zip(examples, logprobs, strict=True)
        )
        expected_loss.backward()
        report = asyncio.run(engine.learner.accumulate(examples, episode_level_loss, temperature))
        actual = take_gradient(engine.learner.parameters.items()).cpu()
        expected = take_gradient(reference.named_parameters()).cpu()
        errors.append(float((actual - expected).norm() / expected.norm()))
        assert errors[-1] < 1e-4, seed
        assert report.loss == pytest.approx(expected_loss.item(), rel=1e-4, abs=1e-4)
        scores = asyncio.run(engine.learner.score([example.trace for example in examples], temperature))
        for values, expected_values in zip(scores, logprobs, strict=True):
            gaps.append(float((torch.tensor(values) - expected_values.detach().cpu()).abs().max()))
            assert gaps[-1] < 1e-4
    return max(errors), max(gaps)
