"""The `sapwood serve` command: an inference server, which may also learn online."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sapwood.cli.arguments import ApiKey, AsJson, Host, Latest, ModelOrRun, OverridesArgument, Port, Quiet
from sapwood.cli.reporting import announcer, exit_on_error, serve_until_stopped

if TYPE_CHECKING:
    from sapwood.gateway.server import Gateway

_STATE = "tinker-state"


def serve(
    source: ModelOrRun,
    assignments: OverridesArgument = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: ApiKey = None,
    learn: Annotated[
        bool, typer.Option("--learn", help="Learn online from rewards that clients post.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(help="With --learn: the run folder.", show_default="runs/live-N")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="With --learn: resume from the run's last checkpoint.")
    ] = False,
    state: Annotated[
        Path | None, typer.Option(help="The folder of Tinker clients' checkpoints.", show_default=_STATE)
    ] = None,
    latest: Latest = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Serve a model, or a run's best checkpoint, over the OpenAI, Anthropic and Tinker APIs."""
    from sapwood.config.loading import parse_overrides
    from sapwood.core.errors import InputError
    from sapwood.core.server_auth import check_address
    from sapwood.runs.checkpoint_rule import checkpoint_keys
    from sapwood.runs.progress import open_display
    from sapwood.runs.s3.cache import is_url
    from sapwood.serving import server as serving
    from sapwood.serving.model_source import find_model

    announce = announcer(as_json)

    def on_ready(served: Path, more: dict[str, str], gateway: "Gateway") -> None:
        display.bars.stop()
        data = {"base_url": gateway.base_url, "model": gateway.model, **more}
        announce(data, f"Serving {served} at {gateway.base_url}")

    with exit_on_error(as_json), open_display(quiet) as display, ExitStack() as stack:
        check_address(host, api_key)
        overrides = parse_overrides(assignments or ())
        if learn and state:
            raise InputError("--state is for the Tinker API, which a server that learns does not have.")
        if learn:
            from sapwood.serving.online import server as live

            if is_url(source) or (out and out.parts[:1] == ("s3:",)):
                raise InputError("a server that learns keeps its run in a local folder, not on S3.")
            out = out or stack.enter_context(live.default_folder(source, resume))
            run = live.plan_run(source, overrides, out, resume, latest=latest)
            ready = partial(on_ready, run.path, {"path": str(run.path), **checkpoint_keys(run.chosen)})
            chosen = run.chosen
            server = live.serve(run, host, port, api_key, display, ready)
        elif out or resume:
            raise InputError("--out and --resume are for a server that learns. Add --learn.")
        else:
            weights = find_model(source, overrides, latest=latest)
            chosen = weights.chosen
            ready = partial(on_ready, chosen.path if chosen else Path(source), checkpoint_keys(chosen))
            server = serving.serve(weights, host, port, api_key, state or Path(_STATE), ready)
        if chosen:
            chosen.announce()
        display.activity("loading the model")
        serve_until_stopped(server)
