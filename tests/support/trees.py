"""Traces in the shapes that training meets: a group on one prompt, and a conversation that is rewritten."""

import random

from support.tiny import VOCABULARY

from sapwood.core.episodes import Trace


def _trace(tokens, parents, sampled):
    return Trace(tuple(tokens), tuple(parents), tuple(sampled), (0.0,) * len(sampled), (0,) * len(sampled))


def group(prompt, reply, size=8, seed=0):
    """Return the traces of `size` different replies to one prompt, of these lengths."""
    rng, length = random.Random(seed), prompt + reply
    shared = [seed % VOCABULARY, *rng.choices(range(VOCABULARY), k=prompt - 1)]
    replies = [[number, *rng.choices(range(VOCABULARY), k=reply - 1)] for number in range(size)]
    return [_trace(shared + own, range(-1, length - 1), range(prompt, length)) for own in replies]


def rewritten_conversation(turns, prompt, reply, seed=0):
    """Return a trace in which each reply is a branch, since the history goes on without it."""
    rng, tokens, parents, sampled, last = random.Random(seed), [], [], [], -1
    for _ in range(turns):
        start = len(tokens)
        tokens += [3, *rng.choices(range(VOCABULARY), k=prompt - 1)]
        tokens += [4, *rng.choices(range(VOCABULARY), k=reply - 1)]
        parents += [last, *range(start, len(tokens) - 1)]
        sampled += range(start + prompt, len(tokens))
        last = start + prompt - 1
    return _trace(tokens, parents, sampled)
