"""The `sapwood selftest` command."""

import re
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from sapwood.cli.arguments import AsJson, Quiet
from sapwood.cli.reporting import EXIT_RUN_FAILED, exit_on_error, report

if TYPE_CHECKING:
    from sapwood.api.selftest.report import PartResult

Device = Annotated[str, typer.Option(help="The torch device: auto, cpu, mps, cuda or cuda:N.")]
Minutes = Annotated[float, typer.Option(min=0.1, max=600, help="The time within which the whole test ends.")]
Small = Annotated[
    bool | None,
    typer.Option("--small/--full", help="Use small models, or real sizes.", show_default="small on a CPU"),
]
Only = Annotated[
    list[str] | None,
    typer.Option(metavar="WORD", help="Run only the parts whose names hold this word. It can be repeated."),
]


def selftest(
    device: Device = "auto",
    minutes: Minutes = 8,
    small: Small = None,
    only: Only = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Check that the engine is right on this machine's GPU, and measure its speed. It downloads nothing."""
    from sapwood.api.selftest.runner import run_selftest
    from sapwood.core.errors import InputError
    from sapwood.core.interrupts import run_to_end

    def show_progress(part: "PartResult") -> None:
        if not quiet:
            print(str(part).partition("\n")[0], file=sys.stderr, flush=True)

    with exit_on_error(as_json):
        if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", device):
            raise InputError(f'"{device}" is not auto, cpu, mps, cuda or cuda:N.', "--device")
        result = run_to_end(run_selftest(device, 60 * minutes, small, only or [], show_progress))
    report(as_json, asdict(result), str(result))
    if not result.ok:
        raise typer.Exit(EXIT_RUN_FAILED)
