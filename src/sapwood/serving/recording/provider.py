"""The provider behind the proxy: the URL to which each request goes, and the connections to it."""

import base64
import re
from collections.abc import Iterable, Iterator
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from sapwood.core.errors import InputError
from sapwood.core.network import is_loopback

Headers = list[tuple[bytes, bytes]]
# The Assistants API has a route that ends in /messages too.
CHAT_ROUTE = re.compile(r"(?!.*/threads/).*/(chat/completions|responses|messages)/?")
# These describe one connection, and so are not passed to the next (RFC 9110, section 7.6.1).
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-connection", b"proxy-authenticate", b"proxy-authorization"),
    *(b"te", b"trailer", b"transfer-encoding", b"upgrade"),
}
_FOR_THE_PROXY = {b"host", b"expect", b"sapwood-episode"}
# Only a name's end counts. The value of `x-portkey-provider` or `Idempotency-Key` may be a word of the chat.
_SECRET_NAME = re.compile(
    r"((?<!idempotency.)(?<!cache.)key|token|secret|auth(orization)?|password|credentials?|cookie|jwt"
    r"|signature|^sig|^code)$",
    re.IGNORECASE,
)
_COOKIE_VALUE = re.compile(r"=([^;]+)")
_VERSION = re.compile(r"/v\d\w*(/|$)")
_CONNECT_SECONDS = 30
# Many servers close a connection after 5 idle seconds, and a request that races with that is lost.
_IDLE_SECONDS = 4
_MAX_HEADER_BYTES = 1 << 16


class Provider:
    """The one server to which the proxy sends requests."""

    def __init__(self, base_url: str) -> None:
        try:
            self._url = url = URL(base_url.strip())
            is_valid = url.scheme in ("http", "https") and bool(url.host and url.port)
        except ValueError:
            is_valid = False
        if not is_valid:  # the URL is not shown, since it may hold a key
            raise InputError("--to must be the provider's base URL, such as https://api.openai.com/v1.")
        self.origin, self.path = str(url.origin()), url.raw_path.rstrip("/")
        if route := CHAT_ROUTE.fullmatch(self.path):
            raise InputError(f"--to must be the provider's base URL, without /{route[1]}.")
        self.has_key = bool(url.user or url.password or any(map(_SECRET_NAME.search, url.query)))
        """Whether the base URL holds a key, which the proxy adds to every request."""
        self.local_port = url.port if is_loopback(url.host or "") else None
        is_direct = self.local_port or proxy_bypass(url.host or "")
        self._egress_proxy = None if is_direct else getproxies().get(url.scheme)

    def url_for(self, path: str, query: str) -> URL:
        """Return the provider's URL for a request's encoded path and query. Its host is always the same.

        The agent's base URL may repeat the provider's path, have `/v1` in its place, or have no path.
        """
        path = path if path.startswith("/") else f"/{path}"
        if not f"{path}/".startswith(f"{self.path}/"):
            is_versioned = _VERSION.search(self.path) and path.startswith("/v1/")
            path = self.path + (path.removeprefix("/v1") if is_versioned else path)
        query = "&".join(filter(None, [self._url.raw_query_string, query]))
        authority = self.origin.partition("://")[2]
        return URL.build(
            scheme=self._url.scheme, authority=authority, path=path, query_string=query, encoded=True
        )

    def headers_for(self, headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[str, str]]:
        """Return the headers to send. A login in the base URL becomes Basic authentication, as in SDKs."""
        passed = [
            (name.decode("latin-1"), value.decode(errors="replace"))
            for name, value in end_to_end(headers)
            if name not in _FOR_THE_PROXY
        ]
        if not (self._url.user or self._url.password):
            return passed
        login = base64.b64encode(f"{self._url.user or ''}:{self._url.password or ''}".encode()).decode()
        return [
            *(header for header in passed if header[0] != "authorization"),
            ("authorization", f"Basic {login}"),
        ]

    def secrets(self, url: URL, headers: Iterable[tuple[str, str]]) -> Iterator[str]:
        """Yield each key that a request carries, in its headers, its query or the base URL."""
        yield self._url.password or self._url.user or ""
        for name, value in (*headers, *url.query.items()):
            if name == "cookie":
                yield from _COOKIE_VALUE.findall(value)
            elif _SECRET_NAME.search(name):
                yield value.rpartition(" ")[2]  # without a scheme such as Bearer

    def open_session(self) -> aiohttp.ClientSession:
        """Open a pool of connections that adds no header, keeps no cookie and decompresses nothing."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
            proxy=self._egress_proxy,
        )


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """Return the headers that a proxy passes on, with their names in lower case."""
    lowered = [(name.lower(), value) for name, value in headers]
    listed = b",".join([value for name, value in lowered if name == b"connection"]).lower()
    dropped = _HOP_BY_HOP | {name.strip() for name in listed.split(b",")}
    return [(name, value) for name, value in lowered if name not in dropped]
