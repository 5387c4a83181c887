"""What the messages of every chat API are made of: text, images and tool calls' arguments."""

from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
)
from pydantic_core import from_json

from sapwood.core.errors import InvalidRequestError
from sapwood.core.messages import (
    Content,
    ContentPart,
    Message,
    Tool,
    ToolCall,
    assistant_message,
    content_of,
    image_part,
)
from sapwood.core.request_limits import MAX_DEPTH, JsonBudget, measure_json
from sapwood.data.formats.values import Json
from sapwood.data.images.decoding import is_data_url, is_http_url

MAX_ITEMS = 100_000
_Element = TypeVar("_Element")


def _join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text parts are supported here")
    return "".join([part["text"] for part in content])


def _parse_content(content: Any) -> Content:
    if isinstance(content, list):
        return content_of(map(parse_part, content))
    if not isinstance(content, str | None):
        raise ValueError("it should be text, or a list of parts")
    return content or ""


def parse_part(part: Any) -> str | ContentPart:
    """Parse one content part: text, or an image in the form of any of the APIs."""
    match part:
        case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url" | "input_image", "image_url": {"url": str(url)} as options}:
            pass
        case {"type": "image_url" | "input_image", "image_url": str(url)}:
            options = part
        case {"type": "image", "source": {"type": "url", "url": str(url)} as options}:
            pass
        case {"type": "image", "source": {"type": "base64", "data": str(data)} as options}:
            url = f"data:;base64,{data}"
        case _:
            raise ValueError("a part must be text, or an image that is given as base64 or by its URL")
    if not (is_data_url(url) or is_http_url(url)):
        fix = "Send a file's bytes as data:image/png;base64,..."
        raise ValueError(f"an image's URL must be a data, http or https URL, not {url!r:.60}. {fix}")
    return image_part(url, detail if (detail := options.get("detail")) in ("low", "high") else None)


def text_only(role: str, content: Content) -> str:
    """Return the content as text, and raise if it has an image, which this role may not send."""
    if not isinstance(content, str):
        problem = f"The {role}'s message has an image. Only a user's or a tool's may."
        raise InvalidRequestError(problem, param="messages")
    return content


def _parse_arguments(arguments: Any, info: ValidationInfo) -> Any:
    """Parse a tool call's arguments from JSON text.

    Chat templates take arguments apart, so history whose arguments are not an object has no faithful prompt.
    """
    if isinstance(arguments, str):
        if isinstance(info.context, JsonBudget):
            info.context.spend(arguments.encode())
        try:
            return from_json(arguments) if arguments.strip() else {}
        except ValueError as error:
            raise ValueError(f"a tool call's arguments must be a JSON object ({error})") from None
    return arguments


def _check_arguments(arguments: Json) -> Json:
    """Check that a tool call's arguments can be written to an episode's file, as strict JSON."""
    size = measure_json(arguments)
    if not size.is_finite:
        raise ValueError("a tool call's arguments hold NaN or an infinity, which JSON does not have")
    if size.depth > MAX_DEPTH:
        raise ValueError(f"a tool call's arguments are nested deeper than the limit of {MAX_DEPTH} levels")
    return arguments


BoundedList = Annotated[list[_Element], Field(fail_fast=True, max_length=MAX_ITEMS)]
Text = Annotated[str, BeforeValidator(_join_text_parts)]
MultimodalContent = Annotated[Content, PlainValidator(_parse_content)]
ArgumentObject = Annotated[Json, AfterValidator(_check_arguments)]
Arguments = Annotated[ArgumentObject, BeforeValidator(_parse_arguments)]
Name = Annotated[str, Field(min_length=1, max_length=256)]


def make_tool(name: str, description: str | None, schema: Json | None, strict: bool | None) -> Tool:
    """Build a `Tool` from the optional fields of its definition."""
    if schema is None:
        return Tool(name, description or "", strict=bool(strict))
    return Tool(name, description or "", schema, bool(strict))


@dataclass
class MessageBuilder:
    """A chat message that is assembled from several items or content blocks."""

    role: str
    content: list[Content] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str = ""

    def build(self) -> Message:
        """Join the parts into a chat message."""
        parts: list[str | ContentPart] = []
        for item in self.content:
            parts += [item] if isinstance(item, str) else item
        content = content_of(parts)
        if self.role not in ("user", "tool"):
            content = text_only(self.role, content)
            if self.role == "assistant":
                return assistant_message(content, "".join(self.reasoning), tuple(self.tool_calls))
        call_id = {"tool_call_id": self.tool_call_id} if self.tool_call_id else {}
        return {"role": self.role, "content": content, **call_id}


def builder_for(builders: list[MessageBuilder], role: str) -> MessageBuilder:
    """Return the last builder if it has this role, and otherwise append a new one."""
    if not builders or builders[-1].role != role:
        builders.append(MessageBuilder(role))
    return builders[-1]
