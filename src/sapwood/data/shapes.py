"""Finding a prompt, a demonstration or a preference in a row, whichever usual shape the row has."""

import json
import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass

from sapwood.contracts.episodes import Task
from sapwood.data.image_rows import images_of, with_images_placed
from sapwood.data.turns import Json, ShapeError, messages_in, text_or_messages, tools_in, transcript_in

__all__ = [
    "Conversation",
    "Preference",
    "ShapeError",
    "demonstration_of",
    "preference_of",
    "prompt_of",
    "reward_of",
]
_LARGEST_REWARD = 1e6
_WHOLE = ("messages", "conversations")
_BESIDE_IMAGES = ("problem", "question")
_LIKE_A_PROMPT = ("question", "instruction", "input", "query", "problem", "context")


@dataclass(frozen=True)
class Conversation:
    """Messages and tools in OpenAI's spelling, not yet validated."""

    messages: list[Json]
    tools: list[Json]
    trained_from: int = 0
    """The first message that is not part of the prompt; 0 where the row sets no prompt apart."""


@dataclass(frozen=True)
class Preference:
    """Two conversations that are the same up to `trained_from`."""

    chosen: Conversation
    rejected: Conversation


def prompt_of(row: Task) -> Conversation:
    """What to send to the model. A row's own final reply is left out."""
    prompt = _prompt(row)
    if prompt is None:
        if not (_has(row, "chosen") and _has(row, "rejected")):
            raise _missing(row, '"prompt"', "prompt")
        prompt = _implicit_prompt(row)[0]
    return _conversation(row, prompt, [])


def demonstration_of(row: Task, *, may_be_bad: bool = False) -> Conversation:
    whole = _whole(row)
    if _has(row, "completion"):
        if not may_be_bad and str(row.get("label")).lower() == "false":
            fix = "Leave such rows out; or, to imitate them too, set tasks.fields: {label: null}."
            raise ShapeError(f'its "label" says that the completion is a bad one. {fix}')
        if (prompt := _prompt(row)) is None:
            raise _missing(row, '"prompt"', "prompt")
        reply = _reply(row, "completion")
        if _stands_alone(reply, prompt):
            left_out, end = _repeated(reply, prompt)
            if not any(message["role"] == "assistant" for message in reply[end:]):
                raise ShapeError('"completion" has no assistant message after the prompt.')
            return _conversation(row, left_out + reply[:end], reply[end:])
        if whole and whole not in (prompt, prompt + reply):
            fix = "Set the one to leave out to null in tasks.fields."
            raise ShapeError(f'the row has both a "completion" and a conversation, which differ. {fix}')
        return _conversation(row, prompt, reply)
    if whole is None:
        raise _missing(row, '"completion" or "messages"', "completion")
    if not any(message["role"] == "assistant" for message in whole):
        raise ShapeError("the conversation has no assistant message to learn from.")
    return _conversation(row, [], whole)


def preference_of(row: Task) -> Preference:
    for field in ("chosen", "rejected"):
        if row.get(field) is None:
            raise _missing(row, f'"{field}"', field)
    if (prompt := _prompt(row)) is None:
        prompt, chosen, rejected = _implicit_prompt(row)
    else:
        chosen, rejected = _reply(row, "chosen"), _reply(row, "rejected")
        if _stands_alone(chosen, prompt) or _stands_alone(rejected, prompt):
            left_out = _repeated(chosen, prompt)[0]
            prompt, chosen, rejected = _split(left_out + chosen, left_out + rejected)
        elif (whole := _whole(row)) and prompt[-1] in whole:
            left_out, end = _repeated(whole, prompt)
            prompt = left_out + whole[:end]
    return Preference(_conversation(row, prompt, chosen), _conversation(row, prompt, rejected))


def reward_of(row: Task) -> float:
    """A table's cells are text, so a number may be too. True is 1 and false is 0."""
    if not _has(row, "reward"):
        raise _missing(row, '"reward"', "reward")
    value, reward = row["reward"], math.nan
    with suppress(TypeError, ValueError, OverflowError):
        reward = float(
            {"true": 1, "false": 0}.get(value.strip().lower(), value) if type(value) is str else value
        )
    if not abs(reward) <= _LARGEST_REWARD:
        wanted = f"one number from -{_LARGEST_REWARD:,.0f} to {_LARGEST_REWARD:,.0f}, such as 0.5"
        raise ShapeError(f'"reward" is {value!r:.60}. It should be {wanted}.')
    return reward


def _has(row: Task, field: str) -> bool:
    """A table has every column in every row, so an empty cell is as good as none."""
    value = row.get(field)
    return bool(value.strip()) if isinstance(value, str) else value is not None


def _missing(row: Task, wanted: str, field: str) -> ShapeError:
    if field in row:
        return ShapeError(f'"{field}" is empty.')
    found = ", ".join(map(str, row)) or "nothing"
    fix = f"If it has another name, set tasks.fields: {{{field}: that name}}."
    return ShapeError(f"no {wanted} field (found: {found:.300}). {fix}")


