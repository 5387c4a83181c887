"""Token sampling: its distribution, that batching changes no token, and that it waits for no device."""

import math
import random

import numpy as np
import pytest
import torch
from support.second_device import count_waits

from sapwood.core.sampling import SampleRequest, Token
from sapwood.engine.inference import token_sampling
from sapwood.engine.inference.token_sampling import SamplingInput, sample_tokens, top_logprobs
from sapwood.engine.transfers import to_host

SIZE = 700
KINDS = {
    "plain": {},
    "top_p": {"top_p": 0.8},
    "top_k": {"top_k": 20},
    "both": {"top_k": 20, "top_p": 0.8},
    "top_logprobs": {"top_logprobs": 3},
    "grammar": {"grammar": True},
    "all": {"top_p": 0.8, "top_logprobs": 3, "grammar": True},
}


def draw(logits, inputs, temperature):
    ids, logprobs, *top = to_host(sample_tokens(logits, inputs, temperature))
    counts = [entry.request.top_logprobs for entry in inputs]
    tops = map(top_logprobs, *top, counts) if top else [()] * len(inputs)
    return [
        Token(*pair, 0, top=own) for *pair, own in zip(ids.tolist(), logprobs.tolist(), tops, strict=True)
    ]


def sampling_input(number, row, grammar=False, **options):
    allowed = np.random.default_rng(number).random(SIZE) < (0.3 if number % 4 else 0.01)
    bits = np.packbits(allowed, bitorder="little") if grammar else None
    return SamplingInput(SampleRequest((5,), 1, seed=7**number, **options), row, number, bits)


def varied_inputs(count, kind):
    """No two ask for quite the same."""
    steps = {"top_p": 0.005, "top_k": 1, "top_logprobs": 1, "grammar": 0}
    return [
        sampling_input(row, row, **{name: value + row * steps[name] for name, value in KINDS[kind].items()})
        for row in range(count)
    ]


def random_logits(rows, seed=0):
    return torch.randn(rows, SIZE, generator=torch.Generator().manual_seed(seed)) * 3


def splitmix(state):
    state %= 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def naive_noise(seed, position, count):
    gamma = 0x9E3779B97F4A7C15
    assert splitmix(gamma) == 0xE220A8397B1DCDAF  # the first number of SplitMix64 with a seed of 0
    key = splitmix(splitmix(seed) + position * gamma)
    uniforms = (splitmix(key + gamma * (1 + index)) % 2**63 / 2**63 for index in range(count))
    return torch.tensor([-math.log(-math.log1p(-uniform)) for uniform in uniforms])


def sample_alone(logits, entry, temperature):
    """The id, log-prob and top ids of one entry, by sorting the whole row."""
    request, logits = entry.request, logits[entry.row] / (temperature or 1)
    if entry.allowed is not None:
        logits = logits.masked_fill(
            ~torch.from_numpy(np.unpackbits(entry.allowed, count=SIZE, bitorder="little")).bool(), -math.inf
        )
    logprobs = logits.log_softmax(-1)
    order = logprobs.argsort(descending=True)[: int(logprobs.isfinite().sum())]
    kept = order[: request.top_k]
    if request.top_p < 1:
        kept = kept[: 1 + int((logprobs[kept].softmax(-1).cumsum(-1) < request.top_p).sum())]
    among = torch.full((3 * 256,), -math.inf).index_copy(0, kept, logprobs[kept]).view(3, 256)
    noise = naive_noise(request.seed, entry.position, 3 + 256)
    bucket = int((among.logsumexp(-1) + noise[:3]).argmax())
    id = bucket * 256 + int((among[bucket] + noise[3:]).argmax()) if temperature else int(order[0])
    return id, pytest.approx(float(logprobs[id]), abs=1e-5), order[: request.top_logprobs].tolist()


