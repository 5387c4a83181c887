import random
from functools import cache
from itertools import accumulate, pairwise, permutations

import pytest
from support.scripted import FULL_TEMPLATE
from support.teachers import llama_style_tokenizer
from support.tiny import SMOL
from transformers import AutoTokenizer

from sapwood.training.distillation.alignment import shared_boundaries, token_bytes_of

T5 = "google-t5/t5-small"
WORDS = [
    "the",
    "theorem",
    "ok",
    "1894",
    "3.14",
    "naïve",
    "Straße",
    "東京都",
    "雪が降る",
    "한국어",
    "🙂",
    "👩‍🔬",
]
WORDS += ["🇳🇴", "don't", "x_y", "{}", "Ġ", "<0x41>", "\n", "\n\n", "\t", " ", "मौसम"]
MADE_HERE = {"bytes": lambda: FULL_TEMPLATE.vocabulary.tokenizer, "llama": llama_style_tokenizer}


@cache
def splitter(name):
    tokenizer = MADE_HERE[name]() if name in MADE_HERE else AutoTokenizer.from_pretrained(name)
    token_bytes = token_bytes_of(tokenizer)
    return lambda text: [*map(token_bytes, tokenizer.encode(text, add_special_tokens=False))]


def random_text(rng):
    return " the" + "".join(rng.choice(["", " "]) + rng.choice(WORDS) for _ in range(rng.randint(1, 30)))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("bytes", "llama"),
        *(
            pytest.param(*pair, marks=pytest.mark.outside)
            for pair in permutations([SMOL, "openai-community/gpt2", "llama"], 2)
        ),
    ],
)
def test_chunks_end_at_every_byte_where_both_tokenizers_cut_and_at_no_other(one, other):
    rng = random.Random(0)
    for _ in range(200):
        left, right = splitter(one)(text := random_text(rng)), splitter(other)(text)
        assert b"".join(left) == b"".join(right) == text.encode()
        naive = [
            (i, j)
            for i, left_end in enumerate([0, *accumulate(map(len, left))])
            for j, right_end in enumerate([0, *accumulate(map(len, right))])
            if left_end == right_end
        ]
        assert shared_boundaries(left, right) == naive


@pytest.mark.outside
@pytest.mark.parametrize("other", [SMOL, "openai-community/gpt2", "llama"])
def test_what_a_tokenizer_drops_or_does_not_know_spoils_no_other_chunk(other):
    rng = random.Random(1)
    for _ in range(200):
        known = [f" {word}" for word in rng.sample(["house", "river", "green", "seven", "walk", "under"], 4)]
        text = "".join(f"{word} {rng.choice(WORDS)} ." for word in known)
        left, right = splitter(other)(text), splitter(T5)(text)
        boundaries = shared_boundaries(left, right)
        assert (boundaries[0], boundaries[-1]) == ((0, 0), (len(left), len(right)))
        chunks = [(b"".join(left[a:c]), b"".join(right[b:d])) for (a, b), (c, d) in pairwise(boundaries)]
        assert all(ours and theirs for ours, theirs in chunks)
        assert all((word.encode(), word.encode()) in chunks for word in known)


def test_a_difference_lies_within_one_chunk():
    left = [b"<call>", b'{"', b"arguments", b'":', b" 1", b"2", b"}", b"</call>", b"\xff"]
    right = [b'{"', b"param", b"eters", b'":', b" 12", b"}", b"\xff"]
    assert shared_boundaries(left, right) == [(0, 0), (2, 1), (3, 3), (4, 4), (6, 5), (7, 6), (9, 7)]
    assert shared_boundaries(left, []) == []
