"""The records of an episode: its model calls, token tree, reward and failure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sapwood.core.images import Image
from sapwood.core.messages import Message, Tool, ToolCall, assistant_message
from sapwood.core.outages import OutageKind
from sapwood.core.redaction import redact

Task = dict[str, Any]
Split = Literal["train", "eval"]
Fault = Literal["policy", "grader", "plumbing", "unscored"]
"""Why an episode failed. `policy`: the agent did. `grader`: the reward function did. `plumbing`: the
infrastructure did, and retries did not help. `unscored`: the reward was None."""
INFRASTRUCTURE: Fault = "plumbing"
"""The fault of an infrastructure failure, by the name that metrics and saved episodes have for it."""
Phase = Literal["agent", "reward"]
FAULT_BY_PHASE: Mapping[Phase, Fault] = {"agent": "policy", "reward": "grader"}
"""The fault of a failure in each phase, unless the infrastructure caused it."""
DEFAULT_ROLE = "agent"
ROLE_NAME = r"[A-Za-z][A-Za-z0-9_-]{0,63}"


@dataclass(frozen=True)
class Constraint:
    """A reply that was sampled under a grammar (structured output).

    Running the grammar over its tokens again gives the token mask of each position.
    """

    grammar: str
    tokens: tuple[int, ...]
    nodes: tuple[int, ...]
    """Each token's node, or -1 where an earlier reply sampled that node first and supplied its log-prob."""


@dataclass(frozen=True)
class Trace:
    """A token tree: the prefix tree (trie) of one role's tokens in an episode.

    A node is an index into `tokens`. A parent's index is lower than its children's.
    """

    tokens: tuple[int, ...] = ()
    """Each node's token id."""
    parents: tuple[int, ...] = ()
    """Each node's parent, or -1 for a root."""
    sampled: tuple[int, ...] = ()
    """The response tokens, as the indices of the nodes that the policy sampled. The loss is on these."""
    logprobs: tuple[float, ...] = ()
    """For each sampled node, its log-prob under the sampler."""
    versions: tuple[int, ...] = ()
    """For each sampled node, the version of the policy's weights that sampled it."""
    constraints: tuple[Constraint, ...] = ()
    """The replies that were sampled under a grammar."""
    calls: tuple[int, ...] = ()
    """For each sampled node, the index of the first model call that sampled it."""
    tops: tuple[tuple[tuple[int, float], ...], ...] = ()
    """For each sampled node, the sampler's top-k token ids and log-probs, if they were requested."""
    images: tuple[Image, ...] = ()
    """The images whose placeholder ids are among the tokens."""
    routing: tuple[bytes, ...] = ()
    """For each token, the experts that the sampler routed it to, if requested. Empty means unknown."""

    @property
    def branches(self) -> int:
        """The number of distinct sequences that were model input.

        A reply's last token is never input, so it does not start a branch.
        """
        inputs = set(self.parents) - {-1}
        return len(inputs - {self.parents[node] for node in inputs})


@dataclass(frozen=True)
class Call:
    """One model call: the request's messages and the model's reply."""

    messages: tuple[Message, ...]
    """The request's messages, in OpenAI's chat format."""
    reply: str
    """The reply's text, without reasoning and tool calls."""
    finish_reason: Literal["stop", "length", "tool_calls"]
    """Why the reply ended: by itself, at its token limit, or in tool calls."""
    prompt_tokens: int
    """The number of tokens in the prompt."""
    reply_tokens: int
    """The number of tokens that were sampled."""
    reasoning: str = ""
    """The reply's reasoning, such as the content of its `<think>` block."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The reply's tool calls, each with an `id`, a `name` and `arguments`."""
    role: str = DEFAULT_ROLE
    """The role that made the call, in multi-agent training."""
    reasoning_tokens: int = 0
    """How many of `reply_tokens` are reasoning."""
    tools: tuple[Tool, ...] = ()
    """The tools that the request declared, each with a `name`, a `description` and `parameters`."""
    prefill: str = ""
    """The start of the reply that the request gave, which `reply` continues."""
    schema: Mapping[str, Any] | None = None
    """The JSON Schema that the request held the reply's text to, if it asked for structured output."""

    @property
    def message(self) -> Message:
        """The reply as an assistant message."""
        return assistant_message(self.reply, self.reasoning, self.tool_calls)


@dataclass(frozen=True)
class Episode:
    """The context that a reward function can take as its third argument: model calls, split and step."""

    calls: tuple[Call, ...]
    """The episode's model calls, in order."""
    split: Split
    """Whether the task is from `tasks.train` or `tasks.eval`."""
    step: int
    """The training step that the episode belongs to."""

    @property
    def messages(self) -> list[Message]:
        """The last call's messages, followed by its reply."""
        if not self.calls:
            return []
        return [*self.calls[-1].messages, self.calls[-1].message]


