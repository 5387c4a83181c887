"""Joining the items or blocks that a message was sent as into the one message that it is."""

from dataclasses import dataclass, field

from sapwood.contracts.messages import Content, Message, Part, ToolCall, assistant_message, content_of
from sapwood.gateway.parameters import text_only


@dataclass
class Draft:
    role: str
    content: list[Content] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str = ""

    def message(self) -> Message:
        pieces: list[str | Part] = []
        for it in self.content:
            pieces += [it] if isinstance(it, str) else it
        content = content_of(pieces)
        if self.role not in ("user", "tool"):
            content = text_only(self.role, content)
            if self.role == "assistant":
                return assistant_message(content, "".join(self.reasoning), tuple(self.tool_calls))
        answers = {"tool_call_id": self.tool_call_id} if self.tool_call_id else {}
        return {"role": self.role, "content": content, **answers}


def open_draft(drafts: list[Draft], role: str) -> Draft:
    """The last draft if it is the role's, and otherwise a new last one."""
    if not drafts or drafts[-1].role != role:
        drafts.append(Draft(role))
    return drafts[-1]
