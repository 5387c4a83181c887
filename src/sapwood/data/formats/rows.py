"""Parsing a dataset row, in any common format, into a prompt, an SFT demonstration or a preference pair."""

import os
import re
from dataclasses import replace

from sapwood.core.episodes import Task
from sapwood.data.formats import row_fields
from sapwood.data.formats.conversations import Conversation, PreferencePair, build_conversation
from sapwood.data.formats.messages import (
    UNFINISHED,
    is_messages,
    parse_messages,
    parse_text_or_messages,
    parse_transcript,
)
from sapwood.data.formats.row_fields import field_name, has_field, is_copy
from sapwood.data.formats.values import Json, RowFormatError, parse_if_encoded, parse_number
from sapwood.data.images.rows import row_image_urls

_SplitPair = tuple[list[Json], list[Json], list[Json]]
"""A preference pair's prompt, its chosen reply and its rejected reply."""
_LARGEST_REWARD = 1e6
_IMPORT = re.compile(r"\s*(?:from \w+ )?import ")
_IMAGE_PROMPT_FIELDS = ("problem", "question")
_PROMPT_LIKE_FIELDS = ("question", "input", "query", "problem", "context")


def parse_task_request(row: Task) -> Json:
    """Parse a single-turn task's row into a chat request, without the `model` parameter."""
    row = row_fields.flatten_input(row)
    prompt = _prompt_conversation(row)
    request = prompt.request() | row_fields.parse_constraints(row)
    if prompt.messages[-1]["role"] == "assistant":
        request |= {"continue_final_message": True, "add_generation_prompt": False}
    return request


def check_prompt_is_complete(row: Task, *, reward_reads_fields: bool) -> None:
    """Reject a task with a field, such as `context`, that seems meant for the model and would not reach it.

    Beside a prompt that the row's author wrote out, such a field may be for a reward that can read it.
    """
    row = row_fields.flatten_input(row)
    if not (reward_reads_fields and row_fields.has_own_prompt(row)):
        row_fields.check_fields_reach_model(row, _prompt_conversation(row).messages)


def parse_prompt(row: Task) -> Conversation:
    """Parse a row into the first messages of an environment's episode.

    The environment reads its other fields.
    """
    prompt = _prompt_conversation(row_fields.flatten_input(row))
    if prompt.messages[-1]["role"] == "assistant":
        raise RowFormatError(
            "the prompt ends in the start of a reply, which an environment cannot go on from."
        )
    if prompt.template_options:
        fix = "Set model.chat_template_kwargs for all rows, and hide the row's field in tasks.fields."
        raise RowFormatError(
            f"the row has its own variables for the chat template, unlike an environment. {fix}"
        )
    return prompt


def parse_demonstration(row: Task, *, ignore_label: bool = False) -> Conversation:
    """Parse a row into a conversation for supervised fine-tuning.

    With `ignore_label`, as in offline RL, the row's label is ignored because its reward says how good it is.
    """
    row = row_fields.flatten_input(row)
    if not ignore_label:
        row_fields.check_not_marked_bad(row)
    return _trained_conversation(row, only_last=not ignore_label and row_fields.is_marked_good(row))


def parse_unpaired_preference(row: Task) -> tuple[Conversation, bool]:
    """Parse a row into a conversation, and whether its label calls the last reply desirable."""
    row = row_fields.flatten_input(row)
    if (is_desirable := row_fields.read_label(row)) is None:
        raise _missing_field_error(row, '"label"', "label")
    return _trained_conversation(row, only_last=True), is_desirable


def _trained_conversation(row: Task, *, only_last: bool) -> Conversation:
    """Parse a conversation whose replies are trained: all of them, or those to the user's last message."""
    prompt, replies = _split_demonstration(row)
    if only_last and not prompt:
        prompt, replies = _before_last_reply(replies)
    conversation = build_conversation(row, prompt, replies, trains_history=not only_last)
    row_fields.check_unweighted(row)
    row_fields.check_fields_reach_model(row, conversation.messages, with_reply=True)
    conversation.check_trainable()
    return conversation


