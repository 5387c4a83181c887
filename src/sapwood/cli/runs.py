"""The commands that read runs: `sapwood runs`, `metrics` and `ui`."""

from collections.abc import Mapping
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sapwood.cli.arguments import ApiKey, AsJson, Host, Port
from sapwood.cli.reporting import announcer, exit_on_error, report, serve_until_stopped
from sapwood.core.errors import InputError

if TYPE_CHECKING:
    from sapwood.runs.results import Metrics

RunFolders = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RUN|FOLDER]...", help="Runs, or folders that hold runs.", show_default="runs"),
]
_COLUMNS = ("name", "status", "algorithm", "subject", "steps", "measure", "baseline", "final", "updated")


def runs(locations: RunFolders = None, as_json: AsJson = False) -> None:
    """List runs, the latest first, with their held-out results before and after training."""
    from sapwood.runs.listing import find_runs, resolve_folders, summarize_runs
    from sapwood.runs.status import STOPPED
    from sapwood.runs.tables import as_table

    with exit_on_error(as_json):
        folders = resolve_folders(locations or (), skip=("checkpoints", "episodes"))
        found = find_runs(folders)
        rows = [{**asdict(run), "path": str(found[run.name].path)} for run in summarize_runs(found)]
    shown = [
        {**row, "updated": f"{datetime.fromisoformat(row['updated']).astimezone():%F %R}"} for row in rows
    ]
    nothing = f"There are no runs in {', '.join(folders)}. `sapwood train` makes one."
    stopped = [row for row in rows if row["status"] == STOPPED]
    hints = [f"{row['name']} stopped without warning. Go on with: {row['resume']}" for row in stopped]
    columns = (*_COLUMNS, "caveats") if any(row["caveats"] for row in rows) else _COLUMNS
    report(as_json, rows, "\n".join([as_table(shown, columns), *hints]) if rows else nothing)


Keys = Annotated[
    list[str] | None,
    typer.Option("--key", "-k", help="A metric, or a pattern such as 'eval/*'. Repeat it for more."),
]
Last = Annotated[int | None, typer.Option(min=1, help="Show only the last N steps.")]


def metrics(
    locations: Annotated[list[str], typer.Argument(metavar="RUN...", help="A run's folder, or several.")],
    patterns: Keys = None,
    last: Last = None,
    png: Annotated[Path | None, typer.Option(help="Plot the metrics to this PNG file.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the metrics as CSV on stdout.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show runs' metrics and evaluations by step, as a table, JSON, CSV or a plot."""
    from sapwood.runs.metrics import read_metrics_table
    from sapwood.runs.results import Run
    from sapwood.runs.s3.cache import download_run

    with exit_on_error(as_json):
        if as_csv and (as_json or png):
            raise InputError(f"--csv and {'--json' if as_json else '--png'} do not go together. Choose one.")
        runs = {
            location: read_metrics_table(Run(download_run(location, skip=("checkpoints", "episodes"))))
            for location in locations
        }
    show_metrics(runs, patterns, last, as_json, as_csv, png)


def show_metrics(
    runs: "Mapping[str, list[Metrics]]",
    patterns: list[str] | None,
    last: int | None,
    as_json: bool,
    as_csv: bool = False,
    png: Path | None = None,
) -> None:
    """Print or plot runs' metrics, selected by key patterns and limited to the `last` steps."""
    from sapwood.runs import tables
    from sapwood.runs.metrics import keys_of, main_keys, matching_keys
    from sapwood.runs.plots import save_plot

    with exit_on_error(as_json):
        keys = keys_of([row for series in runs.values() for row in series][::-1])
        runs = {name: series[-(last or 0) :] for name, series in runs.items()}
        rows = [row for series in runs.values() for row in series]
        if patterns and rows:
            keys = matching_keys(keys, ["step", *patterns])
        elif png or not (as_csv or as_json):
            keys = main_keys(rows)
        if png:
            save_plot(runs, keys, png)
    if png:
        return report(as_json, {"path": str(png)}, f"Wrote {png}")
    if len(runs) > 1:
        keys, rows = ["run", *keys], [{**row, "run": name} for name, series in runs.items() for row in series]
    if as_json:
        return report(True, [{key: row[key] for key in keys if key in row} for row in rows], "", indent=None)
    if as_csv:
        return report(False, None, tables.as_csv(rows, keys or ["step"]))
    return report(False, None, tables.as_table(rows, keys) if rows else "No step has finished yet.")


def ui(
    locations: RunFolders = None,
    host: Host = "127.0.0.1",
    port: Port = 8008,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Serve a web dashboard of runs: live curves, comparisons, diagnostics, episodes and populations."""
    from sapwood.api import dashboard
    from sapwood.core.server_auth import check_address

    announce = announcer(as_json)

    def on_ready(url: str) -> None:
        announce({"url": url}, f"The dashboard is at {url} until Ctrl-C.")

    with exit_on_error(as_json):
        check_address(host, api_key)
        serve_until_stopped(dashboard.serve(locations or (), host, port, api_key, on_ready))
