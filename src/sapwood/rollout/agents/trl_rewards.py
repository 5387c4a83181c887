"""Calling a reward function in TRL's signature with the arguments that its GRPOTrainer would pass."""

import inspect
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from sapwood.config.user_code import Function
from sapwood.core.episodes import PendingScore, Reward, Rollout, Task
from sapwood.core.errors import InputError, InvalidRewardError
from sapwood.core.messages import Message, assistant_message

_OWN_NAMES = {"prompts", "completions", "completion_ids"}
_NOT_COLUMNS = {"prompt", "completion", "completion_ids"}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
NOT_APPLICABLE = object()
"""Stands for TRL's None, which leaves out one term of a sum. Sapwood's own None drops the episode."""


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that say how far training has come."""

    global_step: int
    """The number of steps that have ended."""
    max_steps: int
    epoch: float = 0.0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


@dataclass(frozen=True)
class _UnknownIds:
    """The token ids of a reply from another endpoint, of which only the number is known."""

    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, _: Any) -> int:
        raise InputError("it reads completion_ids, and model.base_url gives only their number.", "reward")


def has_trl_signature(function: Function) -> bool:
    """Tell whether a function takes TRL's keywords, and not a task and a result."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # built-in functions may have no signature
        return False
    # A later parameter with a default is the user's own setting, whatever its name.
    names = [
        name for at, (name, each) in enumerate(parameters.items()) if at < 2 or each.default is each.empty
    ]
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        telling = names[2:] if names[0] == "task" else names  # what follows `task` is the result
        return len(parameters) == 1 or not _OWN_NAMES.isdisjoint(telling)
    return not _OWN_NAMES.isdisjoint(names[:1]) and not {"completions", "completion_ids"}.isdisjoint(names)


def completion_token_ids(rollout: Rollout) -> tuple[int, ...] | None:
    """Return the token ids of an episode's last conversation after its prompt, if they are known.

    As in TRL, they include the end-of-turn token, and the results of tools between replies.
    """
    if not rollout.calls:
        return ()
    if not (trace := rollout.traces.get(rollout.calls[-1].role)) or not trace.sampled:
        return None
    node, path, sampled = max(zip(trace.calls, trace.sampled, strict=True))[1], [], set(trace.sampled)
    while node >= 0:
        path.append(node)
        node = trace.parents[node]
    first = max(place for place, node in enumerate(path) if node in sampled)
    return tuple(trace.tokens[node] for node in path[first::-1])


async def call_trl_reward(
    function: Function,
    call: Callable[..., Awaitable[Any]],
    task: Task,
    group: Sequence[PendingScore],
    state: TrainerState,
) -> list[Any]:
    """Score a group as one batch, through `call`. Logged metrics become parts, and logged columns notes."""
    metrics, extras = defaultdict[str, list[float]](list), defaultdict[str, list[Any]](list)
    parameters, count = inspect.signature(function).parameters, len(group)
    keywords = {key: [value] * count for key, value in task.items() if key not in _NOT_COLUMNS}
    keywords |= _prompts_and_completions(task, group, _wants_messages(parameters.get("completions")))
    given: dict[str, Any] = {
        **keywords,
        "completion_ids": [*map(_token_ids, group)],
        "trainer_state": state,
        "log_metric": lambda name, value: metrics[name].append(float(value)),
        "log_extra": lambda column, values: extras[column].extend(values),
    }
    values = one_for_each(await call(function, **_accepted(given, parameters, task)), count)
    means = {name: fmean(logged) for name, logged in metrics.items()}
    parts = {name: mean for name, mean in means.items() if math.isfinite(mean)}
    return [
        NOT_APPLICABLE
        if value is None or value != value  # TRL takes NaN as it does None
        else Reward(value, parts, notes={key: each[at] for key, each in extras.items() if at < len(each)})
        for at, value in enumerate(values)
    ]


def one_for_each(values: Any, count: int) -> list[Any]:
    """Check that a reward function gave a group one value for each episode."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    listed = list(listed) if isinstance(listed, tuple | Iterator) else listed
    if not isinstance(listed, list) or len(listed) != count:
        raise InvalidRewardError(f"the reward is {listed!r:.80}, not a list of {count}, one for each episode")
    return listed


def _accepted(given: dict[str, Any], parameters: Any, task: Task) -> dict[str, Any]:
    """Return the keywords that a function takes. Raise InputError if it needs one that no field gives."""
    for name, parameter in parameters.items():
        if name not in given and parameter.default is parameter.empty and parameter.kind not in _VARIADIC:
            problem = f'it takes "{name}", and a task has no such field (found: {", ".join(task):.300})'
            fix = "Rename one in tasks.fields, or make the field null where it does not apply"
            raise InputError(f"{problem}. {fix}.", "reward")
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in given.items() if takes_any or name in parameters}


def _wants_messages(completions: inspect.Parameter | None) -> bool:
    """Tell whether a function's annotation asks for the conversational format, as those of TRL itself do."""
    annotation = str(completions.annotation).lower().replace("typing.", "") if completions else ""
    return annotation.startswith("list[list[") and "|" not in annotation


def _prompts_and_completions(
    task: Task, group: Sequence[PendingScore], as_messages: bool
) -> dict[str, list[Any]]:
    """Lay out a group in the standard format if its `prompt` is text, and otherwise in the conversational."""
    if isinstance(prompt := task.get("prompt"), str) and not as_messages:
        return {"prompts": [prompt] * len(group), "completions": [*map(_last_reply, group)]}
    prompts = [[*calls[0].messages] if (calls := member.episode.calls) else [] for member in group]
    return {"prompts": prompts, "completions": [*map(_completion_messages, group, prompts)]}


def _completion_messages(member: PendingScore, prompt: list[Message]) -> list[Message]:
    """Return the messages after the prompt. TRL splits off reasoning only where it parses tool calls."""
    *before, last = member.episode.messages or [{}]
    if not any(call.tools for call in member.episode.calls):
        last = assistant_message(_last_reply(member))
    return [*before[len(prompt) :], last] if before[: len(prompt)] == prompt else [last]


def _last_reply(member: PendingScore) -> str:
    """Return the last reply with its reasoning, which for another endpoint's has to be put back."""
    if member.last_reply is not None or not member.episode.calls:
        return member.last_reply or ""
    call = member.episode.calls[-1]
    if not call.reasoning:
        return call.reply
    return f"<think>\n{call.reasoning}" + (f"\n</think>\n{call.reply}" if call.reply else "")


def _token_ids(member: PendingScore) -> list[int] | _UnknownIds:
    if member.completion_ids is None:
        return _UnknownIds(sum(call.reply_tokens for call in member.episode.calls))
    return [*member.completion_ids]
