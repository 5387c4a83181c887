"""The routes that online learning adds to the gateway: rewards, rollbacks and named episodes."""

import logging
import re
from collections.abc import Mapping
from functools import partial
from typing import Protocol

from pydantic import Field

from sapwood.core.errors import HttpError, InvalidRequestError
from sapwood.core.request_limits import process_request
from sapwood.gateway.apis.parameters import Json, RequestModel
from sapwood.gateway.protocol import ChatSession

LEARNING_ROUTES: Mapping[str, str] = {"rewards": "POST", "learning": "GET", "learning/rollback": "POST"}
MAX_REWARD = 1e9
_HEADER = "sapwood-episode"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")
log = logging.getLogger(__name__)


class OnlineLearning(Protocol):
    """What the gateway needs of a server that learns from its traffic."""

    def chat(self, episode: str | None, response: str) -> ChatSession:
        """Return the session for one request, which records it in `episode` or under the response's id."""

    async def post_reward(self, episode: str, reward: float) -> bool:
        """Store an episode's reward durably, and return whether it is new."""

    async def roll_back(self, step: int, discard_pending: bool) -> None:
        """Go back to the weights of a step's checkpoint."""

    def status(self) -> Json:
        """Return the body of `GET /v1/learning`."""


class RewardRequest(RequestModel):
    """The body of `POST /v1/rewards`."""

    episode: str
    reward: float = Field(strict=True, allow_inf_nan=False, ge=-MAX_REWARD, le=MAX_REWARD)


class _RollbackRequest(RequestModel):
    """The body of `POST /v1/learning/rollback`."""

    step: int = Field(strict=True)
    discard_pending: bool = Field(False, strict=True)


async def handle_learning_route(learning: OnlineLearning, route: str, body: bytes) -> Json:
    """Handle a request to one of `LEARNING_ROUTES`, and return the response's body."""
    try:
        if route == "rewards":
            posted = await process_request(partial(RewardRequest.parse, body), len(body))
            is_new = await learning.post_reward(_check_episode_name(posted.episode), posted.reward)
            return {"episode": posted.episode, "reward": posted.reward, "duplicate": not is_new}
        if route == "learning/rollback":
            rollback = await process_request(partial(_RollbackRequest.parse, body), len(body))
            await learning.roll_back(rollback.step, rollback.discard_pending)
        return learning.status()
    except InvalidRequestError:
        raise
    except Exception as error:
        log.error("A request to /v1/%s failed: %s", route, error)
        raise HttpError(503, f"The request failed: {error}. Try again.") from error


def requested_episode(in_path: str | None, headers: Mapping[str, str]) -> str | None:
    """Return the episode that the request's URL or `Sapwood-Episode` header names, if any."""
    names = {name for name in (in_path, headers.get(_HEADER)) if name is not None}
    if len(names) > 1:
        raise InvalidRequestError("The URL and the Sapwood-Episode header name different episodes. Keep one.")
    return _check_episode_name(names.pop()) if names else None


def not_learning_error() -> HttpError:
    """Build the error for an online-learning route on a server that does not learn."""
    return HttpError(404, "Episodes and rewards are for a server that learns: `sapwood serve --learn`.")


def _check_episode_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        rule = "a letter or digit, then up to 127 letters, digits and _.:-"
        raise InvalidRequestError(f"{name!r:.200} is not a valid episode name: use {rule}.", param="episode")
    return name
