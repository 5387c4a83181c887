"""How a span holds a model call, by the conventions of OpenTelemetry and of the libraries that came first.

See https://opentelemetry.io/docs/specs/semconv/gen-ai/ and https://arize-ai.github.io/openinference/spec/.
"""

from collections.abc import Callable, Sequence
from typing import Any

from sapwood.data.apis.calls import NoReplyError
from sapwood.data.formats.values import Json, RowFormatError, parse_if_encoded, parse_objects
from sapwood.data.recorded.log_records import RecordKind
from sapwood.data.recorded.messages import (
    chat_request,
    chat_response,
    is_converse_block,
    is_typed_part,
)
from sapwood.data.recorded.request_logs import read_observation

_KIND_ATTRIBUTES = (
    *("gen_ai.operation.name", "openinference.span.kind", "llm.request.type"),
    *("langfuse.observation.type", "traceloop.span.kind"),
)
_KINDS: dict[str, RecordKind] = {
    **dict.fromkeys(("chat", "generate_content", "text_completion", "llm", "generation"), "call"),
    **dict.fromkeys(("execute_tool", "tool"), "tool"),
    "invoke_agent": "agent",
}
_CONTENT_PREFIXES = ("gen_ai.input.messages", "gen_ai.prompt.0.", "llm.input_messages.")
_MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_CHOICE_EVENT = "gen_ai.choice"
_HAS_GAPS = (
    "the tracer dropped some of the span's attributes or events. "
    "Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT and OTEL_SPAN_EVENT_COUNT_LIMIT."
)


def span_kind(attributes: Json, event_names: Sequence[str]) -> RecordKind:
    """Tell what a span stands for, by what it says of itself or else by what it holds."""
    if named := [str(attributes[name]).lower() for name in _KIND_ATTRIBUTES if attributes.get(name)]:
        return next((_KINDS[name] for name in named if name in _KINDS), "other")
    has_content = (
        any(name.startswith(_CONTENT_PREFIXES) for name in attributes) or _CHOICE_EVENT in event_names
    )
    return "call" if has_content or "gen_ai.request.model" in attributes else "other"


def read_span(records: Sequence[Json], agent: Json) -> tuple[Json, Any]:
    """Read a span, with the events that were logged apart, as a request and its response.

    Some frameworks put the tools and the system prompt only on the span of the `agent` that made the call.
    """
    span = next((record for record in records if "attributes" in record), {})
    events = [
        *map(_decode_event, span.get("events", ())),
        *(each["logged"] for each in records if "logged" in each),
    ]
    attributes = dict(span.get("attributes", {}))
    for name, fields in events:
        if name.startswith("gen_ai.") and name not in (*_MESSAGE_EVENTS, _CHOICE_EVENT):
            attributes |= fields
    if span.get("has_failed") or attributes.get("error.type"):
        raise NoReplyError
    if span.get("has_gaps"):
        raise RowFormatError(_HAS_GAPS)
    conventions = (_genai, lambda _: _events(events), _openllmetry, _openinference, _ai_sdk)
    readings = (read(attributes) for read in conventions)
    prompt, replies = next((reading for reading in readings if all(reading)), ([], []))
    if not prompt:
        request, output = (attributes.get(f"langfuse.observation.{name}") for name in ("input", "output"))
        return read_observation(
            [{"request": parse_if_encoded(request), "response": output, "has_failed": False}], {}
        )
    inherited = agent.get("attributes", {}) | attributes
    holder = attributes if prompt[0].get("role") == "system" else inherited
    system = parse_if_encoded(holder.get("gen_ai.system_instructions")) or holder.get("system_prompt")
    reasons = parse_if_encoded(
        attributes.get("gen_ai.response.finish_reasons") or attributes.get("llm.finish_reason")
    )
    reason = reasons[0] if isinstance(reasons, list) else reasons
    return chat_request(prompt, system, _tools(inherited)), chat_response(replies[0], reason)


def _genai(attributes: Json) -> tuple[list[Json], list[Json]]:
    """Read the attributes that hold whole lists of messages: today's, or those of the first conventions."""
    for names in (
        ("gen_ai.input.messages", "gen_ai.output.messages"),
        ("gen_ai.prompt", "gen_ai.completion"),
    ):
        if all(map(attributes.get, names)):
            try:
                prompt, replies = (parse_objects(attributes[name], name, "messages") for name in names)
            except RowFormatError:
                fix = "If it is cut short, unset OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT."
                raise RowFormatError(
                    f"{' or '.join(names)} is not a list of messages in JSON. {fix}"
                ) from None
            return prompt, replies
    return [], []


