"""Messages and tools as data sets spell them, turned into OpenAI's spelling."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Json = dict[str, Any]
_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
    "system": "system",
    "function_call": "function_call",
}
_ALSO_IN_SHAREGPT = ("tool_calls", "tool_call_id", "reasoning_content", "weight")
# Narrow, because a reply may well be JSON of another kind, and has to stay text.
_WRITTEN_OUT = re.compile(
    rf"""\s*\[\s*\{{(?=\s*["'](role|content|from|value|tool_calls)["'])
    (?=.*?["'](role|from)["']\s*:\s*["']({"|".join(_SPEAKERS)})["'])
    (?=.*?["'](content|value|tool_calls)["']\s*:)""",
    re.DOTALL | re.VERBOSE,
)
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


class ShapeError(ValueError):
    """A row does not hold what was asked of it. The caller knows where the row is, and says so."""


def text_or_messages(value: Any, field: str) -> str | list[Json]:
    if isinstance(value, str) and not _WRITTEN_OUT.match(value):
        return value
    if not isinstance(value, str | list | tuple | dict):
        raise ShapeError(f'"{field}" should be text or a list of chat messages, not {value!r:.60}.')
    return messages_in(value, field)


def messages_in(value: Any, field: str) -> list[Json]:
    messages: list[Json] = []
    unanswered: list[str] = []
    for number, turn in enumerate(_objects(value, f'"{field}"', "chat messages"), 1):
        place = f'message {number} of "{field}"'
        if isinstance(turn.get("thinking"), str):
            turn = {"reasoning_content": turn["thinking"], **turn}
        if "role" in turn:
            messages.append(turn)
            continue
        if "from" not in turn or "value" not in turn:
            found = ", ".join(map(str, turn)) or "nothing"
            raise ShapeError(f"{place} should have role and content, or from and value (found: {found}).")
        role = _SPEAKERS.get(str(turn["from"]).lower())
        if role is None:
            raise ShapeError(f"{place} is from {turn['from']!r:.40}. Known: {', '.join(_SPEAKERS)}.")
        if role == "function_call":
            calls = list(_calls(turn["value"], place, number))
            unanswered = [call["id"] for call in calls]
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        else:
            link = {"tool_call_id": unanswered.pop(0)} if role == "tool" and unanswered else {}
            kept = {key: turn[key] for key in _ALSO_IN_SHAREGPT if turn.get(key) is not None}
            messages.append({"role": role, "content": turn["value"], **link, **kept})
    return messages


def tools_in(value: Any) -> list[Json]:
    return [
        tool
        if "function" in tool
        else {"type": "function", "function": {key: it for key, it in tool.items() if key != "type"}}
        for tool in _objects(value, '"tools"', "tools")
    ]


def transcript_in(text: str) -> list[Json]:
    """The messages of a `Human: ... Assistant: ...` transcript; none if the text is not one."""
    before, *parts = _TRANSCRIPT_TURN.split("\n\n" + text.lstrip())
    turns = () if before else zip(parts[::2], parts[1::2], strict=True)
    return [{"role": _SPEAKERS[speaker.lower()], "content": said} for speaker, said in turns]


def unpacked(value: Any) -> Any:
    """A table's cell may hold a list or an object, written out."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ShapeError):
            if isinstance(found := _decoded(value, ""), list | dict):
                return found
    return value


def _calls(value: Any, place: str, turn: int) -> Iterator[Json]:
    for number, call in enumerate(_objects(value, place, "calls")):
        if "name" not in call:
            raise ShapeError(f'{place} should be a call like {{"name": ..., "arguments": ...}}.')
        function = {"name": call["name"], "arguments": call.get("arguments", call.get("parameters", {}))}
        yield {"id": f"call_{turn}_{number}", "type": "function", "function": function}


def _objects(value: Any, place: str, kind: str) -> list[Json]:
    value = _decoded(value, place) if isinstance(value, str) else value
    objects = [value] if isinstance(value, dict) else value
    if not (isinstance(objects, list | tuple) and all(isinstance(it, dict) for it in objects)):
        raise ShapeError(f"{place} should be a list of {kind}, not {value!r:.60}.")
    return list(objects)


def _decoded(text: str, place: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(text.strip())  # pandas writes lists into a CSV as Python prints them
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise ShapeError(f"{place} is not valid JSON: {error}. It begins: {text!r:.60}") from None
