"""Sending a data set to a cluster, which knows each by the digest of its files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sapwood.cluster.dashboard import Dashboard
from sapwood.cluster.errands import run_errand
from sapwood.cluster.file_selection import files_in
from sapwood.cluster.parcels import Parcel, digest_of, parcel_of
from sapwood.cluster.records import Dataset, Launch, checked_name, name_from
from sapwood.contracts.errors import InputError


def add_dataset(
    dashboard: Dashboard, path: Path, name: str | None, known: Sequence[Dataset], replace: bool
) -> Dataset:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    name = checked_name(name or name_from(path.name if path.is_dir() else path.stem), "data set")
    if not (parcel := _files(path)):
        raise InputError(f"{path} has no files, other than hidden ones.")
    digest, before = digest_of(parcel), next((it for it in known if it.name == name), None)
    if before and before.digest == digest:
        return before
    if before and not replace:
        raise InputError(f'the cluster has other data as "{name}". Give --replace, or another --name.')
    sizes: dict[str, Any] = {"files": len(parcel), "bytes": sum(it.stat().st_size for it in parcel.values())}
    added = run_errand(
        dashboard, "sapwood.cluster.home:add_dataset", parcel, name=name, digest=digest, **sizes
    )
    return Dataset.model_validate(added)


def check_copies(launch: Launch, known: Sequence[Dataset]) -> None:
    """The cluster's data sets take the place of a project's own copies, and so must be the same."""
    digests = {it.name: it.digest for it in known}
    for place in filter(Path.exists, map(launch.place_of, launch.datasets)):
        if digest_of(_files(place)) != digests[place.name]:
            fix = "Send it with `sapwood datasets add --replace`, or rename it."
            raise InputError(f"{place} differs from the cluster's data set of that name. {fix}")


def _files(path: Path) -> Parcel:
    if path.is_dir():
        return parcel_of(files_in(path, ignoring=False), path)
    return parcel_of([path], path.parent)
