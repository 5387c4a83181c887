"""A request while it runs: its tokens, its grammar, and how far the engine has computed it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sapwood.core.errors import InvalidRequestError
from sapwood.core.sampling import SampleRequest
from sapwood.engine.attention.kv_cache import PrefixNode
from sapwood.engine.attention.layout import IntArray
from sapwood.engine.model.backbone import PublishedWeights
from sapwood.engine.model.grammar_masks import GrammarState


class RunningSequence:
    """A running request, with its tokens so far."""

    def __init__(self, request: SampleRequest, reply: Sequence[int] = ()) -> None:
        """Start a request, or go on from the part of its reply that has been returned."""
        self.request = request
        self.tokens = [*request.prompt, *reply]
        """The prompt and the reply."""
        self.num_returned = len(self.tokens)
        """How many of them the caller has been given."""
        self.num_forced = 0
        """How many of the last were forced by its grammar. They are returned with the next sampled token."""
        self.has_ended = False
        self.allowed: NDArray[np.uint8] | None = None
        """The tokens that its grammar allows next, at a bit each, once `follow_grammar` has found them."""
        self._grammar_state: GrammarState | None = None

    @cached_property
    def prompt_ids(self) -> IntArray:
        """The prompt as an array."""
        return np.array(self.request.prompt, dtype=np.int64)

    @property
    def num_unreported_routing(self) -> int:
        """How many of its last tokens' expert choices are reported with its next tokens."""
        if not self.request.routing:
            return 0
        is_first_token = len(self.tokens) - self.num_forced == len(self.request.prompt)
        return len(self.tokens) if is_first_token else self.num_forced + 1

    def follow_grammar(
        self, start: Callable[[str], GrammarState], decode: Callable[[Sequence[int]], str], skips: bool
    ) -> None:
        """Find the tokens that may come next. With `skips`, first append those that the grammar forces.

        They are computed together in the next pass. A token that ends the reply is always left to be sampled,
        so that every token before it has its keys, its activations and its routing.
        """
        request, tokens = self.request, self.tokens
        assert request.grammar is not None
        self._grammar_state = self._grammar_state or start(request.grammar)
        while True:
            allowed = self._grammar_state.allowed(tokens, len(request.prompt), len(tokens))
            if not (count := np.count_nonzero(allowed)):
                raise InvalidRequestError("The grammar allows none of the model's tokens here.")
            if count > 1 or not skips:
                break
            tokens.append(int(allowed.argmax()))
            if request.finish_reason(tokens, decode):
                tokens.pop()
                break
            self.num_forced += 1
        self.allowed = np.packbits(allowed, bitorder="little")

    def roll_back(self) -> None:
        """Forget the tokens that the caller has not had, after a step has failed."""
        del self.tokens[self.num_returned :]
        self.num_forced, self.has_ended, self.allowed, self._grammar_state = 0, False, None, None


@dataclass(eq=False, slots=True)
class Cursor:
    """How far a sequence has been computed in the KV cache, and its part in the pass being scheduled."""

    sequence: RunningSequence
    node: PrefixNode
    """The last computed token, which is pinned."""
    slots: IntArray
    """The slot of each token on its path."""
    row: int
    """Its row in the device's table of slots."""
    weights: PublishedWeights
    depth: int = 0
    num_new: int = 0
    """How many of its last tokens the pass computes."""
    num_in_table: int = 0
    source_state: int = 0
    target_state: int = 0
    """For a hybrid, the slots of the recurrent state before those tokens and after them."""


class ReadySequence(NamedTuple):
    """A sequence whose tokens are all computed. Its next is sampled from this row of hidden states."""

    sequence: RunningSequence
    row: int
    version: int


@dataclass(frozen=True)
class ForwardOutput:
    """What a forward pass leaves for sampling."""

    ready: list[ReadySequence]
    hidden: Tensor
    """[rows, H]."""
    routing: Tensor | None = None
    """[tokens, layers, k]: the expert choices that the ready sequences have yet to report, in their order."""
