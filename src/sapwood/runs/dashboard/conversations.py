"""An episode as a tree of messages, in which retries and edited history are branches."""

import json
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from sapwood.core.episodes import Failure
from sapwood.core.messages import Message, ToolCall, assistant_message
from sapwood.runs.dashboard.episode_search import as_text
from sapwood.runs.dashboard.tokens import DecodedToken, StoredTokenTree
from sapwood.runs.metrics import Row


@dataclass(frozen=True)
class ReplyView:
    """What the dashboard shows of one reply of the model, besides its text."""

    call: int
    finish_reason: str
    tokens: int
    reward: float | None
    pieces: list[DecodedToken] | None


@dataclass(frozen=True)
class MessageView:
    """One message in an episode's tree."""

    parent: int | None
    role: str
    """The role of the agent, which is not the role in the message."""
    message: Message
    reply: ReplyView | None
    """Only for a message that the model wrote."""


@dataclass(frozen=True)
class EpisodeView:
    """An episode as the dashboard shows it."""

    address: str
    member: int
    population_member: int | None
    reward: float | None
    parts: dict[str, float]
    role_rewards: dict[str, float | None]
    advantages: dict[str, float | list[float]]
    notes: dict[str, str]
    """What the reward said of it, such as a judge's reasoning."""
    task: dict[str, str]
    """The task's fields, if they were stored."""
    tools: dict[str, str]
    """The description of each tool that the model was offered."""
    model: str | None
    """The provider's model, in a recording."""
    result: str
    failure: Failure | None
    retried: list[Failure]
    seconds: float
    turns: list[MessageView]
    """Parents come first."""


def episode_view(row: Row, address: str, tokenizer: Tokenizer | None, with_tokens: bool) -> EpisodeView:
    """Build the view of a stored episode, with each reply's tokens if `with_tokens`."""
    trees = {role: StoredTokenTree(tree, tokenizer) for role, tree in row["trees"].items() if with_tokens}
    return EpisodeView(
        address=address,
        population_member=row.get("population_member"),
        advantages=row.get("advantages", {}),
        notes={name: as_text(note) for name, note in row.get("notes", {}).items()},
        task={name: as_text(value) for name, value in (row.get("task") or {}).items()},
        tools={tool["name"]: tool["description"] for tool in row.get("tools", ())},
        model=row.get("model"),
        result=as_text(row["result"]),
        turns=_turns(row, trees),
        **{key: row[key] for key in ("member", "reward", "parts", "role_rewards", "seconds")},
        failure=row["failure"] and Failure(**row["failure"]),
        retried=[Failure(**failure) for failure in row["retried"]],
    )


def _turns(row: Row, trees: dict[str, StoredTokenTree]) -> list[MessageView]:
    turns: list[MessageView] = []
    known: dict[Any, int] = {}
    paths: dict[str, list[int]] = {}

    def add(role: str, message: Message, reply: ReplyView | None = None) -> None:
        parent = paths[role][-1] if paths[role] else None
        if (key := (parent, role, json.dumps(message, sort_keys=True))) not in known or reply:
            known[key] = len(turns)
            turns.append(MessageView(parent, role, message, reply))
        paths[role].append(known[key])

    for number, call in enumerate(row["calls"]):
        role, length = call["role"], call["reply_tokens"]
        paths[role] = paths.get(role, [])[: call["kept"]]
        for message in call["messages"]:
            add(role, message)
        tools = tuple(ToolCall(**tool_call) for tool_call in call["tool_calls"])
        reward = row["turn_rewards"][number] if row["turn_rewards"] else None
        pieces = trees[role].reply(number, length) if role in trees else None
        reply = ReplyView(number, call["finish_reason"], length, reward, pieces)
        add(role, assistant_message(call["reply"], call["reasoning"], tools), reply)
    return turns
