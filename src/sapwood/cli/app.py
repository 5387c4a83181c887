"""The `sapwood` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from sapwood.cli import datasets, deployments, env, jobs
from sapwood.cli.chat import chat
from sapwood.cli.compare import compare
from sapwood.cli.deployments import agentcore, deploy
from sapwood.cli.doctor import doctor
from sapwood.cli.env import synthesize
from sapwood.cli.export import export
from sapwood.cli.judge import judge
from sapwood.cli.models import estimate, models
from sapwood.cli.project import init, schema, validate
from sapwood.cli.record import record
from sapwood.cli.runs import metrics, runs, ui
from sapwood.cli.selftest import selftest
from sapwood.cli.serve import serve
from sapwood.cli.train import evaluate, train

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS: list[Callable[..., None]] = [
    init,
    train,
    evaluate,
    compare,
    runs,
    metrics,
    doctor,
    ui,
    serve,
    chat,
    export,
]
_COMMANDS += [record, judge, synthesize, agentcore, validate, estimate, selftest, schema, models, deploy]
for _command in _COMMANDS:
    app.command("eval" if _command is evaluate else None)(_command)
app.add_typer(env.app, name="env")
app.add_typer(jobs.app, name="jobs")
app.add_typer(datasets.app, name="datasets")
app.add_typer(deployments.app, name="deployments")


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(version("sapwood"))
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train agents with reinforcement learning. Start with `sapwood init`."""


def skip_last_collection() -> None:
    """Spare the exit a scan of all that was imported, which takes a second with torch.

    Triton prints a page of warnings about leaks if its objects are not collected, so with it the scan stays.
    """
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()


def main() -> None:
    """Run the `sapwood` command."""
    atexit.register(skip_last_collection)
    app(prog_name="sapwood")
