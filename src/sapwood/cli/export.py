"""The command `sapwood export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sapwood.cli.arguments import AsJson, Latest, OverridesArgument
from sapwood.cli.reporting import EXIT_RUN_FAILED, exit_on_error, report
from sapwood.core.errors import InputError


def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URL, or a checkpoint of it.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    assignments: OverridesArgument = None,
    format: Annotated[
        Literal["hf", "gguf"],
        typer.Option(help="hf for PEFT and transformers, gguf for llama.cpp and Ollama."),
    ] = "hf",
    merge: Annotated[
        bool, typer.Option("--merge", help="Merge the LoRA adapter into the base model, as gguf always does.")
    ] = False,
    bits: Annotated[
        int | None, typer.Option(help="For gguf: 16 (F16) or 8 (Q8_0).", show_default="16")
    ] = None,
    role: Annotated[
        str | None, typer.Option(help="The role to export, if roles have their own adapters.")
    ] = None,
    latest: Latest = False,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="For gguf: compare its prompts and score in llama-server with the run's."
        ),
    ] = False,
    push: Annotated[
        str | None,
        typer.Option(metavar="OWNER/NAME", help="Upload it to a new private repository on the hub."),
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="With --push, make the repository public.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Export a run's best checkpoint as a PEFT adapter, a transformers model or a GGUF file."""
    from sapwood.api.export import ExportOptions, export
    from sapwood.api.hub import HubRepository
    from sapwood.config.loading import parse_overrides
    from sapwood.runs.checkpoint_rule import checkpoint_keys
    from sapwood.runs.s3.cache import download_run

    with exit_on_error(as_json):
        if public and push is None:
            raise InputError("this goes with --push.", "--public")
        overrides = parse_overrides(assignments or ())
        repository = None if push is None else HubRepository(push, public)
        source = download_run(run, skip=[] if format == "gguf" else ["episodes"])  # which show the tools
        options = ExportOptions(format, merge, bits, role, latest, check, repository)
        folder = folder.expanduser().absolute()
        done = export(source, folder, overrides, options)
    names = sorted(file.name for file in folder.iterdir())
    lines = [f"Wrote {', '.join(names)} to {folder}."]
    values: dict[str, object] = {"path": str(folder), "files": names, **checkpoint_keys(done.chosen)}
    if done.chosen:
        lines.append(f"These are the weights of {done.chosen.reason}.")
    if done.check:
        lines += [done.check.summary(), *([] if done.check.passed else ["The check failed."])]
        values["check"] = {"passed": done.check.passed, **done.check.model_dump(mode="json")}
    if done.url:
        lines.append(f"Pushed to {done.url}")
        values["url"] = done.url
    report(as_json, values, "\n".join(lines))
    if done.check and not done.check.passed:
        raise typer.Exit(EXIT_RUN_FAILED)