def parse_preference(row: Task) -> PreferencePair:
    """Parse a row into the chosen and rejected conversations of a preference pair."""
    row = row_fields.flatten_input(row)
    prompt, *replies = _split_preference(row)
    for check in (row_fields.check_not_marked_bad, row_fields.check_unweighted, row_fields.check_pair):
        check(row)
    pair = []
    for reply in replies:
        conversation = build_conversation(row, prompt, reply)
        # Whatever its marks, the prompt is the same on both sides, and so drops out of the loss.
        start = conversation.trained_from
        weights = {index: weight for index, weight in conversation.weights.items() if index >= start}
        pair.append(replace(conversation, weights=weights))
        pair[-1].check_trainable()
    row_fields.check_fields_reach_model(row, pair[0].messages)
    return PreferencePair(*pair)


def parse_reward(row: Task) -> float:
    """Parse a row's `reward` field, which may be text, as in a CSV file. True is 1 and false is 0."""
    if not has_field(row, "reward"):
        raise _missing_field_error(row, '"reward"', "reward")
    if not abs(reward := parse_number(row["reward"])) <= _LARGEST_REWARD:
        expected = f"one number from -{_LARGEST_REWARD:,.0f} to {_LARGEST_REWARD:,.0f}, such as 0.5"
        raise RowFormatError(f'"reward" is {row["reward"]!r:.60}. It should be {expected}.')
    return reward


def _prompt_conversation(row: Task) -> Conversation:
    """Return the conversation to send to the model, without the row's own final reply."""
    if any(is_copy(row.get("prompt"), row[field]) for field in _conversation_fields(row)):
        row = {name: value for name, value in row.items() if name != "prompt"}
    if (prompt := _prompt(row)) is None:
        fields = [field_name(row, "chosen"), field_name(row, "rejected")]
        if not all(has_field(row, field) for field in fields):
            raise _missing_field_error(row, '"prompt"', "prompt")
        prompt = _implicit_prompt(row, *fields)[0]
    elif isinstance(row.get("prompt"), str) and is_messages(row.get("messages")) and len(prompt) == 1:
        # A text prompt may only quote one turn of a conversation, which has a system message or more turns.
        whole = parse_messages(row["messages"], "messages")
        if whole[-1]["role"] == "user" and whole[-1].get("content") == row["prompt"]:
            prompt = whole
        elif prompt[0] in whole:
            prompt = whole[: whole.index(prompt[0]) + 1]
    return build_conversation(row, prompt, [])


def _split_demonstration(row: Task) -> tuple[list[Json], list[Json]]:
    """Split a demonstration into its prompt, which may be empty, and the remaining messages."""
    whole = _full_conversation(row)
    if whole and whole[-1]["role"] == "assistant" and not has_field(row, "completion"):
        return [], whole
    if not has_field(row, field := field_name(row, "completion")):
        if whole is None:
            raise _missing_field_error(row, '"completion" or "messages"', field)
        if not any(message["role"] == "assistant" for message in whole):
            raise RowFormatError("the conversation has no assistant message to learn from.")
        return [], whole
    if (prompt := _prompt(row)) is None:
        raise _missing_field_error(row, '"prompt"', "prompt")
    reply = _reply(row, field)
    if _repeats_prompt(reply, prompt):
        left_out, end = _locate_prompt(reply, prompt)
        if not any(message["role"] == "assistant" for message in reply[end:]):
            raise RowFormatError(f'"{field}" has no assistant message after the prompt.')
        return left_out + reply[:end], reply[end:]
    if whole and whole not in (prompt, prompt + reply):
        fix = "Set the one to leave out to null in tasks.fields."
        raise RowFormatError(f'the row has both a "{field}" and a conversation, which differ. {fix}')
    return prompt, reply


