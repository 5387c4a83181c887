"""The commands `sapwood train` and `sapwood eval`."""

from pathlib import Path
from typing import Annotated

import typer

from sapwood.cli.arguments import (
    AsJson,
    Latest,
    ManifestArgument,
    OverridesArgument,
    Quiet,
    source_and_overrides,
)
from sapwood.cli.reporting import exit_on_error, report
from sapwood.core.importing import import_without_gc


def train(
    manifest: ManifestArgument = ".",
    assignments: OverridesArgument = None,
    out: Annotated[
        str | None, typer.Option(help="The run folder, or an s3:// URL.", show_default="runs/NAME-N")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume from the run's last checkpoint.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in the folder.")] = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Train a model, and evaluate it before and after."""
    import_without_gc("sapwood.api.training")
    from sapwood.api.training import train_with_overrides
    from sapwood.runs.checkpoint_rule import checkpoint_keys, describe_checkpoint
    from sapwood.runs.drift import drift_at
    from sapwood.runs.folder import TRAINER

    with exit_on_error(as_json):
        source, overrides = source_and_overrides(manifest, assignments)
        run = train_with_overrides(source, overrides, out, resume=resume, overwrite=overwrite, quiet=quiet)
    result = run.result
    lines = [f"Trained for {result.steps} steps."]
    if result.stop_reason:
        lines.append(f"Stopped early: {result.stop_reason}")
    if result.stages:
        lines += [f"Before: {line}" for line in result.baseline.summaries()] if result.baseline else []
        finals = enumerate(stage.final for stage in result.stages)
        lines += [
            f"After stage {number}: {line}" for number, final in finals if final for line in final.summaries()
        ]
    elif result.baseline and result.final:
        for before, after in zip(result.baseline.summaries(), result.final.summaries(), strict=False):
            lines += [f"Before: {before}", f"After:  {after}"]
    if chosen := describe_checkpoint(best, suggest=False) if (best := run.best) else None:
        if drift := drift_at(chosen.run.path, chosen.step):
            when = "" if drift == result.drift else f" at {chosen.name}"
            remark = ". It has forgotten how to chat: see `sapwood doctor`." if drift.forgot else ""
            lines.append(f"Drift:  {drift.summary()}{when}{remark}")
        lines.append(f"The run stands for {chosen.reason}.")
    lines += [f"Weights: {best or run.path / TRAINER / 'checkpoints'}"]
    if result.status == "prepared":
        lines = [f"Start it with: {run.path / TRAINER / 'launch.sh'}"]
    report(
        as_json, {"path": str(run.path), **result.model_dump(), **checkpoint_keys(chosen)}, "\n".join(lines)
    )


def evaluate(
    manifest: ManifestArgument = ".",
    assignments: OverridesArgument = None,
    out: Annotated[
        str | None, typer.Option(help="A new folder to keep the episodes in, for `compare` or to train on.")
    ] = None,
    video: Annotated[
        Path | None, typer.Option(help="Classic RL: render three episodes to an .mp4 or .gif file.")
    ] = None,
    record: Annotated[
        Path | None, typer.Option(help="Classic RL: save the transitions as an HDF5 dataset.")
    ] = None,
    latest: Latest = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Evaluate a manifest's model, or a run's best checkpoint, on the held-out tasks or the environment."""
    from sapwood.api.training import evaluate_with_overrides
    from sapwood.runs.checkpoint_rule import checkpoint_keys

    with exit_on_error(as_json):
        source, overrides = source_and_overrides(manifest, assignments)
        output = evaluate_with_overrides(
            source, overrides, out=out, latest=latest, quiet=quiet, video=video, record=record
        )
    evaluation, chosen = output.evaluation, output.chosen
    lines = []
    for summary, each in zip(evaluation.summaries(), evaluation.by_name().values(), strict=True):
        lines += [summary, *(f"  {name} {value:.3f}" for name, value in each.parts.items())]
    lines += [f"Weights: {chosen.path}"] if chosen else []
    lines += [f"Episodes: {out}"] if out else []
    report(as_json, evaluation.model_dump() | checkpoint_keys(chosen), "\n".join(lines))
