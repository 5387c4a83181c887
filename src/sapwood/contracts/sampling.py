"""The sampler seam: token ids in, a stream of sampled tokens out."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Literal, Protocol

Finish = Literal["stop_id", "stop_string", "length"]
DEFAULT_ADAPTER = "policy"


@dataclass(frozen=True)
class SampleRequest:
    """One continuation. Its tokens depend on these fields and the weights, not on other requests."""

    prompt: tuple[int, ...]
    max_tokens: int
    temperature: float = 1.0
    """0 takes the likeliest token, and reports its log-prob at temperature 1."""
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    adapter: str | None = DEFAULT_ADAPTER
    """The name that weights were published under, or None for the base model."""
    grammar: str | None = None
    """In llguidance's Lark. Tokens are drawn among those that it allows, and log-probs are over those."""
    top_p: float = 1.0
    top_k: int | None = None
    """These two narrow the draw and leave log-probs as they are, so they are not for training."""
    top_logprobs: int = 0


@dataclass(frozen=True)
class Token:
    """A sampled token. The last one, which is the stop id if there was one, says why it is the last."""

    id: int
    logprob: float
    version: int
    finish: Finish | None = None
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest ids and their log-probs, as many as were asked for and allowed."""


class Sampler(Protocol):
    @property
    def context(self) -> int:
        """The most tokens that a prompt and its continuation may have together."""

    def stream(self, request: SampleRequest) -> AsyncGenerator[Token, None]:
        """Yields tokens as they are sampled. Closing the stream cancels the request."""
