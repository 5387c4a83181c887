"""Reading a request to a provider and its response as a `Call`, in any of the three chat APIs.

The messages are those that the gateway makes of the same request, so a model that is trained on them sees the
same prompts when it is served. Unlike the gateway, this ignores parameters that it does not know.
"""

import json
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from sapwood.core.episodes import Call
from sapwood.core.errors import InvalidRequestError
from sapwood.data.apis import anthropic_messages, openai_chat, openai_responses
from sapwood.data.apis.calls import NoReplyError
from sapwood.data.apis.event_streams import EventStream
from sapwood.data.formats.values import Json, RowFormatError, parse_if_encoded

_MALFORMED = (AttributeError, LookupError, TypeError, RecursionError)


@dataclass(frozen=True)
class Exchange:
    """A model call, with the names that the provider gave it."""

    call: Call
    id: str
    """The response's id."""
    previous_id: str
    """The request's `previous_response_id`, if it has one."""
    model: str


def read_exchange(
    request: Json, response: Json | Sequence[Json] | str, stored: MutableMapping[str, Any] | None = None
) -> Exchange:
    """Read a request and its response, which is a body, a stream's events, or a stream's text.

    Give the same `stored` with each of a log's calls, in order, since a request to the Responses API may
    refer to earlier responses. Raise RowFormatError if the call failed, or holds what a `Call` cannot.
    """
    body = response if isinstance(response, dict) else assemble_stream(response)
    _check_error(body)
    try:
        if "choices" in body:
            call = openai_chat.read_call(request, body)
        elif "output" in body:
            call = openai_responses.read_call(request, body, {} if stored is None else stored)
        elif "content" in body and ("stop_reason" in body or "role" in body):
            call = anthropic_messages.read_call(request, {"role": "assistant", **body})
        else:
            raise RowFormatError(
                'the response has no "choices", "output", or "content" with a "stop_reason".'
            )
    except ValidationError as error:
        raise RowFormatError(_describe(error)) from None
    except InvalidRequestError as error:
        raise RowFormatError(str(error)) from None
    except _MALFORMED as error:
        raise RowFormatError(f"the call is not in its API's format ({error!r:.100}).") from None
    model = body.get("model") or request.get("model")
    ids = str(body.get("id") or ""), request.get("previous_response_id") or ""
    return Exchange(replace(call, schema=_reply_schema(request)), *ids, str(model or ""))


def assemble_stream(events: Sequence[Json] | str) -> Json:
    """Assemble a stream's events, or its text, into the body that would have been sent without streaming."""
    if isinstance(events, str):
        stream = EventStream()
        stream.feed(events.encode(errors="surrogatepass"))
        events = stream.finish()
    try:
        for event in events:
            _check_error(event)
        if any("choices" in event for event in events):
            body = openai_chat.assemble_stream(events)
        else:
            body = openai_responses.assemble_stream(events) or anthropic_messages.assemble_stream(events)
    except json.JSONDecodeError:
        raise RowFormatError("a tool call's arguments must be a JSON object.") from None
    except _MALFORMED as error:
        raise RowFormatError(f"the stream is not in its API's format ({error!r:.100}).") from None
    if body is None:
        raise NoReplyError("the response's stream ended before the reply did.")
    return body


def _reply_schema(request: Json) -> Json | None:
    """Return the JSON Schema of the structured output that a request asks for, in any of the APIs."""
    match request:
        case {"text": {"format": dict(asked)}} | {"output_config": {"format": dict(asked)}}:
            pass
        case _:
            asked = parse_if_encoded(request.get("response_format") or request.get("output_format"))
    match asked:
        case {"json_schema": {"schema": dict(schema)}} | {"schema": dict(schema)}:
            return schema
        case {"type": "json_object" | "json_schema"}:
            return {"type": "object"}
    return None


def _check_error(body: Json) -> None:
    """Raise if a body or an event is an error. Its text is left out, since it may quote the API key."""
    if body.get("error") or body.get("type") == "error":
        raise NoReplyError("the provider answered with an error.")


def _describe(error: ValidationError) -> str:
    first = error.errors(include_url=False, include_input=False)[0]
    place = ".".join(map(str, first["loc"]))[:200] or "the call"
    if first["type"] == "union_tag_invalid":
        return f"{place}: Sapwood has no message for the type {first['ctx']['tag']!r:.60}."
    return f"{place}: {first['msg'].removeprefix('Value error, '):.300}."