def _split_preference(row: Task) -> _SplitPair:
    """Split a preference row into its prompt, its chosen reply and its rejected reply."""
    chosen_field, rejected_field = field_name(row, "chosen"), field_name(row, "rejected")
    if row.get(chosen_field) is None and rejected_field in ("rejected_response", "rejected_messages"):
        # ms-swift's rows are demonstrations, with the rejected reply beside them.
        prompt, chosen = _split_demonstration(row)
        prompt, chosen = (prompt, chosen) if prompt else _before_last_reply(chosen)
        rejected = _reply(row, rejected_field)
        if _repeats_prompt(rejected, prompt):
            return _split_shared_prompt(prompt + chosen, rejected)
        return prompt, chosen, rejected
    for field in (chosen_field, rejected_field):
        if row.get(field) is None:
            raise _missing_field_error(row, f'"{field}"', field)
    if (given := _prompt(row)) is None:
        return _implicit_prompt(row, chosen_field, rejected_field)
    chosen, rejected = _reply(row, chosen_field), _reply(row, rejected_field)
    if _repeats_prompt(chosen, given) or _repeats_prompt(rejected, given):
        left_out = _locate_prompt(chosen, given)[0]
        return _split_shared_prompt(left_out + chosen, left_out + rejected)
    if (whole := _full_conversation(row)) and given[-1] in whole:
        left_out, end = _locate_prompt(whole, given)
        return left_out + whole[:end], chosen, rejected
    return given, chosen, rejected


def _missing_field_error(row: Task, expected: str, field: str) -> RowFormatError:
    if field in row:
        return RowFormatError(f'"{field}" is empty.')
    names = ", ".join(map(str, row)) or "nothing"
    fix = f"If it has another name, set tasks.fields: {{{field}: that name}}."
    return RowFormatError(f"no {expected} field (found: {names:.300}). {fix}")


def _conversation_fields(row: Task) -> list[str]:
    fields = [field for field in ("messages", "conversations") if has_field(row, field)]
    return fields or (["conversation"] if is_messages(parse_if_encoded(row.get("conversation"))) else [])


def _full_conversation(row: Task) -> list[Json] | None:
    candidates = [parse_messages(row[field], field) for field in _conversation_fields(row)]
    if candidates and candidates[0] != candidates[-1]:
        fix = "Set the one to leave out to null in tasks.fields."
        raise RowFormatError(f'the row has both "messages" and "conversations", which differ. {fix}')
    return candidates[0] if candidates else None


def _prompt(row: Task) -> list[Json] | None:
    given: str | list[Json]
    is_leetcode = "starter_code" in row and has_field(row, "query") and has_field(row, "entry_point")
    if is_leetcode and _IMPORT.match(str(row.get("prompt"))):
        given = str(row["query"])  # LeetCodeDataset, whose `prompt` is only the imports for its tests
    elif has_field(row, "prompt"):
        given = parse_text_or_messages(row["prompt"], "prompt")
        # tasks.fields may have made a prompt out of one half of an Alpaca row.
        halves = [row.get("instruction"), row.get("input")] if "instruction" in row else []
        if isinstance(given, str) and any(is_copy(half, given) for half in halves):
            given = row_fields.instruction_text(row)
    elif (whole := _full_conversation(row)) is not None:
        while whole and whole[-1]["role"] == "assistant" and UNFINISHED not in whole[-1]:
            whole.pop()
        given = whole
    elif field := next((name for name in ("instruction", "input") if is_messages(row.get(name))), None):
        given = parse_messages(row[field], field)
    elif has_field(row, "instruction") or ("instruction" in row and has_field(row, "input")):
        given = row_fields.instruction_text(row)
    elif (
        field := next((name for name in _IMAGE_PROMPT_FIELDS if has_field(row, name)), None)
    ) and row_image_urls(row):
        given = str(row[field])
    else:
        return None
    if not given:
        raise RowFormatError("the prompt has no messages.")
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _reply(row: Task, field: str) -> list[Json]:
    value = row[field]
    given = str(value) if type(value) is int else parse_text_or_messages(value, field)
    reply = [{"role": "assistant", "content": given}] if isinstance(given, str) else given
    if not any(message["role"] == "assistant" for message in reply):
        raise RowFormatError(f'"{field}" has no assistant message.')
    return reply


