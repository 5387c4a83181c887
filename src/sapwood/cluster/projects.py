"""What a manifest needs on a cluster. A relative path is uploaded, and an absolute one is the cluster's.

Each file keeps its whole path, under a folder of the job's, so that no manifest has to be rewritten.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from sapwood.cluster.file_selection import files_in, with_neighbours
from sapwood.cluster.parcels import Parcel, parcel_of
from sapwood.cluster.paths import absolute, paths_in
from sapwood.cluster.records import DATASETS, Launch
from sapwood.contracts.errors import InputError, Problem, RunError
from sapwood.contracts.text_files import read_text
from sapwood.manifest.backends import Trainer
from sapwood.manifest.loading import load_classic, load_manifest, manifest_file, parse_overrides
from sapwood.manifest.strict_yaml import parse_yaml

_MISSED = re.compile(r"No such file|No module named|does not exist|there is no (folder|module)")


@dataclass(frozen=True)
class Project:
    launch: Launch
    parcel: Parcel
    theirs: Sequence[str]
    """The paths that the cluster is to have."""

    def validate(self) -> None:
        """Tries what would be uploaded and nothing else, so that a file which is left out is missed here."""
        launch = self.launch
        places = [launch.place_of(it) for it in launch.datasets]
        with tempfile.TemporaryDirectory() as made:
            root = os.path.realpath(made)
            for file in (*self.parcel.values(), *filter(Path.exists, places)):
                Path(f"{root}{file.parent}").mkdir(parents=True, exist_ok=True)
                Path(f"{root}{file}").symlink_to(file)
            (folder := Path(root + launch.folder)).mkdir(parents=True, exist_ok=True)
            command = [sys.executable, "-BPm", "sapwood", "validate", "--json", "--", root + launch.manifest]
            ran = subprocess.run([*command, *launch.words], cwd=folder, capture_output=True, errors="replace")
        try:
            errors = json.loads(ran.stdout[ran.stdout.rfind('{\n  "ok"') :])["errors"]
        except ValueError:
            raise RunError(f"checking the manifest failed:\n{ran.stderr[-2000:]}") from None
        unseen = [os.path.expanduser(it) for it in self.theirs if not absolute(it).exists()]  # noqa: PTH111
        unseen += [f"{DATASETS}/{it.name}" for it in places if not it.exists()]
        problems = [Problem(it["path"], it["message"].replace(root, "")) for it in errors]
        if problems := [it for it in problems if not any(path in it.message for path in unseen)]:
            hint = "Only what would be uploaded was checked: --dry-run lists it, and --include adds to it."
            is_missed = any(_MISSED.search(it.message) for it in problems)
            raise InputError.of([*problems, *[Problem("", hint)] * is_missed])


def find_project(
    manifest: str | os.PathLike[str],
    assignments: Sequence[str],
    include: Iterable[str | os.PathLike[str]],
    datasets: Iterable[str],
) -> Project:
    """`datasets` has the names of those on the cluster."""
    file, overrides = absolute(manifest_file(manifest)), parse_overrides(assignments)
    settings = load_classic(file, *overrides) or load_manifest(file, *overrides)
    written, included = parse_yaml(read_text(file, max_megabytes=1), str(file)), [*map(absolute, include)]
    mine, theirs = paths_in(
        [(written, [file.parent]), *((it, [Path.cwd(), file.parent]) for it in overrides)]
    )
    mentioned = re.findall(rf"\b{DATASETS}/([\w.-]+)", str([written, assignments, included]))
    launch = Launch(
        manifest=str(file),
        folder=str(Path.cwd()),
        assignments=tuple(assignments),
        datasets=tuple(it for it in datasets if it in mentioned or (file.parent / DATASETS / it).exists()),
        variables=tuple(settings.cluster.env) if settings.cluster else (),
        is_placed=not isinstance(getattr(settings, "backend", None), Trainer),
    )
    kept = [launch.place_of(it) for it in launch.datasets]
    for path in included:
        if not (path.exists() or path in kept):
            raise InputError(f"--include names {path}, which does not exist.")
    named = (with_neighbours(it, file.parent) for it in (*mine, *included))
    files = chain([file], files_in(file.parent, ignoring=True, without=kept), *named)
    return Project(launch, parcel_of(it for it in files if not any(map(it.is_relative_to, kept))), theirs)
