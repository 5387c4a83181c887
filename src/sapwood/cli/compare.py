"""The command `sapwood compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sapwood.cli.arguments import AsJson, Latest, OverridesArgument, Quiet
from sapwood.cli.reporting import exit_on_error, report

if TYPE_CHECKING:
    from sapwood.runs.comparison import Comparison

_TASKS_SHOWN, _LABEL_WIDTH = 5, 80


def compare(
    a: Annotated[
        str, typer.Argument(metavar="A", help="A run, RUN@STEP, a checkpoint, or a folder from `eval --out`.")
    ],
    b: Annotated[
        str | None, typer.Argument(metavar="[B]", help="Another. Without it, A before and after training.")
    ] = None,
    assignments: OverridesArgument = None,
    eval_set: Annotated[
        str | None,
        typer.Option("--set", help="The held-out set's name.", show_default="the first that both have"),
    ] = None,
    latest: Latest = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Compare two models on the same held-out tasks: the paired difference, and the tasks that changed."""
    from sapwood.api.comparison import compare_with_overrides
    from sapwood.config.loading import parse_overrides

    words = assignments or []
    if b and "=" in b and not (b.startswith("s3://") or Path(b.rpartition("@")[0] or b).exists()):
        words.insert(0, b)
        b = None
    with exit_on_error(as_json):
        overrides = parse_overrides(words)
        comparison = compare_with_overrides(a, b, overrides, eval_set=eval_set, latest=latest, quiet=quiet)
    report(as_json, comparison.model_dump(mode="json"), _as_text(comparison))


def _as_text(comparison: "Comparison") -> str:
    sides = {"A": comparison.a, "B": comparison.b}
    lines = []
    for key, side in sides.items():
        on_set = f" on {side.eval_set}" if side.eval_set else ""
        lines.append(f"{key}: reward {side.reward:.3f}  {side.name} ({side.description}){on_set}")
    lines.append(comparison.summary())
    for word, changes in (("better", comparison.better), ("worse", comparison.worse)):
        lines.append(f"B is {word} on {len(changes)} of them" + (":" if changes else "."))
        for change in changes[:_TASKS_SHOWN]:
            label = change.label if len(change.label) <= _LABEL_WIDTH else f"{change.label[:_LABEL_WIDTH]}..."
            lines.append(f"  task {change.task_index:<5} {change.a:.4g} -> {change.b:.4g}  {label}")
        if len(changes) > _TASKS_SHOWN:
            lines.append(f"  and {len(changes) - _TASKS_SHOWN} more, which --json and `sapwood ui` list")
    return "\n".join([*lines, *(f"Note: {note}" for note in comparison.notes)])
