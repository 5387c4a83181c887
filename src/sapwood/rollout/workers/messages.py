"""The messages between the trainer and a rollout worker. An `id` names one attempt at an episode."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from sapwood.core.episodes import Episode, Failure, PendingScore, Phase, Reward, Task
from sapwood.core.errors import Problem
from sapwood.rollout.agents.trl_rewards import TrainerState
from sapwood.rollout.llm import LLM

attempt_ids = itertools.count()
"""Attempts are numbered across all runners, since those may share workers."""


@dataclass(frozen=True)
class StoreTask:
    """A request to store a task, once for all its episodes. Later requests name it by `key`."""

    key: int
    task: Task


@dataclass(frozen=True)
class ReleaseTask:
    """A request to forget a stored task."""

    key: int


@dataclass(frozen=True)
class RunAgent:
    """A request to run the agent on a task."""

    id: int
    task_key: int
    llm: LLM
    is_isolated: bool
    """The episode has its process to itself, and so may change the working folder."""
    phase: ClassVar[Phase] = "agent"


@dataclass(frozen=True)
class RunReward:
    """A request to score the result that `RunAgent` left in the worker, which so is never pickled."""

    id: int
    task_key: int
    is_isolated: bool
    episode: Episode
    remote_result: tuple[Any] | None = None
    """The result to score instead, from an agent that ran in an app. In a tuple, since it may be None."""
    test_reward: Reward | None = None
    """What a terminal's tests gave, to which the rewards are added."""
    phase: ClassVar[Phase] = "reward"


@dataclass(frozen=True)
class RunGroupReward:
    """A request to score a group. Any worker can, so the last fields are set for each attempt."""

    members: tuple[PendingScore, ...]
    seed: int
    trainer_state: TrainerState
    id: int = -1
    task_key: int = -1
    is_isolated: bool = False
    phase: ClassVar[Phase] = "reward"


@dataclass(frozen=True)
class CancelEpisode:
    """A request to cancel an episode that has timed out."""

    id: int


@dataclass(frozen=True)
class FindBlocker:
    """A request for the episode that is blocking the worker's event loop."""


@dataclass(frozen=True)
class WorkerReady:
    """A report that the user's code is loaded, or of the problem that prevented it."""

    problem: Problem | None = None


@dataclass(frozen=True)
class PhaseResult:
    """The result of an episode's agent phase or reward phase."""

    id: int
    result: Any = None
    """The agent's result, as JSON for the transcript."""
    reward: float | None = None
    parts: Mapping[str, float] = field(default_factory=dict)
    role_rewards: Mapping[str, float | None] = field(default_factory=dict)
    turn_rewards: tuple[float, ...] = ()
    notes: Mapping[str, str] = field(default_factory=dict)
    partial_score: bytes | None = None
    """In place of a reward, if some of its terms need the whole group: the others' values, pickled."""
    members: tuple["PhaseResult", ...] = ()
    """For a group, the result of each of its episodes."""
    failure: Failure | None = None
    blocked_seconds: float = 0.0
    """Seconds for which other episodes held the event loop."""
    needs_own_worker: str | None = None
    """The process-wide change that the episode attempted, which would have affected the others."""
    problems: tuple[Problem, ...] = ()
    """A mistake in the reward's settings, which no reply causes, and which ends the run."""
    is_stuck: bool = False
    """The failure has left a thread running."""


@dataclass(frozen=True)
class CancelReceived:
    """A report that the event loop has received `CancelEpisode`, so no other episode is blocking it."""

    id: int
    blocked_seconds: float


@dataclass(frozen=True)
class WaitChanged:
    """A report that an episode begins or ends a wait that does not count towards its timeout."""

    id: int
    is_waiting: bool


@dataclass(frozen=True)
class BlockerFound:
    """A report of the episode that is blocking the event loop, if any."""

    id: int | None


RunPhase = RunAgent | RunReward | RunGroupReward
WorkerRequest = StoreTask | ReleaseTask | RunPhase | CancelEpisode | FindBlocker
WorkerReport = WorkerReady | PhaseResult | CancelReceived | WaitChanged | BlockerFound
