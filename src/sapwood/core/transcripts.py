"""How an episode's model calls are stored in its transcript, with each message and each tool once."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

from sapwood.core.episodes import Call
from sapwood.core.messages import Message, Tool, ToolCall

_CALL_FIELDS = [field.name for field in fields(Call)]


def store_calls(calls: Sequence[Call]) -> dict[str, Any]:
    """Convert an episode's calls to the `calls` and `tools` of its transcript.

    A call's `kept` counts the messages that it shares with the conversation of its role's call before it, and
    its `tools` are indices into the transcript's.
    """
    rows = []
    before: dict[str, list[Message]] = {}
    tool_numbers: dict[str, int] = {}
    for call in calls:
        pairs = list(zip(before.get(call.role, ()), call.messages, strict=False))
        kept = next((index for index, (old, new) in enumerate(pairs) if old != new), len(pairs))
        tools = [tool_numbers.setdefault(json.dumps(vars(tool)), len(tool_numbers)) for tool in call.tools]
        stored = {
            "messages": call.messages[kept:],
            "tool_calls": [*map(vars, call.tool_calls)],
            "tools": tools,
        }
        rows.append({"kept": kept, **vars(call), **stored})
        before[call.role] = [*call.messages, call.message]
    return {"calls": _finite(json.dumps(rows)), "tools": [*map(_finite, tool_numbers)]}


def read_calls(transcript: Mapping[str, Any]) -> Iterator[Call]:
    """Yield a transcript's calls, each with its whole prompt and its tools.

    A stored image's URL stays a path from the folder of the transcript's file.
    """
    tools = [Tool(**tool) for tool in transcript.get("tools", ())]
    before: dict[str, tuple[Message, ...]] = {}
    for row in transcript["calls"]:
        values = {name: row[name] for name in _CALL_FIELDS if name in row}
        values["messages"] = (*before.get(row["role"], ())[: row["kept"]], *row["messages"])
        values["tool_calls"] = tuple(ToolCall(**tool_call) for tool_call in row["tool_calls"])
        values["tools"] = tuple(tools[number] for number in row.get("tools", ()))
        call = Call(**values)
        before[call.role] = (*call.messages, call.message)
        yield call


def _finite(text: str) -> Any:
    """Parse JSON, with infinities as text. A tool's argument can be 1e999, which Python reads as one."""
    return json.loads(text, parse_constant=str)
