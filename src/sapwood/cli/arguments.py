"""The arguments that several commands share."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sapwood.cli.reporting import exit_on_error

if TYPE_CHECKING:
    from sapwood.cluster.client import Client

ManifestArgument = Annotated[
    str, typer.Argument(metavar="MANIFEST", help="A manifest file, or the folder of a project or a run.")
]
ModelOrRun = Annotated[
    str, typer.Argument(metavar="MODEL|RUN", help="A run's folder or URL, an export, or a model's name.")
]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY.PATH=VALUE]...", help="Overrides of the manifest's keys.", show_default=False
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON on stdout.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress, only warnings.")]
Latest = Annotated[bool, typer.Option("--latest", help="Take a run's latest checkpoint, not its best.")]
Host = Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs an API key.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")]
ApiKey = Annotated[
    str | None, typer.Option(envvar="SAPWOOD_API_KEY", help="The API key that clients must send.")
]
Address = Annotated[
    str | None, typer.Option(help="The URL of Ray's dashboard.", show_default="$RAY_API_SERVER_ADDRESS")
]


def source_and_overrides(manifest: str, assignments: list[str] | None) -> tuple[str, list[dict[str, Any]]]:
    """Return the manifest argument, and the overrides parsed into partial manifests."""
    from sapwood.config.loading import parse_overrides

    source, *words = source_and_assignments(manifest, assignments)
    return source, parse_overrides(words)


def source_and_assignments(manifest: str, assignments: list[str] | None) -> list[str]:
    """Return the manifest argument, followed by the unparsed overrides.

    In a project's folder the manifest may be left out, and then the first argument is an override.
    """
    if "=" in manifest and not (manifest.startswith("s3://") or Path(manifest).exists()):
        return [".", manifest, *(assignments or ())]
    return [manifest, *(assignments or ())]


@contextmanager
def cluster_client(address: str | None, as_json: bool) -> Iterator["Client"]:
    """Yield a cluster client whose errors end the command. Ctrl-C leaves the cluster's work running."""
    from sapwood.cluster.client import Client
    from sapwood.core.interrupts import Interrupted

    with exit_on_error(as_json):
        try:
            yield Client(address)
        except KeyboardInterrupt:
            raise Interrupted(signal.SIGINT) from None
