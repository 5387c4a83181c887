"""What a cluster says of its jobs, data sets and deployments."""

import re
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from sapwood.contracts.errors import InputError, Problem
from sapwood.runs.files import FORMAT
from sapwood.runs.results import Result

HOME_LINK = "sapwood"
"""The name under which Ray's log folder, and so its API, shows the cluster's home."""
RECORD, STAMP = "record.json", ".upload"
HEAD = {"node:__internal_head__": 0.001}
"""The resource that puts something on the head."""
JOBS, DATASETS, DEPLOYMENTS = "jobs", "datasets", "deployments"
ORDER, FILES, UPLOAD = "SAPWOOD_JOB", "SAPWOOD_JOB_FILES", "SAPWOOD_JOB_UPLOAD"
"""The variables by which a job's processes know it."""
JobStatus = Literal["pending", "running", "completed", "failed", "stopped", "lost"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Job(Record):
    id: str
    project: str
    status: JobStatus
    """It is `lost` if Ray has forgotten it before it ended, as when the head was restarted."""
    attempt: int
    submitted: datetime
    run: str
    """Its run folder on the cluster, or URL."""
    result: Result | None = None
    exit_code: int | None = None
    """That of `sapwood train`, once it has ended."""
    errors: tuple[Problem, ...] = ()


class Dataset(Record):
    name: str
    files: int
    bytes: int
    digest: str
    added: datetime


class Deployment(Record):
    name: str
    status: str
    """Ray Serve's, in lower case."""
    kind: Literal["chat", "act"]
    base_url: str
    model: str
    source: str
    checkpoint: str
    replicas: int
    has_key: bool


class Order(Record):
    """What the head is asked to deploy: a `job`, the run at a `url`, or an `uploaded` checkpoint."""

    name: str
    shown: str
    job: str | None = None
    url: str | None = None
    uploaded: str | None = None
    overrides: list[str]
    folder: str
    latest: bool
    replicas: int = Field(ge=1, le=4096)
    cpus: float = Field(ge=0, le=4096)
    gpus: float | None = Field(ge=0, le=1)
    host: str | None
    port: int | None = Field(ge=1, le=65_535)
    key: str | None = Field(repr=False)


class Launch(Record):
    """How `sapwood train` is called. The paths are the submitting machine's."""

    manifest: str
    folder: str
    assignments: tuple[str, ...] = ()
    datasets: tuple[str, ...] = ()
    """Those that are to lie beside the manifest."""
    variables: tuple[str, ...] = ()
    """The names in `cluster.env`."""
    is_placed: bool = True
    """verl and slime place themselves."""

    @property
    def words(self) -> list[str]:
        """A job runs on the cluster that it is on, whether or not its manifest has that section."""
        return [*self.assignments, *["cluster.address=null"] * self.is_placed]

    def place_of(self, dataset: str) -> Path:
        return Path(self.manifest).parent / DATASETS / dataset


class Ticket(Record):
    """A job as the cluster's home keeps it."""

    format: int = FORMAT
    id: str
    project: str
    submitted: datetime
    launch: Launch
    files: str
    """The folder on the cluster that stands for the root of the submitting machine."""
    upload: str
    """Tells what is in that folder from what an earlier attempt had there."""
    run: str
    pip: tuple[str, ...] = ()
    attempt: int = 1
    exit_code: int | None = None
    errors: tuple[Problem, ...] = ()

    def submission(self, attempt: int | str) -> str:
        """Ray's id. It has the time in it, as Ray remembers a job whose folder was removed."""
        return f"sapwood-{self.id}-{int(self.submitted.timestamp() * 1000):x}.{attempt}"


def checked_name(name: str, what: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}", name):
        fix = "Use up to 80 letters, digits, _, . and -, beginning with a letter or digit."
        raise InputError(f"{name!r:.100} cannot be the name of a {what}. {fix}")
    return name


def name_from(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("_.-")[:60] or "default"
