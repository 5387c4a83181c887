"""The commands that deploy: `sapwood deploy`, `deployments` and `agentcore`."""

from pathlib import Path
from typing import Annotated

import typer

from sapwood.cli.arguments import Address, ApiKey, AsJson, Latest, OverridesArgument, cluster_client
from sapwood.cli.reporting import exit_on_error, report

app = typer.Typer(no_args_is_help=True, help="List and remove the deployments on a Ray cluster.")
_COLUMNS = ("name", "status", "replicas", "source", "checkpoint", "base_url")


@app.command("list")
def list_deployments(address: Address = None, as_json: AsJson = False) -> None:
    """List deployments."""
    from sapwood.runs.tables import as_table

    with cluster_client(address, as_json) as client:
        rows = [deployment.model_dump() for deployment in client.deployments()]
    nothing = "There are no deployments. `sapwood deploy` makes one."
    report(as_json, rows, as_table(rows, _COLUMNS) if rows else nothing)


@app.command()
def remove(
    name: Annotated[str, typer.Argument(help="The deployment's name.")],
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Remove a deployment. Its run is kept."""
    with cluster_client(address, as_json) as client:
        client.remove_deployment(name)
    report(as_json, {"removed": name}, f"Removed {name}.")


def deploy(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A job, or a run's folder or s3:// URL.")],
    assignments: OverridesArgument = None,
    name: Annotated[
        str | None, typer.Option(help="The deployment's name and route.", show_default="the run's")
    ] = None,
    latest: Latest = False,
    replicas: Annotated[int, typer.Option(min=1, help="The number of replicas.")] = 1,
    cpus: Annotated[float, typer.Option(min=0, help="CPU cores per replica.")] = 1,
    gpus: Annotated[
        float | None, typer.Option(min=0, max=1, help="GPUs per replica.", show_default="1 if there are any")
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(
            help="The head node's address. Any but loopback needs an API key.", show_default="127.0.0.1"
        ),
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Ray Serve's port.", show_default="8000")
    ] = None,
    api_key: ApiKey = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace a deployment of that name.")] = False,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Serve a run's best checkpoint with Ray Serve, and wait until it is ready."""
    with cluster_client(address, as_json) as client:
        deployment = client.deploy(
            run,
            *(assignments or ()),
            name=name,
            latest=latest,
            replicas=replicas,
            cpus=cpus,
            gpus=gpus,
            host=host,
            port=port,
            api_key=api_key,
            replace=replace,
        )
    url = deployment.base_url
    use = f"Talk to it with: sapwood chat {deployment.name}"
    if deployment.kind == "act":
        use = f"Post to {url}/act"
    text = f"Serving {deployment.checkpoint} of {deployment.source} at {url}\n"
    text += f"These are the weights of {deployment.checkpoint_reason}.\n{use}"
    report(as_json, deployment.model_dump(), text)


def agentcore(
    app: Annotated[Path, typer.Argument(help="The Python file that runs the app.")],
    role: Annotated[
        str | None, typer.Option(help="The ARN of the app's IAM role. Without one, only files are written.")
    ] = None,
    name: Annotated[str, typer.Option(help="The AgentCore runtime to create or update.")] = "sapwood_agent",
    region: Annotated[
        str | None, typer.Option(help="The AWS region.", show_default="your AWS profile's")
    ] = None,
    subnet: Annotated[list[str] | None, typer.Option(help="A VPC subnet to run in. May be repeated.")] = None,
    security_group: Annotated[list[str] | None, typer.Option(help="A security group for --subnet.")] = None,
    engine: Annotated[str, typer.Option(help="The container engine: auto, podman or docker.")] = "auto",
    as_json: AsJson = False,
) -> None:
    """Write an app's container files, and register it with AWS Bedrock AgentCore Runtime."""
    from sapwood.cluster.deployments import agentcore

    with exit_on_error(as_json):
        files = agentcore.write_container_files(app)
        arn = None
        if role:
            spec = agentcore.AgentCoreRuntimeSpec(name, role, region, subnet or (), security_group or ())
            arn = agentcore.register_runtime(app.parent, spec, engine)
    lines = [f"Wrote {', '.join(files)}." if files else "The container files are there already."]
    if arn:
        lines.append(f'Put this under rollout in the manifest: runtime: {{name: agentcore, arn: "{arn}"}}')
    report(as_json, {"files": files, "arn": arn}, "\n".join(lines))
