"""The records of a cluster's jobs, datasets and deployments.

The head node stores some as JSON, so their field names must stay as they are.
"""

import re
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from sapwood.core.errors import InputError, Problem
from sapwood.runs.files import FORMAT
from sapwood.runs.results import Result

HOME_LINK = "sapwood"
"""The name under which Ray's log folder, and so its API, shows the cluster's home."""
RECORD_FILE, VERSION_FILE = "record.json", ".upload"
HEAD_RESOURCE = {"node:__internal_head__": 0.001}
"""The Ray resource that schedules a task or an actor on the head node."""
JOBS, DATASETS, DEPLOYMENTS = "jobs", "datasets", "deployments"
JOB_ENV_VAR, FILES_ENV_VAR, UPLOAD_ENV_VAR = "SAPWOOD_JOB", "SAPWOOD_JOB_FILES", "SAPWOOD_JOB_UPLOAD"
"""The environment variables that tell a job's processes which job they belong to."""
JobStatus = Literal["pending", "running", "completed", "failed", "stopped", "lost"]


class ClusterRecord(BaseModel):
    """The base class of the cluster's immutable records."""

    model_config = ConfigDict(frozen=True)


class Job(ClusterRecord):
    """The state of a submitted job."""

    id: str
    project: str
    status: JobStatus
    """The job's state. It is `lost` if Ray forgot the job before it ended, as when the head was restarted."""
    attempt: int
    submitted: datetime
    run: str
    """The path of the run folder on the cluster, or the run's S3 URL."""
    result: Result | None = None
    """The run's `result.json` so far, or None if the run has not begun."""
    exit_code: int | None = None
    """The exit code of `sapwood train`, once it has ended."""
    errors: tuple[Problem, ...] = ()


class Dataset(ClusterRecord):
    """A dataset that is stored on the cluster."""

    name: str
    files: int
    bytes: int
    digest: str
    added: datetime


class Deployment(ClusterRecord):
    """A checkpoint that Ray Serve is serving."""

    name: str
    status: str
    """Ray Serve's status of the application, in lower case."""
    kind: Literal["chat", "act"]
    base_url: str
    model: str
    source: str
    checkpoint: str
    checkpoint_reason: str | None = None
    """How that checkpoint stood among its run's when it was deployed."""
    replicas: int
    has_key: bool


class DeployRequest(ClusterRecord):
    """A request to deploy a `job`, the run at a `url`, or an `uploaded` checkpoint."""

    name: str
    source: str
    """The run as the user named it, for messages."""
    job: str | None = None
    url: str | None = None
    uploaded: str | None = None
    checkpoint_reason: str | None = None
    """Why the uploaded checkpoint was chosen, which only the machine that has its run can tell."""
    overrides: list[str]
    folder: str
    latest: bool
    replicas: int = Field(ge=1, le=4096)
    cpus: float = Field(ge=0, le=4096)
    gpus: float | None = Field(ge=0, le=1)
    host: str | None
    port: int | None = Field(ge=1, le=65_535)
    key: str | None = Field(repr=False)


class JobSpec(ClusterRecord):
    """The arguments with which a job calls `sapwood train`. Paths are those of the submitting machine."""

    manifest: str
    folder: str
    assignments: tuple[str, ...] = ()
    datasets: tuple[str, ...] = ()
    """The cluster's datasets to link beside the manifest."""
    variables: tuple[str, ...] = ()
    """The names in `cluster.env`."""
    is_placed: bool = True
    """False for verl and slime, which schedule their own processes on Ray."""

    @property
    def overrides(self) -> list[str]:
        """The overrides for `sapwood train`.

        They make a job use its cluster, even without a `cluster` section.
        """
        return [*self.assignments, "cluster.address=null"] if self.is_placed else [*self.assignments]

    def dataset_path(self, dataset: str) -> Path:
        """Return the path, beside the manifest, at which a job finds a cluster dataset."""
        return Path(self.manifest).parent / DATASETS / dataset


class JobRecord(ClusterRecord):
    """A job's record, as the head node stores it."""

    format: int = FORMAT
    id: str
    project: str
    submitted: datetime
    launch: JobSpec
    files: str
    """The folder on the cluster that stands for the root of the submitting machine."""
    upload: str
    """A random id of that folder's contents, by which nodes notice that a later attempt replaced them."""
    run: str
    pip: tuple[str, ...] = ()
    attempt: int = 1
    exit_code: int | None = None
    errors: tuple[Problem, ...] = ()

    def submission_id(self, attempt: int | str) -> str:
        """Return Ray's id for an attempt.

        It holds the time, as Ray remembers jobs whose folders were removed.
        """
        return f"sapwood-{self.id}-{int(self.submitted.timestamp() * 1000):x}.{attempt}"


def validate_name(name: str, what: str) -> str:
    """Return the name of a project, dataset or deployment, or raise InputError if it is invalid."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}", name):
        fix = "Use up to 80 letters, digits, _, . and -, beginning with a letter or digit."
        raise InputError(f"{name!r:.100} cannot be the name of a {what}. {fix}")
    return name


def sanitize_name(text: str) -> str:
    """Derive a valid name from arbitrary text."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("_.-")[:60] or "default"
