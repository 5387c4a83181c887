"""llama.cpp's server, started on loopback to check a GGUF export."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sapwood.core.errors import InputError, RunError
from sapwood.core.http import HttpClientError, HttpRequest
from sapwood.core.messages import Message, Tool, with_json_arguments
from sapwood.core.network import free_port
from sapwood.core.processes import ChildProcess, describe_exit

_HOST, _START_SECONDS = "127.0.0.1", 600


@dataclass(frozen=True)
class LlamaServer:
    """A running llama-server. Its OpenAI-compatible API is at `url` + "/v1"."""

    url: str

    def post(self, route: str, **body: Any) -> Any:
        """Send JSON to a route, and return the answer."""
        headers = {"Content-Type": "application/json"}
        return json.loads(HttpRequest(self.url + route, "POST", json.dumps(body).encode(), headers).read())

    def prompt_ids(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> tuple[int, ...]:
        """Return the token ids that the server makes of a chat request."""
        declared = {"tools": [tool.declared() for tool in tools]} if tools else {}
        rendered = self.post("/apply-template", messages=list(map(with_json_arguments, messages)), **declared)
        return tuple(self.post("/tokenize", content=rendered["prompt"], add_special=True)["tokens"])


def find_llama_server() -> str:
    """Return the path of llama-server, or raise InputError with how to install it."""
    if not (program := shutil.which("llama-server")):
        raise InputError(
            "llama-server is not on the PATH. Install llama.cpp, as from conda-forge or Homebrew."
        )
    return program


@contextmanager
def serve_gguf(model: Path, *arguments: object) -> Iterator[LlamaServer]:
    """Serve a GGUF file for the length of a block, with more `arguments` for llama-server."""
    port = free_port(_HOST)
    command = [find_llama_server(), "--model", model, "--host", _HOST, "--port", port, "--jinja", "--offline"]
    variables = {name: value for name, value in os.environ.items() if name != "LLAMA_API_KEY"}
    with (
        tempfile.TemporaryFile() as log,
        ChildProcess(
            [*map(str, (*command, *arguments))],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        ) as process,
    ):
        server, deadline = LlamaServer(f"http://{_HOST}:{port}"), time.monotonic() + _START_SECONDS
        while not _is_ready(server):
            if (code := process.poll()) is not None or time.monotonic() > deadline:
                log.seek(0)
                outcome = f"was not ready after {_START_SECONDS} s" if code is None else describe_exit(code)
                raise RunError(f"llama-server {outcome}:\n{log.read()[-2000:].decode(errors='replace')}")
            time.sleep(0.05)
        yield server


def _is_ready(server: LlamaServer) -> bool:
    with suppress(HttpClientError):
        return bool(HttpRequest(f"{server.url}/health").read())
    return False
