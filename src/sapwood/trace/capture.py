"""Turning an episode's chat calls into one tree that holds every token exactly as it was sampled."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from sapwood.contracts.episodes import Call, Message
from sapwood.contracts.sampling import Token
from sapwood.trace.template import ChatTemplate
from sapwood.trace.tree import ROOT, TokenTree


@dataclass(eq=False)
class _Turn:
    """A reply that later calls can continue from."""

    text: str
    """What a rendered conversation has between the end of the turn before and the end of this reply."""
    node: int
    index: int = -1
    """The reply's place among the messages."""
    reply: str = ""
    following: list["_Turn"] = field(default_factory=list)


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    messages: tuple[Message, ...]
    after: _Turn
    new_text: str
    new_ids: tuple[int, ...]


class Capture:
    """Encodes only what a call adds to the longest run of earlier turns that it repeats.

    Turns are matched in the rendered text. Where the agent or the template rewrites history, the match
    ends early and the call becomes a branch.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self.tree = TokenTree()
        self.calls: list[Call] = []
        self._template = template
        self._start = _Turn("", ROOT)
        self._messages: dict[tuple[tuple[str, str], ...], Message] = {}

    def prompt(self, messages: Sequence[Message]) -> Prompt:
        """The ids to sample from. Nothing is recorded yet."""
        text = self._template.render(messages)
        turn, length = self._start, 0
        waiting = [(turn, length)]
        while waiting:
            candidate, end = waiting.pop()
            if end > length:  # of two replies that read the same, the later comes first
                turn, length = candidate, end
            waiting += [
                (later, end + len(later.text))
                for later in candidate.following
                if later.index < len(messages)
                and messages[later.index]["content"].startswith(later.reply)
                and text.startswith(later.text, end)
            ]
        new_ids = self._template.encode(text[length:], continues=length > 0)
        shared = tuple(self._messages.setdefault(tuple(it.items()), it) for it in messages)
        return Prompt((*self.tree.path(turn.node), *new_ids), shared, turn, text[length:], new_ids)

    def record(self, prompt: Prompt, tokens: Sequence[Token], stop_strings: Sequence[str] = ()) -> Call:
        """Adds a reply to the tree, and returns it as the agent is to see it."""
        nodes = [self.tree.extend(prompt.after.node, prompt.new_ids)]
        for token in tokens:
            nodes.append(self.tree.add_sampled(nodes[-1], token))
        finish = tokens[-1].finish
        # The stop id is left to the template. If it closes the turn with that token, the two share a node.
        ids = [token.id for token in (tokens[:-1] if finish == "stop_id" else tokens)]
        reply = spelt = self._template.decode(ids)
        if finish == "stop_string":
            reply = reply[: min((reply.find(stop) for stop in stop_strings if stop in reply), default=None)]
            while not reply.startswith(spelt):  # the history will hold no token that overlaps the stop string
                ids.pop()
                spelt = self._template.decode(ids)
        text = prompt.new_text + self._template.escape(spelt)
        prompt.after.following.append(_Turn(text, nodes[len(ids)], len(prompt.messages), spelt))
        reason: Literal["stop", "length"] = "length" if finish == "length" else "stop"
        self.calls.append(Call(prompt.messages, reply, reason, len(prompt.ids), len(tokens)))
        return self.calls[-1]
