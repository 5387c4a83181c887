"""The layout of a chat template's prompts: the fixed text between one piece of a conversation and the next.

It is read off from many short conversations whose contents are markers, so it holds for any template whose
fixed text depends only on the two pieces and on whether the user has spoken since.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Literal

from sapwood.core.errors import InvalidRequestError
from sapwood.core.messages import Message, Tool, ToolCall, assistant_message
from sapwood.gateway.templates.chat_template import ChatTemplate, RenderOptions

SYSTEM, TOOLS = "SystemText", "ToolsText"
"""What stands in a head for the first system message and for the tools."""
Style = Literal["plain", "trim", "json"]
_SCHEMA = {"type": "object", "properties": {"size": {"type": "integer"}}}
_TOOLS = (Tool("first", "One.", _SCHEMA), Tool("second", "Two.", _SCHEMA))
_PADDED = '\t "Padded" \t'


@dataclass(frozen=True)
class ToolListing:
    """How a template writes its tools as JSON."""

    is_wrapped: bool
    """Whether each is inside {"type": "function", "function": ...}."""
    indent: int | None
    separator: str = ""

    def write(self, tool: Tool) -> str:
        """Return one tool's text."""
        declared = tool.declared() if self.is_wrapped else tool.declared()["function"]
        return json.dumps(declared, ensure_ascii=False, indent=self.indent)


@dataclass
class Layout:
    """A template's fixed texts. The pieces are system, user, reasoning, assistant, call and tool."""

    listing: ToolListing | None
    styles: dict[str, Style]
    """How each role's content is written."""
    heads: dict[str, str] = field(default_factory=dict)
    """The start of a prompt, by "start", "start system", "start tools" and "start system tools"."""
    gaps: dict[str, str] = field(default_factory=dict)
    """The text between two pieces, as in "user>call". " now" is added after the user's last message."""
    is_exact: bool = True
    """Whether this gave every conversation that was tried its prompt."""


def read_layout(template: ChatTemplate, with_tools: bool) -> Layout:
    """Work out a template's layout. It has no `listing` if tools are not wanted, or not written as JSON."""
    listing = _tool_listing(template) if with_tools else None
    layout = Layout(listing, _styles(template))
    for system, tools, body in product(
        (False, True), (False, True) if listing else (False,), _bodies(listing)
    ):
        messages = [{"role": "system", "content": SYSTEM}] * system + body
        start = "start" + " system" * system + " tools" * tools
        with suppress(InvalidRequestError):  # what the template refuses, Ollama will too
            prompt = template.render(messages, RenderOptions(_TOOLS if tools else ()))
            fits = _add_prompt(layout, prompt, start, _pieces(template, layout, body, prompt))
            # Some templates take a later system message, or an opening reply, for the user's. Both are rare.
            is_rare = body[0]["role"] != "user" or any(message["role"] == "system" for message in body)
            layout.is_exact &= fits or is_rare
    for start in layout.heads:
        following = {key: text for key, text in layout.gaps.items() if key.startswith(f"{start}>")}
        layout.heads[start] += (shared := os.path.commonprefix(list(following.values())))  # noqa: RUF071
        layout.gaps |= {key: text.removeprefix(shared) for key, text in following.items()}
    return layout


def _tool_listing(template: ChatTemplate) -> ToolListing | None:
    prompt = template.render([{"role": "user", "content": "Hi"}], RenderOptions(_TOOLS))
    for is_wrapped, indent in product((True, False), (None, 2, 4)):
        first, second = map(ToolListing(is_wrapped, indent).write, _TOOLS)
        separator, found, _ = prompt.partition(first)[2].partition(second)
        if found:
            return ToolListing(is_wrapped, indent, separator)
    return None


def _styles(template: ChatTemplate) -> dict[str, Style]:
    """Find which roles' contents the template trims, or writes as a JSON string."""
    styles: dict[str, Style] = {}
    messages = [_say("system"), _say("user"), *_reply("call"), _say("assistant"), _say("user")]
    for role in ("system", "user", "assistant", "tool"):
        padded = [
            {**each, "content": _PADDED} if each["role"] == role and each["content"] else each
            for each in messages
        ]
        prompt = template.render(padded)
        styles[role] = "plain" if _PADDED in prompt else "json" if json.dumps(_PADDED) in prompt else "trim"
    return styles


def _say(role: str) -> Message:
    return {"role": role, "content": f"{role}Text"}


def _reply(parts: str) -> list[Message]:
    """Make an assistant's message of the named parts, followed by the results of its calls."""
    calls = tuple(ToolCall(f"call0000{n}", "first", {"size": n}) for n in range(parts.count("call")))
    message = assistant_message(
        "assistantText" * ("text" in parts), "reasoningText" * ("think" in parts), calls
    )
    return [message, *({**_say("tool"), "tool_call_id": call.id} for call in calls)]


def _bodies(listing: ToolListing | None) -> Iterator[list[Message]]:
    """Yield conversations that have every pair of pieces. Where two disagree, the earlier one counts."""
    user, system, call = _say("user"), _say("system"), _reply("call") if listing else []
    calling = ("call", "text call", "think call", "think text call", "call call") if listing else ()
    yield [user]
    for before in ([user], [user, *call], [], [user, system]):
        yield from ([*before, *_reply(parts)] for parts in calling)
        yield from ([*before, *_reply(parts), user] for parts in ("text", "think text", *calling))
    yield [user, *call[:1], user]
    for before, after in product(([user], [user, *call], [user, *_reply("text")]), ([], [user])):
        yield [*before, system, *after]


def _pieces(
    template: ChatTemplate, layout: Layout, body: Sequence[Message], prompt: str
) -> Iterator[tuple[str, str, str]]:
    """Yield the name and the text of each piece, with " now" if it follows the user's last message."""
    last_user = max((n for n, message in enumerate(body) if message["role"] == "user"), default=-1)
    before, after = template.tool_format.around
    for n, message in enumerate(body):
        role, content, now = message["role"], message["content"], " now" * (n > last_user)
        if "reasoning_content" in message and "reasoningText" in prompt:
            yield "reasoning", "reasoningText", now
        if content and ("tool_calls" not in message or content in prompt):  # some show only the calls
            yield role, json.dumps(content) if layout.styles[role] == "json" else content, now
        for call in message.get("tool_calls", ()):
            yield (
                "call",
                template.tool_format.render([call["function"]]).removeprefix(before).removesuffix(after),
                now,
            )


def _add_prompt(layout: Layout, prompt: str, start: str, pieces: Iterator[tuple[str, str, str]]) -> bool:
    """Add what a prompt shows to the layout, and tell whether it agrees with what was there."""
    if layout.listing:
        prompt = prompt.replace(layout.listing.separator.join(map(layout.listing.write, _TOOLS)), TOOLS)
    end = max(
        (prompt.find(marker) + len(marker) for marker in (SYSTEM, TOOLS) if marker in prompt), default=0
    )
    head, rest, previous, gaps = prompt[:end], prompt[end:], start, []
    for name, text, now in pieces:
        gap, found, rest = rest.partition(text)
        if not found:
            return False
        gaps.append((f"{previous}>{name}{now}", gap))
        previous = name
    gaps.append((f"{previous}>end", rest))
    agreements = [layout.gaps.setdefault(key, gap) == gap for key, gap in gaps]
    return layout.heads.setdefault(start, head) == head and all(agreements)
