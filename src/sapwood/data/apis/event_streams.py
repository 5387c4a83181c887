"""Parsing the server-sent events of a streamed response, as its bytes arrive."""

import json

from sapwood.data.apis.openai_responses import LAST_EVENTS
from sapwood.data.formats.values import Json, RowFormatError


class EventStream:
    """A parser of server-sent events whose data are JSON objects."""

    def __init__(self) -> None:
        self.events: list[Json] = []
        self.has_ended = False
        """Whether the event has come after which a client stops reading."""
        self._line = bytearray()
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> None:
        """Parse the stream's next bytes, which may end anywhere."""
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line = bytes(self._line + end).removesuffix(b"\r").removeprefix(b"\xef\xbb\xbf")
            self._line.clear()
            if line.startswith(b"data:"):
                self._data.append(line[5:])
            elif not line:
                self._finish_event()
        self._line += rest

    def finish(self) -> list[Json]:
        """Return the events, with a last one that no empty line followed."""
        self.feed(b"\n\n")
        return self.events

    def _finish_event(self) -> None:
        data, self._data = b"\n".join(self._data).strip(), []
        if data == b"[DONE]":
            self.has_ended = True
        elif data:
            try:
                event = {**json.loads(data)}
            except (ValueError, TypeError, RecursionError):
                raise RowFormatError("an event of the response's stream is not a JSON object.") from None
            self.events.append(event)
            self.has_ended |= event.get("type") in ("message_stop", *LAST_EVENTS)
