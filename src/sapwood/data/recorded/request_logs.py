"""The rows of request and response logs, under the key names that providers, proxies and tracers use."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from sapwood.data.apis.calls import NoReplyError
from sapwood.data.apis.exchanges import assemble_stream
from sapwood.data.formats.values import (
    Json,
    RowFormatError,
    is_non_empty,
    parse_if_encoded,
    parse_number,
    parse_objects,
)
from sapwood.data.recorded.log_records import LogRecord, NotChatError, RecordKind, parse_time
from sapwood.data.recorded.messages import NotCapturedError, chat_request, chat_response

_DATASET_KEYS = ("prompt", "instruction", "conversations", "completion", "chosen")
_REQUEST_KEYS = ("request", "request_body", "requestBody", "body", "params", "modelInput")
_RESPONSE_KEYS = ("response", "response_body", "responseBody", "result", "modelOutput", "chunks", "output")
_OWN_KEYS = ("tools", "system", "response_format")
_WRAPPERS = ("body", "inputBodyJson", "outputBodyJson", "chunks")
_TIME_KEYS = ("endTime", "end_time", "response_created_at", "request_created_at", "timestamp", "created_at")
_STATUS_KEYS = ("status_code", "response_status", "status")
_ERROR_KEYS = ("error", "errorCode", "error_str")
_NO_ERROR = ("", "none", "null", "nan", "false", "0", "[]", "{}")
_LANGFUSE_KINDS: dict[str, RecordKind] = {"GENERATION": "call", "TOOL": "tool"}
_LANGFUSE_TYPES = (*_LANGFUSE_KINDS, "SPAN", "EVENT", "AGENT", "CHAIN", "RETRIEVER", "EMBEDDING")
_RESPONSES_ITEMS = ("message", "function_call", "reasoning")
_NOT_CHAT = re.compile(
    r"embed|moderation|image|speech|transcription|rerank|text_completion|(?<!chat)/completions"
)
_NOT_CHAT_KEYS = frozenset({"data", "embedding", "embeddings", "results", "generation"})
_STREAM_TEXT = re.compile(r"^(data|event): ?", re.MULTILINE)
_CHAT_STREAM_TEXT = re.compile(r'^data: ?\{.*"(choices|message_start|response\.created)"', re.MULTILINE)
_ENCODED_ROLE = re.compile(r'"role": ?"(system|developer|user|assistant)"')
_NO_PARTNER = "Put a batch's input file and output file in one folder, and name that folder."


def is_log_row(row: Json) -> bool:
    """Tell whether a row is surely from a log: it holds a provider's response, or is a tracer's record.

    A dataset may have any of the fields' names, so names alone never decide.
    """
    if any(is_non_empty(row.get(name)) for name in _DATASET_KEYS):
        return False
    observations = _observations(row) or filter(_is_observation, [row])
    if any(_field(each, "startTime", "start_time") or each["type"] == "GENERATION" for each in observations):
        return True
    request, response = _request_of(row), _first(row, _RESPONSE_KEYS)
    match response:
        case {"error": {"message": _}} | {"role": "assistant"}:
            return isinstance(request, dict) and request.keys() >= {"model", "messages"}
        case {"type": "succeeded", "message": message}:
            response = message
    return (request is not None or "custom_id" in row) and _is_response(response)


def has_log_fields(row: Json) -> bool:
    """Tell whether a row has a field for a request or a response, as a failed call's row in a log does."""
    return not row.keys().isdisjoint((*_REQUEST_KEYS, *_RESPONSE_KEYS))


def _is_response(value: Any) -> bool:
    """Tell whether a value is the body or the stream of a chat API's response."""
    match value:
        case {"choices": [{"message": {}} | {"delta": {}}, *_]} | {"stop_reason": _, "content": list()}:
            return True
        case {"output": {"message": _}, "stopReason": _} | {"type": "message_start" | "response.created"}:
            return True
        case {"output": [{"type": kind, "id": _}, *_]}:
            return kind in _RESPONSES_ITEMS
        case list():  # Azure's first chunk has no choices
            return any(map(_is_response, value[:2]))
    return isinstance(value, str) and bool(_CHAT_STREAM_TEXT.search(value))