def _before_last_reply(whole: list[Json]) -> tuple[list[Json], list[Json]]:
    """Split a conversation after the last user message."""
    cut = max((index + 1 for index, message in enumerate(whole) if message["role"] == "user"), default=0)
    if not cut or cut == len(whole):
        raise RowFormatError("the conversation should end in the assistant's reply to a user.")
    return whole[:cut], whole[cut:]


def _repeats_prompt(reply: list[Json], prompt: list[Json]) -> bool:
    """Return whether a reply is a whole conversation, as in datasets that repeat the prompt in each reply."""
    return reply[0]["role"] in ("system", "user") and prompt[-1]["role"] != "assistant"


def _locate_prompt(whole: list[Json], prompt: list[Json]) -> tuple[list[Json], int]:
    """Locate a prompt in a conversation: return its leading messages that are left out, and its end index."""
    for end in range(1, len(whole) + 1):
        shared = min(end, len(prompt))
        # Only a system message may be missing: a prompt's last turn may also be an earlier one's text.
        left_out = prompt[:-shared]
        is_match = whole[end - shared : end] == prompt[-shared:]
        if is_match and all(turn["role"] == "system" for turn in left_out):
            return left_out, end
    fix = "If the conversation is right, set tasks.fields: {prompt: null}."
    raise RowFormatError(f'the row has a whole conversation, which does not hold the row\'s "prompt". {fix}')


def _split_shared_prompt(chosen: list[Json], rejected: list[Json]) -> _SplitPair:
    """Split two whole conversations into their shared prompt and the remainder of each."""
    pairs = enumerate(zip(chosen, rejected, strict=False))
    shared = next((index for index, (one, other) in pairs if one != other), min(len(chosen), len(rejected)))
    # Each keeps a reply of its own, even where one is the beginning of the other.
    last_replies = (
        max((index for index, message in enumerate(messages) if message["role"] == "assistant"), default=0)
        for messages in (chosen, rejected)
    )
    cut = min(shared, *last_replies)
    if not cut or chosen[cut]["role"] != "assistant" or rejected[cut]["role"] != "assistant":
        raise RowFormatError(
            '"chosen" and "rejected" should share a prompt, and differ first in a reply to it.'
        )
    return chosen[:cut], chosen[cut:], rejected[cut:]


def _implicit_prompt(row: Task, *fields: str) -> _SplitPair:
    """Extract the prompt that the chosen and rejected fields both begin with, and the rest of each."""
    chosen, rejected = (parse_text_or_messages(row[field], field) for field in fields)
    if isinstance(chosen, list) and isinstance(rejected, list):
        if chosen and chosen[0]["role"] != "assistant":
            return _split_shared_prompt(chosen, rejected)
    elif isinstance(chosen, str) and isinstance(rejected, str):
        if all(transcripts := [parse_transcript(chosen), parse_transcript(rejected)]):
            return _split_shared_prompt(transcripts[0], transcripts[1])
        shared = re.match(r".*\s", os.path.commonprefix([chosen, rejected]), re.DOTALL)  # noqa: RUF071
        # Two replies may begin alike by chance, while their prompt lies in a field of another name.
        if shared and shared[0].strip() and not any(has_field(row, field) for field in _PROMPT_LIKE_FIELDS):
            first, second = (
                [{"role": "assistant", "content": text[shared.end() :]}] for text in (chosen, rejected)
            )
            return [{"role": "user", "content": shared[0].rstrip()}], first, second
    raise _missing_field_error(row, '"prompt"', "prompt")
