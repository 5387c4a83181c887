"""`sapwood doctor`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from sapwood.cli.arguments import AsJson, Assignments, Quiet, source_and_overrides
from sapwood.cli.reporting import handling_errors, report

if TYPE_CHECKING:
    from sapwood.diagnosis.forecast import Forecast

Source = Annotated[
    str, typer.Argument(metavar="RUN|MANIFEST", help="A run to examine, or a manifest to try.")
]
Groups = Annotated[int, typer.Option(min=3, max=10_000, help="How many groups, or rows, a trial takes.")]


def doctor(
    source: Source = ".",
    assignments: Assignments = None,
    groups: Groups = 18,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Say why a run is not learning, or try a manifest and estimate its signal and its time."""
    from sapwood.api.doctor import diagnose

    with handling_errors(as_json):
        it = diagnose(*source_and_overrides(source, assignments), groups, quiet)
    few = " That is too few for most of the checks." * (it.steps < 7 and not it.forecast)
    nothing = f"Nothing is found wrong in {it.steps:,} step{'s' * (it.steps != 1)}.{few}"
    blocks = [_described(it.forecast)] if it.forecast else []
    blocks += [*map(str, it.findings)] or [nothing]
    report(as_json, asdict(it), "\n\n".join(blocks))


def _described(it: "Forecast") -> str:
    lines = [] if it.reward is None else [f"Reward  {it.reward:,.3f} at first"]
    lines += [] if it.loss is None else [f"Loss    {it.loss:.3f} at first"]
    if signal := it.signal:
        interval = "95% interval {:.0%} to {:.0%}".format(*signal.interval)
        lines += [f"Signal  rewards differ within {signal.share:.0%} of {signal.groups} groups ({interval})"]
    unit = it.unit.replace("_", " ")
    pace = (
        f"{it.seconds_per_step:.3g} s a step"
        if unit == "steps"
        else f"{1 / it.seconds_per_step:,.0f} {unit}/s"
    )
    if it.parts:
        pace += ": {:.1f} s playing ({:.1f} s of it on tools), {:.1f} s learning".format(*it.parts.values())
    lines += [
        f"Pace    {pace}",
        f"Time    about {_duration(it.seconds)} for {it.steps:,} {unit}, without evaluation",
    ]
    return "\n".join([*lines, *it.notes])


def _duration(seconds: float) -> str:
    for name, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {name}"
    return f"{seconds:.0f} s"
