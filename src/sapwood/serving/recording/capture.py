"""The copy of a chat call's request and response that is taken as they pass through the proxy."""

import json
import time
import zlib
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import brotli
import zstandard

from sapwood.core.redaction import redact_values
from sapwood.core.request_limits import JsonBudget
from sapwood.data.apis.event_streams import EventStream
from sapwood.data.apis.exchanges import Exchange, assemble_stream, read_exchange
from sapwood.data.formats.values import Json, RowFormatError

MAX_BODY_MEGABYTES = 64
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_DECODERS: Mapping[str, Callable[[], Callable[[bytes], bytes]]] = {
    "identity": lambda: bytes,
    "gzip": lambda: zlib.decompressobj(_GZIP_OR_ZLIB).decompress,
    "deflate": lambda: zlib.decompressobj(_GZIP_OR_ZLIB).decompress,
    "br": lambda: brotli.Decompressor().process,
    "zstd": lambda: zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress,
}
# A few bytes can decompress to gigabytes, so the size is checked after every few.
_COMPRESSED_STEP_BYTES = 64


class BodyCopy:
    """The decompressed copy of one body. A fault in copying is kept for later, so that the body passes on."""

    def __init__(self, name: str, headers: Mapping[str, str]) -> None:
        self.size = 0
        self._name, self._problem, self._text = name, "", bytearray()
        is_stream = headers.get("content-type", "").lower().startswith("text/event-stream")
        self.stream = EventStream() if is_stream else None
        self._encoding = headers.get("content-encoding", "").lower() or "identity"
        self._decode = _DECODERS.get(self._encoding, _DECODERS["identity"])()
        if self._encoding not in _DECODERS:
            self._problem = f"the {name} has a Content-Encoding other than {', '.join(_DECODERS)}."

    def feed(self, chunk: bytes) -> None:
        """Add the body's next bytes. This never raises."""
        step = len(chunk) + 1 if self._encoding == "identity" else _COMPRESSED_STEP_BYTES
        try:
            for start in range(0, 0 if self._problem else len(chunk), step):
                self._add(self._decode(chunk[start : start + step]))
        except Exception as error:
            is_known = isinstance(error, RowFormatError)
            self._problem = str(error) if is_known else f"the {self._name} is not valid {self._encoding}."
            self.size, self._text, self.stream = 0, bytearray(), None

    def parse(self) -> Json:
        """Return the body as JSON, or what a stream's events add up to."""
        if self._problem:
            raise RowFormatError(self._problem)
        if self.stream:
            return assemble_stream(self.stream.finish())
        JsonBudget().spend(text := bytes(self._text))
        try:
            return {**json.loads(text)}
        except (ValueError, TypeError, RecursionError):
            raise RowFormatError(f"the {self._name} is not a JSON object.") from None

    def _add(self, decoded: bytes) -> None:
        self.size += len(decoded)
        if self.size > MAX_BODY_MEGABYTES << 20:
            raise RowFormatError(f"the {self._name} is larger than the limit of {MAX_BODY_MEGABYTES} MB.")
        if self.stream:
            self.stream.feed(decoded)
        else:
            self._text += decoded


class Capture:
    """One call on its way through the proxy."""

    def __init__(self, episode: str | None, headers: Mapping[str, str], secrets: Sequence[str]) -> None:
        self.episode, self.started = episode, time.time()
        self.request, self.response = BodyCopy("request", headers), BodyCopy("response", {})
        self.secrets = secrets
        """The keys that the request carried."""

    def read(self, stored: MutableMapping[str, Any]) -> Exchange:
        """Read the call, with every key withheld from its text."""
        # A tool call's arguments are JSON within JSON, in which some writers escape a slash.
        secrets = [*self.secrets, *(secret.replace("/", "\\/") for secret in self.secrets)]
        request, response = redact_values([self.request.parse(), self.response.parse()], secrets)
        return read_exchange(request, response, stored)
