"""The retry policy: deciding whether a failure is an outage, or follows from the policy's reply.

A tool's API answers 503 or times out when it is down, but a reply can make it do so too. So the episode
is replayed with the same seed, and an episode that passed before is replayed beside it as a canary. While
the canary fails too, it is an outage, and is waited out. If the canary passes each time and the episode
keeps failing, the reply is the cause. A canary may not need the service at all, or be answered from a cache,
so no verdict comes before a short outage would have ended.

The same seed gives the same replies, and so no second chance, only under the same weights. Under newer ones a
retry may pass with another reply, and a canary that fails by itself is discarded.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

from sapwood.config.rollout import RolloutSettings
from sapwood.core.episodes import FAULT_BY_PHASE, INFRASTRUCTURE, Failure, Rollout
from sapwood.core.retry import Backoff

log = logging.getLogger(__name__)
BACKOFF = Backoff(first=0.25, longest=8.0, jitter=True)
SHORTEST_WAIT = 70.0
"""Seconds that a failing service gets whatever the canaries say. Rate limits mostly count by the minute."""
_FLAKY_FACTOR = 4
"""How many times more failures it takes to blame a reply once others have come through the same error."""
_MAX_CANARIES = 32
_OUTAGE_WARNING = "Waiting out an outage, for up to %g s (rollout.patience). %s"

RetryDecision = Literal["retry", "penalize", "drop"]
ReplayCanary = Callable[[bool], Awaitable[Rollout]]
"""Replays a canary episode. Its argument says whether to sample anew, in place of the cached replies."""
_FailureKind = tuple[str, str | None, str, frozenset[str]]


@dataclass
class RetryState:
    """The failures of one episode so far."""

    failures: list[Failure] = field(default_factory=list)
    failures_while_up: int = 0
    """The number of failures after which a canary episode passed."""
    kind: _FailureKind | None = None


@dataclass
class _Outage:
    """What is known of one kind of failure, from all the episodes that met it."""

    tools: frozenset[str]
    unbroken_since: float | None = None
    """The first failure since an episode last recovered from it."""
    down_since: float | None = None
    """No canary has passed since then."""
    is_flaky: bool = False
    has_warned: bool = False


@dataclass
class _Canary:
    """An episode that passed, which is replayed to test whether a service is up."""

    replay: ReplayCanary
    tools: frozenset[str]
    calls: int
    began: float
    has_passed: bool = True
    """`began` and `has_passed` describe its latest replay."""


class RetryPolicy:
    """The policy that retries, penalises or drops an episode whose failure looks like an outage."""

    def __init__(self, settings: RolloutSettings) -> None:
        self._first_attempts = 0
        self._settings = settings
        self._outages: dict[_FailureKind, _Outage] = {}
        self._canaries: dict[tuple[frozenset[str], int], _Canary] = {}
        self._probing = asyncio.Lock()

    @contextmanager
    def first_attempt(self) -> Iterator[None]:
        """Mark a first attempt as running, since it may yet become a canary episode."""
        self._first_attempts += 1
        try:
            yield
        finally:
            self._first_attempts -= 1

    def add_canary(self, rollout: Rollout, began: float, replay: ReplayCanary) -> None:
        """Keep an episode as a canary: the latest for each set of tools and number of calls."""
        canary = _Canary(replay, _tools(rollout), len(rollout.calls), began)
        self._canaries.pop((canary.tools, canary.calls), None)
        self._canaries[canary.tools, canary.calls] = canary
        if len(self._canaries) > _MAX_CANARIES:
            del self._canaries[next(iter(self._canaries))]
        for outage in self._outages.values():
            if _shares_tools(canary, outage.tools):
                outage.down_since = None

    def note_recovery(self, state: RetryState) -> None:
        """Note that a retry got past its failure."""
        if state.kind:
            outage = self._outages[state.kind]
            outage.unbroken_since = outage.down_since = None
            outage.is_flaky |= state.failures_while_up > 0

    async def decide(self, state: RetryState, rollout: Rollout, reply_may_be_cause: bool) -> RetryDecision:
        """Decide what to do after one more failure. Back off before deciding on a retry.

        `reply_may_be_cause` says that the model had replied, so that the policy can be at fault.
        """
        failure, now = rollout.failure, time.monotonic()
        assert failure
        state.failures.append(failure)
        if failure.symptom == "busy":  # it has already waited in the BusyQueue
            return "drop"
        in_agent = reply_may_be_cause and failure.phase == "agent"
        tools = frozenset(call.name for call in (rollout.calls[-1].tool_calls if in_agent else ()))
        state.kind = (failure.phase, failure.symptom, failure.message.partition(":")[0][:20], tools)
        outage = self._outages.setdefault(state.kind, _Outage(tools))
        outage.unbroken_since = outage.unbroken_since or now
        shortest = 0 if failure.symptom == "set_up" else min(SHORTEST_WAIT, self._settings.patience)
        is_early = now - outage.unbroken_since < shortest
        canary_passes: bool | None = None
        # One early probe shows a service that fails at random. More would only use up its rate limit.
        if not is_early or len(state.failures) == 1:
            calls = len(rollout.calls) if in_agent else 0
            canary_passes = await self._canary_passes(tools, calls, now, resample=not reply_may_be_cause)
        if canary_passes:
            state.failures_while_up += 1
            needed = (self._settings.retries + 1) * (_FLAKY_FACTOR if outage.is_flaky else 1)
            if state.failures_while_up >= needed and not is_early:
                return "penalize" if reply_may_be_cause else "drop"
        else:
            should_wait = self._should_wait(failure, outage, canary_passes is None, reply_may_be_cause)
            if not (should_wait or is_early) and len(state.failures) > self._settings.retries:
                return "drop"
        await asyncio.sleep(BACKOFF.delay(state.failures_while_up if canary_passes else len(state.failures)))
        return "retry"

    def _should_wait(
        self, failure: Failure, outage: _Outage, has_no_canary: bool, reply_may_be_cause: bool
    ) -> bool:
        """Decide whether to keep waiting for a service.

        One that has never started is a mistake in the set-up, which the user should hear of at once.
        """
        if failure.symptom == "set_up" and has_no_canary:
            return reply_may_be_cause and self._first_attempts > 0
        now, patience = time.monotonic(), self._settings.patience
        outage.down_since = outage.down_since or now
        if now - outage.down_since > BACKOFF.longest / 2 and not outage.has_warned:
            outage.has_warned = True
            log.warning(_OUTAGE_WARNING, patience, failure.message)
        return now - outage.down_since < patience

    async def _canary_passes(
        self, tools: frozenset[str], calls: int, since: float, resample: bool
    ) -> bool | None:
        """Check whether a similar episode that began after `since` passes. Return None if none is known.

        A similar episode called some of the same tools, and if possible went on for longer than `calls`.
        Among equals it is the last to have passed, since under new weights an older one may fail by itself.
        """
        async with self._probing:  # one probe answers for all the episodes that are waiting for it
            while similar := [known for known in self._canaries.values() if _shares_tools(known, tools)]:
                canary = max(
                    similar[::-1], key=lambda other: (len(tools & other.tools), min(other.calls, calls + 1))
                )
                if canary.began >= since:
                    return canary.has_passed
                await self._probe(canary, resample)
            return None

    async def _probe(self, canary: _Canary, resample: bool) -> None:
        began, rollout = time.monotonic(), await canary.replay(resample)
        if rollout.failure and rollout.failure.fault == INFRASTRUCTURE:
            canary.began, canary.has_passed = began, False
            return
        # Under new weights it may have taken another way, or have failed by itself.
        if self._canaries.get((canary.tools, canary.calls)) is canary:
            del self._canaries[canary.tools, canary.calls]
        if not rollout.failure:
            self.add_canary(rollout, began, canary.replay)


def penalized(failure: Failure) -> Failure:
    """Attribute a failure to the policy or the grader, once it is known to follow from the reply."""
    return replace(failure, fault=FAULT_BY_PHASE[failure.phase])


def _tools(rollout: Rollout) -> frozenset[str]:
    return frozenset(tool_call.name for call in rollout.calls for tool_call in call.tool_calls)


def _shares_tools(canary: _Canary, tools: frozenset[str]) -> bool:
    return not tools or bool(tools & canary.tools)
