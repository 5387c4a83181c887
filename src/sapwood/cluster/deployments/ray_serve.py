"""Creating and removing Ray Serve deployments, on the cluster's head node, and the replica that they run."""

import secrets
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ray import serve
from ray.serve.context import _get_global_client

from sapwood.classic.trained import open_trained
from sapwood.cluster.deployments.checkpoint import find_deployable
from sapwood.cluster.deployments.replica import ServeReplica
from sapwood.cluster.files.manifest_paths import rewrite_paths
from sapwood.cluster.files.uploads import extract_upload
from sapwood.cluster.home import ClusterHome, link_tree, save_record
from sapwood.cluster.placement.connection import connect_to_ray
from sapwood.cluster.placement.reservation import node_types
from sapwood.cluster.placement.resources import ResourceRequest, check_feasible
from sapwood.cluster.records import DEPLOYMENTS, RECORD_FILE, VERSION_FILE, Deployment, DeployRequest
from sapwood.config.loading import RUN_MANIFEST, parse_overrides
from sapwood.config.paths import resolve_paths, strip_attribute
from sapwood.core.errors import InputError, RunError
from sapwood.core.interrupts import run_to_end
from sapwood.core.server_auth import check_address
from sapwood.runs.checkpoint_selection import Overrides
from sapwood.runs.s3.cache import download_run
from sapwood.runs.saved_manifest import check_nothing_from_python
from sapwood.serving.model_source import check_override_keys, find_model
from sapwood.serving.server import check_port

SCHEDULING_SECONDS, START_SECONDS = 600, 3600
_DEFAULT_HOST, _DEFAULT_PORT = "127.0.0.1", 8000
_MAX_ONGOING_REQUESTS = 1024
"""The limit of concurrent requests to one replica, whose sampler batches them. Serve's default is 5."""


def deploy(home: ClusterHome, packages: Sequence[str], fields: Any) -> None:
    """Deploy a checkpoint on Ray Serve, and wait until it is running. The client calls this by RPC."""
    request = DeployRequest.model_validate(fields)
    deployment_folder = home.path / DEPLOYMENTS / request.name
    files, before = deployment_folder / secrets.token_hex(4), [*deployment_folder.glob("*/")]
    try:
        extract_upload(packages, files)
        checkpoint, reason, overrides = _collect_files(home, request, files)
        kind, model = _check(checkpoint, overrides)
        with connect_to_ray(None):
            if request.name in serve.status().applications and not (deployment_folder / RECORD_FILE).exists():
                raise InputError(f'Ray Serve has another application "{request.name}". Give another --name.')
            gpus = _gpus_for(request, kind)
            device = {"train" if kind == "act" else "model": {"device": "cuda" if gpus else "cpu"}}
            options = {"num_cpus": request.cpus, "num_gpus": gpus}
            replicas = serve.deployment(
                ServeReplica,
                num_replicas=request.replicas,
                ray_actor_options=options,
                max_ongoing_requests=_MAX_ONGOING_REQUESTS,
                max_constructor_retry_count=1,
            )
            record = Deployment(
                name=request.name,
                source=request.source,
                replicas=request.replicas,
                status="deploying",
                kind=kind,
                base_url=f"{_start_proxy(request)}/{request.name}/v1",
                model=model.removeprefix(str(files)),
                checkpoint=checkpoint.name,
                checkpoint_reason=reason,
                has_key=request.key is not None,
            )
            save_record(record, deployment_folder)
            app = replicas.bind(files, checkpoint, [device, *overrides], record.model, request.key)
            target = serve.RunTarget(app, request.name, f"/{request.name}")
            serve.run_many([target], wait_for_applications_running=False)
            stale, before = before, []
            try:
                _wait_until_running(request)
            except RunError:
                serve.delete(request.name)
                raise
    except BaseException:
        shutil.rmtree(files if before else deployment_folder, ignore_errors=True)
        raise
    for folder in stale:
        shutil.rmtree(folder)


def remove(home: ClusterHome, name: str) -> None:
    """Delete a deployment and its files. The client calls this by RPC."""
    with connect_to_ray(None):
        if name in serve.status().applications:
            serve.delete(name)
    shutil.rmtree(home.path / DEPLOYMENTS / name)


