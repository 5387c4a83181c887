"""The commands that read a model's config: `sapwood models` and `estimate`."""

import shlex
from dataclasses import asdict
from typing import Annotated

import typer

from sapwood.cli.arguments import AsJson, ManifestArgument, OverridesArgument, source_and_overrides
from sapwood.cli.reporting import exit_on_error, report


def models(
    name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="A model's name or folder.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the architectures that are tested, or check from a model's config whether it can be trained."""
    from sapwood.api.models import TESTED_FAMILIES, check_support
    from sapwood.runs.tables import as_table

    if name is None:
        rows = [
            {"family": family.name, "path": family.path, "images": "yes" if family.images else "no"}
            | {"model_type": ", ".join(family.model_types)}
            for family in TESTED_FAMILIES
        ]
        others = "Most other causal language models work too: sapwood models MODEL"
        return report(as_json, [*map(asdict, TESTED_FAMILIES)], f"{as_table(rows, [*rows[0]])}\n{others}")
    with exit_on_error(as_json):
        support = check_support(name)
    text = f"{support.model} ({support.model_type}) is not supported: {support.reason}."
    if support.supported:
        standing = "is of a tested architecture" if support.tested else "should work, though it is not tested"
        path = "the tree path, if a comparison at load agrees"
        if support.reason:
            path = f"the plain path: {support.reason}"
        model = f"{support.model} ({support.model_type}, {support.parameters:,} weights)"
        text = f"{model} {standing}.\nIt takes {path}."
    return report(as_json, asdict(support), text)


Tokens = Annotated[
    int | None,
    typer.Option(
        min=1, max=1 << 30, help="The tokens in the longest episode.", show_default="model.context, or 2048"
    ),
]
DeviceMemory = Annotated[
    float | None,
    typer.Option(min=0.1, max=1e6, help="One device's memory, in GB.", show_default="this machine's"),
]


def estimate(
    manifest: ManifestArgument = ".",
    assignments: OverridesArgument = None,
    tokens: Tokens = None,
    gb: DeviceMemory = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a run's peak memory from the model's config, and suggest settings that would make it fit."""
    from sapwood.api import estimate

    with exit_on_error(as_json):
        memory = estimate.estimate_run(*source_and_overrides(manifest, assignments), tokens, gb)
    lines = [
        f"About {memory.gb:.1f} GB on each {memory.device} device, "
        f"for episodes of up to {memory.tokens:,} tokens."
    ]
    lines += [f"  {name:<15}{size:7.1f}" for name, size in memory.parts.items()]
    if memory.fits:
        lines.append(f"It fits in {memory.room_gb:g} GB. {memory.plan}")
    else:
        advice = (
            "Any one of these would:" if memory.remedies else "No setting makes it fit. Shorten the episodes."
        )
        lines.append(f"It does not fit in {memory.room_gb:g} GB with a margin. {advice}")
    lines += [f"  {remedy.gb:5.1f} GB  {shlex.join(remedy.settings)}" for remedy in memory.remedies]
    report(as_json, asdict(memory), "\n".join(lines))