def _events(events: Sequence[tuple[str, Json]]) -> tuple[list[Json], list[Json]]:
    """Read the older convention, which has an event for each message."""
    prompt, replies = [], []
    for name, fields in events:
        if role := _MESSAGE_EVENTS.get(name):
            prompt.append({"role": role, "tool_call_id": fields.get("id"), **fields})
        elif name == _CHOICE_EVENT:
            message = fields.get("message")
            message = message if isinstance(message, dict) else {"content": message}
            replies.append({**fields, **message})
    # Without capture the events are still sent, with nothing but the roles and the names of tools.
    return prompt if any(message.get("content") for message in prompt) else [], replies


def _decode_event(event: tuple[str, Json]) -> tuple[str, Json]:
    """Decode the parts that a span's own event holds as JSON, since its attributes cannot be objects."""
    name, fields = event
    for key in ("content", "message"):
        if key in fields:
            fields = {**fields, key: _decode_parts(fields[key], is_converse_block)}
    message = parse_if_encoded(fields.get("message"))
    return name, {**fields, "message": message} if isinstance(message, dict) and "role" in message else fields


def _decode_parts(content: Any, is_part: Callable[[Any], bool] = is_typed_part) -> Any:
    """Decode a list of parts. Any other JSON is what the user or the model wrote, and stays text."""
    parts = parse_if_encoded(content)
    is_parts = (
        isinstance(parts, list) and parts and all(is_part(each) or is_typed_part(each) for each in parts)
    )
    return parts if is_parts else content


def _openllmetry(attributes: Json) -> tuple[list[Json], list[Json]]:
    def message(fields: Json) -> Json:
        is_null = fields.get("tool_calls") and fields.get("content") in ("null", "None")
        return {**fields, "content": None if is_null else _decode_parts(fields.get("content"))}

    prompt, replies = (_unflatten(attributes, name) for name in ("gen_ai.prompt", "gen_ai.completion"))
    # Anthropic's reasoning is logged as a choice of its own.
    reasoning = "".join(each.get("content", "") for each in replies if each.get("role") == "thinking")
    replies = [{"reasoning_content": reasoning, **each} for each in replies if each.get("role") != "thinking"]
    return [message({"role": "user", **each}) for each in prompt], [*map(message, replies)]


def _openinference(attributes: Json) -> tuple[list[Json], list[Json]]:
    def part(fields: Json) -> Json:
        match fields:
            case {"image": {"image": {"url": url}}}:
                return {"type": "image_url", "image_url": {"url": url}}
        return fields

    def messages(name: str) -> list[Json]:
        joined: list[Json] = []
        for message in (item["message"] for item in _unflatten(attributes, name)):
            parts = [part(each["message_content"]) for each in message.get("contents", ())]
            parts = [each for each in parts if each.get("type") != "tool_use"] or [message.get("content", "")]
            calls = [each["tool_call"] for each in message.get("tool_calls", ())]
            last = (
                joined[-1]
                if joined and joined[-1].get("role") == message.get("role") == "assistant"
                else None
            )
            has_text = last and any(
                isinstance(each, str) or each["type"] == "text" for each in last["content"]
            )
            if last and (calls or not has_text):  # the Responses API has an item for each piece of a reply
                last |= {"content": last["content"] + parts, "tool_calls": last["tool_calls"] + calls}
            else:
                joined.append({**message, "content": parts, "tool_calls": calls})
        return joined

    return messages("llm.input_messages"), messages("llm.output_messages")


def _ai_sdk(attributes: Json) -> tuple[list[Json], list[Json]]:
    reply = {
        "content": attributes.get("ai.response.text") or attributes.get("ai.response.object"),
        "tool_calls": attributes.get("ai.response.toolCalls"),
    }
    prompt = parse_objects(attributes.get("ai.prompt.messages") or [], "ai.prompt.messages", "messages")
    return prompt, [reply] if any(reply.values()) else []


def _tools(attributes: Json) -> Any:
    return (
        attributes.get("gen_ai.tool.definitions")
        or attributes.get("ai.prompt.tools")
        or _unflatten(attributes, "llm.request.functions")
        or [each["tool"]["json_schema"] for each in _unflatten(attributes, "llm.tools")]
    )


def _unflatten(attributes: Json, name: str) -> list[Any]:
    """Rebuild the list whose items' fields are the attributes `name.0.role`, `name.0.content` and so on."""
    root: Json = {}
    for key, value in attributes.items():
        if key.startswith(f"{name}.") and (path := key[len(name) + 1 :].split("."))[0].isdecimal():
            holder = root
            for step in path[:-1]:
                holder = holder.setdefault(step, {})
            holder[path[-1]] = value
    if root.keys() != set(map(str, range(len(root)))):
        raise RowFormatError(_HAS_GAPS)
    return [*_with_lists(root)]


def _with_lists(value: Any) -> Any:
    """Turn each object whose keys are all numbers into a list."""
    if not isinstance(value, dict):
        return value
    if all(map(str.isdecimal, value)):
        return [_with_lists(value[key]) for key in sorted(value, key=int)]
    return {key: _with_lists(item) for key, item in value.items()}
