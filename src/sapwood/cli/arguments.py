"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

Manifest = Annotated[
    str, typer.Argument(metavar="MANIFEST", help="A manifest file, or the folder of a project or a run.")
]
ModelOrRun = Annotated[
    str, typer.Argument(metavar="MODEL|RUN", help="A run's folder or URL, an export, or a model's name.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY.PATH=VALUE]...", help="Settings to lay over the manifest.", show_default=False
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Report as JSON on stdout.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress, only warnings.")]
Host = Annotated[str, typer.Option(help="Any address but loopback needs a key.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")]
ApiKey = Annotated[str | None, typer.Option(envvar="SAPWOOD_API_KEY", help="The key that clients must send.")]


def source_and_overrides(manifest: str, assignments: list[str] | None) -> tuple[str, list[dict[str, Any]]]:
    """In a project's folder the manifest may be left out, and then the first word is an override."""
    from sapwood.manifest.loading import parse_overrides

    if "=" in manifest and not (manifest.startswith("s3://") or Path(manifest).exists()):
        return ".", parse_overrides([manifest, *(assignments or ())])
    return manifest, parse_overrides(assignments or ())