def _whole(row: Task) -> list[Json] | None:
    found = [messages_in(row[field], field) for field in _WHOLE if _has(row, field)]
    if found and found[0] != found[-1]:
        fix = "Set the one to leave out to null in tasks.fields."
        raise ShapeError(f'the row has both "messages" and "conversations", which differ. {fix}')
    return found[0] if found else None


def _prompt(row: Task) -> list[Json] | None:
    if _has(row, "prompt"):
        given = text_or_messages(row["prompt"], "prompt")
        prompt = [{"role": "user", "content": given}] if isinstance(given, str) else given
    elif (whole := _whole(row)) is None:
        name = next((it for it in _BESIDE_IMAGES if _has(row, it)), None)
        return [{"role": "user", "content": str(row[name])}] if name and images_of(row) else None
    else:
        prompt = whole
        while prompt and prompt[-1]["role"] == "assistant":
            prompt.pop()
    if not prompt:
        raise ShapeError("the prompt has no messages.")
    return prompt


def _reply(row: Task, field: str) -> list[Json]:
    value = row[field]
    given = str(value) if type(value) is int else text_or_messages(value, field)
    reply = [{"role": "assistant", "content": given}] if isinstance(given, str) else given
    if not any(message["role"] == "assistant" for message in reply):
        raise ShapeError(f'"{field}" has no assistant message.')
    return reply


def _stands_alone(reply: list[Json], prompt: list[Json]) -> bool:
    """Some data sets repeat the prompt at the start of each reply."""
    return reply[0]["role"] in ("system", "user") and prompt[-1]["role"] != "assistant"


def _repeated(whole: list[Json], prompt: list[Json]) -> tuple[list[Json], int]:
    """The start of a prompt that a conversation leaves out, and where in it the prompt ends."""
    for end in range(1, len(whole) + 1):
        shared = min(end, len(prompt))
        # Only a system message may be missing: a prompt's last turn may also be an earlier one's text.
        left_out = prompt[:-shared]
        if whole[end - shared : end] == prompt[-shared:] and all(it["role"] == "system" for it in left_out):
            return left_out, end
    fix = "If the conversation is right, set tasks.fields: {prompt: null}."
    raise ShapeError(f'the row has a whole conversation, which does not hold the row\'s "prompt". {fix}')


def _split(chosen: list[Json], rejected: list[Json]) -> tuple[list[Json], list[Json], list[Json]]:
    """The prompt that two whole conversations share, and the rest of each."""
    pairs = enumerate(zip(chosen, rejected, strict=False))
    shared = next((at for at, (one, other) in pairs if one != other), min(len(chosen), len(rejected)))
    # Each keeps a reply of its own, even where one is the beginning of the other.
    last_replies = (
        max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=0)
        for messages in (chosen, rejected)
    )
    cut = min(shared, *last_replies)
    if not cut or chosen[cut]["role"] != "assistant" or rejected[cut]["role"] != "assistant":
        raise ShapeError('"chosen" and "rejected" should share a prompt, and differ first in a reply to it.')
    return chosen[:cut], chosen[cut:], rejected[cut:]


def _implicit_prompt(row: Task) -> tuple[list[Json], list[Json], list[Json]]:
    chosen, rejected = (text_or_messages(row[field], field) for field in ("chosen", "rejected"))
    if isinstance(chosen, list) and isinstance(rejected, list):
        if chosen and chosen[0]["role"] != "assistant":
            return _split(chosen, rejected)
    elif isinstance(chosen, str) and isinstance(rejected, str):
        if all(transcripts := [transcript_in(chosen), transcript_in(rejected)]):
            return _split(transcripts[0], transcripts[1])
        shared = re.match(r".*\s", os.path.commonprefix([chosen, rejected]), re.DOTALL)  # noqa: RUF071
        # Two replies may begin alike by chance, while their prompt lies in a field of another name.
        if shared and shared[0].strip() and not any(_has(row, field) for field in _LIKE_A_PROMPT):
            first, second = (
                [{"role": "assistant", "content": it[shared.end() :]}] for it in (chosen, rejected)
            )
            return [{"role": "user", "content": shared[0].rstrip()}], first, second
    raise _missing(row, '"prompt"', "prompt")


def _conversation(row: Task, prompt: list[Json], rest: list[Json]) -> Conversation:
    messages, trained_from = prompt + rest, len(prompt)
    if _has(row, "system"):
        if messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": row["system"]})
            trained_from += bool(prompt)
        elif messages[0].get("content") != row["system"]:
            fix = "If the message is right, set tasks.fields: {system: null}."
            raise ShapeError(f'"system" differs from the conversation\'s own system message. {fix}')
    tools = tools_in(row["tools"]) if _has(row, "tools") else []
    try:
        json.dumps([messages, tools], ensure_ascii=False, default=str, skipkeys=True).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise ShapeError(f"the text holds {half}, which is half of a character. Remove it.") from None
    return Conversation(with_images_placed(messages, row), tools, trained_from)
