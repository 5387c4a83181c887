"""Validating what user code returned or raised: rewards, results for the transcript, and failures."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from sapwood.config.user_code import user_traceback
from sapwood.core.episodes import FAULT_BY_PHASE, INFRASTRUCTURE, Call, Failure, Phase, Reward
from sapwood.core.errors import InvalidRewardError, UnscoredError
from sapwood.core.outages import classify_error
from sapwood.core.redaction import redact
from sapwood.rollout.agents.user_code import RewardFunction
from sapwood.rollout.workers.messages import PhaseResult

MAX_RESULT_CHARACTERS = 100_000


def failure_from(error: BaseException, phase: Phase) -> Failure:
    """Turn an exception from user code into a Failure, with a first guess at whose fault it is."""
    if isinstance(error, InvalidRewardError):
        return Failure("unscored" if isinstance(error, UnscoredError) else "grader", phase, str(error))
    outage = classify_error(error)
    fault = INFRASTRUCTURE if outage else FAULT_BY_PHASE[phase]
    try:
        message = f"{type(error).__name__}: {error}"
    except Exception:
        message = type(error).__name__
    return Failure(fault, phase, redact(message)[:2000], redact(user_traceback(error))[-20_000:], outage)


def read_reward(value: Any) -> tuple[float, dict[str, float], dict[str, float | None]]:
    """Validate a reward function's return value, and return its total, components and per-role rewards."""
    if not isinstance(value, Reward):
        return _total_reward(value), {}, {}
    if not (isinstance(value.parts, Mapping) and isinstance(value.roles, Mapping)):
        raise InvalidRewardError('the reward\'s parts and roles must be dictionaries, such as {"judge": 1.0}')
    parts = {
        str(name): _to_number(part, f'the reward\'s part "{name}"') for name, part in value.parts.items()
    }
    roles: dict[str, float | None] = {}
    for name, reward in value.roles.items():
        roles[str(name)] = None if reward is None else _to_number(reward, f'the reward of the role "{name}"')
    role_rewards = [reward for reward in roles.values() if reward is not None]
    total = value.value
    if total is None and (parts or role_rewards or value.turns is not None):
        total = fmean(role_rewards) if role_rewards and not parts else sum(parts.values())
    return _total_reward(total), parts, roles


def reward_result(id: int, value: Any, calls: Sequence[Call]) -> PhaseResult:
    """Build the result for one reward function's value.

    A turn's reward is added to the episode's, and to that of the role that made the call.
    """
    reward, parts, roles = read_reward(value)
    notes = _read_notes(value.notes) if isinstance(value, Reward) else {}
    if not isinstance(value, Reward) or value.turns is None:
        return PhaseResult(id, None, reward, parts, roles, notes=notes)
    if isinstance(value.turns, str | Mapping) or not isinstance(value.turns, Iterable):
        raise InvalidRewardError(f"the reward's turns are {value.turns!r:.80}, not a list of numbers")
    turns = tuple(_to_number(turn, f"the reward's turns[{index}]") for index, turn in enumerate(value.turns))
    if len(turns) != len(calls):
        problem = f"the reward has {len(turns)} turns, but the model replied {len(calls)} times"
        raise InvalidRewardError(f"{problem}. Give one for each of episode.calls")
    active_roles = dict.fromkeys(call.role for call in calls)
    for role in active_roles:
        if (len(active_roles) > 1 or role in roles) and (role_reward := roles.get(role, reward)) is not None:
            own_turns = [turn for turn, call in zip(turns, calls, strict=True) if call.role == role]
            roles[role] = role_reward + math.fsum(own_turns)
    return PhaseResult(id, None, reward + math.fsum(turns), parts, roles, turns, notes)


def read_terms(id: int, values: Mapping[int, Any], calls: Sequence[Call]) -> dict[int, PhaseResult]:
    """Build each term's result, by its position. One term's None does not hide another's failure."""
    terms: dict[int, PhaseResult] = {}
    unscored: UnscoredError | None = None
    for position, value in values.items():
        try:
            terms[position] = reward_result(id, value, calls)
        except UnscoredError as error:
            unscored = error
    if unscored:
        raise unscored
    return terms


def sum_terms(id: int, functions: Sequence[RewardFunction], values: Mapping[int, PhaseResult]) -> PhaseResult:
    """Compute the weighted sum of the reward functions' values. A role that any excludes is excluded.

    `values` has each by its function's position, and lacks those that do not apply to this episode.
    """
    if not functions:
        return PhaseResult(id)
    terms, weights = [*values.values()], [functions[position].weight for position in values]
    if len(terms) < len(functions) and not any(weights):
        raise UnscoredError("each of the reward's terms that has a weight is None")

    def weighted_sum(rewards: Sequence[Any]) -> float:
        return math.fsum(weight * reward for weight, reward in zip(weights, rewards, strict=True))

    def total(rewards: Sequence[float | None]) -> float | None:
        return None if None in rewards else _to_number(weighted_sum(rewards), "the weighted reward")

    roles = {
        role: total([term.role_rewards.get(role, term.reward) for term in terms])
        for role in dict.fromkeys(role for term in terms for role in term.role_rewards)
    }
    by_turn = zip_longest(*(term.turn_rewards for term in terms), fillvalue=0.0)
    turns = tuple(map(weighted_sum, by_turn))
    reward = total([term.reward for term in terms])
    parts, notes = (
        _parts_and_notes(functions, values) if len(functions) > 1 else (terms[0].parts, terms[0].notes)
    )
    return PhaseResult(id, None, reward, parts, roles, turns, notes)


def _parts_and_notes(
    functions: Sequence[RewardFunction], terms: Mapping[int, PhaseResult]
) -> tuple[Mapping[str, float], Mapping[str, str]]:
    """Collect several terms' components and notes under their names. Each term is one, before its weight."""
    parts: dict[str, float] = {}
    notes: dict[str, str] = {}
    names = [function.name for function in functions]
    for number, name in enumerate(names):
        if term := terms.get(number):
            own = f"{name}_{number}" if name in names[:number] else name
            parts |= {own: term.reward or 0.0} | {f"{own}/{key}": part for key, part in term.parts.items()}
            notes |= {f"{own}/{key}": note for key, note in term.notes.items()}
    return parts, notes


def _read_notes(notes: Any) -> dict[str, str]:
    if not isinstance(notes, Mapping):
        raise InvalidRewardError('the reward\'s notes must be a dictionary, such as {"reason": "too long"}')
    return {str(name): str(note)[:MAX_RESULT_CHARACTERS] for name, note in notes.items()}


def for_transcript(result: Any) -> Any:
    """Convert an agent's result to JSON data of bounded size, or else to text."""
    try:
        text = json.dumps(result, default=repr, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        return repr(result)[:MAX_RESULT_CHARACTERS]
    return json.loads(text) if len(text) <= MAX_RESULT_CHARACTERS else text[:MAX_RESULT_CHARACTERS]


def _total_reward(value: Any) -> float:
    if value is None:
        raise UnscoredError("the reward is None")
    return _to_number(value, "the reward")


def _to_number(value: Any, what: str) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    # Advantages are float32, and their squares must be too.
    if not abs(number) < 1e15:
        raise InvalidRewardError(f"{what} is {value!r:.80}, not a number between -1e15 and 1e15")
    return number