def _collect_files(
    home: ClusterHome, request: DeployRequest, files: Path
) -> tuple[Path, str | None, Overrides]:
    """Copy a deployment's files under `files`. Return its checkpoint there, why it was chosen, and overrides.

    It needs a copy of its own, because a run deletes old checkpoints. Each file keeps its whole path.
    """
    if request.uploaded:
        checkpoint, reason = Path(f"{files}{request.uploaded}"), request.checkpoint_reason
    else:
        source = download_run(request.url or home.load_job(str(request.job)).run, skip=["episodes"])
        deployable = find_deployable(source, request.source, latest=request.latest)
        roots = (home.path, source)
        transient = [path for path in deployable.dependencies if any(map(path.is_relative_to, roots))]
        transient = [path.parent if path.suffix == ".py" else path for path in transient]
        for path in (*deployable.run_files, *transient):
            link_tree(path, Path(f"{files}{path}"))
        checkpoint, reason = Path(f"{files}{deployable.checkpoint}"), deployable.reason

    def moved(path: str) -> str:
        return f"{files}{path}" if Path(f"{files}{strip_attribute(path)}").exists() else path

    rewrite_paths(checkpoint.parent.parent / RUN_MANIFEST, moved)
    (files / VERSION_FILE).write_text(files.name)
    folder = Path(f"{files}{request.folder}")
    overrides = [resolve_paths(override, folder) for override in parse_overrides(request.overrides)]
    return checkpoint, reason, overrides


def _check(checkpoint: Path, overrides: Overrides) -> tuple[Any, str]:
    """Validate the checkpoint and overrides.

    Return the deployment's kind, `chat` or `act`, and its model's name.
    """
    if classic := open_trained(checkpoint):
        check_override_keys(overrides, (), "a classic policy that only acts")
        check_nothing_from_python(classic[0], "network")
        return "act", str(classic[0].algorithm.name)
    return "chat", find_model(checkpoint, overrides).manifest.model.name


def _gpus_for(request: DeployRequest, kind: str) -> float:
    nodes = node_types()
    has_gpus = any(node.get("GPU") for node, _ in nodes)
    gpus = float(kind == "chat" and has_gpus) if request.gpus is None else request.gpus
    if each := {name: amount for name, amount in {"CPU": request.cpus, "GPU": gpus}.items() if amount}:
        try:
            check_feasible({"sampler": ResourceRequest(each, request.replicas)}, nodes)
        except InputError as error:
            raise InputError(error.problems[0].message, "replicas") from None
    return gpus


def _start_proxy(request: DeployRequest) -> str:
    """Start Ray Serve's HTTP proxy if needed, and return its URL.

    Serve has one address for the whole cluster, which can change only while it serves nothing.
    """
    running = _get_global_client(raise_if_no_controller_running=False)  # no public call gives its address
    current = (running.http_config.host, running.http_config.port) if running else None
    default_host, default_port = current or (_DEFAULT_HOST, _DEFAULT_PORT)
    host, port = request.host or default_host, request.port or default_port
    check_address(host, request.key)
    if current and current != (host, port):
        if serve.status().applications:
            fix = "Leave out --host and --port, or remove what it serves first."
            raise InputError(
                f"Ray Serve listens on {current[0]}, port {current[1]}, for the whole cluster. {fix}"
            )
        serve.shutdown()
    if current != (host, port):
        run_to_end(check_port(host, port))
        serve.start("HeadOnly", {"host": host, "port": port})
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _wait_until_running(request: DeployRequest) -> None:
    started = time.monotonic()
    while (app := serve.status().applications[request.name]).status != "RUNNING":
        message = "\n".join(part.message for part in app.deployments.values()).strip() or app.message
        if app.status in ("DEPLOY_FAILED", "UNHEALTHY") or time.monotonic() - started > START_SECONDS:
            raise RunError(f"{request.name} did not come up, and is removed. {message[-2000:]}")
        if "to be scheduled" in message and time.monotonic() - started > SCHEDULING_SECONDS:
            raise RunError(f"{request.name} was not scheduled within {SCHEDULING_SECONDS} s, and is removed.")
        time.sleep(0.2)