@pytest.mark.parametrize("per_row_devices", [{"cpu"}, set()])
@pytest.mark.parametrize("seed", range(6))
def test_a_token_sampled_in_a_mixed_batch_is_the_one_sampled_alone(seed, per_row_devices, monkeypatch):
    monkeypatch.setattr(token_sampling, "_TOPK_PER_ROW_DEVICES", per_row_devices)
    choices = {"top_logprobs": [0, 0, 2, 20]}
    if seed:
        choices |= {"top_p": [1, 1, 0, 0.5, 0.95], "top_k": [None, None, 1, 3, 50, 10**6], "grammar": [0, 1]}

    def inputs():
        rng = random.Random(seed)
        return [
            sampling_input(
                number, rng.randrange(30), **{name: rng.choice(values) for name, values in choices.items()}
            )
            for number in range(48)
        ]

    logits, temperature = random_logits(30, seed), [1, 1.7, 0][seed % 3]
    actual = draw(logits, inputs(), temperature)
    assert torch.equal(logits, random_logits(30, seed))
    expected = [sample_alone(logits, entry, temperature) for entry in inputs()]
    assert [(token.id, token.logprob, [id for id, _ in token.top]) for token in actual] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_an_accelerator_draws_the_cpus_tokens_and_is_waited_for_once(kind, accelerator, request):
    is_real = torch.cuda.is_available()
    device = accelerator if is_real else request.getfixturevalue("second_device")
    logits, inputs = random_logits(32).to(device), varied_inputs(32, kind)
    with count_waits() as waits:
        actual = draw(logits, inputs, 0.7)
    assert waits.total() == 1 or is_real
    assert [token.id for token in actual] == [token.id for token in draw(logits.cpu(), inputs, 0.7)]


def test_samples_follow_the_distribution_across_buckets():
    probabilities = {3: 0.1, 200: 0.2, 300: 0.3, 599: 0.4}
    logits = torch.full((1, 600), -50.0)
    logits[0, list(probabilities)] = 0.5 * torch.tensor(list(probabilities.values())).log()
    # Neighbouring seeds and positions, which a poor hash would correlate.
    inputs = [
        SamplingInput(SampleRequest((5,), 1, seed=seed), 0, at) for seed in range(200) for at in range(100)
    ]
    tokens = draw(logits, inputs, 0.5)
    actual = [token.id for token in tokens]
    for lag in (1, 100):
        assert np.mean(np.equal(actual[lag:], actual[:-lag])) == pytest.approx(0.3, abs=0.012)
    assert {id: actual.count(id) / 20_000 for id in set(actual)} == pytest.approx(probabilities, abs=0.012)
    assert np.exp(tokens[0].logprob) == pytest.approx(probabilities[actual[0]])
    assert [draw(logits, inputs[:1], temperature)[0].id for temperature in (0, 1e-300)] == [599, 599]


@pytest.mark.parametrize(
    ("cut", "kept"),
    [
        ({"top_k": 2}, [300, 599]),
        ({"top_k": 10**9}, [3, 200, 300, 599]),
        ({"top_p": 0.75}, [200, 300, 599]),
        ({"top_p": 0}, [599]),
        ({"top_k": 3, "top_p": 0.75}, [300, 599]),
    ],
)
def test_top_k_and_top_p_narrow_the_candidates_and_leave_logprobs_and_neighbours_alone(cut, kept):
    probabilities = {3: 0.1, 200: 0.2, 300: 0.3, 599: 0.4}
    logits = torch.full((1, 600), -50.0)
    logits[0, list(probabilities)] = torch.tensor(list(probabilities.values())).log()

    def draws(count, **options):
        return [SamplingInput(SampleRequest((5,), 1, **options), 0, at) for at in range(count)]

    tokens = draw(logits, draws(50) + draws(3000, **cut), 1.0)
    assert tokens[:50] == draw(logits, draws(50), 1.0)
    actual = [token.id for token in tokens[50:]]
    expected = {id: probabilities[id] / sum(map(probabilities.get, kept)) for id in kept}
    assert {id: actual.count(id) / 3000 for id in set(actual)} == pytest.approx(expected, abs=0.03)
    assert np.exp([token.logprob for token in tokens[50:]]) == pytest.approx(
        list(map(probabilities.get, actual))
    )
