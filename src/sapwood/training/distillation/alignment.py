"""Aligning two tokenizations of a text on the byte boundaries that they share.

The chunks are those of approximate likelihood matching (Minixhofer et al., 2025):
https://arxiv.org/abs/2503.20083.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cache
from itertools import accumulate, takewhile
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Boundary = tuple[int, int]
"""A place between tokens in both tokenizations, as the number of each one's tokens before it."""
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
_WORD_OR_CHARACTER = re.compile(rb"\w+|[\xc2-\xf4][\x80-\xbf]*|.", re.DOTALL)


def token_bytes_of(tokenizer: PreTrainedTokenizerBase) -> Callable[[int], bytes]:
    """Return a function from a token id to its bytes, for a byte-level BPE or a SentencePiece tokenizer.

    Decoding cannot give these: it replaces a part of a character, and drops a text's first space.
    """
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    is_byte_level = tokenizer.convert_tokens_to_string(["a", "Ġb"]) == "a b"
    added = tokenizer.added_tokens_decoder

    @cache
    def token_bytes(id: int) -> bytes:
        if id in added:
            return str(added[id].content).encode()
        piece = str(tokenizer.convert_ids_to_tokens(id) or "")  # a model may have more ids than its tokenizer
        if is_byte_level and all(character in byte_of for character in piece):
            return bytes(byte_of[character] for character in piece)
        if fallback := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        return piece.replace("▁", " ").encode()

    return token_bytes


def shared_boundaries(left: Sequence[bytes], right: Sequence[bytes]) -> list[Boundary]:
    """List where both sequences of tokens can be cut, from their start to their end.

    Each chunk between two boundaries has tokens of both. Where the texts differ, as when a tokenizer
    normalizes or a template writes a tool call in its own way, the difference lies within one chunk.
    """
    if not (left and right):
        return []
    left_counts, right_counts = _counts_by_offset(left), _counts_by_offset(right)
    boundaries = [(0, 0)]
    for left_start, right_start, size in _equal_spans(b"".join(left), b"".join(right)):
        for offset in range(size + 1):
            i, j = left_counts.get(left_start + offset, 0), right_counts.get(right_start + offset, 0)
            if boundaries[-1][0] < i < len(left) and boundaries[-1][1] < j < len(right):
                boundaries.append((i, j))
    return [*boundaries, (len(left), len(right))]


def _counts_by_offset(tokens: Sequence[bytes]) -> dict[int, int]:
    """Map the byte offset at which each token ends to the number of tokens up to there."""
    return {offset: count for count, offset in enumerate(accumulate(map(len, tokens)), 1)}


def _equal_spans(left: bytes, right: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the start in each text, and the size, of the spans of bytes that they have in common."""
    if left == right:
        yield 0, 0, len(left)
        return
    lefts, rights = _WORD_OR_CHARACTER.findall(left), _WORD_OR_CHARACTER.findall(right)
    left_offsets, right_offsets = ([0, *accumulate(map(len, units))] for units in (lefts, rights))
    # A diff takes more than linear time, so it is given only what lies between the equal ends.
    head = _count_equal(lefts, rights)
    tail = _count_equal(lefts[head:][::-1], rights[head:][::-1])
    left_end, right_end = len(lefts) - tail, len(rights) - tail
    middle = SequenceMatcher(None, lefts[head:left_end], rights[head:right_end]).get_matching_blocks()
    blocks = [(head + i, head + j, count) for i, j, count in middle]
    for i, j, count in [(0, 0, head), *blocks, (left_end, right_end, tail)]:
        if count:
            yield left_offsets[i], right_offsets[j], left_offsets[i + count] - left_offsets[i]


def _count_equal(left: Sequence[bytes], right: Sequence[bytes]) -> int:
    return sum(takewhile(bool, map(bytes.__eq__, left, right)))
