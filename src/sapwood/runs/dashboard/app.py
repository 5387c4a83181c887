"""The dashboard's web server: the page's static files, and the endpoints behind an optional API key."""

import json
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_json
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from sapwood.core.errors import HttpError, InputError
from sapwood.core.server_auth import check_key
from sapwood.runs.dashboard.endpoints import DashboardEndpoints, Query

PAGE = Path(__file__).with_name("page")
ENDPOINTS = ("runs", "details", "curves", "findings", "comparison", "episodes", "group", "tokens", "image")
# Named here, since the system's own table may give a script a type that browsers will not run.
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
Endpoint = Callable[[Request], Awaitable[Response]]


def make_app(folders: Mapping[str, Path], key: str | None) -> Starlette:
    """Build the dashboard's ASGI app for the runs in some folders."""
    endpoints = DashboardEndpoints(folders)
    served = (path for path in PAGE.rglob("*") if path.suffix in _MEDIA_TYPES)
    files = {f"/{path.relative_to(PAGE).as_posix()}": path for path in served}
    files["/"] = files.pop("/index.html")
    routes = [Route(f"/api/{name}", _api_handler(getattr(endpoints, name), key)) for name in ENDPOINTS]
    routes += [Route(path, _file_handler(file, key)) for path, file in files.items()]
    return Starlette(routes=routes, exception_handlers={HttpError: _error_response})


def _error_response(request: Request, refusal: Exception) -> Response:
    assert isinstance(refusal, HttpError)
    return _json({"error": str(refusal)}, refusal.status)


def _file_handler(file: Path, key: str | None) -> Endpoint:
    async def send(request: Request) -> Response:
        if key is None:  # with one, the page must load in order to ask for it
            check_key(None, request.headers)
        return Response(file.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

    return send


def _api_handler(method: Callable[[Query], Any], key: str | None) -> Endpoint:
    def respond(query: Query) -> Response:
        if isinstance(found := method(query), Path):
            return FileResponse(found, headers=_HEADERS, media_type=f"image/{found.suffix[1:]}")
        return _json(found)

    async def endpoint(request: Request) -> Response:
        check_key(key, request.headers)
        try:
            return await run_in_threadpool(respond, dict(request.query_params))
        except ValidationError as error:
            problem = error.errors()[0]
            return _json({"error": f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}."}, 400)
        except (InputError, OSError) as error:
            return _json({"error": str(error)}, 400)

    return endpoint


def _json(value: Any, status: int = 200) -> Response:
    try:
        body = to_json(value, inf_nan_mode="null")
    except (PydanticSerializationError, UnicodeError):  # text may hold half of a surrogate pair
        body = json.dumps(value, default=vars).encode()
    return Response(body, status, _HEADERS, "application/json")
