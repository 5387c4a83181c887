"""Recognising a reply when it comes back: among the agent's messages, and in the template's text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.contracts.messages import Message, text_of
from sapwood.trace.template import ChatTemplate, Setting
from sapwood.trace.vocabulary import MARK
from sapwood.trace.windows import window

_WORD = re.compile(r"\S+")
_SPACE = re.compile(r"\s*")
_HERE = f"Here{MARK[::-1]}"


@dataclass(frozen=True)
class Said:
    """A reply, as far as a later prompt can hold it: without a stop id, or a token of a stop string."""

    ids: tuple[int, ...]
    text: str
    call_text: str
    """The end of `text` that was read as tool calls."""
    message: Message
    has_stop_id: bool


def is_same_reply(heard: Message, said: Message) -> bool:
    """Clients drop reasoning, trim text, and give calls new ids."""
    return is_same_message(heard, said, any_reasoning="reasoning_content" not in heard, trim=True)


def is_same_message(one: Message, other: Message, *, any_reasoning: bool, trim: bool = False) -> bool:
    def gist(message: Message) -> tuple[Any, ...]:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        reasoning = "" if any_reasoning else message.get("reasoning_content", "").strip()
        rest = (text_of(message["content"]).strip(),) if trim else (message["content"], message.get("name"))
        return message["role"], reasoning, calls, rest

    return gist(one) == gist(other)


def end_of_reply(template: ChatTemplate, said: Said, text: str, start: int) -> int | None:
    """Where a reply that begins at `start` ends in rendered text, or None if the template has rewritten it.

    White space, and the spelling of calls that mean the same, are no rewriting.
    """
    end = _after(said.text, text, start)
    if end is None and said.call_text:
        calls = _after(said.text.removesuffix(said.call_text), text, start)
        openers = tuple(opener.strip() for opener in template.dialect.openers)
        if calls is None or not text.startswith(openers, _skip_space(text, calls)):
            return None
        stop = template.stop.search(text, calls)
        return stop.start() if stop else None
    if end is not None and said.has_stop_id and template.stop.match(text, _skip_space(text, end)):
        return _skip_space(text, end)
    return end


def bridge_after(
    template: ChatTemplate,
    setting: Setting,
    said: Said,
    messages: Sequence[Message],
    index: int,
    is_local: bool,
) -> str | None:
    """What the template writes after the reply at `index`, whatever it does to that reply and before."""
    stand_in: Message = {"role": "assistant", "content": _HERE}
    if calls := messages[index].get("tool_calls"):
        last = {**calls[-1], "function": {**calls[-1]["function"], "arguments": {"a": _HERE}}}
        stand_in = {"role": "assistant", "content": "", "tool_calls": [*calls[:-1], last]}
    marked = [*messages[:index], stand_in, *messages[index + 1 :]]
    _, found, rest = template.render(window(marked, index) if is_local else marked, setting).partition(_HERE)
    if not found:
        return None
    if calls:
        stop = template.stop.search(rest)
        return rest[stop.start() :] if stop else None
    if template.thinking and said.text.endswith(template.thinking.answer_close):
        rest = rest.removeprefix(template.thinking.answer_close)
    return rest.lstrip() if said.has_stop_id and template.stop.match(rest.lstrip()) else rest


def _after(reply: str, text: str, place: int) -> int | None:
    """Where the reply ends, if the text has it at `place` but for white space and marks."""
    if text.startswith(reply, place):
        return place + len(reply)
    for word in _WORD.findall(reply):
        place = _skip_space(text, place)
        if text.startswith(word, place):
            place += len(word)
            continue
        for letter in word:
            place = _skip_space(text, place + len(MARK) * text.startswith(MARK, place))
            if not text.startswith(letter, place):
                return None
            place += 1
    ending = reply[len(reply.rstrip()) :]
    return place + len(ending) if text.startswith(ending, place) else place


def _skip_space(text: str, place: int) -> int:
    return _SPACE.match(text, place).end()  # type: ignore[union-attr]
