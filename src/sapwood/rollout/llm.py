"""The handle through which an agent reaches the policy."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from openai import AsyncOpenAI, OpenAI


@dataclass(frozen=True)
class LLM:
    """An OpenAI-compatible endpoint for one episode. Any client can use these three values."""

    base_url: str
    api_key: str = field(repr=False)
    model: str

    def openai(self) -> OpenAI:
        """An `openai` client for this episode. It is cheap to make: all share their connections."""
        from sapwood.rollout.clients import sync_client

        return sync_client(self.base_url, self.api_key)

    def async_openai(self) -> AsyncOpenAI:
        """Like `openai`, for an `async def` agent."""
        from sapwood.rollout.clients import async_client

        return async_client(self.base_url, self.api_key)
