"""Converting the messages that tracing tools and Bedrock write to a Chat Completions request and response.

Their parts are in the words of OpenTelemetry, Bedrock's Converse API, Anthropic, LangChain or the AI SDK.
"""

import json
from itertools import takewhile
from typing import Any

from sapwood.core.messages import image_part
from sapwood.data.formats.tool_calls import parse_tool_calls
from sapwood.data.formats.values import Json, RowFormatError, parse_if_encoded, parse_objects

_ROLES = {
    "human": "user",
    "ai": "assistant",
    "model": "assistant",
    "function": "tool",
    "tool-response": "tool",
}
_REDACTED = frozenset({"__REDACTED__", "[REDACTED]", "redacted-by-litellm"})
_FILTERED = ("content_filtered", "content-filter", "guardrail_intervened", "safety")
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_KEPT_KEYS = ("name", "reasoning_content", "reasoning", "refusal", "tool_call_id")


class NotCapturedError(RowFormatError):
    """Raised when a log has a model call, but was told to leave out or to mask its messages."""

    def __init__(self) -> None:
        super().__init__("the call's messages were not captured.")


def chat_request(messages: Any, system: Any = None, tools: Any = None) -> Json:
    """Build a request from logged messages, and from a system prompt and tools that were logged apart."""
    given, declared = [], parse_objects(tools or [], "the call's tools", "tools")
    for message in parse_objects(messages, "the call's input", "messages"):
        match message:
            case {"role": "tool", "content": {"type": "function", "function": _} as tool}:
                declared.append(tool)  # where Langfuse's LangChain handler puts a definition
            case _:
                given.append(message)
    converted = [each for message in given for each in _chat_messages(message)]
    [apart] = _chat_messages({"role": "system", "content": system})
    if system and apart not in converted:
        converted.insert(len([*takewhile(lambda message: message["role"] == "system", converted)]), apart)
    return {"messages": converted, "tools": [{"function": each} for each in map(_function, declared) if each]}


def chat_response(message: Json, finish_reason: Any = None) -> Json:
    """Build a response from a logged reply."""
    reason = str(message.get("finish_reason") or finish_reason or "stop").lower()
    reply = _chat_messages({**message, "role": "assistant"})[-1]
    if reason.startswith("tool") and not reply.get("tool_calls"):
        raise RowFormatError("the reply ended in tool calls, but they were not logged.")
    return {
        "choices": [{"message": reply, "finish_reason": "content_filter" if reason in _FILTERED else reason}]
    }


def _chat_messages(message: Json) -> list[Json]:
    """Convert one message. The tool results among its parts become messages of their own, before it."""
    role = str(message.get("role")).lower()
    content = message["parts"] if "parts" in message else message.get("content")
    if role == "tool" and isinstance(content, dict):
        content = _tool_output(content)
    elif isinstance(content, dict) and not is_typed_part(content):  # structured output that was parsed
        content = json.dumps(content, ensure_ascii=False)
    results: list[Json] = []
    visible: list[Json] = []
    reasoning: list[str] = []
    calls = _listed_calls(message)
    for part in content if isinstance(content, list) else [content] if content else []:
        match _read_part(part):
            case "visible", value:
                visible.append(value)
            case "reasoning", value:
                reasoning.append(value)
            case "call", value if value["id"] not in [call.get("id") for call in calls] or not value["id"]:
                calls.append(value)
            case "result", value:
                results.append(value)
    if results and not visible and not calls:
        return results
    converted = {key: message[key] for key in _KEPT_KEYS if message.get(key)}
    converted |= {"reasoning_content": "".join(reasoning)} if reasoning else {}
    return [*results, {**converted, "role": _ROLES.get(role, role), "content": visible, "tool_calls": calls}]


def _listed_calls(message: Json) -> list[Json]:
    holder = {
        **(message.get("additional_kwargs") or {}),
        **{key: value for key, value in message.items() if value},
    }
    calls = parse_objects(holder.get("tool_calls") or holder.get("function_call") or [], "a message", "calls")
    return [
        _read_part({**call, "type": "tool-call"})[1]
        if "toolName" in call
        else parse_tool_calls(call, "a message")[0]
        for call in calls
    ]


