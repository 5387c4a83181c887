"""Rendering only the end of a long conversation, for templates in which a turn changes nothing far back."""

from bisect import bisect
from collections.abc import Callable, Sequence

from sapwood.contracts.errors import Refused
from sapwood.contracts.messages import Message, ToolCall, assistant_message

Render = Callable[[Sequence[Message]], str]


def window(messages: Sequence[Message], known: int) -> list[Message]:
    """Leaves out the middle of the first `known` messages, which end where a reply began.

    The reply before that one stays. So does all since the last user's message if there is a new one, since
    that is when templates drop reasoning.
    """
    cut = known
    if any(message["role"] == "user" for message in messages[known:]):
        cut = _last(messages, "user", cut)
    cut = _last(messages, "assistant", cut)
    first = next((index for index in range(cut) if messages[index]["role"] == "assistant"), cut)
    return [*messages[:first], *messages[cut:]]


def render_onward(render: Render, messages: Sequence[Message], known: int, text: str) -> str | None:
    """All messages as text, given the `text` of the first `known`. None where a window cannot tell."""
    short = window(messages, known)
    if len(short) == len(messages):
        return render(messages)
    before, after = render(short[: known - len(messages)]), render(short)
    same = shared_length(before, after)
    if not text.endswith(before[same:]):
        return None
    return text[: len(text) - len(before) + same] + after[same:]


def shared_length(before: str, after: str) -> int:
    if after.startswith(before):
        return len(before)
    return bisect(range(1, len(before)), False, key=lambda length: not after.startswith(before[:length]))


def is_local(render: Render, with_tools: bool) -> bool:
    """Whether windows give the whole render all through a conversation with every kind of turn."""
    messages = [{"role": "system", "content": "Rules."}, {"role": "user", "content": "Question."}]
    try:
        text = render(messages)
        for turn, kind in enumerate("TTTUUTUUUTTTUU" if with_tools else "UUUUUUUU"):
            calls = (ToolCall(f"callid{turn:03}", "fetch", {"size": turn}),) if kind == "T" else ()
            heard = {"role": "tool", "tool_call_id": calls[0].id} if calls else {"role": "user"}
            reply = assistant_message(
                "" if calls else f"Answer {turn}.", f"Thought {turn}." * (turn % 5 < 4), calls
            )
            messages += [reply, {**heard, "content": f"News {turn}."}]
            if render_onward(render, messages, len(messages) - 2, text) != (text := render(messages)):
                return False
    except Refused:
        return False
    return True


def _last(messages: Sequence[Message], role: str, before: int) -> int:
    return next((index for index in range(before - 1, 0, -1) if messages[index]["role"] == role), 0)
