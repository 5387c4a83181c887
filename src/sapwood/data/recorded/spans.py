"""OpenTelemetry's spans and log records, in OTLP JSON or as the Python SDK's console exporters print them."""

from collections.abc import Iterator
from typing import Any

from sapwood.data.formats.values import Json
from sapwood.data.recorded.log_records import LogRecord, parse_time
from sapwood.data.recorded.span_conventions import read_span, span_kind

_SIGNALS = ("resourceSpans", "resourceLogs", "resourceMetrics", "resource_metrics")
_ERROR_CODES = (2, "STATUS_CODE_ERROR", "ERROR")


def is_telemetry(row: Json) -> bool:
    """Tell whether a row was written by an OpenTelemetry exporter."""
    match row:
        case {"context": {"trace_id": _, "span_id": _}, "attributes": _}:
            return True
        case {"body": _, "trace_id": _, "span_id": _, "severity_number": _, "resource": _}:
            return True
        case {"batches": [{"resource": {"attributes": _}}, *_]}:
            return True
    return any(isinstance(row.get(signal), list) for signal in _SIGNALS)


def telemetry_records(row: Json) -> Iterator[LogRecord]:
    """Yield a record for each span and each log record in a row. Metrics have none."""
    if "context" in row:
        events = [(event["name"], event.get("attributes") or {}) for event in row.get("events") or ()]
        ids = (row["context"]["trace_id"], row["context"]["span_id"], row.get("parent_id"))
        code = (row.get("status") or {}).get("status_code")
        yield _span(ids, row["attributes"] or {}, events, row.get("end_time"), code in _ERROR_CODES)
    elif "span_id" in row:
        ids = (row["trace_id"], row["span_id"], None)
        time = row.get("timestamp") or row.get("observed_timestamp")
        yield _event(ids, row.get("event_name"), row.get("attributes") or {}, row["body"], time)
    for span in _nested(
        row, ("resourceSpans", "batches"), ("scopeSpans", "instrumentationLibrarySpans"), ("spans",)
    ):
        events = [(event.get("name", ""), _attributes(event)) for event in span.get("events") or ()]
        ids = (span["traceId"], span["spanId"], span.get("parentSpanId"))
        has_failed = (span.get("status") or {}).get("code") in _ERROR_CODES
        has_gaps = bool(span.get("droppedAttributesCount") or span.get("droppedEventsCount"))
        yield _span(
            ids, _attributes(span), events, _seconds(span.get("endTimeUnixNano")), has_failed, has_gaps
        )
    for entry in _nested(row, ("resourceLogs",), ("scopeLogs",), ("logRecords",)):
        ids = (entry.get("traceId"), entry.get("spanId"), None)
        time = _seconds(entry.get("timeUnixNano") or entry.get("observedTimeUnixNano"))
        yield _event(ids, entry.get("eventName"), _attributes(entry), _value(entry.get("body")), time)


def _span(
    ids: tuple[Any, Any, Any],
    attributes: Json,
    events: list[tuple[str, Json]],
    time: Any,
    has_failed: bool,
    has_gaps: bool = False,
) -> LogRecord:
    kind = span_kind(attributes, [name for name, _ in events])
    data = {"attributes": attributes, "events": events, "has_failed": has_failed, "has_gaps": has_gaps}
    return LogRecord(kind, data, read_span, attributes, **_place(ids), time=parse_time(time))


def _event(ids: tuple[Any, Any, Any], name: str | None, attributes: Json, body: Any, time: Any) -> LogRecord:
    """Make the record of an event that was sent as a log record, apart from its span."""
    name = name or attributes.get("event.name") or ""
    is_message = name.startswith("gen_ai.") and name.endswith((".message", ".choice"))
    kind = "call" if is_message else span_kind(attributes, [])
    data = {"logged": (name, attributes | (body if isinstance(body, dict) else {}))}
    return LogRecord(kind, data, read_span, {}, **_place(ids), is_fragment=True, time=parse_time(time))


def _place(ids: tuple[Any, Any, Any]) -> Json:
    """Return a record's `trace`, `id` and `parent`. An id of zeros is OpenTelemetry's for none."""
    trace, span, parent = (str(id or "").removeprefix("0x").lstrip("0") for id in ids)
    return {"trace": trace, "id": span and f"{trace} {span}", "parent": parent and f"{trace} {parent}"}


def _nested(holder: Json, *levels: tuple[str, ...]) -> Iterator[Json]:
    """Yield the objects that lie some lists deep. Each level has the names that its list may have."""
    for item in (item for name in levels[0] for item in holder.get(name) or ()):
        yield from _nested(item, *levels[1:]) if levels[1:] else [item]


def _attributes(holder: Json, name: str = "attributes") -> Json:
    return {pair["key"]: _value(pair.get("value")) for pair in holder.get(name) or ()}


def _value(wrapped: Json | None) -> Any:
    """Unwrap an OTLP `AnyValue`."""
    match wrapped:
        case {"arrayValue": array}:
            return [*map(_value, array.get("values") or ())]
        case {"kvlistValue": pairs}:
            return _attributes(pairs, "values")
        case {"intValue": number}:
            return int(number)
    return next(iter((wrapped or {}).values()), None)


def _seconds(nanoseconds: Any) -> float | None:
    return int(nanoseconds) / 1e9 if nanoseconds else None