def _read_part(part: Any) -> tuple[str, Any]:
    """Return a part's kind, and the part as Chat Completions has it."""
    match part:
        case {"type": "reasoning" | "thinking" | "redacted_thinking" | "reasoningContent"}:
            return "reasoning", part.get("content") or part.get("thinking") or part.get("text") or ""
        case {"reasoningContent": dict(block)}:
            return "reasoning", (block.get("reasoningText") or {}).get("text", "")
        case str(text) | {"text": str(text)} | {"type": "text" | "refusal", "content": str(text)}:
            if text in _REDACTED:
                raise NotCapturedError
            return "visible", {"type": "text", "text": text}
        case {"type": "text"}:
            raise NotCapturedError
        case {"json": value}:
            return "visible", {"type": "text", "text": json.dumps(value, ensure_ascii=False)}
        case {"cachePoint": _} | {"type": "cachePoint"}:
            return "nothing", None
        case {"type": "tool_call" | "tool_use" | "tool-call" | "function_call"} | {"toolUse": _}:
            call = part.get("toolUse", part)
            arguments = call.get("arguments") or call.get("input") or call.get("args") or {}
            function = {"name": call.get("name") or call.get("toolName"), "arguments": arguments}
            return "call", {"id": _call_id(call), "function": function}
        case {"type": "tool_call_response" | "tool_result" | "tool-result"} | {"toolResult": _}:
            result = part.get("toolResult", part)
            output = next(
                (result[key] for key in ("response", "result", "output", "content") if key in result), ""
            )
            return "result", {
                "role": "tool",
                "tool_call_id": _call_id(result),
                "content": _tool_output(output),
            }
        case {"type": "uri", "modality": "image", "uri": str(url)} | {"type": "image-url", "url": str(url)}:
            return "visible", image_part(url)
        case {"type": "blob", "modality": "image", "content": str(data)} | {
            "image": {"source": {"bytes": str(data)}}
        }:
            return "visible", image_part(f"data:;base64,{data}")
    return "visible", part  # an API's own image, or a part that the request's parser refuses


def _call_id(part: Json) -> str:
    keys = ("toolUseId", "toolCallId", "tool_use_id", "call_id", "id")
    return next((str(part[key]) for key in keys if part.get(key)), "")


def _tool_output(output: Any) -> str | list[Any]:
    """Convert a tool's output, which is text, a list of parts, or any JSON."""
    match output:
        case str():
            return output
        case {"type": "text" | "json" | "content" | "error-text", "value": value} if len(output) == 2:
            return _tool_output(value)
        case [_, *_] if all(is_typed_part(part) or is_converse_block(part) for part in output):
            return [_read_part(part)[1] for part in output]
    return json.dumps(output, ensure_ascii=False)


def is_typed_part(value: Any) -> bool:
    """Tell whether a value is a content part of OpenAI's or Anthropic's, rather than a user's own JSON."""
    match value:
        case (
            {"type": "text", "text": _}
            | {"type": "image_url", "image_url": _}
            | {"type": "image", "source": _}
        ):
            return True
        case {"type": "tool_use", "input": _} | {"type": "tool_result", "tool_use_id": _}:
            return True
    return False


def is_converse_block(value: Any) -> bool:
    """Tell whether a value is a content block of Bedrock's Converse API."""
    kinds = {"text", "json", "image", "document", "toolUse", "toolResult", "reasoningContent", "cachePoint"}
    return isinstance(value, dict) and len(value) == 1 and value.keys() <= kinds


def _function(tool: Json) -> Json | None:
    """Convert a tool's definition. A provider's own tool, which has no schema, gives None."""
    function = parse_if_encoded(tool.get("function") or tool.get("toolSpec") or tool)
    schema = parse_if_encoded(next((function[key] for key in _SCHEMA_KEYS if function.get(key)), None))
    if "name" not in function or (schema is None and tool.get("type", "function") != "function"):
        return None
    is_wrapped = isinstance(schema, dict) and schema.keys() == {"json"}
    return {**function, "parameters": schema["json"] if is_wrapped else schema}
