"""The `sapwood judge` command, and the formatting of its report."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sapwood.cli.arguments import AsJson, ManifestArgument, OverridesArgument, Quiet, source_and_overrides
from sapwood.cli.reporting import exit_on_error, report

if TYPE_CHECKING:
    from sapwood.envs.rewards.judge.agreement import Disagreement, JudgeReport, Rate

Labels = Annotated[
    str,
    typer.Argument(
        metavar="LABELLED", help="Labelled replies or preference pairs, a kept evaluation, or a run."
    ),
]
_ACROSS_TASKS = (
    "Few tasks have replies with different labels, so each pair is from two tasks, unlike in training."
)


def judge(
    labelled: Labels,
    manifest: ManifestArgument = ".",
    assignments: OverridesArgument = None,
    label: Annotated[
        str | None,
        typer.Option(help="The labels' field, such as parts.exact.", show_default="reward or label"),
    ] = None,
    method: Annotated[
        Literal["pointwise", "listwise", "pairwise"] | None,
        typer.Option(help="How the judge sees replies.", show_default="the manifest's"),
    ] = None,
    groups: Annotated[int, typer.Option(min=1, help="The most groups, or pairs, to have judged.")] = 200,
    skip_bad_rows: Annotated[bool, typer.Option("--skip-bad-rows", help="Go on without bad rows.")] = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Measure an LLM judge's agreement with labelled episodes, and its bias for position and length."""
    from sapwood.api.judge import find_judge, measure_judge
    from sapwood.config.loading import load_manifest
    from sapwood.core.interrupts import run_to_end
    from sapwood.envs.rewards.judge.labelled import read_labelled
    from sapwood.runs.progress import open_display
    from sapwood.runs.s3.cache import download_run

    with exit_on_error(as_json), open_display(quiet) as display:
        source, overrides = source_and_overrides(manifest, assignments)
        loaded = load_manifest(source, {"model": "unused"}, *overrides)  # so a file may have only `reward`
        settings = find_judge(loaded, method)
        episodes = read_labelled(download_run(labelled, skip=["checkpoints"]), label, skip_bad_rows)
        measured = run_to_end(measure_judge(loaded, settings, episodes, groups, display))
    title = f"{settings.model}, {settings.method}"
    report(as_json, {"method": settings.method, **asdict(measured)}, _format_report(title, measured))


def _format_report(title: str, measured: "JudgeReport") -> str:
    lines = [
        f"Judge      {title}, on {measured.pairs:,} pairs in {measured.groups:,} groups",
        f"Agreement  {_format_rate(measured.agreement, 'worse than chance', 'better than chance')}",
        f"Ties       {measured.ties:.0%} of pairs, which count as half",
    ]
    if position := measured.position_bias:
        verdict = _format_rate(position, "it favours the later", "it favours the earlier")
        lines += [f"Position   the earlier reply wins {verdict}"]
    length = measured.length_bias and _format_rate(
        measured.length_bias, "it favours the shorter", "it favours the longer"
    )
    unknown = "not measured: the labels must favour some longer replies and some shorter"
    lines += [f"Length     the longer reply wins {length}" if length else f"Length     {unknown}"]
    if count := measured.unjudged_episodes:
        lines += [f"The judge failed on {count:,} of the episodes, which get the lowest score."]
    if not measured.within_tasks:
        lines += [_ACROSS_TASKS]
    return "\n\n".join(["\n".join(lines), *map(_format_disagreement, measured.disagreements)])


def _format_rate(rate: "Rate", below: str, above: str) -> str:
    low, high = rate.interval
    verdict = below if high < 0.5 else above if low > 0.5 else "not told apart from 50%"
    return f"{rate.value:.0%} (95% interval {low:.0%} to {high:.0%}): {verdict}"


def _format_disagreement(disagreement: "Disagreement") -> str:
    lines = [f"Disagreement on: {_one_line(disagreement.prompt)}"]
    for side in (disagreement.better, disagreement.worse):
        lines += [
            f"  label {side.label:.3g}, score {side.score:.3f}  {side.location}",
            f"    Reply  {_one_line(side.reply)}",
            f"    Judge  {_one_line(side.reasoning, 600)}",
        ]
    return "\n".join(lines)


def _one_line(text: str, width: int = 200) -> str:
    line = " ".join(text.split())
    return line if len(line) <= width else f"{line[:width]}..."