def log_records(row: Json) -> Iterator[LogRecord]:
    """Split a row into records: one, or one for each observation of a trace that Langfuse exported whole."""
    for each in _observations(row) or [row]:
        request, response = _request_of(each), _first(each, _RESPONSE_KEYS)
        data = {"request": request, "response": response, "has_failed": _has_failed(each)}
        data["endpoint"] = str(each.get("call_type") or each.get("url") or each.get("request_path") or "")
        times = [*map(each.get, _TIME_KEYS)]
        if isinstance(response, dict):
            times += [response.get("created"), response.get("created_at")]
        messages = request.get("messages") if isinstance(request, dict) else request
        trace = str(_field(each, "traceId", "trace_id") or "")
        place: Json = {
            "row": each,
            "trace": trace,
            "time": next((time for time in map(parse_time, times) if time is not None), None),
            "size": len(messages) if isinstance(messages, list) else 0,
        }
        if _is_observation(each):
            metadata = parse_if_encoded(each.get("metadata"))
            data |= {
                "response": each.get("output"),
                "has_failed": each.get("level") == "ERROR",
                "metadata": metadata if isinstance(metadata, dict) else {},
            }
            parent = _field(each, "parentObservationId", "parent_observation_id")
            place |= {"id": each.get("id") and f"{trace} {each['id']}", "parent": f"{trace} {parent}"}
            yield LogRecord(_LANGFUSE_KINDS.get(each["type"], "other"), data, read_observation, each, **place)
        elif _is_batch_half(each):
            place |= {"id": f"batch {each['custom_id']}", "is_fragment": request is not None}
            yield LogRecord("call", data, _read_batch, each, **place)
        else:
            yield LogRecord("call", data, _read_row, each, **place)


def read_observation(records: Sequence[Json], _: Json) -> tuple[Json, Any]:
    """Read a Langfuse generation, whose input and output are whatever its integration chose to log."""
    data = records[-1]
    request, output, metadata = data["request"], data["response"], data.get("metadata", {})
    if data["has_failed"]:
        raise NoReplyError
    if request is None or output is None:
        raise NotCapturedError
    request = {"tools": metadata.get("tools"), **_as_request(request)}
    decoded = parse_if_encoded(output)
    match items := decoded if isinstance(decoded, list) else [decoded]:
        case [{"type": kind, "id": _}, *_] if kind in _RESPONSES_ITEMS and "stop_reason" not in items[0]:
            return _bodies(request, {"output": items})
        case [{"choices": [{"message": _}, *_]} | {"stop_reason": _} | {"object": "response"}]:
            return _bodies(request, items[0])
        case [{"role": "assistant" | "model"} | {"tool_calls": [_, *_]}, *_]:
            reply = items[0]
        case [{"toolCallId": _}, *_]:
            reply = {"tool_calls": items}
        case [{"type": "text", "text": _} | {"type": "tool_use" | "thinking"}, *_]:
            reply = {"content": items}
        case _:  # text, which may be JSON
            _check_not_cut_short(decoded)
            reply = {"content": output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)}
    attributes = metadata.get("attributes") or {}  # the AI SDK's calls are only here if the reply has text
    reply = {"tool_calls": attributes.get("ai.response.toolCalls"), **reply}
    reason = metadata.get("finish_reason") or attributes.get("ai.response.finishReason")
    return _bodies(request, chat_response(reply, reason))


def _read_batch(records: Sequence[Json], agent: Json) -> tuple[Json, Any]:
    requests = [record for record in records if record["request"] is not None]
    responses = [record for record in records if record["request"] is None]
    if len(requests) > 1 or len(responses) > 1:
        raise RowFormatError('several requests or responses have its "custom_id". Give one batch at a time.')
    if not requests:
        raise RowFormatError(f'no request has this response\'s "custom_id". {_NO_PARTNER}')
    if not responses:
        raise RowFormatError(f'no response has this request\'s "custom_id". {_NO_PARTNER}')
    return _read_row([responses[0] | {key: requests[0][key] for key in ("request", "endpoint")}], agent)


def _read_row(records: Sequence[Json], _: Json) -> tuple[Json, Any]:
    [data] = records
    request, response = data["request"], data["response"]
    if data["has_failed"]:
        raise NoReplyError
    if _NOT_CHAT.search(data["endpoint"].rpartition("/v1")[2]):
        raise NotChatError
    if isinstance(response, list) and all(isinstance(line, str) for line in response):
        response = "\n\n".join(response) if _STREAM_TEXT.search("".join(response[:1])) else response
    match response:
        case str() if _STREAM_TEXT.search(response):
            response = assemble_stream(response)
        case [_, *_]:
            events = parse_objects(response, "its response", "a stream's events")
            if not any("choices" in event or "type" in event for event in events):
                raise RowFormatError(
                    "its response is a list, but not one of OpenAI's or Anthropic's streams."
                )
            response = assemble_stream(events)
        case {"choices": [{"delta": _} as choice]} if "message" not in choice:
            response = assemble_stream([response])
        case {"type": "succeeded", "message": message}:
            response = message
    if request is None or response is None:
        raise RowFormatError(f"its {'request' if request is None else 'response'} is missing or is not JSON.")
    if not isinstance(response, dict):
        fix = "If it is the reply's text, name the row's messages and completion in tasks.fields."
        raise RowFormatError(f"its response is neither a JSON object nor a stream. {fix}")
    return _bodies(_as_request(request), response)


