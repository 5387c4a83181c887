"""Joining the records of a log into episodes, by their trace and by the conversation that they continue.

Records and calls are kept on disk, so that only a small index grows with the log.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from sapwood.core.errors import InputError
from sapwood.core.redaction import WITHHELD
from sapwood.data.apis.calls import NoReplyError
from sapwood.data.apis.exchanges import Exchange, read_exchange
from sapwood.data.apis.joining import EpisodeJoiner
from sapwood.data.bad_rows import UnreadableRow
from sapwood.data.formats.field_paths import Fields, MissingFieldError, value_at
from sapwood.data.formats.values import Json, RowFormatError, is_present
from sapwood.data.readers.sources import LocatedRow, SpooledRows
from sapwood.data.recorded.episodes import RecordedEpisode
from sapwood.data.recorded.log_records import LogRecord, NotChatError, RecordKind
from sapwood.data.recorded.messages import NotCapturedError
from sapwood.data.recorded.request_logs import is_log_row, log_records
from sapwood.data.recorded.spans import is_telemetry, telemetry_records

_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError)
OUTCOMES = ("reward", "answer")
_MAX_DEPTH = 100
_KEY_NAME = r"(?:authorization|cookie|api[-_]?key|access_token)"
_KEY_FIELD = re.compile(rf"{_KEY_NAME}$", re.IGNORECASE)
_ENCODED_KEY = re.compile(rf"""({_KEY_NAME}\\*["']: ?\\*["'])[^"'\\]+""", re.IGNORECASE)
_TURN_ON_CAPTURE = (
    "For OpenTelemetry's instrumentations, set OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental and "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY (older ones take true, and send the "
    "messages as log records: export those too). For OpenLLMetry, set TRACELOOP_TRACE_CONTENT=true. For "
    "OpenInference, unset OPENINFERENCE_HIDE_*. For LiteLLM, unset turn_off_message_logging."
)
_NO_DEFINITIONS = (
    "call tools whose definitions were not logged, so their prompts will lack them. For Strands, add "
    "gen_ai_tool_definitions to OTEL_SEMCONV_STABILITY_OPT_IN. With any agent, sapwood record keeps them."
)
log = logging.getLogger(__name__)


def is_log(row: Json) -> bool:
    """Tell whether a row is from a request log or from an OpenTelemetry exporter."""
    return is_telemetry(row) or is_log_row(row)


@dataclass(slots=True)
class _Node:
    """A call, or a span or an observation of another kind, in the tree of its trace."""

    location: str
    kind: RecordKind
    parent: str
    trace: str
    order: tuple[float, int]
    records: list[int] = field(default_factory=list)
    """The positions of its records in their spool."""
    columns: Json = field(default_factory=dict)
    problem: Exception | None = None
    exchange: int | None = None
    """The position of its call in their spool, once that has been read."""


class LogReader:
    """The reader of one log, which may be in several files."""

    def __init__(self, name: str, key: str, fields: Fields, keeps_fields: bool) -> None:
        """With `keeps_fields`, an episode has the fields of its first row in a request log."""
        self._name, self._key, self._keeps_fields = name, key, keeps_fields
        self._outcomes = [fields.get(each) or each for each in OUTCOMES]
        # A path into what the episode's own rows have is followed there.
        paths = [*filter(None, fields.values()), *self._outcomes]
        self._paths = [path for path in paths if path.partition(".")[0] not in ("messages", "tools")]
        self._nodes: dict[str | int, _Node] = {}
        self._trace_columns: dict[str, Json] = {}
        self._unreadable: list[LocatedRow] = []
        self._damage: InputError | None = None
        """What ended the reading early. It is raised after the broken rows before it have been named."""

    def read(self, rows: Iterable[LocatedRow]) -> Iterator[RecordedEpisode | LocatedRow]:
        """Yield the log's broken rows, and then its episodes."""
        records = SpooledRows(self._index(rows), self._key)
        calls = [node for node in self._nodes.values() if node.kind == "call"]
        if calls and calls[0].order[0] > calls[-1].order[0]:  # exports often begin with the newest
            calls.reverse()
        calls.sort(key=lambda node: node.order)
        exchanges = SpooledRows(self._read_exchanges(calls, records), self._key)
        calls = self._innermost(calls)
        broken = [node for node in calls if isinstance(node.problem, RowFormatError)]
        broken = [node for node in broken if not isinstance(node.problem, NoReplyError)]
        episodes = _join([node for node in calls if node.problem is None], exchanges)
        if not self._damage:
            self._report(calls, broken, len(episodes))
        yield from self._unreadable
        for node in sorted(broken, key=lambda node: node.records[0]):
            fix = f" {_TURN_ON_CAPTURE}" if isinstance(node.problem, NotCapturedError) else ""
            yield node.location, UnreadableRow(f"{node.problem}{fix}")
        if self._damage:
            raise self._damage
        undeclared = 0
        for nodes in episodes:
            made = [exchanges[node.exchange].call for node in nodes]
            undeclared += any(call.tool_calls and not call.tools for call in made)
            own = _without_keys(records[nodes[0].records[0]].row) if self._keeps_fields else {}
            columns = self._episode_columns(nodes)
            yield RecordedEpisode(nodes[0].location, made, columns=columns, logged_fields=own)
        if undeclared:
            log.warning("%s: %d of the episodes in %s %s", self._key, undeclared, self._name, _NO_DEFINITIONS)

    def _index(self, rows: Iterable[LocatedRow]) -> Iterator[LogRecord]:
        """File each record under its node, and yield those that will be read again."""
        position, time = 0, 0.0
        for location, record in self._records(self._until_damage(rows)):
            time = time if record.time is None else record.time
            node = _Node(location, record.kind, record.parent, record.trace, (time, record.size))
            node.columns = self._columns(record.columns)
            if record.kind != "call" and node.columns:
                self._trace_columns.setdefault(record.trace, {}).update(node.columns)
            known = self._nodes.setdefault(name := record.id or -len(self._nodes) - 1, node)
            if not record.is_fragment:
                node.records, node.columns = known.records, known.columns | node.columns
                self._nodes[name] = node
            if record.kind in ("call", "agent"):
                self._nodes[name].records.append(position)
                position += 1
                yield replace(record, columns={}, row=record.row if self._keeps_fields else {})

    def _until_damage(self, rows: Iterable[LocatedRow]) -> Iterator[LocatedRow]:
        try:
            yield from rows
        except InputError as error:
            self._damage = error

    def _records(self, rows: Iterable[LocatedRow]) -> Iterator[tuple[str, LogRecord]]:
        for location, row in rows:
            if not isinstance(row, dict):
                problem = UnreadableRow(f"a log's row is an object, not {row!r:.60}.")
                self._unreadable.append((location, row if isinstance(row, UnreadableRow) else problem))
                continue
            try:
                records = [*(telemetry_records(row) if is_telemetry(row) else log_records(row))]
            except _MALFORMED as error:
                self._unreadable.append((location, UnreadableRow(_describe(error))))
                continue
            for record in records:
                is_among_others = len(records) > 1 and record.id
                yield f"{location} (span {record.id.split()[-1]})" if is_among_others else location, record

    def _columns(self, row: Json) -> Json:
        columns = {}
        for path in self._paths:
            with suppress(MissingFieldError):
                columns[path] = value_at(row, path)
        return {path: value for path, value in columns.items() if is_present(value)}

    def _episode_columns(self, nodes: list[_Node]) -> Json:
        """Take each column from an episode's first call that has it, but an outcome from its last."""
        columns: Json = {}
        for node in nodes:
            found = node.columns | self._trace_columns.get(node.trace, {})
            columns = found | columns | {path: found[path] for path in self._outcomes if path in found}
        return columns

    def _read_exchanges(self, calls: list[_Node], records: SpooledRows) -> Iterator[Exchange]:
        """Read each call, and note on its node where it is or what is wrong with it."""
        stored: Json = {}
        agent_data = lru_cache(maxsize=64)(lambda position: records[position].data)
        count = 0
        for node in calls:
            own = [records[position] for position in node.records]
            agent = next((each for each in self._ancestors(node) if each.kind == "agent"), None)
            try:
                context = agent_data(agent.records[-1]) if agent else {}
                request, response = own[0].read_bodies([each.data for each in own], context)
                exchange = read_exchange(request, response, stored)
            except (RowFormatError, NotChatError) as error:
                node.problem = error.with_traceback(None)
                node.problem.__context__ = None  # its frames hold the whole record
            except _MALFORMED as error:
                node.problem = RowFormatError(_describe(error))
            else:
                node.exchange, count = count, count + 1
                yield exchange

    def _ancestors(self, node: _Node) -> Iterator[_Node]:
        """Yield the nodes above one, up to any tool. A call that a tool makes has nothing to do with them."""
        for _ in range(_MAX_DEPTH):
            if (parent := self._nodes.get(node.parent)) is None or parent.kind == "tool":
                return
            yield (node := parent)

    def _innermost(self, calls: list[_Node]) -> list[_Node]:
        """Keep one node for a call that nested layers each traced: the innermost that has its messages."""
        captured = [node for node in calls if not isinstance(node.problem, NotCapturedError)]
        wrappers = {id(above) for node in captured for above in self._ancestors(node)}
        for_parent = Counter(node.parent for node in calls)
        several = (node for node in calls if for_parent[node.parent] > 1)  # such as the steps of one run
        wrappers |= {id(above) for node in several for above in self._ancestors(node)}
        kept = {id(node) for node in captured} - wrappers
        return [
            node
            for node in calls
            if id(node) in kept
            or not (id(node) in wrappers or any(id(above) in kept for above in self._ancestors(node)))
        ]

    def _report(self, calls: list[_Node], broken: list[_Node], episodes: int) -> None:
        counts = Counter[type[Any]](type(node.problem) for node in calls)
        if not episodes and counts[NotCapturedError] == len(broken) > 0 and not self._unreadable:
            problem = f"the {len(broken):,} model calls in {self._name} were logged without their messages."
            raise InputError(f"{problem} {_TURN_ON_CAPTURE}", self._key)
        reasons = {NoReplyError: "got an error or no whole reply", NotChatError: "are not chats"}
        left_out = ", ".join(f"{counts[kind]:,} {reason}" for kind, reason in reasons.items() if counts[kind])
        others = f" Of its other calls, {left_out}." if left_out else ""
        if not (episodes or broken or self._unreadable):
            raise InputError(f"{self._name} has no chat with a model.{others}", self._key)
        if episodes:
            found = f"{counts[type(None)]:,} model calls in {episodes:,} episode{'s' * (episodes > 1)}"
            log.info("%s: %s has %s.%s", self._key, self._name, found, others)


def _join(calls: list[_Node], exchanges: SpooledRows) -> list[list[_Node]]:
    """Join calls that share a trace or continue one another. Episodes are in the order of the log's rows."""
    joiner, episodes = EpisodeJoiner(), dict[int, list[_Node]]()
    by_trace: dict[str, int] = {}
    by_conversation: dict[int, int] = {}
    for node in calls:
        exchange = exchanges[node.exchange]
        conversation = joiner.join(exchange.call, exchange.id, exchange.previous_id)
        episode = by_trace.get(node.trace) or by_conversation.get(conversation, conversation)
        by_conversation[conversation] = episode
        if node.trace:
            by_trace[node.trace] = episode
        episodes.setdefault(episode, []).append(node)
    return sorted(episodes.values(), key=lambda nodes: nodes[0].records[0])


def _without_keys(value: Any) -> Any:
    """Withhold the API keys in a log's row, since a task is stored with its evaluation's episodes."""
    if isinstance(value, dict):
        return {
            name: WITHHELD if _KEY_FIELD.search(str(name)) else _without_keys(item)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [*map(_without_keys, value)]
    return _ENCODED_KEY.sub(rf"\1{WITHHELD}", value) if isinstance(value, str) else value


def _describe(error: Exception) -> str:
    return f"not in the format of the log's other rows ({error!r:.100})."
