"""`sapwood export`."""

from pathlib import Path
from typing import Annotated

import typer

from sapwood.cli.arguments import AsJson, Assignments
from sapwood.cli.reporting import handling_errors, report


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or one of its checkpoints.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    assignments: Assignments = None,
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole model, not an adapter.")] = False,
    role: Annotated[str | None, typer.Option(help="Whose weights, where roles have their own.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's latest weights as a PEFT adapter or a transformers model, with the tokenizer."""
    from sapwood.api.export import export
    from sapwood.manifest.loading import parse_overrides
    from sapwood.training.interrupts import run_to_end

    with handling_errors(as_json):
        run_to_end(export(run, folder, parse_overrides(assignments or ()), merge=merge, role=role))
    names = sorted(file.name for file in folder.iterdir())
    report(
        as_json, {"path": str(folder.absolute()), "files": names}, f"Wrote {', '.join(names)} to {folder}."
    )