@dataclass(frozen=True)
class Reward:
    """A reward with named components, and optional per-role and per-turn values."""

    value: float | None = None
    """The episode's reward. Without one, the sum of the parts, or else the mean of the roles' values."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """Named components. Each is logged as `reward/<name>`."""
    roles: Mapping[str, float | None] = field(default_factory=dict)
    """Per-role rewards. An absent role gets the episode's reward; None excludes the role from training."""
    turns: Sequence[float] | None = None
    """One reward for each model call. Each is added to the total, and is not credited to later calls."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """Named texts, such as a grader's reasoning, which are kept with the episode."""


class Step(NamedTuple):
    """The result of an environment's `step`, as in Gymnasium. A tool may return one too."""

    observation: Any = ""
    """Text, an image, a list of those, or chat messages."""
    reward: Any = 0.0
    """A number or a `Reward`; None if it cannot be scored; or a function that gives one after the episode."""
    terminated: bool = False
    """Whether the episode reached a terminal state."""
    truncated: bool = False
    """Whether the episode was cut short, as by a turn limit."""
    info: Mapping[str, Any] | None = None
    """Extra information about the step, as in Gymnasium."""


@dataclass(frozen=True)
class Trajectory:
    """One role's calls and rewards in a scored episode: the input of an advantage estimator."""

    calls: tuple[Call, ...]
    """The role's model calls, in order."""
    turn_rewards: tuple[float, ...]
    """One reward for each call."""
    outcome: float
    """The outcome reward, which is received with the last call."""

    @property
    def reward(self) -> float:
        """The total undiscounted reward."""
        return self.outcome + math.fsum(self.turn_rewards)

    def returns(self, gamma: float = 1.0) -> list[float]:
        """Compute the discounted return from each call onwards.

        Args:
            gamma: The discount factor for each call.

        Returns:
            One return for each call. With no calls, the only item is the outcome reward.
        """
        *earlier, last = self.turn_rewards or (0.0,)
        returns = [last + self.outcome]
        for reward in reversed(earlier):
            returns.append(reward + gamma * returns[-1])
        return returns[::-1]


@dataclass(frozen=True)
class Failure:
    """Why an episode failed. Secrets are redacted from the message and the traceback."""

    fault: Fault
    phase: Phase
    message: str
    traceback: str = ""
    symptom: OutageKind | None = None
    """The kind of outage that it looked like, if any. Saved episodes have it under this name."""

    def __post_init__(self) -> None:
        for name in ("message", "traceback"):
            object.__setattr__(self, name, redact(getattr(self, name)))

    @property
    def is_penalized(self) -> bool:
        """Whether the policy may have caused the failure.

        Such an episode gets the lowest reward. Any other failed episode is dropped.
        """
        return self.fault in ("policy", "grader")


@dataclass(frozen=True)
class PendingScore:
    """An episode that waits for the reward's terms that see its whole group."""

    episode: Episode
    partial_score: bytes
    """Its result and the values of the other terms, as its worker pickled them."""
    completion_ids: tuple[int, ...] | None
    """The token ids of its last conversation after the prompt, unless another endpoint sampled them."""
    last_reply: str | None
    """Its last reply as it was sampled, before any reasoning was split off, if that is known."""


@dataclass(frozen=True)
class Rollout:
    """The full result of a finished episode: its token trees, its calls, and either a reward or a failure.

    `Episode` is the part that a reward function sees, and `Trajectory` is one role's part, for advantages.
    In a run with no reward, it may have neither a reward nor a failure.
    """

    task_index: int
    sample_index: int
    """Its place in the group of episodes on the same task."""
    traces: Mapping[str, Trace] = field(default_factory=dict)
    """The token tree of each role. Empty when a third-party endpoint did the sampling."""
    calls: tuple[Call, ...] = ()
    result: Any = None
    reward: float | None = None
    parts: Mapping[str, float] = field(default_factory=dict)
    role_rewards: Mapping[str, float | None] = field(default_factory=dict)
    failure: Failure | None = None
    retried: tuple[Failure, ...] = ()
    """The failures that looked like an outage, after each of which the episode was retried."""
    restarts: int = 0
    """How often the last attempt lost its worker and began again."""
    seconds: float = 0.0
    turn_rewards: tuple[float, ...] = ()
    """One reward for each call, or empty. `reward` includes them all, and a role's reward its own."""
    generation_intervals: tuple[tuple[float, float], ...] = ()
    """When each call to the sampler began and ended, by `time.perf_counter`."""
    task: Task | None = None
    """In evaluation, the task itself, by which the episode is paired with another model's."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """The texts that came with the reward, such as a judge's reasoning."""
    pending: PendingScore | None = None
    """What a worker needs to finish the reward, while that waits for the rest of the group."""

    @property
    def roles(self) -> set[str]:
        """The roles that received a reply from the model."""
        return {*self.traces, *(call.role for call in self.calls)}

    def reward_or(self, failure_reward: float | None, role: str | None = None) -> float | None:
        """Return the reward to train on, for the episode or for one role. None means to drop it.

        A failure that the policy may have caused is worth `failure_reward`.
        """
        if self.failure:
            return failure_reward if self.failure.is_penalized else None
        return self.reward if role is None else self.role_rewards.get(role, self.reward)
