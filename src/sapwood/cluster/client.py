"""Jobs, data sets and deployments on a Ray cluster, from anywhere that reaches its dashboard."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from sapwood.cluster.catalog import Catalog, together
from sapwood.cluster.choosing import files_in, with_neighbours
from sapwood.cluster.errands import run_errand
from sapwood.cluster.parcels import Parcel, digest_of, parcel_of
from sapwood.cluster.places import absolute, places_in, rewrite
from sapwood.cluster.projects import Project, find_project
from sapwood.cluster.records import (
    DATASETS,
    DEPLOYMENTS,
    JOBS,
    Dataset,
    Deployment,
    Job,
    Ticket,
    checked_name,
    name_from,
)
from sapwood.cluster.rest import Dashboard
from sapwood.cluster.servable import find_servable
from sapwood.cluster.submissions import Attempt, Submissions
from sapwood.contracts.errors import InputError
from sapwood.manifest.loading import RUN_MANIFEST, manifest_file, parse_overrides
from sapwood.runs.bucket import split_url
from sapwood.runs.results import EVALS, METRICS, RESULT, STAGES, Metrics, Run, is_run
from sapwood.runs.series import read_series
from sapwood.runs.storage import is_url

__all__ = ["Client", "Dataset", "Deployment", "Job"]
Place = str | os.PathLike[str]
_HOME, _SERVE = "sapwood.cluster.home", "sapwood.api.deploying"


class Client:
    """Each method does what the command of its name does. A job is given as a `Job`, or by its id."""

    def __init__(self, address: str | None = None, token: str | None = None) -> None:
        """Both are taken from the environment unless given."""
        self._dashboard = Dashboard(address, token)
        self._catalog = Catalog(self._dashboard)
        self._submissions = Submissions(self._dashboard, self._catalog)

    def submit(
        self,
        manifest: Place = ".",
        *overrides: str,
        project: str | None = None,
        out: str | None = None,
        resume: bool = False,
        include: Iterable[Place] = (),
        pip: Iterable[str] = (),
        check: bool = True,
    ) -> Job:
        """Each override is `key.path=value`. It returns once Ray has the job."""
        if out is not None and not split_url(out)[1]:
            raise InputError(f"{out} is a whole bucket. Name a folder in it.")
        if resume and not out:
            raise InputError("--resume is for the run at --out. For a job, use `sapwood jobs resume`.")
        usual = os.environ.get("SAPWOOD_PROJECT") or name_from(absolute(manifest_file(manifest)).parent.name)
        settings = {"project": checked_name(project or usual, "project"), "out": out, "pip": _listed(pip)}
        ticket = self._upload(self._project(manifest, overrides, include, check), **settings)
        self._submissions.start(Attempt(ticket, 1, {}), 1, resume)
        return self.status(ticket.id)

    def files(self, manifest: Place = ".", *overrides: str, include: Iterable[Place] = ()) -> list[Path]:
        """Those that `submit` would upload."""
        return [*self._project(manifest, overrides, include, check=False).parcel.values()]

    def jobs(self, project: str | None = None) -> list[Job]:
        """The latest first."""
        ids = [it for it in self._catalog.names(JOBS) if project in (None, it.rpartition("-")[0])]
        return sorted(together(self.status, ids), key=lambda job: job.submitted, reverse=True)

    def status(self, job: Job | str) -> Job:
        return self._submissions.describe(self._latest(job))

    def wait(self, job: Job | str) -> Job:
        """Until it has ended, in whichever way."""
        attempt = self._latest(job)
        while attempt.is_live:
            attempt = self._submissions.after_a_while(attempt)
        return self.status(job)

    def logs(self, job: Job | str) -> str:
        return self._submissions.output(self._latest(job))

    def follow(self, job: Job | str) -> Iterator[str]:
        """The output from its beginning, piece by piece, until the job ends."""
        return self._submissions.follow(self._latest(job))

    def stop(self, job: Job | str) -> Job:
        """Returns once it has saved its last finished step and ended."""
        if (attempt := self._latest(job)).is_live:
            self._dashboard.ask("POST", f"/api/jobs/{attempt.id}/stop")
        return self.wait(job)

    def resume(
        self,
        job: Job | str,
        *overrides: str,
        manifest: Place | None = None,
        include: Iterable[Place] = (),
        check: bool = True,
    ) -> Job:
        """With a `manifest`, its files and these overrides take the place of all that the job had."""
        parsed, include = parse_overrides(overrides), [*include]
        if (last := self._latest(job)).is_live:
            raise InputError(f"{last.ticket.id} has not ended. Stop it first.")
        if manifest is not None:
            ticket = self._upload(self._project(manifest, overrides, include, check), id=last.ticket.id)
            last, overrides = Attempt(ticket, last.number, last.known), ()
        elif include or any("env" in it["cluster"] for it in parsed if isinstance(it.get("cluster"), dict)):
            raise InputError("--include and cluster.env take effect only with --manifest. Give that too.")
        self._submissions.start(last, last.number + 1, True, overrides)
        return self.status(job)

    def metrics(self, job: Job | str) -> list[Metrics]:
        """A row for each step so far, with the evaluation after it under `eval/`."""
        attempt = self._latest(job)
        if is_url(attempt.ticket.run) and not (attempt.is_live or self._submissions.describe(attempt).result):
            self._errand(f"{_HOME}:fetch_run", attempt, id=attempt.ticket.id)
        with tempfile.TemporaryDirectory() as scratch:
            self._catalog.download(
                f"{JOBS}/{attempt.ticket.id}/run", Path(scratch, "run"), (RESULT, METRICS, EVALS)
            )
            return read_series(Run(Path(scratch, "run"))) if is_run(Path(scratch, "run")) else []

    def download(self, job: Job | str, folder: Place | None = None) -> Run:
        """To `runs/<id>` unless given. Its manifest names the files as the submitting machine has them."""
        attempt = self._latest(job)
        ticket, target = attempt.ticket, absolute(folder or f"runs/{attempt.ticket.id}")
        if target == Path.cwd() or (target.exists() and (not target.is_dir() or any(target.iterdir()))):
            raise InputError(f"{target} is already in use, and nothing is overwritten. Name a new folder.")
        if is_url(ticket.run):
            self._errand(f"{_HOME}:fetch_run", attempt, id=ticket.id, whole=True)
        if not self._submissions.describe(attempt).result:
            raise InputError(f"{ticket.id} has not begun a run. See `sapwood jobs logs {ticket.id}`.")
        target.parent.mkdir(parents=True, exist_ok=True)
        self._catalog.download(f"{JOBS}/{ticket.id}/run", target)
        for file in (*target.glob(RUN_MANIFEST), *target.glob(f"{STAGES}/*/{RUN_MANIFEST}")):
            rewrite(file, lambda path: path.removeprefix(ticket.files) or "/")
        return Run(target)

    def add_dataset(self, path: Place, name: str | None = None, *, replace: bool = False) -> Dataset:
        """A folder or a file. One that is there already is not sent again."""
        if not (path := absolute(path)).exists():
            raise InputError(f"{path} does not exist.")
        name = checked_name(name or name_from(path.name if path.is_dir() else path.stem), "data set")
        if not (parcel := _dataset_files(path)):
            raise InputError(f"{path} has no files, other than hidden ones.")
        digest, known = digest_of(parcel), {it.name: it for it in self.datasets()}
        if name in known and known[name].digest == digest:
            return known[name]
        if name in known and not replace:
            raise InputError(f'the cluster has other data as "{name}". Give --replace, or another --name.')
        sizes: dict[str, Any] = {
            "files": len(parcel),
            "bytes": sum(it.stat().st_size for it in parcel.values()),
        }
        added = run_errand(self._dashboard, f"{_HOME}:add_dataset", parcel, name=name, digest=digest, **sizes)
        return Dataset.model_validate(added)

    def datasets(self) -> list[Dataset]:
        return self._catalog.records(DATASETS, Dataset)

    def remove_dataset(self, name: str) -> None:
        """Jobs that were submitted with it keep it."""
        self._catalog.record(DATASETS, Dataset, name)
        run_errand(self._dashboard, f"{_HOME}:remove_dataset", name=name)

    def deploy(
        self,
        run: Job | Place,
        *overrides: str,
        name: str | None = None,
        latest: bool = False,
        replicas: int = 1,
        cpus: float = 1,
        gpus: float | None = None,
        host: str | None = None,
        port: int | None = None,
        api_key: str | None = None,
        replace: bool = False,
    ) -> Deployment:
        """`run` is a job, a folder here or an s3:// URL. It returns once the deployment answers."""
        shown = run.id if isinstance(run, Job) else os.fspath(run).rstrip("/")
        name = checked_name(
            name or name_from(absolute(shown.partition("/checkpoints/")[0]).name), "deployment"
        )
        if not replace and name in {it.name for it in self.deployments() if it.status != "lost"}:
            raise InputError(f'there is a deployment "{name}" already. Give --replace, or another --name.')
        paths, _ = places_in([(it, [Path.cwd()]) for it in parse_overrides(overrides)])
        source, attempt = {"url": shown}, None
        if not isinstance(run, Job) and not is_url(shown) and ("/" in shown or absolute(shown).exists()):
            found = find_servable(Path(shown), shown, latest=latest)
            needs = [str(it) for it in found.needs if it.exists()]
            lacking = run_errand(self._dashboard, f"{_HOME}:lacking", paths=needs) if needs else []
            source, paths = {"uploaded": str(found.checkpoint)}, [*paths, *found.own, *map(Path, lacking)]
        elif not is_url(shown):
            source, attempt = {"job": shown}, self._latest(shown)
        parcel = parcel_of(chain(*(with_neighbours(it, Path("/nowhere")) for it in paths)))
        order = {
            "name": name,
            "shown": shown,
            "overrides": overrides,
            "folder": str(Path.cwd()),
            "latest": latest,
        }
        order |= {
            "replicas": replicas,
            "cpus": cpus,
            "gpus": gpus,
            "host": host,
            "port": port,
            "key": api_key,
        }
        self._errand(f"{_SERVE}:deploy", attempt, parcel, order=order | source)
        return self.deployment(name)

    def deployments(self) -> list[Deployment]:
        return self._as_they_are(self._catalog.records(DEPLOYMENTS, Deployment))

    def deployment(self, name: str) -> Deployment:
        return self._as_they_are([self._catalog.record(DEPLOYMENTS, Deployment, name)])[0]

    def remove_deployment(self, name: str) -> None:
        self._catalog.record(DEPLOYMENTS, Deployment, name)
        run_errand(self._dashboard, f"{_SERVE}:remove", name=name)

    def _as_they_are(self, records: Sequence[Deployment]) -> list[Deployment]:
        apps = self._dashboard.ask("GET", "/api/serve/applications/")["applications"] if records else {}
        host = f"[{self._dashboard.host}]" if ":" in self._dashboard.host else self._dashboard.host
        changes = [
            {
                "status": apps.get(it.name, {"status": "lost"})["status"].lower(),
                "base_url": it.base_url.replace("//0.0.0.0:", f"//{host}:").replace("//[::]:", f"//{host}:"),
            }
            for it in records
        ]
        return [it.model_copy(update=own) for it, own in zip(records, changes, strict=True)]

    def _latest(self, job: Job | str) -> Attempt:
        return self._submissions.latest(job.id if isinstance(job, Job) else job)

    def _project(
        self, manifest: Place, words: Sequence[str], include: Iterable[Place], check: bool
    ) -> Project:
        known = {it.name: it for it in self.datasets()}
        project = find_project(manifest, words, _listed(include), known)
        for place in filter(Path.exists, map(project.launch.place_of, project.launch.datasets)):
            if digest_of(_dataset_files(place)) != known[place.name].digest:
                fix = "Send it with `sapwood datasets add --replace`, or rename it."
                raise InputError(f"{place} differs from the cluster's data set of that name. {fix}")
        if check:
            project.validate()
        return project

    def _upload(self, project: Project, /, **settings: Any) -> Ticket:
        settings |= {"launch": project.launch, "theirs": project.theirs}
        return Ticket.model_validate(self._errand(f"{_HOME}:receive_job", None, project.parcel, **settings))

    def _errand(
        self, function: str, of: Attempt | None, parcel: Parcel | None = None, **arguments: Any
    ) -> Any:
        """With a job's variables, which may be its keys to S3."""
        return run_errand(self._dashboard, function, parcel, of.variables if of else {}, **arguments)


def _dataset_files(path: Path) -> Parcel:
    return (
        parcel_of(files_in(path, ignoring=False), path) if path.is_dir() else parcel_of([path], path.parent)
    )


def _listed(values: Iterable[Place]) -> list[str]:
    """One alone is not a list of its letters."""
    return [os.fspath(it) for it in ([values] if isinstance(values, str | os.PathLike) else values)]
