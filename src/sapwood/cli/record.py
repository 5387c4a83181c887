"""The `sapwood record` command: a proxy that keeps an agent's episodes with its present provider."""

from pathlib import Path
from typing import Annotated

import typer

from sapwood.cli.arguments import AsJson, Host, Port, Quiet
from sapwood.cli.reporting import announcer, exit_on_error, serve_until_stopped


def record(
    to: Annotated[
        str, typer.Option(metavar="URL", help="The provider's base URL, such as https://api.openai.com/v1.")
    ],
    out: Annotated[Path, typer.Option(help="The recording's folder. One that exists is appended to.")],
    host: Host = "127.0.0.1",
    port: Port = 8100,
    api_key: Annotated[
        str | None,
        typer.Option(
            envvar="SAPWOOD_API_KEY", help="The key for posting rewards. Agents send the provider's key."
        ),
    ] = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Pass an agent's calls to its provider unchanged, and keep its episodes to train on."""
    from sapwood.runs.progress import open_display
    from sapwood.serving.recording import server

    announce = announcer(as_json)

    def on_ready(base_url: str) -> None:
        display.bars.stop()
        text = f"Recording to {out}. Set the agent's base URL to {base_url}"
        announce({"base_url": base_url, "path": str(out)}, text)

    with exit_on_error(as_json), open_display(quiet) as display:
        serve_until_stopped(server.record(to, out, host, port, api_key, on_ready))
