"""Asking a cluster's head node for a deployment, and reading deployments' status from Ray Serve."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sapwood.cluster.deployments.checkpoint import find_deployable
from sapwood.cluster.files.manifest_paths import find_paths
from sapwood.cluster.files.selection import files_for_path
from sapwood.cluster.files.uploads import collect_upload
from sapwood.cluster.head_rpc import call_on_head
from sapwood.cluster.jobs.attempts import JobAttempt
from sapwood.cluster.ray_dashboard import RayDashboard
from sapwood.cluster.records import Deployment, DeployRequest
from sapwood.config.loading import parse_overrides
from sapwood.core.errors import InputError
from sapwood.runs.s3.cache import is_url


def validate_request(**fields: Any) -> DeployRequest:
    """Validate the arguments of a deployment, raising InputError for the first invalid one."""
    try:
        return DeployRequest(folder=str(Path.cwd()), **fields)
    except ValidationError as error:
        raise InputError(f"{error.errors()[0]['msg']}.", str(error.errors()[0]["loc"][0])) from None


def request_deployment(dashboard: RayDashboard, request: DeployRequest, job: JobAttempt | None) -> None:
    """Ask the head node to deploy, and wait until the deployment is running.

    This uploads the files that the overrides name and, for a local run, its checkpoint and the dependencies
    that the cluster lacks.
    """
    paths, _ = find_paths([(override, [Path.cwd()]) for override in parse_overrides(request.overrides)])
    source = {"job" if job else "url": request.source}
    if not (job or is_url(request.source)):
        deployable = find_deployable(Path(request.source), request.source, latest=request.latest)
        source = {"uploaded": str(deployable.checkpoint), "checkpoint_reason": deployable.reason}
        paths += deployable.run_files
        if dependencies := [str(path) for path in deployable.dependencies if path.exists()]:
            missing = call_on_head(dashboard, "sapwood.cluster.home:missing_paths", paths=dependencies)
            paths += map(Path, missing)
    upload = collect_upload(file for path in paths for file in files_for_path(path, Path("/nowhere")))
    variables, fields = job.env_vars if job else {}, request.model_copy(update=source)
    call_on_head(dashboard, "sapwood.cluster.deployments.ray_serve:deploy", upload, variables, fields=fields)


def with_status(dashboard: RayDashboard, records: Sequence[Deployment]) -> list[Deployment]:
    """Add Ray Serve's current status to records, and replace a wildcard address with the head node's."""
    apps = dashboard.request("GET", "/api/serve/applications/")["applications"] if records else {}
    host = f"[{dashboard.host}]" if ":" in dashboard.host else dashboard.host

    def refresh(record: Deployment) -> Deployment:
        status = apps.get(record.name, {"status": "lost"})["status"].lower()
        url = record.base_url.replace("//0.0.0.0:", f"//{host}:").replace("//[::]:", f"//{host}:")
        return record.model_copy(update={"status": status, "base_url": url})

    return [*map(refresh, records)]
