"""Finding the rows that quote a task's text, as the recording of an agent that wraps it in a prompt does."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from sapwood.core.episodes import Task
from sapwood.data.images.decoding import is_data_url

_TOKEN = re.compile(r"[0-9a-z\u00c0-\u052f]+|\S")
"""A word, or else a character, since some scripts have no spaces."""
_FEW_ROWS = 10


def find_quotations(rows: Iterable[Task], texts: Iterable[str], min_tokens: int) -> dict[int, set[str]]:
    """Return which texts each row holds in any of its strings, by row index, ignoring case and whitespace.

    A text of fewer than `min_tokens` words and signs may occur by chance, so it has to be a whole string.
    One that most rows hold is part of the agent's instructions, and is passed over.
    """
    index = _TextIndex(texts, min_tokens)
    quoted = [{text for string in _strings(row) for text in index.texts_in(string)} for row in rows]
    counts = Counter(text for found in quoted for text in found)
    common = {text for text, count in counts.items() if count > max(len(quoted) / 2, _FEW_ROWS)}
    return {number: found - common for number, found in enumerate(quoted) if found - common}


class _TextIndex:
    """Many texts, indexed so that one pass over a string finds all that it holds."""

    def __init__(self, texts: Iterable[str], head: int) -> None:
        """Index each text by its first `head` tokens."""
        self._head = head
        self._texts = defaultdict[str, set[str]](set)
        self._lengths = defaultdict[tuple[str, ...], set[int]](set)
        self._hashes: set[int] = set()
        for text in texts:
            # An agent may put a task into its prompt as JSON.
            for spelling in {text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}:
                if tokens := _tokens(spelling):
                    self._texts[" ".join(tokens)].add(text)
                    self._lengths[tuple(tokens[:head])].add(len(tokens))
                    self._hashes.add(sum(map(hash, tokens)))

    def texts_in(self, string: str) -> Iterator[str]:
        """Yield the texts that a string holds. Running sums of hashes rule out a span without reading it."""
        tokens = _tokens(string)
        yield from self._texts.get(" ".join(tokens), ())
        sums = [0, *accumulate(map(hash, tokens))]
        for start, head in enumerate(zip(*(tokens[shift:] for shift in range(self._head)), strict=False)):
            for length in self._lengths.get(head, ()):
                if (end := start + length) < len(sums) and sums[end] - sums[start] in self._hashes:
                    yield from self._texts.get(" ".join(tokens[start:end]), ())


def _tokens(text: str) -> list[str]:
    return _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold())


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
    elif isinstance(value, str) and not is_data_url(value):
        yield value
