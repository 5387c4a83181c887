"""A recorded episode, and the rows that it makes: a task for RL, or demonstrations."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from sapwood.core.episodes import Call, Task
from sapwood.core.messages import Message, Tool
from sapwood.data.formats.values import Json, is_present

_CODE_FENCE = re.compile(r"\A```(json)?|```\Z")


@dataclass(frozen=True)
class RecordedEpisode:
    """An episode that was read from a transcript, a request log or spans."""

    location: str
    calls: Sequence[Call]
    task: Task | None = None
    """The task that the agent was given, if it was stored."""
    has_failed: bool = False
    columns: Json = field(default_factory=dict)
    """What its rows have besides the conversation, such as `reward`."""
    role_rewards: Mapping[str, float | None] = field(default_factory=dict)
    logged_fields: Json = field(default_factory=dict)
    """The fields of its first row in a log, which its task keeps for the user's own agent."""

    @cached_property
    def _whole_calls(self) -> list[Call | None]:
        return [*map(_with_whole_reply, self.calls)]

    @property
    def flaw(self) -> str | None:
        """Why its replies should not be imitated, in words that follow a count, or None."""
        if self.has_failed:
            return "failed"
        if not self.calls or not all(call.messages for call in self.calls):
            return "had no chat with the model"
        if any(call.finish_reason == "length" for call in self.calls):
            return "had a reply cut off"
        return None if all(self._whole_calls) else "had a reply that was not the JSON asked for"

    def identity(self) -> Task:
        """Return what all episodes of the same task share: the stored task, or else the opening request."""
        if self.task is not None:
            return self.task
        messages, last = _number_call_ids(self.calls[0].messages), self.calls[0].messages[-1]
        is_text = last["role"] == "user" and isinstance(last["content"], str)
        prompt = {"prompt": last["content"]} if is_text else {}
        return {**prompt, "messages": messages, **_tools_field(self.calls[0].tools)}

    def as_task(self) -> Task:
        """Return the stored task, or else the opening request with the recorded replies as references."""
        if self.task is not None:
            return self.task
        made = [each for call in self.calls for each in call.tool_calls]
        tool_calls = [{"name": each.name, "arguments": each.arguments} for each in made]
        answer = (self._whole_calls[-1] or self.calls[-1]).reply
        task = {**self.identity(), "answer": answer, "tool_calls": tool_calls}
        if (schema := self.calls[0].schema) is not None:
            named = {"name": "reply", "schema": schema}
            task["response_format"] = {"type": "json_schema", "json_schema": named}
        own = {name: value for name, value in self.logged_fields.items() if is_present(value)}
        return self.logged_fields | task | own | self.columns

    def as_demonstrations(self) -> Iterator[Task]:
        """Yield a row for each conversation, so that each reply is trained once, on the prompt that it had.

        A call that does not continue an earlier one exactly, with the same tools, begins a conversation.
        """
        for call, trained in _conversations([*filter(None, self._whole_calls)]):
            if self.role_rewards.get(call.role, 0) is None:  # the reward left this role out of training
                continue
            messages = [
                {**message, "weight": 0}
                if message["role"] == "assistant" and index not in trained
                else message
                for index, message in enumerate([*call.messages, call.message])
            ]
            reward = {"reward": self.role_rewards[call.role]} if call.role in self.role_rewards else {}
            yield {"messages": messages, **_tools_field(call.tools), **self.columns, **reward}


def _with_whole_reply(call: Call) -> Call | None:
    """Return a call with the reply to imitate, or None if it lacks the structured output that was asked for.

    The reply includes its prefill. JSON goes on one line, which is all that constrained decoding allows.
    """
    reply = call.prefill + call.reply
    if call.schema is not None and not call.tool_calls:
        reply = _CODE_FENCE.sub("", reply.strip()).strip()
        try:
            value = json.loads(reply)
        except (ValueError, RecursionError):  # such as a refusal
            return None
        reply = json.dumps(value, ensure_ascii=False) if "\n" in reply else reply
    return replace(call, reply=reply, prefill="")


def _conversations(calls: Sequence[Call]) -> Iterator[tuple[Call, set[int]]]:
    """Yield each call that no other continues, with the indices of the replies to train in its conversation.

    The calls' messages make a prefix tree, and a reply that several branches share goes to the first.
    """
    nodes: dict[tuple[object, str], int] = {}
    keys: dict[int, str] = {}  # calls share their messages, so each is serialized once
    paths = []
    for call in calls:
        for message in call.messages:
            if id(message) not in keys:
                keys[id(message)] = _without_ids(message)
        texts = [*(keys[id(message)] for message in call.messages), _without_ids(call.message)]
        path = [nodes.setdefault((call.role, repr(call.tools)), len(nodes))]
        for text in texts:
            path.append(nodes.setdefault((path[-1], text), len(nodes)))
        paths.append(path[1:])
    untrained, continued = {path[-1] for path in paths}, {node for path in paths for node in path[:-1]}
    for call, path in zip(calls, paths, strict=True):
        if path[-1] in untrained and path[-1] not in continued:
            yield call, {index for index, node in enumerate(path) if node in untrained}
            untrained.difference_update(path)


def _without_ids(message: Message) -> str:
    """Serialize a message without the ids of tool calls, which agents and tracers replace or drop."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return json.dumps({**message, "tool_calls": calls, "tool_call_id": None}, sort_keys=True)


def _tools_field(tools: Sequence[Tool]) -> Json:
    return {"tools": [tool.declared() for tool in tools]} if tools else {}


def _number_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Replace the random ids of tool calls with numbers, so that equal prompts are equal rows."""
    ids: dict[str, str] = {}

    def numbered(holder: Mapping[str, Any], key: str) -> Json:
        return {**holder, key: ids.setdefault(holder[key], f"call_{len(ids) + 1}")}

    def changed(message: Message) -> Message:
        if "tool_calls" in message:
            return {**message, "tool_calls": [numbered(call, "id") for call in message["tool_calls"]]}
        return numbered(message, "tool_call_id") if "tool_call_id" in message else message

    return [*map(changed, messages)]
