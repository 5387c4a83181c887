"""`sapwood schema`."""

from typing import Annotated

import typer

from sapwood.cli.reporting import report


def schema(_as_json: Annotated[bool, typer.Option("--json", help="It is JSON either way.")] = True) -> None:
    """Print the manifest's JSON Schema."""
    from pydantic import TypeAdapter

    from sapwood.manifest.classic import ClassicManifest
    from sapwood.manifest.schema import Manifest

    either = TypeAdapter[Manifest | ClassicManifest](Manifest | ClassicManifest).json_schema()
    report(True, {"$schema": "https://json-schema.org/draft/2020-12/schema", **either}, "")
