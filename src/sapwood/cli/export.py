"""`sapwood export`."""

from pathlib import Path
from typing import Annotated

import typer

from sapwood.cli.arguments import AsJson
from sapwood.cli.reporting import handling_errors, report


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole model, not an adapter.")] = False,
    role: Annotated[str | None, typer.Option(help="Whose weights, where roles have their own.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's latest weights as a PEFT adapter or a transformers model, with the tokenizer."""
    from sapwood.api.export import export
    from sapwood.runs.results import Run
    from sapwood.training.interrupts import run_to_end

    with handling_errors(as_json):
        run_to_end(export(Run(run), folder, merge=merge, role=role))
    names = sorted(file.name for file in folder.iterdir())
    report(
        as_json, {"path": str(folder.absolute()), "files": names}, f"Wrote {', '.join(names)} to {folder}."
    )