def _bodies(request: Json, response: Json) -> tuple[Json, Json]:
    """Return a request and its response as one of the three APIs that `read_exchange` reads."""
    match response:
        case {"output": list()}:
            return {"input": request.get("messages"), **request}, response
        case {"stop_reason": _, "content": _} if "messages" in request:
            return request, response
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            response = response | chat_response(message, choice.get("finish_reason"))
        case {"output": {"message": dict(message)}}:
            response = chat_response(message, response.get("stopReason"))
        case {"role": "assistant"}:
            response = chat_response(response)
        case {"choices": [{"text": _}, *_]}:
            raise NotChatError
        case _ if "messages" not in request and not _NOT_CHAT_KEYS.isdisjoint(response):
            raise NotChatError
    if (messages := request.get("messages", request.get("input"))) is None:
        raise RowFormatError(f'its request has no "messages" (found: {", ".join(request):.200}).')
    tools = request.get("tools") or request.get("functions") or (request.get("toolConfig") or {}).get("tools")
    messages = _as_request(messages)["messages"]
    system = request.get("system") or request.get("instructions")
    return request | chat_request(messages, system, tools), response


def _as_request(request: Any) -> Json:
    if isinstance(request, dict):
        return request
    _check_not_cut_short(request)
    return {"messages": [{"role": "user", "content": request}] if isinstance(request, str) else request}


def _check_not_cut_short(value: Any) -> None:
    """Refuse messages that could not be decoded, which would otherwise pass for one message's text."""
    if isinstance(value, str) and value.lstrip()[:1] in "[{" and _ENCODED_ROLE.search(value):
        raise RowFormatError("its messages are not valid JSON. The logger may have cut them short.")


def _request_of(row: Json) -> Any:
    if (request := _first(row, _REQUEST_KEYS)) is not None:
        return request if isinstance(request, dict | list) else None
    if is_non_empty(row.get("messages")):  # LiteLLM keeps the rest of a request apart
        rest = parse_if_encoded(row.get("model_parameters") or row.get("proxy_server_request"))
        own = {key: row[key] for key in _OWN_KEYS if is_non_empty(row.get(key))}
        return {
            **(rest if isinstance(rest, dict) else {}),
            **own,
            "messages": parse_if_encoded(row["messages"]),
        }
    return _first(row, ("input", "proxy_server_request"))


def _first(row: Json, keys: Sequence[str]) -> Any:
    """Return the first of some fields that is filled, decoded and without its envelope, or None."""
    value = parse_if_encoded(next((row[key] for key in keys if is_non_empty(row.get(key))), None))
    if isinstance(value, dict) and (wrapper := next((key for key in _WRAPPERS if key in value), None)):
        return parse_if_encoded(value[wrapper])
    return value


def _field(row: Json, *names: str) -> Any:
    """Return a field by any of its names. A CSV file's row finds each in lower case too."""
    return next(filter(None, map(row.get, names)), None)


def _has_failed(row: Json) -> bool:
    envelopes = [row, *(row.get(key) for key in _RESPONSE_KEYS), _first(row, _RESPONSE_KEYS[:-1])]
    for each in (envelope for envelope in envelopes if isinstance(envelope, dict)):
        # Helicone's statuses below 0 are timeouts, cancellations and calls that have not ended.
        if any(status >= 400 or status < 0 for status in map(parse_number, map(each.get, _STATUS_KEYS))):
            return True
        if any(str(each.get(key)).strip().lower() not in _NO_ERROR for key in _ERROR_KEYS):
            return True
        if each.get("status") == "failure" or each.get("type") in ("errored", "canceled", "expired"):
            return True
    return False


def _is_observation(row: Json) -> bool:
    is_typed = isinstance(kind := row.get("type"), str) and kind in _LANGFUSE_TYPES
    return is_typed and _field(row, "traceId", "trace_id") is not None


def _observations(row: Json) -> list[Json]:
    listed = row.get("observations")
    found = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    return [*filter(_is_observation, found)]


def _is_batch_half(row: Json) -> bool:
    """Tell whether a row has only the request or only the result of a call to a batch API."""
    match row:
        case {"custom_id": _, "response": {"body": _} | None} | {"custom_id": _, "result": {"type": _}}:
            return _request_of(row) is None
        case {"custom_id": _, "url": _, "body": dict()} | {"custom_id": _, "params": {"messages": _}}:
            return row.keys().isdisjoint(_RESPONSE_KEYS)
    return False
