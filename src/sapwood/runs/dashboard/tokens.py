"""Decoding a stored token tree to text, with the tokenizer of the run's model if it is on this machine."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from sapwood.core.errors import InputError
from sapwood.runs.metrics import Row
from sapwood.runs.saved_manifest import read_settings

_FILE = "tokenizer.json"
_PATCH = -1
_LONGEST_CHARACTER = 4
"""In bytes, and so at most in tokens."""


class DecodedToken(NamedTuple):
    """A token, or the several that spell one character or stand for one image."""

    text: str | None
    """None for an image, and where there is no tokenizer."""
    ids: list[int]
    logprob: float | None
    """None unless it was sampled."""


@dataclass(frozen=True)
class TreeSegment:
    """The tokens from one fork of a tree to the next."""

    parent: int | None
    role: str
    pieces: list[DecodedToken]


def find_tokenizer(run: Path) -> Tokenizer | None:
    """Find a run's tokenizer in the model's folder, the Hub's cache or a checkpoint, without downloading."""
    from huggingface_hub import try_to_load_from_cache

    name = ""
    with suppress(InputError):  # a damaged manifest hides no episode
        name = str(read_settings(run).get("model.name", ""))
    files = [run / name / _FILE, *run.glob(f"checkpoints/*/{_FILE}")]
    with suppress(ValueError):  # a folder's name is not one of the hub's
        files += [Path(cached)] if isinstance(cached := try_to_load_from_cache(name, _FILE), str) else []
    for file in files:
        with suppress(Exception):  # that library raises nothing narrower
            return _load(file, file.stat().st_mtime_ns)
    return None


@lru_cache(maxsize=4)
def _load(file: Path, _version: int) -> Tokenizer:
    return Tokenizer.from_file(str(file))


class StoredTokenTree:
    """The token tree of a stored episode."""

    def __init__(self, stored: Row, tokenizer: Tokenizer | None) -> None:
        self._tokens: list[int] = stored["tokens"]
        self._forks: dict[int, int] = dict(stored["forks"])
        self._logprobs: dict[int, float] = dict(zip(stored["sampled"], stored["logprobs"], strict=True))
        self._ends: dict[int, int] = dict(zip(stored["calls"], stored["sampled"], strict=False))
        self._tokenizer = tokenizer

    def reply(self, call: int, length: int) -> list[DecodedToken] | None:
        """Return the pieces of one call's reply.

        It is None if an earlier call had sampled all of it, since the tree then names only that one.
        """
        nodes, node = list[int](), self._ends.get(call, -1)
        while node in self._logprobs and len(nodes) < length:
            nodes.append(node)
            node = self._parent(node)
        return self._pieces(nodes[::-1]) if nodes else None

    def segments(self, role: str, first: int) -> list[TreeSegment]:
        """Split the tree at its forks into segments, parents first, which are numbered from `first`."""
        children = Counter(map(self._parent, range(len(self._tokens))))
        found: list[tuple[int | None, list[int]]] = []
        segment_of: dict[int, int] = {}
        for node in range(len(self._tokens)):
            if (parent := self._parent(node)) < 0 or children[parent] > 1:
                segment_of[node] = len(found)
                found.append((None if parent < 0 else first + segment_of[parent], []))
            found[segment_of.setdefault(node, segment_of.get(parent, 0))][1].append(node)
        return [TreeSegment(parent, role, self._pieces(nodes)) for parent, nodes in found]

    def _parent(self, node: int) -> int:
        return self._forks.get(node, node - 1)

    def _pieces(self, nodes: Sequence[int]) -> list[DecodedToken]:
        pieces = []
        for is_image, consecutive in groupby(nodes, lambda node: self._tokens[node] == _PATCH):
            run = [*consecutive]
            pieces += [DecodedToken(None, [_PATCH] * len(run), None)] if is_image else self._decode(run)
        return pieces

    def _decode(self, nodes: Sequence[int]) -> list[DecodedToken]:
        # Some tokenizers drop the space before a text's first word, so each is decoded after the one before.
        parent = self._parent(nodes[0])
        before = [self._tokens[parent]] if parent >= 0 and self._tokens[parent] != _PATCH else []
        pieces, start = [], 0
        for end in range(1, len(nodes) + 1):
            ids = [self._tokens[node] for node in nodes[start:end]]
            text = self._text(before, ids)
            if text and text[-1] == "\ufffd" and len(ids) < _LONGEST_CHARACTER and end < len(nodes):
                continue
            logprobs = [self._logprobs[node] for node in nodes[start:end] if node in self._logprobs]
            pieces.append(DecodedToken(text, ids, sum(logprobs) if logprobs else None))
            before, start = ids, end
        return pieces

    def _text(self, before: list[int], ids: list[int]) -> str | None:
        if not self._tokenizer:
            return None
        head = self._tokenizer.decode(before, skip_special_tokens=False)
        text = self._tokenizer.decode(before + ids, skip_special_tokens=False)
        return str(text[len(head) :] if text.startswith(head) else text[len(head) - 1 :])


def token_trees(row: Row, tokenizer: Tokenizer | None) -> list[TreeSegment]:
    """Return the segments of all of an episode's token trees."""
    segments: list[TreeSegment] = []
    for role, stored in row["trees"].items():
        segments += StoredTokenTree(stored, tokenizer).segments(role, len(segments))
    return segments
